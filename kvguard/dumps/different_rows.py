"""Sorts the rows that differ by the way in which they do. The first pattern that fits a row takes it."""

from collections.abc import Iterator

import numpy as np

from kvguard.dumps import patterns
from kvguard.dumps.pairs import Pair
from kvguard.dumps.rows import as_array
from kvguard.dumps.tensor import Array

ONLY_ROUNDING, NOT_FINITE = "only rounding", "NaN or Inf"


class DifferentRows:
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
            yield NOT_FINITE, self._take((np.isfinite(old) != np.isfinite(new)).any(-1)[self._left])
            old, new = patterns.finite(old), patterns.finite(new)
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
