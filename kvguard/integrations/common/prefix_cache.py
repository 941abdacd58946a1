"""Runs in an engine's scheduler, to pick the sweep's blocks and to evict bad ones from the prefix cache."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvguard.agents.health.sweep import Sweep
from kvguard.integrations.common.pools import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.request import ByGroup
from kvguard.integrations.common.settings import GuardSettings

_ROUND_SECONDS = 1.0
_MAX_VISITS, _MAX_BLOCKS = 2048, 128  # of one round


class PrefixCache(Protocol):
    """An engine's integration shows its scheduler's prefix cache through this."""

    num_blocks: int

    def key(self, block: int) -> object:
        """Returns the block's key in the cache, or None. Each filling of the block gives a new object."""

    def idle_group(self, block: int) -> int | None:
        """Returns the cache group of a block that is cached and that no request holds, and otherwise None."""

    def evict(self, blocks: set[int]) -> None:
        """Makes sure that these blocks give no more prefix hits."""


class SweepRound(NamedTuple):
    new: ByGroup  # filled since the sweep last came by
    seen: ByGroup  # unchanged, as far as the scheduler knows


class PrefixCacheGuard:
    def __init__(self, cache: PrefixCache, groups: Sequence[CacheGroup], settings: GuardSettings) -> None:
        self._cache, self._groups, self._enforces = cache, groups, settings.enforces
        # With recurrent state, a partly filled block can be cached.
        is_off = settings.sidecar or any(group.not_covered for group in groups)
        self._budget = 0 if is_off else settings.sweep_bytes_per_second * _ROUND_SECONDS
        self._sweep, self._due = Sweep(cache.num_blocks, _MAX_VISITS, _MAX_BLOCKS), 0.0
        self._seen: list[object] = [None] * cache.num_blocks
        self._reported: dict[int, object] = {}

    def next_round(self) -> SweepRound | None:
        """Returns a round for `WorkerGuard.sweep` when one is due. Its blocks are cached and idle."""
        if (now := time.monotonic()) < self._due:
            return None
        self._due, chosen = now + _ROUND_SECONDS, SweepRound({}, {})
        rounded_up = self._budget + max((group.block_bytes for group in self._groups), default=1) - 1
        for block in self._sweep.next_blocks(self._cost, rounded_up) if self._budget else ():
            key, group = self._cache.key(block), self._cache.idle_group(block) or 0
            (chosen.seen if key is self._seen[block] else chosen.new).setdefault(group, []).append(block)
            self._seen[block] = key
        return chosen

    def found_bad(self, blocks: set[int]) -> None:
        """Evicts blocks. Under `observe`, the sweep passes over them instead, so one fault is one finding."""
        if self._enforces:
            self._cache.evict(blocks - {NULL_BLOCK})
        else:
            self._reported.update((block, self._cache.key(block)) for block in blocks)

    def _cost(self, block: int) -> int | None:
        if (group := self._cache.idle_group(block)) is None or self._cache.key(block) is self._reported.get(
            block
        ):
            return None
        return self._groups[group].block_bytes
