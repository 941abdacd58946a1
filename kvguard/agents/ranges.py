"""Ranges of rows, which are mostly tokens. As `bounds` they are start, stop, start, stop, ..., ascending."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from kvguard.events.record import Count

_FINEST = 16
_FINE_RANGES = 256
_RANGES_PER_DOUBLING = 16

Span = tuple[int, int]


class Run(NamedTuple):
    """Ranges of one size, end to end."""

    start: Count
    size: Count
    repeat: Count

    @property
    def stop(self) -> int:
        return self.start + self.size * self.repeat


def runs_for(rows: int, finest: int = _FINEST) -> tuple[Run, ...]:
    """Finest at the end, where a receiver that holds a prefix starts. Each range is aligned to its size."""
    stop = rows - rows % finest
    runs = [Run(stop, rows - stop, 1)] if stop < rows else []
    size, repeat = finest, _FINE_RANGES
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


def runs_of(bounds: Sequence[int]) -> tuple[Run, ...]:
    runs: list[Run] = []
    for start, stop in spans_of(bounds):
        if runs and (runs[-1].stop, runs[-1].size) == (start, stop - start):
            runs[-1] = runs[-1]._replace(repeat=runs[-1].repeat + 1)
        else:
            runs.append(Run(start, stop - start, 1))
    return tuple(runs)


def spans_of(bounds: Sequence[int]) -> list[Span]:
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def range_of(bounds: Sequence[int], row: int) -> int | None:
    passed = bisect_right(bounds, row)
    return passed // 2 if passed % 2 else None


def pieces(ranges: Sequence[int], within: Sequence[int]) -> tuple["array[int]", list[int]]:
    """What the two bounds share, and which of `ranges` each piece of it is from."""
    bounds, owners = array("q"), list[int]()
    for start, stop in spans_of(within):
        first, last = bisect_right(ranges, start) // 2, (bisect_left(ranges, stop) + 1) // 2
        if first < last:
            bounds.extend(ranges[2 * first : 2 * last])
            bounds[2 * (first - last)], bounds[-1] = max(ranges[2 * first], start), min(bounds[-1], stop)
            owners += range(first, last)
    return bounds, owners


def gaps(bounds: Sequence[int], stop: int) -> list[int]:
    """What `bounds` leave out of the rows before `stop`."""
    return [edge for gap in spans_of((0, *bounds, stop)) if gap[0] < gap[1] for edge in gap]


def size_of(bounds: Sequence[int]) -> int:
    return sum(bounds[1::2]) - sum(bounds[::2])


def blocks_of(spans: Iterable[Span], table: Sequence[int], block_size: int) -> list[int]:
    """Each block that holds a row of a span, once, in the table's order."""
    places = {
        place for start, stop in set(spans) for place in range(start // block_size, -(-stop // block_size))
    }
    return list(dict.fromkeys(table[place] for place in sorted(places)))
