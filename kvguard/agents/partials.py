"""Lets a pipeline stage use a seal whose range digests also sum over other stages' layers."""

from collections.abc import Sequence
from itertools import accumulate

from kvguard.agents.ranges import Span, to_spans
from kvguard.agents.seal import Seal, SealedGroup
from kvguard.agents.shards import Overlap


def other_stages_sums(
    group: SealedGroup, overlap: Overlap, partials: Sequence[Seal], start: int, spans: Sequence[Span]
) -> dict[int, list[int]] | None:
    """Returns for each head what the seal's other layers add to each span, as the other stages received them.

    The partial seals must make up all those layers. One with a longer prefix of its own proves nothing.
    """
    rest = set(group.layers) - {group.layers[place] for place in overlap.places}
    if overlap.incomparable or not overlap.even or not spans:
        return None
    parts = [
        (part, memoryview(digest.by_range).cast("Q"), columns)
        for seal in partials
        for part, digest in zip(seal._manifest.groups, seal._digests, strict=True)
        if part.group == group.group and rest.issuperset(part.layers) and (part.start or 0) <= start
        if (columns := _columns(part.bounds, spans))
    ]
    by_head = {}
    for head in overlap.masks:
        sums, missing = [0] * len(spans), set(rest)
        for part, table, columns in parts:
            if head in part.heads and missing.issuperset(part.layers):
                missing -= set(part.layers)
                row = table[(head - part.heads.start) * part.num_ranges :]
                sums = [total + sum(row[own]) for total, own in zip(sums, columns, strict=True)]
        if missing:
            return None
        by_head[head] = sums
    return by_head


def _columns(bounds: Sequence[int], spans: Sequence[Span]) -> list[slice] | None:
    """Returns the ranges that make up each span, or None unless they do so exactly."""
    ranges = to_spans(bounds)
    firsts = {start: index for index, (start, _) in enumerate(ranges)}
    ends = {stop: index for index, (_, stop) in enumerate(ranges, 1)}
    rows = [0, *accumulate(stop - start for start, stop in ranges)]
    if all(a in firsts and b in ends and rows[ends[b]] - rows[firsts[a]] == b - a for a, b in spans):
        return [slice(firsts[start], ends[stop]) for start, stop in spans]
    return None
