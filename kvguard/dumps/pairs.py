"""Matches the rows of two dumps, which may differ in names, layout, number format and length."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvguard.dumps.patterns import ROUNDING, rounded_to, to_numbers
from kvguard.dumps.rows import Rows
from kvguard.dumps.tensor import Array
from kvguard.layout import Kind

MAX_PARTS = 200_000  # of all layers and sequences, in one dump


class _Key(NamedTuple):
    group: int
    sequence: str
    layer: str
    part: str


class Pair:
    """One part of one layer, in both dumps. With `as_bytes`, the two are copies, and must have equal bits."""

    def __init__(self, a: Rows, b: Rows, as_bytes: bool) -> None:
        self.a, self.b, kinds = a, b, (a.field.kind, b.field.kind)
        is_unlike = kinds[0] != kinds[1] or a.scale != b.scale
        self.is_cast = is_unlike and not as_bytes and all(each.name in ROUNDING for each in kinds)
        self._coarser = max(a, b, key=lambda own: ROUNDING[own.field.kind.name]) if self.is_cast else a
        self.kind: Kind = self._coarser.field.kind
        # One side may have all its heads in one row, as LMCache has.
        (heads_a, size_a), (heads_b, size_b) = ((own.field.heads, self._size(own)) for own in (a, b))
        self._split = max(len(heads_a), len(heads_b)) if min(len(heads_a), len(heads_b)) == 1 else 0
        if self._split and len(heads_a) * size_a == len(heads_b) * size_b and not as_bytes:
            self.heads, self.is_comparable = range(self._split), True
        else:
            self._split, self.is_comparable = 0, size_a == size_b and a.tokens_per_row == b.tokens_per_row
            self.heads = range(max(heads_a.start, heads_b.start), min(heads_a.stop, heads_b.stop))
        if not a.is_placed:
            self.is_comparable &= a.tensor.shape == b.tensor.shape
        self.common: tuple[range | Array, range | Array] = (range(min(len(a), len(b))),) * 2
        if a.places is not None or b.places is not None:
            ours, theirs = (np.arange(len(own)) if own.places is None else own.places for own in (a, b))
            _, in_a, in_b = np.intersect1d(ours, theirs, return_indices=True)
            self.common = in_a, in_b

    def heads_of(self, side: Rows) -> range:
        return self.heads if self._split else side.field.heads

    def read(self, side: Rows, rows: range | Array, all_heads: bool = False) -> Array:
        values, first = side.read(rows), side.field.head_offset
        if self._split:
            return values.reshape(len(rows), self._split, -1)
        return values if all_heads else values[:, self.heads.start - first : self.heads.stop - first]

    def bits(self, side: Rows, values: Array) -> Array:
        """Returns the values in the one format in which both sides are compared."""
        own, values = side.field.kind, np.ascontiguousarray(values)
        if self.is_cast and side is not self._coarser:
            return rounded_to(self.numbers(side, values) / self._coarser.scale, self.kind)
        return values if own == self.kind else values.view(f"<u{self.kind.width}")

    def numbers(self, side: Rows, values: Array) -> Array:
        numbers = to_numbers(values, side.field.kind)
        return numbers if side.scale == 1 else numbers * side.scale

    def index(self, side: Rows, row: int, head: int, element: int) -> list[int] | None:
        if self._split:
            size = side.field.count("element")
            head, element = divmod(head * (size * len(side.field.heads) // self._split) + element, size)
        return side.index(row, head - side.field.head_offset, element)

    def _size(self, side: Rows) -> int:
        return side.field.count("element") if self.is_cast else side.field.row_bytes


@dataclass
class Matches:
    pairs: list[tuple[Rows, Rows]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    only_in: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))


def match_rows(every_a: Iterable[Rows], every_b: Iterable[Rows], are_evidence: bool) -> Matches:
    """Where the two share no name of a layer, or of a sequence, and have equally many, the order decides."""
    a, b, matches = _by_key(every_a, are_evidence), _by_key(every_b, are_evidence), Matches()
    for what in () if are_evidence else ("sequence", "layer"):
        ours, theirs = ([*{getattr(key, what): 0 for key in own if own[key].is_placed}] for own in (a, b))
        if ours and len(ours) == len(theirs) and set(ours).isdisjoint(theirs):
            renamed = dict(zip(theirs, ours, strict=True))
            b = {
                key._replace(**{what: renamed.get(name := getattr(key, what), name)}): own
                for key, own in b.items()
            }
            if len(ours) > 1:
                matches.notes.append(f"{what}s are matched in order, from {ours[0]!r} with {theirs[0]!r}")
    in_a, in_b = ([key for key in own if own[key].tensor.role != "setting"] for own in (a, b))
    if len(in_a) == len(in_b) == 1 and not are_evidence:  # whatever their files are named
        b[in_a[0]] = b.pop(in_b[0])
    matches.pairs = [(own, b[key]) for key, own in a.items() if key in b]
    for names, side, other in zip(matches.only_in, (a, b), (b, a), strict=True):
        names += (
            _name(rows) for key, rows in side.items() if key not in other and rows.tensor.role != "setting"
        )
    return matches


def _by_key(every: Iterable[Rows], with_groups: bool) -> dict[_Key, Rows]:
    found: dict[_Key, Rows] = {}
    for own in every:
        if own.tensor.views:  # no tensor of either dump has those values
            continue
        key = _Key(own.group if with_groups else 0, own.sequence, own.layer, own.field.part)
        if found.setdefault(key, own) is not own:
            raise ValueError(f"a dump has {_name(own)!r} twice: choose among its tensors with --layers")
        if len(found) > MAX_PARTS:
            raise ValueError(f"a dump has over {MAX_PARTS:,} parts of layers: compare fewer files at a time")
    return found


def _name(rows: Rows) -> str:
    return " ".join(filter(None, [rows.sequence, rows.layer, rows.field.part if rows.is_placed else ""]))
