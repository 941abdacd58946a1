"""Launches in flight: tables go in and results come back through pinned memory, which is polled."""

import ctypes
import time
from array import array
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from kvguard.check_types import CheckSkipped, Reason
from kvguard.kernels.gpu import ferry
from kvguard.kernels.gpu.streams import Interpreter, SideStream, stream_for

DEADLINE_SECONDS = 30.0
SCRATCH_WORDS = 1 << 17  # on the device from the start, for work and again for results
_LEAST_PARCEL_WORDS = 1 << 13
_SPARE_WORDS = SCRATCH_WORDS * 3 // 2  # no power of two, so that the engine's own launches never take it
_CHUNK = ferry.CHUNK.value


@dataclass(eq=False)
class Parcel:
    """Pinned words: a flag, a launch's work, and then its results."""

    memory: torch.Tensor
    words: memoryview
    results: slice
    sent: float = 0
    keeps: object = None  # whatever the launch reads, alive until it is done


class Queue:
    """Launches run one after another, so they share the device's scratch."""

    def __init__(self, stream: SideStream | Interpreter) -> None:
        self.stream = stream
        self._grow(SCRATCH_WORDS)
        self._free: defaultdict[int, list[Parcel]] = defaultdict(list)
        self._in_flight: set[Parcel] = set()
        self._unclaimed: list[Parcel] = []
        # Enough for pass two, which may run while the engine captures a graph and nothing can be allocated.
        self._free[_SPARE_WORDS].append(self._new_parcel(_SPARE_WORDS))

    def send(
        self,
        kernel: Any,
        programs: int,
        arguments: tuple[int, ...],
        work: "array[int]",
        results: int,
        keeps: object,
    ) -> Parcel:
        """Within a turn of the stream. The kernel's last argument, the results' address, is added here."""
        size = len(work)
        if max(size, results) > self._scratch_words:
            self._grow(1 << max(size, results).bit_length())
        parcel = self._parcel(1 + size + results)
        parcel.words[0], parcel.words[1 : 1 + size] = 0, memoryview(work)
        parcel.results, parcel.keeps = slice(1 + size, 1 + size + results), keeps
        parcel.sent = time.monotonic()
        self._in_flight.add(parcel)
        pinned, launch, (*rest, jobs) = parcel.memory.data_ptr(), self.stream.launch, arguments
        launch(
            ferry.bring,
            max(size, results) // _CHUNK + 1,
            pinned + 8,
            self._work,
            size,
            self._results,
            results,
        )
        if programs:
            launch(kernel, programs, *rest, self._work, jobs, self._results)
        launch(ferry.deliver, 1, self._results, results, pinned + 8 * (1 + size), pinned)
        return parcel

    def collect(self, parcel: Parcel) -> memoryview:
        """Waits on any thread, with no call to the GPU's runtime."""
        while not parcel.words[0]:
            if (waited := time.monotonic() - parcel.sent) > DEADLINE_SECONDS:
                self._unclaimed.append(parcel)  # used again only once the device has finished with it
                raise CheckSkipped(Reason.DEVICE_TIMEOUT, f"the GPU gave no result in {DEADLINE_SECONDS:g} s")
            time.sleep(min(waited / 8, 0.001))
        results = memoryview(parcel.words[parcel.results].tobytes()).cast("q")
        self._release(parcel)
        return results

    def _release(self, parcel: Parcel) -> None:
        parcel.keeps = None
        self._in_flight.discard(parcel)
        self._free[len(parcel.words)].append(parcel)

    def _parcel(self, words: int) -> Parcel:
        while self._unclaimed and self._unclaimed[0].words[0]:
            self._release(self._unclaimed.pop(0))
        size = max(_LEAST_PARCEL_WORDS, 1 << (words - 1).bit_length())
        if not self.stream.from_engine and words <= _SPARE_WORDS:
            size = _SPARE_WORDS
        return self._free[size].pop() if self._free[size] else self._new_parcel(size)

    def _new_parcel(self, size: int) -> Parcel:
        memory = self.stream.host_words(size)
        words = memoryview((ctypes.c_int64 * size).from_address(memory.data_ptr())).cast("B").cast("q")
        return Parcel(memory, words, slice(0))

    def _grow(self, words: int) -> None:
        self._scratch, self._scratch_words = self.stream.device_words(2 * words), words
        self._work = self._scratch.data_ptr()
        self._results = self._work + 8 * words


@cache
def queue_for(device: torch.device, use: str) -> Queue:
    """One for each use."""
    return Queue(stream_for(device))
