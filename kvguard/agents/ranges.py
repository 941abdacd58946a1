"""Works with ranges of rows, mostly tokens. `bounds` are start, stop, start, stop, ..., ascending."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvguard.events.record import Count

FINEST = 16
FINE_RANGES = 256
_RANGES_PER_DOUBLING = 16

Span = tuple[int, int]


class Run(NamedTuple):
    """A run is ranges of one size, end to end."""

    start: Count
    size: Count
    repeat: Count

    @property
    def stop(self) -> int:
        return self.start + self.size * self.repeat


def seal_runs(rows: int, finest: int = FINEST, fine_ranges: int = FINE_RANGES) -> tuple[Run, ...]:
    """Cuts a request into aligned ranges, finest at the end, where a receiver with a prefix starts."""
    stop = rows - rows % finest
    runs = (Run(stop, rows - stop, 1),) if stop < rows else tuple[Run, ...]()
    size, repeat = finest, fine_ranges
    while stop:
        start = max(0, stop - size * repeat) // (2 * size) * (2 * size)
        runs = Run(start, size, (stop - start) // size), *runs
        stop, size, repeat = start, 2 * size, _RANGES_PER_DOUBLING
    return runs


@lru_cache(maxsize=64)
def to_bounds(runs: tuple[Run, ...]) -> Sequence[int]:
    edges = [
        np.arange(start, start + size * repeat + 1, size).repeat(2)[1:-1] for start, size, repeat in runs
    ]
    return array("q", np.concatenate(edges, dtype=np.int64).tobytes() if edges else b"")


def to_runs(bounds: Sequence[int]) -> tuple[Run, ...]:
    runs: list[Run] = []
    for start, stop in to_spans(bounds):
        if runs and (runs[-1].stop, runs[-1].size) == (start, stop - start):
            runs[-1] = runs[-1]._replace(repeat=runs[-1].repeat + 1)
        else:
            runs.append(Run(start, stop - start, 1))
    return tuple(runs)


def to_spans(bounds: Sequence[int]) -> list[Span]:
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def find_range(bounds: Sequence[int], row: int) -> int | None:
    passed = bisect_right(bounds, row)
    return passed // 2 if passed % 2 else None


def pieces(ranges: Sequence[int], within: Sequence[int]) -> tuple["array[int]", list[int]]:
    """Returns what the two bounds share, and which of `ranges` each piece of it is from."""
    bounds, indices = array("q"), list[int]()
    for start, stop in to_spans(within):
        first, last = bisect_right(ranges, start) // 2, (bisect_left(ranges, stop) + 1) // 2
        if first < last:
            bounds.extend(ranges[2 * first : 2 * last])
            bounds[2 * (first - last)], bounds[-1] = max(ranges[2 * first], start), min(bounds[-1], stop)
            indices += range(first, last)
    return bounds, indices


def cut_at(bounds: Sequence[int], rows: Sequence[int]) -> "array[int]":
    """Cuts the first range at these rows, of which the first is its start."""
    return array("q", [bounds[0], *(edge for row in rows[1:] for edge in (row, row)), *bounds[1:]])


def ranges_at(bounds: Sequence[int], edges: NDArray[np.int64]) -> NDArray[np.intp] | None:
    """Returns the range that begins at each edge, if whole ranges fill the rows between the edges.

    For the last edge, that is the range after the one that ends there.
    """
    starts, stops = np.asarray(bounds, np.int64).reshape(-1, 2).T
    found = starts.searchsorted(edges)
    first, after = found[0], found[-1]
    if not (found[-2] < after and stops[after - 1] == edges[-1]):
        return None
    is_gapless = (starts[first + 1 : after] == stops[first : after - 1]).all()
    return found if is_gapless and (starts[found[:-1]] == edges[:-1]).all() else None


def gaps(bounds: Sequence[int], stop: int) -> list[int]:
    """Returns what `bounds` leave out of the rows before `stop`."""
    return [edge for gap in to_spans((0, *bounds, stop)) if gap[0] < gap[1] for edge in gap]


def count_rows(bounds: Sequence[int]) -> int:
    return sum(bounds[1::2]) - sum(bounds[::2])


def blocks_in(spans: Iterable[Span], table: Sequence[int], block_size: int) -> list[int]:
    """Returns each block that holds a row of a span, once and in the table's order."""
    places = {
        place for start, stop in set(spans) for place in range(start // block_size, -(-stop // block_size))
    }
    return list(dict.fromkeys(table[place] for place in sorted(places)))
