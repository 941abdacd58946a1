"""Allocates flags, and copies them to the host without waiting for the device."""

from collections.abc import Callable
from time import perf_counter
from typing import Generic, TypeVar

import torch
from torch import Tensor

Answer = TypeVar("Answer")
Detail = Callable[[], Tensor]


class Reading(Generic[Answer]):
    """Snapshots the flags at this point of the caller's stream, which may then clear them at once.

    One byte a column is sent. `interpret` gets those, or None if all are zero, and a way to fetch the rest.
    """

    def __init__(self, cells: Tensor, interpret: Callable[[Tensor | None, Detail], Answer]) -> None:
        self._interpret, self._event, self._began = interpret, None, perf_counter()
        self._columns = cells.amax(0).to("cpu", non_blocking=True)
        self._cells = cells.clone() if not cells.is_cpu or self._columns.amax() else cells
        if not cells.is_cpu:
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(cells.device))

    @property
    def age(self) -> float:
        return perf_counter() - self._began

    def done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def result(self) -> Answer:
        if self._event:
            self._event.synchronize()
        return self._interpret(self._columns if self._columns.amax() else None, self._cells.cpu)


def cleared(rows: int, columns: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # so that it can be cleared in either mode
        return mark_static(torch.zeros(rows, columns, dtype=torch.uint8, device=device))


def mark_static(tensor: Tensor) -> Tensor:
    """Marks the tensor's address as static. torch.compile's CUDA graphs would otherwise work on a copy."""
    if not tensor.is_cpu:  # to import the compiler takes a second
        torch._dynamo.mark_static_address(tensor)
    return tensor
