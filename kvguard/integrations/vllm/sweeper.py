"""Which blocks the sweep reads next.

It reads only cached blocks that no request holds, so nothing may rightly write to them. The scheduler knows
when one was filled anew, whoever filled it.
"""

import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kvguard.integrations.vllm.facts import Group
from kvguard.integrations.vllm.messages import Round

if TYPE_CHECKING:
    from kvguard.integrations.vllm.internals import Blocks

_ROUND_SECONDS = 1.0
# Of one round, so that it holds neither the scheduler nor a worker's interpreter.
_MAX_VISITS, _MAX_BLOCKS = 2048, 128


class Sweeper:
    def __init__(self, blocks: "Blocks", groups: Sequence[Group], bytes_per_second: int) -> None:
        self._blocks, self._groups = blocks, groups
        # With recurrent state, a partly filled block can be cached.
        self._budget = 0 if any(group.obstacle for group in groups) else bytes_per_second * _ROUND_SECONDS
        self._seen: list[bytes | None] = [None] * blocks.count
        self._reported: dict[int, bytes | None] = {}
        self._cursor, self._due = 0, 0.0

    def next_round(self) -> Round | None:
        if (now := time.monotonic()) < self._due:
            return None
        self._due, chosen, budget, room = now + _ROUND_SECONDS, Round({}, {}), self._budget, _MAX_BLOCKS
        for _ in range(min(_MAX_VISITS, len(self._seen))):
            if budget <= 0 or not room:
                break
            block = self._cursor = (self._cursor + 1) % len(self._seen)
            if (group := self._blocks.idle_group(block)) is None:
                continue
            if (key := self._blocks.cached(block)) is not self._reported.get(block):
                (chosen.seen if key is self._seen[block] else chosen.new).setdefault(group, []).append(block)
                self._seen[block] = key
                budget, room = budget - self._groups[group].block_bytes, room - 1
        return chosen

    def pass_over(self, blocks: Iterable[int]) -> None:
        """Until they are filled anew, so that one fault is one finding."""
        self._reported.update((block, self._blocks.cached(block)) for block in blocks)
