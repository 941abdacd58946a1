"""Tracks launches in flight. Tables go in and results come back through pinned memory, which is polled."""

import ctypes
import time
from array import array
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import torch

from kvguard.check_types import CheckSkipped, Reason
from kvguard.kernels.backend import wait_until
from kvguard.kernels.gpu import copy
from kvguard.kernels.gpu.kernel_set import COPY_IN, COPY_OUT, Kernel
from kvguard.kernels.gpu.streams import Interpreter, SideStream, stream_for

DEADLINE_SECONDS = 30.0
SCRATCH_WORDS = 1 << 17  # on the device from the start, for work and again for results
_MIN_BUFFER_WORDS = 1 << 13
_SPARE_WORDS = SCRATCH_WORDS * 3 // 2  # no power of two, so that the engine's own launches never take it
_CHUNK = copy.CHUNK.value

Inserted = tuple[torch.Tensor, int]  # words that are on the device already, and their place in a work table


@dataclass(eq=False)
class PinnedBuffer:
    """Holds a done flag, a launch's work table and then its results, as 64-bit words."""

    memory: torch.Tensor
    words: memoryview
    results: slice
    submitted_at: float = 0
    keep_alive: object = None  # whatever the launch reads, alive until it is done

    def is_done(self) -> bool:
        """Says whether `collect` would end at once, with the results or with a timeout."""
        return bool(self.words[0]) or time.monotonic() - self.submitted_at > DEADLINE_SECONDS


class LaunchQueue:
    """Launches run one after another, so they share the device's scratch."""

    def __init__(self, stream: SideStream | Interpreter) -> None:
        self.stream = stream
        self._grow(SCRATCH_WORDS)
        self._free: defaultdict[int, list[PinnedBuffer]] = defaultdict(list)
        self._in_flight: set[PinnedBuffer] = set()
        self._timed_out: list[PinnedBuffer] = []
        # This one is for pass two, which may run during a graph capture, when nothing can be allocated.
        self._free[_SPARE_WORDS].append(self._allocate(_SPARE_WORDS))

    def submit(
        self,
        kernel: Kernel,
        programs: int,
        arguments: tuple[int, ...],
        work: "array[int]",
        results: int,
        keep_alive: object,
        inserted: Inserted | None = None,
    ) -> PinnedBuffer:
        """Launches a kernel, adding the results' address as its last argument. Call it in `launch_scope`."""
        size = len(work)
        if max(size, results) > self._scratch_words:
            self._grow(1 << max(size, results).bit_length())
        pinned = self._acquire(1 + size + results)
        pinned.words[0], pinned.words[1 : 1 + size] = 0, memoryview(work)
        pinned.results, pinned.keep_alive = slice(1 + size, 1 + size + results), keep_alive
        pinned.submitted_at = time.monotonic()
        self._in_flight.add(pinned)
        address, launch, (*rest, jobs) = pinned.memory.data_ptr(), self.stream.launch, arguments
        chunks = max(size, results) // _CHUNK + 1
        launch(COPY_IN, chunks, address + 8, self._work, size, self._results, results)
        if inserted:
            words, at = inserted
            count = words.shape[0]
            launch(
                COPY_IN, count // _CHUNK + 1, words.data_ptr(), self._work + 8 * at, count, self._results, 0
            )
        if programs:
            launch(kernel, programs, *rest, self._work, jobs, self._results)
        launch(COPY_OUT, 1, self._results, results, address + 8 * (1 + size), address)
        return pinned

    def collect(self, pinned: PinnedBuffer) -> bytes:
        """Waits for the results on any thread, with no call to the GPU's runtime."""
        if not pinned.words[0]:
            wait_until(pinned.is_done)
        if not pinned.words[0]:
            self._timed_out.append(pinned)  # used again only once the device has finished with it
            raise CheckSkipped(Reason.DEVICE_TIMEOUT, f"the GPU gave no result in {DEADLINE_SECONDS:g} s")
        results = pinned.words[pinned.results].tobytes()
        self._release(pinned)
        return results

    def _release(self, pinned: PinnedBuffer) -> None:
        pinned.keep_alive = None
        self._in_flight.discard(pinned)
        self._free[len(pinned.words)].append(pinned)

    def _acquire(self, words: int) -> PinnedBuffer:
        while self._timed_out and self._timed_out[0].words[0]:
            self._release(self._timed_out.pop(0))
        size = max(_MIN_BUFFER_WORDS, 1 << (words - 1).bit_length())
        if not self.stream.from_engine and words <= _SPARE_WORDS:
            size = _SPARE_WORDS
        return self._free[size].pop() if self._free[size] else self._allocate(size)

    def _allocate(self, size: int) -> PinnedBuffer:
        memory = self.stream.host_words(size)
        words = memoryview((ctypes.c_int64 * size).from_address(memory.data_ptr())).cast("B").cast("q")
        return PinnedBuffer(memory, words, slice(0))

    def _grow(self, words: int) -> None:
        self._scratch, self._scratch_words = self.stream.device_words(2 * words), words
        self._work = self._scratch.data_ptr()
        self._results = self._work + 8 * words


@cache
def get_queue(device: torch.device, use: str) -> LaunchQueue:
    """Returns the one queue for this device and use."""
    return LaunchQueue(stream_for(device))
