"""Compares two dumps row by row: where they first differ, how much, and in which ways."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from kvguard.dumps import patterns
from kvguard.dumps.dump import Dump
from kvguard.dumps.marks import DIFFERS, NON_FINITE, LayerMap
from kvguard.dumps.pairs import Pair, match_rows
from kvguard.dumps.rows import Array, Rows, as_array

ONLY_ROUNDING = "only rounding"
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
            result.notes.append(f"A is {a.field.kind.name} and B is {b.field.kind.name}: values are compared")
        if a.is_placed and not is_partial:
            sizes = {"tokens": (len(a), len(b)), "heads": (len(pair.heads_of(a)), len(pair.heads_of(b)))}
            for what, (ours, theirs) in sizes.items():
                result.unlike += [f"A has {ours:,} {what}, and B has {theirs:,}"] if ours != theirs else []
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
        result.rows += old.shape[0] * old.shape[1]
        differs, numbers = old_bits != new_bits, None
        if pair.kind.name in patterns.ROUNDING and (pair.is_cast or a.field.kind == b.field.kind):
            numbers = patterns.to_numbers(old, a.field.kind), patterns.to_numbers(new, b.field.kind)
            if pair.is_cast:
                differs = (numbers[0] != numbers[1]) & ~(np.isnan(numbers[0]) & np.isnan(numbers[1]))
            self._length += _sum_of_squares(numbers[0]) if a.is_placed else 0
        row, column = np.nonzero(differs.any(-1))
        if not len(row):
            return
        if numbers:
            numbers = numbers[0][row, column], numbers[1][row, column]
            errors = np.nan_to_num(abs(numbers[0] - numbers[1]), nan=0, posinf=0) if a.is_placed else row * 0
            result.largest = max(result.largest, float(errors.max()))
            self._error += _sum_of_squares(errors)
        rows_a, rows_b, heads = as_array(in_a)[row], as_array(in_b)[row], column + pair.heads.start
        rows = _DifferentRows(pair, rows_a, heads, old_bits[row, column], new_bits[row, column], numbers)
        # Where most rows differ, the two were computed apart, and earlier layers' errors have added up.
        is_noisy = not self._as_bytes and 2 * np.count_nonzero(rows.bits) > old.shape[0] * old.shape[1]
        for how, some in rows.classify(self._as_bytes, is_noisy, self._factors):
            if not len(some):
                continue
            self._count(how, b, rows.tokens[some], heads[some], int(rows.bits[some].sum()))
            if how != ONLY_ROUNDING:
                result.map.add(b, rows_b[some], NON_FINITE if how == "NaN or Inf" else DIFFERS)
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
                    head if b.is_placed else None,
                    (pair.index(a, rows_a[at], head, element), pair.index(b, rows_b[at], head, element)),
                    (f"{own[0][at, element]:.7g}", f"{own[1][at, element]:.7g}"),
                )

    def _count(self, how: str, b: Rows, tokens: Array, heads: Array, bits: int) -> None:
        change = self._changes.setdefault(how, Change(how))
        change.rows, change.bits = change.rows + len(tokens), change.bits + bits
        change.layers[b.layer] = None
        if b.is_placed:
            before = len(change.tokens)
            change.tokens.update(
                tokens[slice(None) if self._listed < MAX_LISTED_TOKENS else [0, -1]].tolist()
            )
            self._listed += len(change.tokens) - before
            change.heads.update(heads.tolist())
            change.parts[b.field.part] = None


class _DifferentRows:
    """These are the rows of one window that differ. `numbers` are both sides' values, if they have any."""

    def __init__(
        self,
        pair: Pair,
        rows: Array,
        heads: Array,
        old: Array,
        new: Array,
        numbers: tuple[Array, Array] | None,
    ) -> None:
        self._pair, self._rows, self._heads, self._numbers = pair, rows, heads, numbers
        self.old, self.new, self.tokens = old, new, pair.a.tokens(rows)
        self.bits = patterns.flipped_bits(old, new)
        self._left = np.arange(len(rows))

    def classify(self, as_bytes: bool, is_noisy: bool, factors: list[float]) -> Iterator[tuple[str, Array]]:
        """Yields each way in which some rows differ, and which. A copy is never excused as rounding."""
        pair, row_bytes = self._pair, self.new[0].nbytes
        rounding = patterns.ROUNDING.get(pair.kind.name, 0)
        noise = min(patterns.NOISE * rounding, patterns.MAX_NOISE)
        if not pair.a.field.kind.scanned and not pair.a.is_placed:
            yield "other integers", self._left
            return
        yield "zeroed", self._take(np.asarray(~self.new.any(-1) & self.old.any(-1)))
        is_near = np.zeros(len(self.bits), bool)
        if self._numbers and not as_bytes:
            old, new = self._numbers
            yield "NaN or Inf", self._take((np.isfinite(old) != np.isfinite(new)).any(-1)[self._left])
            old, new = (np.nan_to_num(own, nan=0, posinf=0, neginf=0) for own in (old, new))
            # One flipped bit that halves a small value leaves its row as near as rounding would.
            is_flip = (self.bits == 1) & (abs(old - new) > 0.4 * abs(old)).any(-1) & (not pair.is_cast)
            yield ONLY_ROUNDING, self._take((patterns.is_within(old, new, rounding) & ~is_flip)[self._left])
            yield "out of range for its format", self._take(self.bits[self._left] == 0)
            if is_noisy:
                is_near = patterns.is_within(old, new, noise) & ~is_flip
        if len(self._left) and row_bytes >= patterns.MIN_UNIQUE_BYTES and pair.a.is_placed:
            yield from self._take_each(self._moves())
        if self._numbers:
            old, new = (own[self._left] for own in self._numbers)
            is_single = patterns.are_few(self.bits[self._left], row_bytes) & (self._changed_elements() == 1)
            found = patterns.find_factors(np.where(is_single[:, None], np.nan, old), new, rounding, factors)
            least = noise / 2 if is_noisy else rounding
            scaled = ((f"scaled by {own:.3g}", some) for own, some in found if abs(own - 1) > least)
            yield from self._take_each(scaled)
        yield ONLY_ROUNDING, self._take(is_near[self._left])
        yield "bits flipped", self._take(patterns.are_few(self.bits[self._left], row_bytes))
        yield "other bytes", self._left

    def _changed_elements(self) -> Array:
        counts: Array = (self.old[self._left] != self.new[self._left]).sum(-1)
        return counts

    def _moves(self) -> Iterator[tuple[str, Array]]:
        pair, a, left = self._pair, self._pair.a, self._left
        near = range(max(0, self._rows[0] - a.window), min(len(a), self._rows[-1] + 1 + a.window))
        origins = patterns.row_hashes(pair.bits(a, pair.read(a, near, all_heads=True)))
        hashes, heads = patterns.row_hashes(self.new[left, None])[:, 0], self._heads - pair.heads_of(a).start
        for move, some in patterns.find_moves(
            hashes, self.tokens[left], heads[left], origins, a.tokens(as_array(near))
        ):
            tokens, by_heads = move or (0, 0)
            words = [f"shifted by {tokens:+} tokens"] if tokens else []
            words += [f"another head's: that of head {by_heads:+}"] if by_heads else []
            yield " and ".join(words) or "moved from other tokens or heads", some

    def _take(self, mask: Array) -> Array:
        taken, self._left = self._left[mask], self._left[~mask]
        return taken

    def _take_each(self, found: Iterator[tuple[str, Array]]) -> list[tuple[str, Array]]:
        taken = [(how, self._left[some]) for how, some in found]
        for _, some in taken:
            self._left = np.setdiff1d(self._left, some, assume_unique=True)
        return taken


def _sum_of_squares(numbers: Array) -> float:
    flat = numbers.ravel()
    if not np.isfinite(total := float(flat @ flat)):
        flat = flat[np.isfinite(flat)].astype(np.float64)
        total = float(flat @ flat)
    return total


def _describe(rows: Rows) -> str:
    size, tokens = rows.field.row_bytes, rows.tokens_per_row
    return f"{size} bytes of {rows.field.kind.name}" + (f" for {tokens} tokens" if tokens > 1 else "")
