"""Encodes jobs as a launch's table, and decodes the launch's results."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import compress

import torch

from kvguard.kernels.backend import FirstPass, Hit, Job, Located
from kvguard.kernels.gpu import abi
from kvguard.kernels.gpu.kernel_set import PASS_ONE, PASS_TWO, SCRUB, ZERO, Kernel, kernels_for
from kvguard.kernels.gpu.pool_table import build_pool_table
from kvguard.kernels.gpu.queue import SCRATCH_WORDS, LaunchQueue, PinnedBuffer, get_queue
from kvguard.layout import Layout

_TILE, _JOB_WORDS, _MAX_LOCATION = abi.TILE.value, abi.JOB_WORDS.value, abi.MAX_LOCATION.value
_MAX_PROGRAMS = 2**31 - 1


class TritonBackend:
    name = "triton"

    def __init__(self, layout: Layout, buffers: Sequence[torch.UntypedStorage], all_shapes: bool) -> None:
        self._layout, self._buffers, self._heads = layout, buffers, len(layout.heads)
        self._queue, self._scrubs = (get_queue(buffers[0].device, use) for use in ("checks", "scrubs"))
        words, self._units = build_pool_table(layout, buffers, all_shapes)
        self._pass_one, self._scrub = PASS_ONE[all_shapes], SCRUB[all_shapes]
        with self._queue.stream.launch_scope(from_engine=True):
            self._table = torch.frombuffer(words, dtype=torch.int64).to(buffers[0].device)
        for queue in (self._queue, self._scrubs):
            queue.stream.load(kernels_for(all_shapes))
        self._pool = (self._table.data_ptr(), self._units, layout.block_size)

    def start(self, jobs: Sequence[Job], background: bool) -> Callable[[], list[FirstPass]]:
        places, size = [], 0
        for job in jobs:
            by_range = size + len(job.layers)
            by_layer = by_range + self._heads * len(job.bounds) // 2 * job.digest
            places.append((size, by_range * job.digest, by_layer))
            size = by_layer + self._heads * len(job.layers) * job.digest
        with self._queue.stream.launch_scope(from_engine=True):
            pinned = self._submit(self._pass_one, (self._heads,), jobs, places, size)

        def wait() -> list[FirstPass]:
            results, answers = self._queue.collect(pinned), []
            for job, (flags, _, by_layer), (end, *_) in zip(
                jobs, places, [*places[1:], (size,)], strict=False
            ):
                by_range = flags + len(job.layers)
                suspects = compress(job.layers, results[flags:by_range])
                tables = results[by_range:by_layer].tobytes(), results[by_layer:end].tobytes()
                answers.append(FirstPass(sorted(suspects), *tables))
            return answers

        return wait

    def locate(self, job: Job) -> list[Hit]:
        """Runs pass two in parts that fit the scratch, because this thread may not allocate on the device."""
        fields = max(len(layer.fields) for layer in self._layout.layers)
        step = SCRATCH_WORDS // (8 * fields)
        layers = (job.layers[first : first + step] for first in range(0, len(job.layers), step))
        return [hit for some in layers for hit in self._locate(job._replace(layers=some), fields)]

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        size, layers = self._layout.block_size, range(len(self._layout.layers))
        step = SCRATCH_WORDS // 2
        for first in range(0, len(blocks), step):
            some = blocks[first : first + step]
            job = Job(some, (0 if first else first_row, len(some) * size), layers, False)
            with self._queue.stream.launch_scope(from_engine=not background):
                pinned = self._submit(ZERO, (), [job], [(0, 0, 0)], 0)
            self._queue.collect(pinned)

    def scrub(self, job: Job, zero: bool) -> Callable[[], Located]:
        """Scrubs on a stream of its own, so that the engine's stream never waits behind a long check."""
        queue = self._scrubs
        with queue.stream.launch_scope(from_engine=True):
            pinned = self._submit(self._scrub, (int(zero),), [job], [(0, 0, 0)], 3 * len(job.blocks), queue)
            queue.stream.make_engine_wait()
        return lambda: Located(_decode_hits(queue.collect(pinned), self._layout.block_size))

    def _locate(self, job: Job, fields: int) -> Iterator[Hit]:
        size, place_words = self._layout.block_size, 3 * fields * len(job.layers)
        step, end = SCRATCH_WORDS // 2 // place_words, -(-job.bounds[-1] // size)
        for first in range(job.bounds[0] // size, end, step):
            last = min(first + step, end)
            pairs = zip(job.bounds[::2], job.bounds[1::2], strict=True)
            clipped = ((max(start, first * size), min(stop, last * size)) for start, stop in pairs)
            part = job._replace(bounds=[edge for pair in clipped if pair[0] < pair[1] for edge in pair])
            places, count = [(-first * place_words, 0, 0)], (last - first) * place_words
            with self._queue.stream.launch_scope(from_engine=False):
                pinned = self._submit(PASS_TWO, (fields, place_words), [part], places, count)
            yield from _decode_hits(self._queue.collect(pinned), size)

    def _submit(
        self,
        kernel: Kernel,
        arguments: tuple[int, ...],
        jobs: Sequence[Job],
        places: Sequence[tuple[int, int, int]],
        results: int,
        queue: LaunchQueue | None = None,
    ) -> PinnedBuffer:
        size, tiles = self._layout.block_size, 0
        work, lists = array("q"), array("q")
        for job, place in zip(jobs, places, strict=True):
            start, stop = (job.bounds[0], job.bounds[-1]) if job.bounds else (0, 0)
            blocks = job.blocks[start // size : -(-stop // size)]
            blocks_at = len(jobs) * _JOB_WORDS + len(lists)
            bounds_at = blocks_at + len(blocks)
            lists_at = blocks_at - start // size, bounds_at, len(job.bounds), bounds_at + len(job.bounds)
            work.extend((tiles, start // _TILE, *lists_at, job.by_block, *place))
            lists.extend(blocks)
            lists.extend(job.bounds)
            lists.extend(_layer_indices(tuple(job.layers), len(self._layout.layers)))
            tiles += -(-stop // _TILE) - start // _TILE
        if tiles * self._units > _MAX_PROGRAMS:
            raise ValueError(f"{tiles * _TILE} tokens are too many for one launch: check fewer at a time")
        arguments = (*self._pool, *arguments, len(jobs))
        return (queue or self._queue).submit(
            kernel, tiles * self._units, arguments, work + lists, results, self
        )


def _decode_hits(cells: memoryview, block_size: int) -> list[Hit]:
    hits = []
    for cell, earliest in enumerate(cells[2::3]):
        if earliest:
            layer, location = divmod(_MAX_LOCATION - earliest, 1 << abi.LAYER_SHIFT.value)
            token, location = divmod(location, 1 << abi.TOKEN_SHIFT.value)
            head, field = divmod(location, 1 << abi.HEAD_SHIFT.value)
            hits.append(
                Hit(layer, field, token // block_size, cells[3 * cell], cells[3 * cell + 1], token, head)
            )
    return hits


@lru_cache(maxsize=256)
def _layer_indices(layers: tuple[int, ...], count: int) -> "array[int]":
    places = array("q", [-1]) * count
    for place, layer in enumerate(layers):
        places[layer] = place
    return places
