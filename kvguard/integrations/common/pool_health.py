"""Checks a worker's own pool: after warm-up, as blocks are reallocated, and in the sweep."""

import time
from collections import deque
from collections.abc import Sequence

from kvguard.agents import Verdict, Watch
from kvguard.agents.execution import Pending
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.request import ByGroup, Request, Tables

_SAMPLE_SECONDS = 1.0


class PoolHealth:
    """`WorkerGuard` says what each method is for."""

    def __init__(self, watch: Watch, cache: WorkerPools) -> None:
        self._watch, self._cache, self._is_warm = watch, cache, False
        # The engine's number for each pool's cache group, and the pool's own.
        self._groups = [
            (group, pool.layout.group) for group, pool in zip(cache.groups, cache.pools, strict=True)
        ]
        self._sweeping: deque[Pending[Verdict]] = deque()
        self._null: Pending[Verdict] | None = None
        self._sample_due = 0.0

    def summary(self) -> str:
        if self._cache.overlaid:
            return "the pool: stale bytes are not scanned, because cache groups of unlike formats share them"
        but = "" if self._cache.scans_recycled else ", but for recycled blocks, which the engine zeroes"
        return f"the pool: all checks{but}"

    def warmed_up(self) -> None:
        was_warm, self._is_warm = self._is_warm, True
        if self._cache.scans_recycled and not was_warm:
            self._watch.warmed_up()

    def tail(self, request_id: str, tables: Tables, num_tokens: int) -> Pending[Verdict] | None:
        """Scans past the last token, since a transfer brings whole blocks with whatever they hold."""
        return None if self._cache.overlaid else self._watch.tail_async(tables, num_tokens, request_id)

    def prefilled(self, request: Request) -> None:
        """Now and then samples a prompt's fp8 values. It takes two blocks, since one may be all padding."""
        if (now := time.monotonic()) < self._sample_due:
            return
        for pool, table in zip(self._cache.pools, self._cache.by_pool(request.tables), strict=True):
            layout = pool.layout
            if pool in self._cache.fp8_pools and (
                full := layout.token_to_row(request.num_tokens) // layout.block_size
            ):
                self._watch.fp8_range_async({table[0], table[full - 1]}, group=layout.group)
                self._sample_due = now + _SAMPLE_SECONDS

    def allocated(self, to_compute: ByGroup, to_load: Sequence[int]) -> None:
        blocks = [*to_load, *(block for own in to_compute.values() for block in own)]
        for _, number in self._groups:
            self._watch.forget(blocks, group=number)
        for group, number in self._groups:
            if self._cache.scans_recycled and group in to_compute:
                self._watch.scrub(to_compute[group], group=number)

    def sweep(self, round: SweepRound) -> None:
        if not self._cache.overlaid and (not self._null or self._null.done()):
            self._null = self._watch.null_block_async()
        for group, number in self._groups:
            seen = round.seen.get(group, [])
            kept = dict(zip(seen, self._watch.digests(seen, group=number), strict=True))
            if unknown := [*round.new.get(group, []), *(block for block in seen if kept[block] is None)]:
                self._sweeping.append(self._watch.keep_async(unknown, group=number))
            if known := [block for block in seen if kept[block] is not None]:
                self._sweeping.append(self._watch.prefix_hit_async(known, group=number))

    def take_bad_blocks(self) -> set[int]:
        blocks: set[int] = set()
        while self._sweeping and self._sweeping[0].done():
            blocks.update(self._sweeping.popleft().result().bad_blocks)
        return blocks
