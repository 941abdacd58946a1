"""Guards a server's logits at little cost to the host. It is not public, and cannot be compiled.

The kernels write a flag only for a bad row, and they write it straight to the host's memory. So a healthy
step needs no operation of torch's to clear the flags or to copy them.
"""

import ctypes
from collections.abc import Sequence
from itertools import cycle
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from kvguard.check_types import FindingKind
from kvguard.engine import library, reference
from kvguard.engine.arguments import FLOATS
from kvguard.engine.logits import REASONS, LogitsGuard, reasons_in

_STEPS = 32  # more than any pipeline has in flight
_IDS = torch.int32, torch.int64


class _HostFlags:
    """Holds one step's flags. It has the methods of a `Reading` that a server uses."""

    def __init__(self, cells: Tensor, device: torch.device) -> None:
        self.cells = cells
        self._device = device
        self._bytes = (ctypes.c_char * cells.numel()).from_address(cells.data_ptr())
        self._zeros = bytes(cells.numel())
        self._event = None if device.type == "cpu" else torch.cuda.Event()
        self._began = 0.0

    def clear(self) -> None:
        self._bytes.raw = self._zeros

    def end(self) -> None:
        self._began = perf_counter()
        if self._event:
            self._event.record(torch.cuda.current_stream(self._device))

    @property
    def age(self) -> float:
        return perf_counter() - self._began

    def result(self) -> dict[int, FindingKind]:
        if self._event:
            self._event.synchronize()
        if self._bytes.raw == self._zeros:
            return {}
        return reasons_in(self.cells.amax(0), lambda: self.cells)


class StepLogitsGuard(LogitsGuard):
    """In each step, call `reset` and then `audit`. Logits of an unusual form go the general way."""

    def __init__(self, max_requests: int, *, sanitise: bool = True, device: torch.device) -> None:
        super().__init__(max_requests, sanitise=sanitise, device=device)
        self._device_flags = self._flags
        self._device = self._flags.device
        self._backend = library.backend_on(self._device)
        with torch.inference_mode(False):
            shape = _STEPS, len(REASONS), self._columns
            ring = torch.zeros(shape, dtype=torch.uint8, device="cpu", pin_memory=self._flags.is_cuda)
            self._ring = cycle([_HostFlags(cells, self._device) for cells in ring])
        self._step: _HostFlags | None = None

    def reset(self) -> None:
        self._step = None

    def audit(self, logits: Tensor, request_of_row: Tensor | Sequence[int] | None = None) -> None:
        if request_of_row is None and self._is_usual(logits):
            self._step = next(self._ring)
            self._step.clear()
            self._flags = self._step.cells
            self._backend.audit_logits(logits, None, self._sanitise, self._flags)
            self._vocab_size = logits.shape[1]
        else:
            self._flags = self._device_flags.zero_()
            super().audit(logits, request_of_row)

    def audit_ids(self, ids: Tensor, *arguments: Any, **options: Any) -> None:
        if self._step and ids.dtype in _IDS and ids.device == self._device and 0 < len(ids) < self._columns:
            rows = ids if ids.ndim == 2 else ids[:, None]
            self._backend.audit_ids(rows, None, self._vocab_size, 0, self._sanitise, self._flags)
        else:
            super().audit_ids(ids, *arguments, **options)

    def reasons_async(self) -> Any:
        if not self._step:
            return super().reasons_async()
        self._step.end()
        return self._step

    def _is_usual(self, logits: Tensor) -> bool:
        """Says whether each request has a row of its own, whose elements lie side by side."""
        if self._backend is reference or logits.ndim != 2 or logits.requires_grad:
            return False
        (count, width), (row_stride, stride) = logits.shape, logits.stride()
        is_plain = 0 < count < self._columns and 0 < width <= row_stride and stride == 1
        return is_plain and logits.dtype in FLOATS and logits.device == self._device
