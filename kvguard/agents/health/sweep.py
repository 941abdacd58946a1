"""Chooses the blocks that the sweep reads next, for `Watch.sweep` and for an engine's prefix cache alike."""

import time
from collections.abc import Callable

ROUND_SECONDS = 1.0
POOL_ROUNDS = 300  # in which a server's sweep reads its whole pool
_LEAST_BYTES_A_ROUND = 64 << 20


def round_bytes(bytes_per_second: int | None, pool_bytes: int = 0) -> float:
    """Returns what one round may read. The operator's rate outranks the one that the pool's size gives."""
    if bytes_per_second is None:
        return max(pool_bytes / POOL_ROUNDS, _LEAST_BYTES_A_ROUND)
    return bytes_per_second * ROUND_SECONDS


class Rounds:
    """Says when a server's next round of the sweep is due. The first is due at once."""

    clock: Callable[[], float] = staticmethod(time.monotonic)  # tests give it one that they set

    def __init__(self) -> None:
        self._due = float("-inf")

    @property
    def is_due(self) -> bool:
        return self.clock() >= self._due

    def begin(self) -> bool:
        """Begins a round if one is due, and says so."""
        if (now := self.clock()) < self._due:
            return False
        self._due = now + ROUND_SECONDS
        return True


class Sweep:
    """Goes round a pool a little at a time. The limits keep one round from holding the engine's thread."""

    def __init__(self, num_blocks: int, max_visits: int, max_blocks: int) -> None:
        self._num_blocks, self._max_visits, self._max_blocks = num_blocks, max_visits, max_blocks
        self._cursor = 0

    def next_blocks(self, cost: Callable[[int], int | None], budget: float) -> list[int]:
        """Returns the next blocks that fit in the budget. A block whose cost is None is passed over."""
        chosen: list[int] = []
        for _ in range(min(self._num_blocks, self._max_visits)):
            if (size := cost(self._cursor)) is not None:
                if (budget := budget - size) < 0 or len(chosen) == self._max_blocks:
                    break
                chosen.append(self._cursor)
            self._cursor = (self._cursor + 1) % self._num_blocks
        return chosen
