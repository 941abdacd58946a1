"""Says when the next round of a server's sweep is due, and how much it may read."""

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
