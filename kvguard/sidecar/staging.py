"""Holds the sidecar's only memory for KV, which is a few buffers of a fixed size, and its budget of bytes."""

from dataclasses import dataclass

import torch

from kvguard.check_types import CheckSkipped, Reason
from kvguard.events.rate import TokenBucket
from kvguard.transport.agent import NixlAgent, Run
from kvguard.transport.peer import Memory
from kvguard.transport.read import Read

BUFFERS = 4
_BURST_SECONDS = 5


@dataclass
class StagingBuffer:
    number: int
    memory: torch.Tensor
    peer: str = ""
    read: Read | None = None  # the latest. NIXL cannot cancel it, so the buffer is busy until it ends.
    is_held: bool = False

    @property
    def is_late(self) -> bool:
        return not self.is_held and bool(self.read and self.read.active())

    def wait(self) -> None:
        """Waits for the read. The bytes are then good until the next one."""
        assert self.read
        self.read.wait()
        self.is_held = False


class Staging:
    """Only the check thread uses it."""

    def __init__(self, size: int, bytes_per_second: int, timeout: float) -> None:
        self.buffer_bytes, self.timeout = size // BUFFERS, timeout
        self.buffers = [
            StagingBuffer(number, torch.zeros(self.buffer_bytes, dtype=torch.uint8))
            for number in range(BUFFERS)
        ]
        self.nixl = NixlAgent([buffer.memory.untyped_storage() for buffer in self.buffers])
        self._burst = _BURST_SECONDS * bytes_per_second
        self._budget = TokenBucket(bytes_per_second, self._burst)

    def spend(self, size: int, is_optional: bool) -> None:
        """A check that `is_optional` leaves half of the budget to those of transfers."""
        if (is_optional and self._budget.left - size < self._burst / 2) or not self._budget.take(size):
            raise CheckSkipped(Reason.OVER_BUDGET, f"its {size} bytes are past the sidecar's budget")

    def is_awaited(self, peer: str) -> bool:
        return any(buffer.peer == peer and buffer.is_late for buffer in self.buffers)

    def free_buffers(self) -> list[StagingBuffer]:
        return [buffer for buffer in self.buffers if not buffer.is_held and not buffer.is_late]

    def read(
        self, peer: str, source: list[Run], memory: Memory, buffer: StagingBuffer, offsets: list[int]
    ) -> None:
        start = buffer.memory.data_ptr()
        into = [(start + offset, run[1], 0) for offset, run in zip(offsets, source, strict=True)]
        buffer.peer, buffer.read = peer, self.nixl.read(peer, (source, memory), (into, "DRAM"), self.timeout)
        buffer.is_held = True
