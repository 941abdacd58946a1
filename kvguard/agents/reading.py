"""What a receiver reads to compare some layers with a seal, and what the digests then say."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvguard.agents.manifest import Group
from kvguard.agents.overlap import Overlap
from kvguard.agents.ranges import Span, gaps, pieces, size_of, spans_of
from kvguard.kernels import Job
from kvguard.pool import Digest, Report
from kvguard.pool.held import Held


class Comparison(NamedTuple):
    """One head of one seal against this pool."""

    head: int
    mask: int  # of the pool's layers
    compared: Sequence[int]  # bounds
    bad: list[Span]
    unproven: list[Span]  # they differ too, but in a sum with rows that need not be the same
    layer: int | None  # the first that differs, where that can be told


class Reading:
    """Shared by the seals that have the same layers and ranges, as those of one stage's ranks do."""

    def __init__(self, overlap: Overlap, group: Group, held: Held) -> None:
        usable = bisect_right(group.bounds, held.rows) // 2
        sealed = group.bounds[: 2 * usable]
        self._bounds, self._owners = pieces(sealed, held.bounds)
        # Rows outside the request's are read only to complete a sum, in a job apart that hides their NaN.
        outside, owners = pieces(sealed, gaps(held.bounds, held.rows))
        touched = set(self._owners if overlap.whole else owners * bool(self._owners)) if owners else set()
        kept = [
            (owner, span) for owner, span in zip(owners, spans_of(outside), strict=True) if owner in touched
        ]
        self._context = [owner for owner, _ in kept]
        self._entire = usable == group.num_ranges and len(kept) == len(owners)
        whole = size_of(self._bounds) == size_of(held.bounds)
        self.unsealed = () if whole else pieces(gaps(sealed, held.rows), held.bounds)[0]
        self.jobs = [
            Job(held.blocks, self._bounds, overlap.layers, True),
            Job(held.blocks, self.unsealed, overlap.layers, False),
            Job(held.blocks, [edge for _, span in kept for edge in span], overlap.layers, True),
        ]

    def take(self, reports: Iterator[Report]) -> list[Report]:
        """Takes one report for each job that has anything to read, and returns those that count."""
        sealed, unsealed, context = (next(reports) if job.bounds else None for job in self.jobs)
        self._digests = [report.digest for report in (sealed, context) if report and report.digest]
        return [report for report in (sealed, unsealed) if report]

    def compare(self, overlap: Overlap, group: Group, theirs: Digest, heads: range) -> Iterator[Comparison]:
        by_layer = self._entire and bool(theirs.by_layer)
        for head, mask in overlap.masks.items():
            if not self._digests or not (overlap.whole or by_layer):
                yield Comparison(head, mask, (), [], [], None)
                continue
            differing = set(self._owners)
            if overlap.whole:
                differing = self._differing(theirs, head - heads.start, head - group.heads.start, group)
            layers = (
                self._bad_layers(theirs, overlap, head, heads, group.heads)
                if differing and by_layer
                else None
            )
            if not differing or layers == []:
                yield Comparison(head, mask, self._bounds, [], [], None)
                continue
            soft = set(self._context) if overlap.whole or not self._context else differing
            spans = list(zip(self._owners, spans_of(self._bounds), strict=True))
            bad, unproven = (
                [span for owner, span in spans if owner in own]
                for own in (differing - soft, differing & soft)
            )
            yield Comparison(
                head, mask, self._bounds, bad, unproven, layers[0] if layers and not self._context else None
            )

    def _differing(self, theirs: Digest, row: int, their_row: int, group: Group) -> set[int]:
        """Which of the seal's ranges."""
        sent, first = _row(theirs.by_range, their_row, group.num_ranges), self._owners[0]
        own = _row(self._digests[0].by_range, row, len(self._owners))
        if not self._context and own == sent[first : self._owners[-1] + 1]:
            return set()
        sums = dict.fromkeys(self._owners, 0)
        for owners, digest in zip((self._owners, self._context), self._digests, strict=False):
            for owner, part in zip(owners, _row(digest.by_range, row, len(owners)), strict=True):
                sums[owner] += part
        return {owner for owner, total in sums.items() if total % 2**64 != sent[owner]}

    def _bad_layers(
        self, theirs: Digest, overlap: Overlap, head: int, heads: range, their_heads: range
    ) -> list[int]:
        def column(digest: Digest, heads: range) -> Sequence[int]:
            return memoryview(digest.by_layer).cast("Q")[head - heads.start :: len(heads)]

        parts, sent = [column(digest, heads) for digest in self._digests], column(theirs, their_heads)
        return sorted(
            layer
            for layer, place, *sums in zip(overlap.layers, overlap.places, *parts, strict=True)
            if overlap.masks[head] >> layer & 1 and sum(sums) % 2**64 != sent[place]
        )


def _row(table: bytes, row: int, width: int) -> "array[int]":
    return array("Q", table[8 * row * width : 8 * (row + 1) * width])
