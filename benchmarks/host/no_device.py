"""The Triton backend with all of its host code, over a device that takes no time and finds only zeros."""

import ctypes
import mmap
from contextlib import contextmanager
from math import prod
from types import SimpleNamespace
from unittest.mock import patch

import torch

from kvguard.engine import gpu, library
from kvguard.integrations.common import forward
from kvguard.kernels import dispatch
from kvguard.kernels.gpu import backend, queue
from kvguard.kernels.gpu.kernel_set import COPY_OUT
from kvguard.kernels.gpu.streams import Interpreter

_MAP_NORESERVE = 0x4000

# Each is three kernels: the table's copy, the pass, and the results' copy.
launched = SimpleNamespace(checks=0)


class _Stream(Interpreter):
    def launch(self, kernel, programs, *arguments):
        if kernel is COPY_OUT:
            launched.checks += 1
            ctypes.c_int64.from_address(arguments[-1]).value = 1


class _Queue(queue.LaunchQueue):
    def _release(self, pinned):
        """Leaves no table behind, which a later launch would take for its results."""
        ctypes.memset(pinned.memory.data_ptr(), 0, 8 * pinned.results.start)
        super()._release(pinned)

    def _allocate(self, size):
        (pinned := super()._allocate(size)).memory.zero_()
        return pinned


@contextmanager
def no_device():
    """The pools that are bound inside it go on with this backend."""
    with (
        patch.object(dispatch, "backend_name", lambda _: "triton"),
        patch.object(dispatch, "self_test_failure", lambda *_: None),
        patch.object(backend, "get_queue", lambda *_: _Queue(_Stream())),
    ):
        yield


@contextmanager
def no_logits_kernels():
    """Inside it, the logits guard runs its host code for a GPU, and launches nothing."""
    with (
        patch.object(library, "backend_on", lambda _: gpu),
        patch.object(gpu.checks, "launch", lambda *arguments, **constants: None),
        patch.object(forward, "self_test_logits", lambda *_: None),
    ):
        yield


def untouched(shape, dtype):
    """Returns zeros that take no memory until they are written."""
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)
