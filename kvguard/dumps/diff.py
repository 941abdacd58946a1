"""Compares two dumps row by row: where they first differ, how much, and in which ways."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kvguard.dumps import patterns
from kvguard.dumps.different_rows import NOT_FINITE, ONLY_ROUNDING, DifferentRows
from kvguard.dumps.dump import Dump
from kvguard.dumps.marks import DIFFERS, NON_FINITE, LayerMap
from kvguard.dumps.pairs import Pair, match_rows
from kvguard.dumps.rows import Rows, as_array
from kvguard.dumps.tensor import Array

MAX_LISTED_TOKENS = 1 << 21  # of all changes together. Past them, a change keeps its first and its last.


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
class Place:
    layer: str
    sequence: str
    part: str | None  # these three are None if the axes are unknown
    token: int | None
    head: int | None
    index: tuple[list[int] | None, list[int] | None]  # in A's tensor, and in B's
    values: tuple[str, str]


@dataclass
class Difference:
    rows: int = 0  # how many both dumps have
    unlike: list[str] = field(default_factory=list)  # differences of format or shape, as sentences
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)  # the most common first
    first: Place | None = None  # by layer and then by token. Rounding counts only if there is nothing else.
    largest: float = 0  # of the differences between two finite values
    relative: float = 0  # the length of those differences, over that of A's values
    map: LayerMap = field(default_factory=LayerMap)


def diff_dumps(a: Dump, b: Dump, advance: Callable[[int], object]) -> Difference:
    """`advance` is told of each count of A's bytes that is done."""
    are_evidence = bool(a.evidence and b.evidence)
    matches, comparison = match_rows(a.rows(), b.rows(), are_evidence), _Comparison(are_evidence, advance)
    result = comparison.result
    result.notes += matches.notes
    # Evidence has only the bad blocks, so what it lacks is no difference.
    is_partial = bool(a.evidence or b.evidence)
    for side, names in zip("AB", matches.only_in, strict=True):
        if names and not is_partial:
            more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            result.unlike.append(f"only {side} has {', '.join(map(repr, names[:3]))}{more}")
    with np.errstate(all="ignore"):
        for ours, theirs in matches.pairs:
            comparison.add(Pair(ours, theirs, are_evidence), is_partial)
    if not result.rows and not (matches.pairs and result.unlike):
        have = "".join(f". {each[0].upper()}{each[1:]}" for each in result.unlike)
        raise ValueError(f"the two have no token of any layer and head in common{have}")
    return comparison.finish()


