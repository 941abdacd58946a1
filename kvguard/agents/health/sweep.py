"""Chooses the blocks that the sweep reads next, for `Watch.sweep` and for an engine's prefix cache alike."""

from collections.abc import Callable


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
