"""Token ranges. As `bounds` they are start, stop, start, stop, ..., ascending."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from kvguard.events.record import Count

_FINEST = 16
_FINE_RANGES = 256
_RANGES_PER_DOUBLING = 16


class Run(NamedTuple):
    """Ranges of one size, end to end."""

    start: Count
    size: Count
    repeat: Count

    @property
    def stop(self) -> int:
        return self.start + self.size * self.repeat


def runs_for(num_tokens: int) -> tuple[Run, ...]:
    """Finest at the end, where a receiver that holds a prefix starts. Each range is aligned to its size."""
    stop = num_tokens - num_tokens % _FINEST
    runs = [Run(stop, num_tokens - stop, 1)] if stop < num_tokens else []
    size, repeat = _FINEST, _FINE_RANGES
    while stop:
        start = max(0, stop - size * repeat) // (2 * size) * (2 * size)
        runs.append(Run(start, size, (stop - start) // size))
        stop, size, repeat = start, 2 * size, _RANGES_PER_DOUBLING
    return tuple(reversed(runs))


@lru_cache(maxsize=64)
def bounds_of(runs: tuple[Run, ...]) -> Sequence[int]:
    bounds = array("q")
    for run in runs:
        edges = [0] * (2 * run.repeat)
        edges[::2] = range(run.start, run.stop, run.size)
        edges[1::2] = range(run.start + run.size, run.stop + 1, run.size)
        bounds.fromlist(edges)
    return bounds


def range_of(bounds: Sequence[int], token: int) -> int | None:
    passed = bisect_right(bounds, token)
    return passed // 2 if passed % 2 else None


def gaps(bounds: Sequence[int], start: int, stop: int) -> tuple[int, ...]:
    """What `bounds`, which lie within start and stop, leave out."""
    if sum(bounds[1::2]) - sum(bounds[::2]) == stop - start:
        return ()
    edges = (start, *bounds, stop)
    return tuple(edge for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1] for edge in gap)


def blocks_of(spans: Iterable[tuple[int, int]], table: Sequence[int], block_size: int) -> list[int]:
    """Each block that holds a token of a span, once, in the table's order."""
    places = {
        place for start, stop in set(spans) for place in range(start // block_size, -(-stop // block_size))
    }
    return list(dict.fromkeys(table[place] for place in sorted(places)))
