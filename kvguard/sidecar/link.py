"""The sidecar's reads from one worker."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import torch

from kvguard.sidecar.history import History
from kvguard.sidecar.notices import Hello
from kvguard.sidecar.skips import Skipped
from kvguard.sidecar.staging import Slot, Staging
from kvguard.transport.memory import Run
from kvguard.transport.peer import Memory
from kvguard.transport.read import TransferError

_UNREADABLE = (
    "its memory cannot be read. Unless it has died, the sidecar needs an RDMA device or, for host memory, "
    "the worker's process namespace and user, or else --allow-tcp"
)


class Link:
    def __init__(self, staging: Staging, hello: Hello, history: History) -> None:
        self.staging, self._hello, self._history = staging, hello, history
        self.problem = ""  # with the latest read
        # Of the check that is running.
        self.since, self.is_spare = 0, False
        staging.nixl.connect(hello.nixl)
        # So that a sidecar that cannot read says so before the first request.
        with suppress(Skipped), self.reading((), 0):
            for pool in hello.pools:
                self.wait_for(self.read([(pool.buffers[0][0], 1, pool.device)], pool.memory, [0]))

    @contextmanager
    def reading(self, blocks: Collection[int], size: int) -> Iterator[None]:
        """Raises `Skipped` unless what is read inside is still what the check's notice spoke of."""
        self._history.vouch(blocks, self.since)
        if self.staging.is_awaited(self._hello.nixl_name):
            raise Skipped("timeout", "the worker has still not answered an earlier read")
        self.staging.spend(size, self.is_spare)
        try:
            if self.problem:  # NIXL drops a peer at its first failure
                self.close()
                with suppress(ValueError):
                    self.staging.nixl.connect(self._hello.nixl)
            yield
            # A worker counts a notice before it writes, so this covers every write that the reads could see.
            self.wait_for(slot := self.read([(self._hello.counter, 8, 0)], "DRAM", [0]))
            self.problem = ""
        except TransferError as error:
            self.problem = "" if error.reason == "timeout" else _UNREADABLE
            raise Skipped(error.reason, str(error)) from None
        finally:
            for each in self.staging.slots:
                each.is_held = False
        if blocks:
            self._history.vouch(
                blocks, self.since, int(slot.memory[:8].view(torch.int64)), self.staging.timeout
            )

    def read(self, source: list[Run], memory: Memory, offsets: list[int]) -> Slot:
        if not (free := self.staging.free_slots()):
            raise Skipped("overloaded", "reads that timed out may still write to all of the staging memory")
        self.staging.read(self._hello.nixl_name, source, memory, free[0], offsets)
        return free[0]

    def wait_for(self, slot: Slot) -> None:
        """The slot's bytes are then good until the next read."""
        assert slot.read
        slot.read.wait()
        slot.is_held = False

    def close(self) -> None:
        self.staging.nixl.forget(self._hello.nixl_name)
