"""The sidecar's only memory for KV: a few slots of a fixed size, and its budget of bytes."""

from dataclasses import dataclass

import torch

from kvguard.events.rate import Allowance
from kvguard.sidecar.skips import Skipped
from kvguard.transport.memory import Registered, Run
from kvguard.transport.peer import Memory
from kvguard.transport.read import Read

SLOTS = 4
_BURST_SECONDS = 5


@dataclass
class Slot:
    number: int
    memory: torch.Tensor
    peer: str = ""
    read: Read | None = None  # the latest. NIXL cannot cancel it, so the slot is busy until it ends.
    is_held: bool = False

    @property
    def is_late(self) -> bool:
        return not self.is_held and bool(self.read and self.read.active())


class Staging:
    """For the checking thread alone."""

    def __init__(self, size: int, bytes_per_second: int, timeout: float) -> None:
        self.slot_bytes, self.timeout = size // SLOTS, timeout
        self.slots = [
            Slot(number, torch.zeros(self.slot_bytes, dtype=torch.uint8)) for number in range(SLOTS)
        ]
        self.nixl = Registered([slot.memory.untyped_storage() for slot in self.slots])
        self._burst = _BURST_SECONDS * bytes_per_second
        self._budget = Allowance(bytes_per_second, self._burst)

    def spend(self, size: int, is_spare: bool) -> None:
        """A check that `is_spare` leaves half of the budget to those of transfers."""
        if (is_spare and self._budget.left - size < self._burst / 2) or not self._budget.take(size):
            raise Skipped("over_budget", f"its {size} bytes are past the sidecar's budget")

    def is_awaited(self, peer: str) -> bool:
        return any(slot.peer == peer and slot.is_late for slot in self.slots)

    def free_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.is_held and not slot.is_late]

    def read(self, peer: str, source: list[Run], memory: Memory, slot: Slot, offsets: list[int]) -> None:
        start = slot.memory.data_ptr()
        into = [(start + offset, run[1], 0) for offset, run in zip(offsets, source, strict=True)]
        slot.peer, slot.read = peer, self.nixl.read(peer, (source, memory), (into, "DRAM"), self.timeout)
        slot.is_held = True
