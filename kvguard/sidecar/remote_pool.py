"""Cuts a worker's batch into pieces that fit a reader's staging, and adds the pieces' results up."""

from array import array
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvguard.agents.ranges import pieces
from kvguard.kernels import Backend, Hit, Job
from kvguard.kernels.backend import MAX_FINDINGS
from kvguard.layout import Layout
from kvguard.layout.staging import StagingPlanner
from kvguard.sidecar.notices import PackedJob, PoolSpec, Scanned
from kvguard.transport.peer import Memory

Numbers = NDArray[np.int64]
_MAX_RUNS = 1 << 13  # of one piece, unless a single block has more


class RemotePool:
    """Says where a worker's blocks lie, and where they go in staging."""

    def __init__(self, layout: Layout, spec: PoolSpec, piece_bytes: int) -> None:
        planner = StagingPlanner(layout)
        self.layout = layout
        self.block_bytes = planner.block_bytes
        most = min(piece_bytes // planner.block_bytes, _MAX_RUNS // len(planner.plan(1).runs))
        self.piece_blocks = max(1, min(most, layout.num_blocks))
        self.staged, self._runs, self.staging_bytes = planner.plan(self.piece_blocks)
        self._spec = spec
        lengths = np.array([run.length for run in self._runs])
        self._columns = np.array(
            [
                [spec.buffers[run.buffer][0] + run.source for run in self._runs],
                [run.block_stride for run in self._runs],
                lengths.cumsum() - lengths,  # in a copy
                [run.target for run in self._runs],
                lengths,
            ]
        )[:, :, None]
        self._is_dense = all(run.block_stride == run.length for run in self._runs)
        self._columns_of = lru_cache(maxsize=64)(self._find_columns)

    def bytes_of(self, layers: tuple[int, ...]) -> int:
        return int(self._columns_of(layers)[-1].sum())

    def descriptors(
        self, blocks: Numbers, layers: tuple[int, ...], copy: int | None, staging: int
    ) -> tuple[tuple[Numbers, Memory], Numbers]:
        """Returns the runs to read and where they go, as rows of an address, a length and a device."""
        addresses, strides, in_copy, targets, lengths = self._columns_of(layers)
        firsts = np.arange(len(blocks))
        if self._is_dense:  # blocks that follow each other are one run
            firsts = np.flatnonzero(np.diff(blocks, prepend=-2) != 1)
        into = np.zeros((len(lengths), len(firsts), 3), np.int64)
        into[..., 1] = lengths * np.diff(firsts, append=len(blocks))
        source = into.copy()
        into[..., 0] = staging + targets + lengths * firsts
        if copy:
            source[..., 0] = copy + in_copy
        else:
            source[..., 0] = addresses + strides * blocks[firsts]
            source[..., 2] = self._spec.device
        return (source.reshape(-1, 3), "DRAM" if copy else self._spec.memory), into.reshape(-1, 3)

    def _find_columns(self, layers: tuple[int, ...]) -> Numbers:
        wanted = set(layers)
        return self._columns[:, [not run.layers.isdisjoint(wanted) for run in self._runs]]


class Piece(NamedTuple):
    """These places of a job's block table are read at once. A copied block is a piece of its own."""

    job: "RemoteJob"
    start: int
    stop: int
    copy: int | None = None

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.job.block_bytes


class RemoteJob:
    """Raises ValueError for a job that does not fit its pool."""

    def __init__(self, pool: RemotePool, packed: PackedJob, copies: Mapping[int, int]) -> None:
        self.pool = pool
        self.layers = packed.layers
        self.blocks = np.frombuffer(packed.blocks, np.int64)
        self.block_bytes = pool.bytes_of(packed.layers)
        self._packed = packed
        self._copies = copies
        self._bounds = array("q", packed.bounds)
        self._positions = np.frombuffer(packed.positions, np.int64)
        size, heads = pool.layout.block_size, len(pool.layout.heads)
        edges = np.frombuffer(packed.bounds, np.int64)
        if len(edges) % 2 or (np.diff(edges, prepend=0, append=size * len(self.blocks)) < 0).any():
            raise ValueError("its token ranges do not fit its blocks")
        if ((self.blocks < 0) | (self.blocks >= pool.layout.num_blocks)).any():
            raise ValueError("it names a block that the pool lacks")
        if not (self.layers and all(0 <= layer < len(pool.layout.layers) for layer in self.layers)):
            raise ValueError("it names a layer that the pool lacks")
        starts, stops = edges[::2] // size, -(-edges[1::2] // size)
        is_gap = starts[1:] > stops[:-1]
        firsts, lasts = [*starts[:1], *starts[1:][is_gap]], [*stops[:-1][is_gap], *stops[-1:]]
        self._spans = [(int(start), int(stop)) for start, stop in zip(firsts, lasts, strict=True)]
        self.size = sum(stop - start for start, stop in self._spans) * self.block_bytes
        self._by_range = np.zeros((heads, len(starts) if packed.digest else 0), np.uint64)
        self._by_layer = np.zeros(len(self.layers) * heads if packed.digest else 0, np.uint64)
        self._suspects = set[int]()
        self._hits: list[Hit] = []

    def pieces(self) -> Iterator[Piece]:
        copied = np.flatnonzero(np.isin(self.blocks, list(self._copies))).tolist() if self._copies else []
        for start, end in self._spans:
            for stop in (*(place for place in copied if start <= place < end), end):
                for first in range(start, stop, self.pool.piece_blocks):
                    yield Piece(self, first, min(first + self.pool.piece_blocks, stop))
                if stop < end:
                    yield Piece(self, stop, stop + 1, self._copies[self.blocks[stop]])
                start = stop + 1

    def scan(self, piece: Piece, staged: Backend) -> tuple[int, Scanned]:
        """Runs both passes on a piece that is in staging. Also returns the first range that it has."""
        _, start, stop, _ = piece
        size = self.pool.layout.block_size
        bounds, indices = pieces(self._bounds, (start * size, stop * size))
        positions = self._positions[start:stop].tolist() or range(start, stop)
        shifted = (np.frombuffer(bounds, np.int64) - start * size).tolist()
        job = Job(range(stop - start), shifted, self.layers, self._packed.digest, positions=positions)
        (first,) = staged.start([job], False)()
        found = (
            staged.locate(job._replace(layers=first.suspects))
            if first.suspects and self._packed.locate
            else ()
        )
        hits = [hit._replace(place=hit.place + start, token=hit.token + start * size) for hit in found]
        return indices[0], Scanned(list(first.suspects), first.by_range, first.by_layer, hits)

    def add(self, first_range: int, scanned: Scanned) -> None:
        """One thread at a time calls it. Past the first findings, one stands for each bad block."""
        self._suspects.update(scanned.suspects)
        is_full = len(self._hits) >= MAX_FINDINGS
        self._hits += {hit.place: hit for hit in reversed(scanned.hits)}.values() if is_full else scanned.hits
        if self._packed.digest:
            ranges = np.frombuffer(scanned.by_range, np.uint64).reshape(len(self._by_range), -1)
            self._by_range[:, first_range : first_range + ranges.shape[1]] += ranges
            self._by_layer += np.frombuffer(scanned.by_layer, np.uint64)

    def result(self) -> Scanned:
        return Scanned(sorted(self._suspects), self._by_range.tobytes(), self._by_layer.tobytes(), self._hits)
