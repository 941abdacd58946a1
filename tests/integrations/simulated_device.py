"""A GPU with a virtual clock, under the Triton backend's real tables, queues and streams.

Each stream runs its work in order, and an event orders one stream after another. Work takes effect at some
moment between its start and its end, and only while the host waits. The CPU backend stands for the kernels.
kvguard's own thread runs at once, so the time that it waits counts as the host's.
"""

import ctypes
import heapq
import random
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch

from kvguard.agents import checker
from kvguard.agents.execution import background
from kvguard.integrations.common import prefill
from kvguard.kernels import Job
from kvguard.kernels import backend as common
from kvguard.kernels.cpu import CpuBackend
from kvguard.kernels.gpu import abi, backend, queue, streams
from kvguard.pool import pool

LAUNCH_SECONDS = 5e-6
_LEAST_SLEEP = 5e-5
_JOB_WORDS = abi.JOB_WORDS.value


class Stream:
    def __init__(self, device):
        self._device = device
        self.cuda_stream = self
        self.free_at = 0.0

    def enqueue(self, work, seconds):
        start = max(self.free_at, self._device.now)
        self.free_at = start + seconds
        self._device.schedule(start + seconds * self._device.random.random(), work)


class Event:
    def __init__(self, device):
        self._device = device
        self.time = 0.0

    def record(self, stream=None):
        self.time = (stream or self._device.current).free_at

    def wait(self, stream=None):
        stream = stream or self._device.current
        stream.free_at = max(stream.free_at, self.time)

    def synchronize(self):
        self._device.run_until(self.time)


class SimulatedDevice:
    """`current` is the stream of the engine that is taking a step."""

    def __init__(self, seed=0, bytes_per_second=3e12):
        self.random = random.Random(seed)
        self.now = 0.0
        self.polled_seconds = 0.0  # for which kvguard has kept the host waiting
        self.current = Stream(self)
        self._bytes_per_second = bytes_per_second
        self._due = []
        self._order = count()
        self._pools = {}  # by the address of their tables

    def schedule(self, time, work):
        heapq.heappush(self._due, (time, next(self._order), work))

    def run_until(self, time):
        while self._due and self._due[0][0] <= time:
            heapq.heappop(self._due)[2]()
        self.now = max(self.now, time)

    @contextmanager
    def installed(self):
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep)
        cuda = SimpleNamespace(
            Stream=lambda _: Stream(self),
            device=nullcontext,
            stream=nullcontext,
            is_current_stream_capturing=lambda: False,
        )
        runtime = SimpleNamespace(
            cuda=cuda,
            Event=lambda _: Event(self),
            int64=torch.int64,
            empty=lambda size, dtype, **_: torch.zeros(size, dtype=dtype),
        )
        patches = [
            (common, "time", clock),
            (queue, "time", clock),
            (checker, "monotonic", clock.monotonic),
            (prefill, "monotonic", clock.monotonic),
            (streams, "torch", runtime),
            (streams, "_loaded", self._loaded),
            (backend, "get_queue", lambda device, use: queue.LaunchQueue(streams.SideStream(device))),
            (pool, "bind", self._bind),
            (background, "submit", lambda work: work()),
        ]
        with ExitStack() as stack:
            for owner, name, value in patches:
                stack.enter_context(patch.object(owner, name, value))
            yield self

    def _sleep(self, seconds):
        seconds = max(seconds, _LEAST_SLEEP)
        self.polled_seconds += seconds
        self.run_until(self.now + seconds)

    def _bind(self, layout, buffers, threads):
        bound = backend.TritonBackend(layout, buffers, all_shapes=False)
        self._pools[bound._table.data_ptr()] = _Kernels(layout, CpuBackend(layout, buffers, 1, ""))
        return bound

    def _loaded(self, kernel, device):
        return SimpleNamespace(run=partial(self._launch, kernel), function=None, packed_metadata=None)

    def _launch(self, kernel, programs, *arguments):
        stream, arguments = arguments[2], arguments[8 : len(arguments) - len(kernel.constants)]
        name = kernel.function.fn.__name__
        if name in _COPIES:
            stream.enqueue(partial(_COPIES[name], *arguments), LAUNCH_SECONDS)
            return
        table, units, _, *rest = arguments
        kernels = self._pools[table]
        size = programs // units * abi.TILE.value * kernels.layout.block_bytes // kernels.layout.block_size
        stream.enqueue(partial(getattr(kernels, name), *rest), LAUNCH_SECONDS + size / self._bytes_per_second)


