"""Lets a receiver compare the rest of a sealed range, when its own prefix ends inside that range.

A range's digest includes rows that such a receiver computed itself, and those need not be bit-identical. So
at each row where a prefix may end, a seal has a tag: a few bits of the digest from there to the range's end.
A changed row changes the tags of all rows before it in its range, and so a receiver compares several.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from kvguard.agents.ranges import Run
from kvguard.agents.seal import TAG_BITS, SuffixTags
from kvguard.pool import Digest

_BYTES_OF_A_HEAD, _BYTES_OF_A_SEAL = 32 << 10, 256 << 10  # for the tags of one step
_MAX_WIDE_ROWS = 1024  # Past this, tags at every row have at most 16 bits.
_CELLS_OF_A_JOB = 1 << 13  # A backend holds a job's sums several times over.


class TagPlan:
    """Cuts a seal's ranges into cells of `step` rows, and makes the digest and the tags of their sums."""

    def __init__(
        self, runs: Sequence[Run], bounds: Sequence[int], steps: Sequence[int], heads: float
    ) -> None:
        """`steps` ascend. `heads` is how many heads of this length the whole seal amounts to."""
        budget, self._tables = 8 * min(_BYTES_OF_A_HEAD, _BYTES_OF_A_SEAL / heads), list[tuple[range, int]]()
        for step in steps:
            if cut := [run for run in runs if run.size > step]:
                rows = range(-(-cut[0].start // step) * step, cut[-1].stop, step)
                widest = 16 if step == 1 and len(rows) > _MAX_WIDE_ROWS else 32
                fitting = [bits for bits in TAG_BITS if bits <= widest and 0 < bits * len(rows) <= budget]
                self._tables += [(rows, max(fitting))] if fitting else []
        self.bounds: list[Sequence[int]] = [bounds]  # of each job
        # For each job: the row at which each cell starts, and the cells at which each range starts and stops.
        self._cells: list[tuple[Any, Any, Any]] = []
        if self._tables:
            self._cut(np.frombuffer(array("q", bounds), np.int64), self._tables[0][0].step)

    def _cut(self, edges: Any, step: int) -> None:
        starts, stops = edges[::2], edges[1::2]
        counts = (stops - 1) // step - starts // step + 1
        jobs = (counts.cumsum() - counts) // _CELLS_OF_A_JOB  # of each range
        cuts = [0, *(np.flatnonzero(np.diff(jobs)) + 1 if jobs[-1] else ()), len(jobs)]
        self.bounds = []
        for first, last in pairwise(cuts):
            own, begins = counts[first:last], starts[first:last]
            firsts = (ends := own.cumsum()) - own
            cells = np.empty((ends[-1], 2), np.int64)
            cells[:, 0] = ((begins // step - firsts).repeat(own) + np.arange(ends[-1])) * step
            cells[:, 1] = cells[:, 0] + step
            cells[firsts, 0], cells[ends - 1, 1] = begins, stops[first:last]
            self.bounds.append(array("q", cells.tobytes()))
            self._cells.append((cells[:, 0], firsts, ends))

    def finish(self, digests: Sequence[Digest], num_heads: int) -> tuple[Digest, tuple[SuffixTags, ...]]:
        """Takes each job's digest, and returns the digest of the seal's own ranges and the tags."""
        if not self._tables:
            return digests[0], ()
        tags = [np.zeros((num_heads, len(rows)), _holder(bits)) for rows, bits in self._tables]
        by_range = []
        by_layer = np.frombuffer(digests[0].by_layer, np.uint64)
        for digest in digests[1:]:
            by_layer = by_layer + np.frombuffer(digest.by_layer, np.uint64)
        for (starts, firsts, ends), digest in zip(self._cells, digests, strict=True):
            sums = np.frombuffer(digest.by_range, np.uint64).reshape(num_heads, -1)
            # The sum from each cell to the job's end, less that from the next range on.
            to_end = np.zeros((num_heads, len(starts) + 1), np.uint64)
            to_end[:, -2::-1] = sums[:, ::-1].cumsum(1)
            suffixes = to_end[:, :-1] - to_end[:, ends.repeat(ends - firsts)]
            by_range.append(suffixes[:, firsts])
            mixed = _mix(suffixes)
            for (rows, bits), table in zip(self._tables, tags, strict=True):
                tagged = (starts % rows.step == 0) & (starts >= rows.start) & (starts < rows.stop)
                table[:, (starts[tagged] - rows.start) // rows.step] = mixed[:, tagged] >> np.uint64(
                    64 - bits
                )
        return Digest(np.concatenate(by_range, 1).tobytes(), by_layer.tobytes()), tuple(
            SuffixTags(
                start=rows.start, step=rows.step, count=len(rows), bits=bits, tags=_packed(table, bits)
            )
            for (rows, bits), table in zip(self._tables, tags, strict=True)
        )


def rows_to_compare(tables: Sequence[SuffixTags], start: int, stop: int) -> tuple[int, ...]:
    """Returns enough tagged rows from `start` on for 64 bits, or none if `start` itself has no tag."""
    rows = set[int]()
    for table in tables:
        later = table.rows[max(0, -((table.start - start) // table.step)) :]
        rows.update(row for row in later[: 4 if table.bits >= 16 else 64] if row < stop)
    return tuple(sorted(rows)) if start in rows else ()


def tags_match(tables: Sequence[SuffixTags], head: int, rows: Sequence[int], sums: Sequence[int]) -> bool:
    """`head` counts from the seal's first. Each sum runs from its row to the next, or to the range's end."""
    return all(
        _tag(table, head, row) == _mix(suffix) >> 64 - table.bits
        for row, suffix in _suffixes(rows, sums)
        for table in tables
        if row in table.rows
    )


def _suffixes(rows: Sequence[int], sums: Sequence[int]) -> Iterator[tuple[int, int]]:
    total = 0
    for row, own in zip(reversed(rows), reversed(sums), strict=True):
        yield row, (total := (total + own) % 2**64)


def _mix(x: Any) -> Any:
    """This is SplitMix64's finaliser, for an int or an array. A bare sum's top bits miss a small change."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & 2**64 - 1
    x = (x ^ x >> 27) * 0x94D049BB133111EB & 2**64 - 1
    return x ^ x >> 31


def _holder(bits: int) -> str:
    return ">u4" if bits > 16 else ">u2" if bits > 8 else "u1"


def _packed(table: Any, bits: int) -> bytes:
    each = table.view(np.uint8).reshape(*table.shape, -1)
    if bits < 8:
        return bytes(
            np.packbits(np.unpackbits(each << 8 - bits, -1, bits).reshape(len(table), -1), 1).tobytes()
        )
    return bytes(each[..., -bits // 8 :].tobytes())


def _tag(table: SuffixTags, head: int, row: int) -> int:
    first = 8 * head * table.head_bytes + table.rows.index(row) * table.bits
    stop = first + table.bits
    return int.from_bytes(table.tags[first // 8 : -(-stop // 8)], "big") >> -stop % 8 & (1 << table.bits) - 1
