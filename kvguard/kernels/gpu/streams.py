"""Runs kernels on a GPU's side stream or in Triton's interpreter. Nothing else calls the GPU's runtime."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import triton

from kvguard.check_types import CheckSkipped, Reason
from kvguard.kernels.gpu.kernel_set import ZERO, Kernel
from kvguard.variables import BadSetting


@cache
def _loaded(kernel: Kernel, device: torch.device) -> Any:
    with torch.cuda.device(device):
        _ = (compiled := kernel.compile()).run  # loads it now, which must not happen during a capture
    return compiled


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._on_device = torch.cuda.device(device)  # made once: that costs more than to enter it
        self._stream, self._event = torch.cuda.Stream(device), torch.Event(device)
        self._handle = self._stream.cuda_stream
        self._kernels: dict[Kernel, Any] = {}

    def load(self, kernels: Iterable[Kernel]) -> None:
        self._kernels |= {kernel: _loaded(kernel, self._device) for kernel in kernels}

    @contextmanager
    def launch_scope(self, from_engine: bool) -> Iterator[None]:
        """Locks the stream for one caller. The engine thread's launches follow all that it has enqueued."""
        with self._lock, self._on_device:
            self.from_engine = from_engine
            if from_engine:
                _refuse_capture()
                self._event.record()
                self._event.wait(self._stream)
            else:  # torch reuses a pool of 32 streams, so the engine may be capturing on ours
                with torch.cuda.stream(self._stream):
                    _refuse_capture()
            yield

    def launch(self, kernel: Kernel, programs: int, *arguments: int) -> None:
        """Launches as torch's own compiler does, with no launch metadata and no hooks."""
        own = self._kernels[kernel]
        arguments = (*arguments, *kernel.constants.values())  # the launcher counts these, and ignores them
        own.run(programs, 1, 1, self._handle, own.function, own.packed_metadata, None, None, None, *arguments)

    def make_engine_wait(self) -> None:
        """Makes the caller's stream wait for this scope's launches. The host does not wait."""
        self._event.record(self._stream)
        self._event.wait()

    def device_words(self, count: int) -> torch.Tensor:
        # It is allocated on our stream, so that torch does not give it to the engine while a kernel needs it.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return torch.empty(count, dtype=torch.int64, device=self._device)

    def host_words(self, count: int) -> torch.Tensor:
        with torch.cuda.device(self._device):
            return torch.empty(count, dtype=torch.int64, device="cpu", pin_memory=True)


def _refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise CheckSkipped(
            Reason.GRAPH_CAPTURE, "a CUDA graph is being captured, and a check must be no part of it"
        )


class Interpreter:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # the interpreter's state is global

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Does nothing, because nothing is compiled."""

    @contextmanager
    def launch_scope(self, from_engine: bool) -> Iterator[None]:
        with self._lock:
            self.from_engine = from_engine
            yield

    def launch(self, kernel: Kernel, programs: int, *arguments: int) -> None:
        kernel.function[programs,](*arguments, **kernel.constants)

    def make_engine_wait(self) -> None:
        """Does nothing, because an interpreted launch is over when it returns."""

    def device_words(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.int64, device="cpu")

    host_words = device_words


_INTERPRETER = Interpreter()


def stream_for(device: torch.device) -> SideStream | Interpreter:
    interpreted = not isinstance(ZERO.function, triton.JITFunction)
    if device.type != ("cpu" if interpreted else "cuda"):
        remedy = "unset TRITON_INTERPRET" if interpreted else "set TRITON_INTERPRET=1 before Python starts"
        raise BadSetting(
            f"the triton backend cannot read a cache on {device}: {remedy}, or unset KVGUARD_BACKEND"
        )
    return _INTERPRETER if interpreted else SideStream(device)
