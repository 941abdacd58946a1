"""Says how the rows that two evidence files share differ, in the terms in which transfers go wrong."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from kvguard.evidence.file import Evidence, Rows

# A shorter row, such as a scale, equals some other row by chance.
_MIN_UNIQUE_BYTES = 16
_MAX_FLIPS = 8
_BITS = torch.tensor([bin(byte).count("1") for byte in range(256)], dtype=torch.uint8, device="cpu")


@dataclass
class Change:
    """A change gathers the rows of B that differ from A's in one way."""

    how: str
    rows: int = 0
    bits: int = 0
    tokens: set[int] = field(default_factory=set)
    heads: set[int] = field(default_factory=set)
    layers: dict[str, None] = field(default_factory=dict)
    parts: dict[str, None] = field(default_factory=dict)


@dataclass
class Difference:
    rows: int = 0  # how many both files have
    format_mismatches: list[str] = field(default_factory=list)  # differences of format or width, as sentences
    changes: list[Change] = field(default_factory=list)  # the most common first


class _RowIndex:
    def __init__(self, rows: Rows) -> None:
        self.values, self.first_head = rows.values, rows.part.first_head
        self.heads = range(self.first_head, self.first_head + rows.values.shape[1])
        every = (row for span in rows.group.spans for row in range(span.start, span.stop))
        self.places = {row: place for place, row in enumerate(every)}

    def at(self, rows: list[int], heads: range) -> Tensor:
        columns = slice(heads.start - self.first_head, heads.stop - self.first_head)
        return self.values[[self.places[row] for row in rows], columns]

    @cached_property
    def by_content(self) -> dict[bytes, list[tuple[int, int]]]:
        found = defaultdict(list)
        for row, heads in zip(self.places, self.values.numpy(), strict=True):
            for head, values in zip(self.heads, heads, strict=True):
                found[values.tobytes()].append((row, head))
        return found


def diff_evidence(a: Evidence, b: Evidence) -> Difference:
    result, changes = Difference(), dict[str, Change]()
    sent = {(rows.group.group, rows.layer, rows.part.name): rows for rows in a.rows()}
    for ours in b.rows():
        if (theirs := sent.get((ours.group.group, ours.layer, ours.part.name))) is None:
            continue
        kinds = [_describe(each) for each in (theirs, ours)]
        if kinds[0] != kinds[1]:
            mismatch = f"a row of {ours.part.name} in {ours.layer} is {kinds[0]} in A, {kinds[1]} in B"
            result.format_mismatches.append(mismatch)
        old, new = _RowIndex(theirs), _RowIndex(ours)
        rows = sorted(old.places.keys() & new.places.keys())
        heads = range(max(old.heads.start, new.heads.start), min(old.heads.stop, new.heads.stop))
        if not rows or not heads or _geometry(theirs) != _geometry(ours):
            continue
        before, after = old.at(rows, heads), new.at(rows, heads)
        result.rows += len(rows) * len(heads)
        for place, column in (before != after).any(-1).nonzero().tolist():
            row, head, values = rows[place], heads[column], after[place, column]
            bits = int(_BITS[(before[place, column] ^ values).long()].sum())
            how = _classify(old, row, head, values, bits, ours.group.tokens_per_row)
            change = changes.setdefault(how, Change(how))
            change.rows, change.bits = change.rows + 1, change.bits + bits
            change.tokens.add(row * ours.group.tokens_per_row)
            change.heads.add(head)
            change.layers[ours.layer] = change.parts[ours.part.name] = None
    result.changes = sorted(changes.values(), key=lambda change: -change.rows)
    return result


def _geometry(rows: Rows) -> tuple[int, int]:
    return rows.values.shape[2], rows.group.tokens_per_row


def _describe(rows: Rows) -> str:
    size, tokens = _geometry(rows)
    return f"{size} bytes of {rows.part.format}" + (f" for {tokens} tokens" if tokens > 1 else "")


def _classify(old: _RowIndex, row: int, head: int, values: Tensor, bits: int, tokens_per_row: int) -> str:
    if not values.any():
        return "zeroed"
    if len(values) >= _MIN_UNIQUE_BYTES and (origins := old.by_content.get(values.numpy().tobytes())):
        from_row, from_head = min(origins[:64], key=lambda origin: (origin[1] != head, abs(origin[0] - row)))
        moves = [f"shifted by {(row - from_row) * tokens_per_row:+} tokens"] if from_row != row else []
        if from_head != head:
            moves.append(f"another head's: that of head {from_head - head:+}")
        return " and ".join(moves)
    return "bits flipped" if bits <= min(_MAX_FLIPS, len(values)) else "other bytes"