class _Kernels:
    """Each method takes its kernel's arguments after the block size."""

    def __init__(self, layout, cpu):
        self.layout = layout
        self._cpu = cpu

    def pass_one(self, heads, work_at, num_jobs, results_at):
        for job, (flags, by_range, by_layer) in self._jobs(work_at, num_jobs):
            (answer,) = self._cpu.start([job], False)()
            for layer in answer.suspects:
                _words(results_at)[flags + job.layers.index(layer)] = 1
            ctypes.memmove(results_at + 8 * by_range, answer.by_range, len(answer.by_range))
            ctypes.memmove(results_at + 8 * by_layer, answer.by_layer, len(answer.by_layer))

    def pass_two(self, fields, place_words, work_at, num_jobs, results_at):
        ((job, (first, _, _)),) = self._jobs(work_at, num_jobs)
        for hit in self._cpu.locate(job):
            cell = 3 * (job.layers.index(hit.layer) * fields + hit.field)
            _count(results_at + 8 * (first + hit.place * place_words + cell), hit)

    def zero(self, work_at, num_jobs, results_at):
        ((job, _),) = self._jobs(work_at, num_jobs)
        self._cpu.zero(job.blocks, job.bounds[0], False)

    def scrub(self, zeroing, work_at, num_jobs, results_at):
        ((job, _),) = self._jobs(work_at, num_jobs)
        (answer,) = self._cpu.scrub(job, bool(zeroing))()
        for hit in answer.located.hits if answer.located else ():
            _count(results_at + 8 * 3 * hit.place, hit)

    def _jobs(self, work_at, num_jobs):
        words, size = _words(work_at), self.layout.block_size
        for first in range(0, num_jobs * _JOB_WORDS, _JOB_WORDS):
            _, _, blocks_at, bounds_at, num_bounds, layers_at, positions_at, *places = words[
                first : first + _JOB_WORDS
            ]
            bounds = words[bounds_at : bounds_at + num_bounds]
            start, stop = (bounds[0] // size, -(-bounds[-1] // size)) if bounds else (0, 0)
            blocks = [0] * start + words[blocks_at + start : blocks_at + stop]
            indices = words[layers_at : layers_at + len(self.layout.layers)]
            layers = sorted(
                (layer for layer, index in enumerate(indices) if index >= 0), key=indices.__getitem__
            )
            positions = words[positions_at : positions_at + len(blocks)] if positions_at else ()
            yield Job(blocks, bounds, layers, bool(places[1]), positions=positions), places


def _words(address):
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))


def _count(cell_at, hit):
    location = hit.layer << abi.LAYER_SHIFT.value | hit.token << abi.TOKEN_SHIFT.value
    location |= hit.head << abi.HEAD_SHIFT.value | hit.field
    cell = _words(cell_at)
    cell[0] += hit.nan
    cell[1] += hit.inf
    cell[2] = max(cell[2], abi.MAX_LOCATION.value - location)


def _copy_in(pinned_at, work_at, work_words, results_at, result_words):
    ctypes.memmove(work_at, pinned_at, 8 * work_words)
    ctypes.memset(results_at, 0, 8 * result_words)


def _copy_out(results_at, result_words, pinned_at, done_at):
    ctypes.memmove(pinned_at, results_at, 8 * result_words)
    _words(done_at)[0] = 1


_COPIES = {"copy_in": _copy_in, "copy_out": _copy_out}
