"""Copies blocks that the engine is about to write again, so that a sidecar can read them as they were."""

from collections.abc import Sequence

import torch

from kvguard.check_types import CheckSkipped, Reason
from kvguard.layout.staging import StagingPlanner
from kvguard.pool import KVPool

_TOKEN_BYTES, _STATE_BYTES = 128 << 20, 512 << 20
_FEWEST, _MOST = 4, 256


class BlockCopies:
    """Has host memory for some blocks of one pool. A copy is the block's runs of bytes, end to end."""

    def __init__(self, pool: KVPool) -> None:
        planner, device = StagingPlanner(pool.layout), pool.buffers[0].device
        budget = _STATE_BYTES if pool.layout.is_state else _TOKEN_BYTES
        count = min(max(budget // planner.block_bytes, _FEWEST), _MOST)
        with torch.inference_mode(False):
            self.memory = torch.empty(
                count, planner.block_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
            )
            self._runs = [
                torch.empty(0, dtype=torch.uint8, device=device).set_(
                    pool.buffers[run.buffer],
                    run.source,
                    (pool.layout.num_blocks, run.length),
                    (run.block_stride, 1),
                )
                for run in planner.plan(1).runs
            ]
        self._free: dict[int, torch.Tensor] = {row.data_ptr(): row for row in self.memory}
        self._rows = dict(self._free)

    def take(self, block: int) -> int:
        """Enqueues a copy, and returns its address."""
        if not self._free:
            raise CheckSkipped(Reason.OVER_BUDGET, f"{len(self._rows)} requests already wait for the sidecar")
        whole = torch.cat([run[block] for run in self._runs])
        address, row = self._free.popitem()
        row.copy_(whole, non_blocking=True)
        return address

    def give_back(self, addresses: Sequence[int]) -> None:
        self._free.update((address, self._rows[address]) for address in addresses)
