"""What a receiver reads to compare some layers with a seal, and what the digests then say."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from kvguard.agents.manifest import Group
from kvguard.agents.overlap import Overlap
from kvguard.agents.ranges import gaps
from kvguard.kernels import Job
from kvguard.pool import Digest, Report

Span = tuple[int, int]


class Comparison(NamedTuple):
    """One head of one seal against this pool."""

    head: int
    mask: int  # of the pool's layers
    bad: list[Span]
    matched_from: int  # the sealed ranges from this token to the next were compared, and match unless `bad`
    matched_to: int
    shortfall: str | None  # why some tokens have no answer
    layer: int | None  # the first that differs, where that can be told


class Reading:
    """Shared by the seals that have the same layers and ranges, as those of one stage's ranks do."""

    def __init__(self, overlap: Overlap, group: Group, blocks: Sequence[int], start: int, stop: int) -> None:
        sealed = group.bounds
        self._start = start
        self._first, self._last = bisect_right(sealed[1::2], start), bisect_right(sealed[1::2], stop)
        self._bounds = bounds = list(sealed[2 * self._first : 2 * self._last])
        # Tokens before `start` are read only to complete a sum, and in a job apart, to leave their NaN out.
        before = list(sealed[2 * self._first * overlap.whole : 2 * bisect_left(sealed[::2], start)])
        if bounds and before:
            bounds[0], before[-1] = max(bounds[0], start), min(before[-1], start)
        unsealed = gaps(bounds, start, stop)
        self._to_the_end = self._last == group.num_ranges
        self._shortfall = "tokens_not_sealed" if unsealed or not self._to_the_end else None
        self.jobs = [
            Job(blocks, bounds, overlap.layers, True),
            Job(blocks, unsealed, overlap.layers, False),
            Job(blocks, before if bounds else (), overlap.layers, True),
        ]

    def take(self, reports: Iterator[Report]) -> list[Report]:
        """Takes one report for each job that has anything to read, and returns those that count."""
        sealed, unsealed, before = (next(reports) if job.bounds else None for job in self.jobs)
        self._own, self._before = (report.digest if report else None for report in (sealed, before))
        return [report for report in (sealed, unsealed) if report]

    def compare(self, overlap: Overlap, group: Group, theirs: Digest, heads: range) -> Iterator[Comparison]:
        for head, mask in overlap.masks.items():
            says = Comparison(head, mask, [], 0, 0, self._shortfall, None)
            if (own := self._own) is None or not (overlap.whole or self._to_the_end):
                yield says
                continue
            start, stop = self._start, self._bounds[-1]
            bad_layers = partial(self._bad_layers, own, theirs, overlap, head, heads, group.heads)
            if overlap.whole:
                bad = self._bad_ranges(own, theirs, head - heads.start, head - group.heads.start, group)
            else:
                bad = [(start, stop)] if bad_layers() else []
            if bad and self._before and bad[0][0] <= max(start, self._bounds[0]):
                start, says = bad.pop(0)[1], says._replace(shortfall="prefix_differs")
            if bad and self._to_the_end and self._first == 0 and not self._before:
                says = says._replace(layer=next(iter(bad_layers()), None))
            yield says._replace(bad=bad, matched_from=start, matched_to=stop)

    def _bad_ranges(self, own: Digest, theirs: Digest, row: int, their_row: int, group: Group) -> list[Span]:
        count, at = self._last - self._first, their_row * group.num_ranges + self._first
        ours, sent = _sums(own.by_range, row * count, count), _sums(theirs.by_range, at, count)
        if self._before:
            ours[0] = (ours[0] + _sums(self._before.by_range, row, 1)[0]) % 2**64
        if ours == sent:
            return []
        return [(self._bounds[2 * i], self._bounds[2 * i + 1]) for i in range(count) if ours[i] != sent[i]]

    def _bad_layers(
        self, own: Digest, theirs: Digest, overlap: Overlap, head: int, heads: range, their_heads: range
    ) -> list[int]:
        def column(digest: Digest, heads: range) -> Sequence[int]:
            return memoryview(digest.by_layer).cast("Q")[head - heads.start :: len(heads)]

        parts = [column(digest, heads) for digest in (own, self._before) if digest]
        sent = column(theirs, their_heads)
        return sorted(
            layer
            for layer, place, *sums in zip(overlap.layers, overlap.places, *parts, strict=True)
            if overlap.masks[head] >> layer & 1 and sum(sums) % 2**64 != sent[place]
        )


def _sums(table: bytes, first: int, count: int) -> "array[int]":
    return array("Q", table[8 * first : 8 * (first + count)])
