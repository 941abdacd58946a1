"""Encodes jobs as a launch's table, and decodes the launch's results."""

from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import NamedTuple

import torch

from kvguard.kernels.backend import NOT_READ, DeviceIds, FirstPass, Hit, Job, Launch, Located
from kvguard.kernels.gpu import abi
from kvguard.kernels.gpu.kernel_set import PASS_ONE, PASS_TWO, SCRUB, ZERO, Kernel, kernels_for
from kvguard.kernels.gpu.pool_table import build_pool_table
from kvguard.kernels.gpu.queue import SCRATCH_WORDS, Inserted, LaunchQueue, PinnedBuffer, get_queue
from kvguard.layout import Layout

_TILE, _JOB_WORDS, _MAX_LOCATION = abi.TILE.value, abi.JOB_WORDS.value, abi.MAX_LOCATION.value
_MAX_PROGRAMS = 2**31 - 1


class _Place(NamedTuple):
    """Says at which words of a launch's results a job's lie."""

    start: int = 0
    by_range: int = 0
    by_layer: int = 0
    stop: int = 0


class TritonBackend:
    name = "triton"

    def __init__(self, layout: Layout, buffers: Sequence[torch.UntypedStorage], all_shapes: bool) -> None:
        self._layout, self._buffers, self._heads = layout, buffers, len(layout.heads)
        self._num_layers = len(layout.layers)
        device = buffers[0].device
        self._queue = get_queue(device, "checks")
        # The engine's stream waits for a scrub, which must therefore not queue behind a long check.
        self._scrubs = get_queue(device, "scrubs")
        # What follows a failure concerns bytes that are final, so this stream never waits for the engine's.
        self._failures = get_queue(device, "failures")
        words, self._units = build_pool_table(layout, buffers, all_shapes)
        self._pass_one, self._scrub = PASS_ONE[all_shapes], SCRUB[all_shapes]
        with self._queue.stream.launch_scope(from_engine=True):
            self._table = torch.frombuffer(words, dtype=torch.int64).to(device)
        for queue in (self._queue, self._scrubs, self._failures):
            queue.stream.load(kernels_for(all_shapes))
        self._pool = (self._table.data_ptr(), self._units, layout.block_size)

    def start(self, jobs: Sequence[Job], background: bool) -> Launch:
        return self._start(self._queue, jobs)

    def read_ahead(self, jobs: Sequence[Job]) -> Launch:
        return self._start(self._scrubs, jobs)

    def _start(self, queue: LaunchQueue, jobs: Sequence[Job]) -> Launch:
        places, size = [], 0
        for job in jobs:
            flags = size
            by_range = by_layer = size = flags + len(job.layers)
            if job.digest:
                by_layer = by_range + self._heads * len(job.bounds) // 2
                size = by_layer + self._heads * len(job.layers)
            places.append(_Place(flags, by_range, by_layer, size))
        with queue.stream.launch_scope(from_engine=True):
            pinned = self._submit(queue, self._pass_one, (self._heads,), jobs, places, size)
            if queue is self._scrubs:
                queue.stream.make_engine_wait()
        return Launch(partial(self._first_passes, queue, pinned, jobs, places), pinned.is_done)

    def locate(self, job: Job) -> list[Hit]:
        """Runs pass two in parts that fit the scratch, because this thread may not allocate on the device."""
        fields = max(len(layer.fields) for layer in self._layout.layers)
        step = SCRATCH_WORDS // (8 * fields)
        layers = (job.layers[first : first + step] for first in range(0, len(job.layers), step))
        return [hit for some in layers for hit in self._locate(job._replace(layers=some), fields)]

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        size, layers = self._layout.block_size, range(len(self._layout.layers))
        queue = self._failures if background else self._queue
        step = SCRATCH_WORDS // 2
        for first in range(0, len(blocks), step):
            some = blocks[first : first + step]
            job = Job(some, (0 if first else first_row, len(some) * size), layers, False)
            with queue.stream.launch_scope(from_engine=not background):
                pinned = self._submit(queue, ZERO, (), [job], [_Place()], 0)
            queue.collect(pinned)

    def scrub(self, job: Job, zero: bool) -> Launch:
        queue, count, inserted = self._scrubs, len(job.blocks), None
        if type(job.blocks) is DeviceIds:
            inserted = job.blocks.tensor, _JOB_WORDS
            job = job._replace(blocks=array("q", bytes(8 * count)))
        with queue.stream.launch_scope(from_engine=True):
            pinned = self._submit(queue, self._scrub, (int(zero),), [job], [_Place()], 3 * count, inserted)
            queue.stream.make_engine_wait()
        return Launch(partial(self._scrubbed, pinned), pinned.is_done)

    def _first_passes(
        self, queue: LaunchQueue, pinned: PinnedBuffer, jobs: Sequence[Job], places: Sequence[_Place]
    ) -> list[FirstPass]:
        results, answers = queue.collect(pinned), []
        for job, (start, by_range, by_layer, stop) in zip(jobs, places, strict=True):
            flags = results[8 * start : 8 * by_range]
            suspects = sorted(compress(job.layers, flags[::8])) if 1 in flags else []
            tables = results[8 * by_range : 8 * by_layer], results[8 * by_layer : 8 * stop]
            answers.append(FirstPass(suspects, *tables))
        return answers

    def _scrubbed(self, pinned: PinnedBuffer) -> list[FirstPass]:
        cells = self._scrubs.collect(pinned)
        if cells.count(0) == len(cells):
            return [NOT_READ]
        hits = _decode_hits(cells, self._layout.block_size)
        return [FirstPass(sorted({hit.layer for hit in hits}), b"", b"", Located(hits))]

    def _locate(self, job: Job, fields: int) -> Iterator[Hit]:
        size, place_words = self._layout.block_size, 3 * fields * len(job.layers)
        step, end = SCRATCH_WORDS // 2 // place_words, -(-job.bounds[-1] // size)
        for first in range(job.bounds[0] // size, end, step):
            last = min(first + step, end)
            pairs = zip(job.bounds[::2], job.bounds[1::2], strict=True)
            clipped = ((max(start, first * size), min(stop, last * size)) for start, stop in pairs)
            bounds = [edge for pair in clipped if pair[0] < pair[1] for edge in pair]
            part = Job(job.blocks, bounds, job.layers, False)
            places, count = [_Place(-first * place_words)], (last - first) * place_words
            with self._failures.stream.launch_scope(from_engine=False):
                pinned = self._submit(self._failures, PASS_TWO, (fields, place_words), [part], places, count)
            yield from _decode_hits(self._failures.collect(pinned), size)

    def _submit(
        self,
        queue: LaunchQueue,
        kernel: Kernel,
        arguments: tuple[int, ...],
        jobs: Sequence[Job],
        places: Sequence[_Place],
        results: int,
        inserted: Inserted | None = None,
    ) -> PinnedBuffer:
        size, tiles = self._layout.block_size, 0
        work, lists = array("q"), array("q")
        for job, place in zip(jobs, places, strict=True):
            start, stop = (job.bounds[0], job.bounds[-1]) if job.bounds else (0, 0)
            blocks = job.blocks[start // size : -(-stop // size)]
            blocks_at = len(jobs) * _JOB_WORDS + len(lists)
            bounds_at = blocks_at + len(blocks)
            layers_at = bounds_at + len(job.bounds)
            positions_at = layers_at + self._num_layers if job.positions else 0
            lists_at = blocks_at - start // size, bounds_at, len(job.bounds), layers_at, positions_at
            sums_at = (place.by_range, place.by_layer) if job.digest else (0, 0)
            work.extend((tiles, start // _TILE, *lists_at, place.start, *sums_at))
            lists.extend(blocks)
            lists.extend(job.bounds)
            lists.extend(_layer_indices(tuple(job.layers), self._num_layers))
            lists.extend(job.positions)
            tiles += -(-stop // _TILE) - start // _TILE
        if tiles * self._units > _MAX_PROGRAMS:
            raise ValueError(f"{tiles * _TILE} tokens are too many for one launch: check fewer at a time")
        arguments = (*self._pool, *arguments, len(jobs))
        return queue.submit(kernel, tiles * self._units, arguments, work + lists, results, self, inserted)


def _decode_hits(results: bytes, block_size: int) -> list[Hit]:
    hits, cells = [], memoryview(results).cast("q")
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