class _Comparison:
    def __init__(self, as_bytes: bool, advance: Callable[[int], object]) -> None:
        self.result, self._as_bytes, self._advance = Difference(), as_bytes, advance
        self._changes, self._factors, self._layers = dict[str, Change](), list[float](), dict[object, int]()
        self._error = self._length = 0.0
        self._first: tuple[bool, bool, int, int] | None = None
        self._listed = 0

    def add(self, pair: Pair, is_partial: bool) -> None:
        a, b, result = pair.a, pair.b, self.result
        forms, name = [_describe(each) for each in (a, b)], f"{b.field.part} in {b.layer}"
        if not a.is_placed:
            forms, name = [f"{own.tensor.dtype} of shape {own.tensor.shape}" for own in (a, b)], b.layer
        if not pair.is_comparable or (a.field.kind != b.field.kind and not pair.is_cast):
            what = f"a row of {name}" if a.is_placed else name
            result.unlike.append(f"{what} is {forms[0]} in A, {forms[1]} in B")
        elif pair.is_cast:
            scaled = ", each times its scale" if (a.scale, b.scale) != (1, 1) else ""
            kinds = f"A is {a.field.kind.name} and B is {b.field.kind.name}"
            result.notes.append(f"{kinds}: values are compared{scaled}")
        if a.is_placed and not is_partial:
            sizes = {"tokens": (len(a), len(b)), "heads": (len(pair.heads_of(a)), len(pair.heads_of(b)))}
            for what, (ours, theirs) in sizes.items():
                result.unlike += [f"A has {ours:,} {what}, and B has {theirs:,}"] if ours != theirs else []
            if len(pair.common[0]) < len(a) == len(b):
                result.unlike.append(f"the two have other tokens of {b.layer}")
        if not pair.is_comparable or not pair.heads:
            return
        in_a, in_b = pair.common
        self._layers.setdefault((a.sequence, a.layer), len(self._layers))
        result.map.add(b, np.empty(0, np.int64), DIFFERS)
        # The values are decoded, and several copies of that size are made.
        step = max(1, min(a.window, b.window) * min(pair.kind.width, 4) // 4)
        for at in range(0, len(in_a), step):
            self._add_window(pair, in_a[at : at + step], in_b[at : at + step])
            self._advance(len(in_a[at : at + step]) * a.token_bytes)

    def finish(self) -> Difference:
        result = self.result
        result.unlike, result.notes = (list(dict.fromkeys(own)) for own in (result.unlike, result.notes))
        result.changes = sorted(self._changes.values(), key=lambda own: (own.how == ONLY_ROUNDING, -own.rows))
        result.relative = (self._error / self._length) ** 0.5 if self._length else 0
        return result

    def _add_window(self, pair: Pair, in_a: range | Array, in_b: range | Array) -> None:
        a, b, result = pair.a, pair.b, self.result
        old, new = np.ascontiguousarray(pair.read(a, in_a)), np.ascontiguousarray(pair.read(b, in_b))
        old_bits, new_bits = pair.bits(a, old), pair.bits(b, new)
        differs, numbers = old_bits != new_bits, None
        has_numbers = pair.kind.name in patterns.ROUNDING and (pair.is_cast or a.field.kind == b.field.kind)
        if a.tensor.role != "setting" or differs.any():
            result.rows += old.shape[0] * old.shape[1]
        if has_numbers:
            self._length += _sum_of_squares(pair.numbers(a, old)) if a.is_placed else 0
            if pair.is_cast:
                differs = _unequal(pair.numbers(a, old), pair.numbers(b, new))
        row, column = np.nonzero(differs.any(-1))
        if not len(row):
            return
        if has_numbers:
            numbers = pair.numbers(a, old[row, column]), pair.numbers(b, new[row, column])
            if a.is_placed:
                self._add_errors(patterns.finite(abs(numbers[0] - numbers[1])))
        rows_a, rows_b, heads = as_array(in_a)[row], as_array(in_b)[row], column + pair.heads.start
        rows = DifferentRows(pair, rows_a, heads, old_bits[row, column], new_bits[row, column], numbers)
        # Where most rows differ, the two were computed apart, and earlier layers' errors have added up.
        is_noisy = not self._as_bytes and 2 * np.count_nonzero(rows.bits) > old.shape[0] * old.shape[1]
        for how, some in rows.classify(self._as_bytes, is_noisy, self._factors):
            if not len(some):
                continue
            self._count(
                how, b, rows.tokens[some], heads[some], int(rows.bits[some].sum()), a.has_heads or b.has_heads
            )
            if how != ONLY_ROUNDING:
                result.map.add(b, rows_b[some], NON_FINITE if how == NOT_FINITE else DIFFERS)
            at = int(some[0])
            order = how == ONLY_ROUNDING, not a.is_placed, self._layers[a.sequence, a.layer], rows.tokens[at]
            if self._first is None or order < self._first:
                self._first, head = order, int(heads[at])
                own = numbers or (rows.old, rows.new)
                sizes = np.nan_to_num(abs(own[0][at] - own[1][at]), nan=np.inf) if numbers else 1
                element = int((differs[row[at], column[at]] * sizes).argmax())
                result.first = Place(
                    b.layer,
                    b.sequence,
                    b.field.part if b.is_placed else None,
                    int(rows.tokens[at]) if b.is_placed else None,
                    head if b.is_placed and (a.has_heads or b.has_heads) else None,
                    (pair.index(a, rows_a[at], head, element), pair.index(b, rows_b[at], head, element)),
                    (f"{own[0][at, element]:.7g}", f"{own[1][at, element]:.7g}"),
                )

    def _add_errors(self, errors: Array) -> None:
        self.result.largest = max(self.result.largest, float(errors.max()))
        self._error += _sum_of_squares(errors)

    def _count(self, how: str, b: Rows, tokens: Array, heads: Array, bits: int, has_heads: bool) -> None:
        change = self._changes.setdefault(how, Change(how))
        change.rows, change.bits = change.rows + len(tokens), change.bits + bits
        change.layers[b.layer] = None
        if b.is_placed:
            before = len(change.tokens)
            change.tokens.update(
                tokens[slice(None) if self._listed < MAX_LISTED_TOKENS else [0, -1]].tolist()
            )
            self._listed += len(change.tokens) - before
            change.heads.update(heads.tolist() if has_heads else ())
            change.parts[b.field.part] = None


def _unequal(ours: Array, theirs: Array) -> Array:
    unequal: Array = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    return unequal


def _sum_of_squares(numbers: Array) -> float:
    flat = numbers.ravel()
    if not np.isfinite(total := float(flat @ flat)):
        flat = flat[np.isfinite(flat)].astype(np.float64)
        total = float(flat @ flat)
    return total


def _describe(rows: Rows) -> str:
    size, tokens = rows.field.row_bytes, rows.tokens_per_row
    return f"{size} bytes of {rows.field.kind.name}" + (f" for {tokens} tokens" if tokens > 1 else "")
