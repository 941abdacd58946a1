"""A worker's own pool: after warm-up, as blocks change owners, and now and then."""

from collections.abc import Sequence
from typing import Any

from kvguard.agents import Verdict, Watch
from kvguard.agents.pending import Pending
from kvguard.integrations.vllm.cache import Cache
from kvguard.integrations.vllm.facts import Tables
from kvguard.integrations.vllm.messages import Orders, Results, Round


class Upkeep:
    def __init__(self, cache: Cache, zero: bool, engine_zeroes: bool, **options: Any) -> None:
        self._watch = Watch(cache.pools, zero=zero, **options)
        self._pools = [
            (group, pool.layout.group) for group, pool in zip(cache.groups, cache.pools, strict=True)
        ]
        self._reads_stale = not cache.overlaid
        self._scrubs = self._reads_stale and not engine_zeroes
        self._sweeping: list[Pending[Verdict]] = []
        self._null: Pending[Verdict] | None = None

    def summary(self) -> str:
        if not self._reads_stale:
            return "the pool: stale bytes are not scanned, because cache groups of unlike formats share them"
        return "the pool: all checks" + ", but for recycled blocks, which vLLM zeroes" * (not self._scrubs)

    def warmed_up(self) -> None:
        if self._scrubs:
            self._watch.warmed_up()

    def tail(self, request_id: str, tables: Tables, tokens: int) -> Pending[Verdict] | None:
        """A transfer brings whole blocks, with whatever the sender had past the last token."""
        if self._reads_stale:
            return self._watch.tail_async(tables, tokens, request_id)
        return None

    def take(self, orders: Orders) -> None:
        """Before the forward pass."""
        if taken := [*orders.refilled, *(block for blocks in orders.fresh.values() for block in blocks)]:
            for _, number in self._pools:
                self._watch.forget(taken, group=number)
        for group, number in self._pools:
            if self._scrubs and group in orders.fresh:
                self._watch.scrub(orders.fresh[group], group=number)
        if orders.round:
            self._start_round(orders.round)

    def collect(self, results: Results) -> None:
        while self._sweeping and self._sweeping[0].done():
            results.bad_blocks.update(self._sweeping.pop(0).result().bad_blocks)

    def _start_round(self, round: Round) -> None:
        if self._reads_stale and (not self._null or self._null.done()):
            self._null = self._watch.null_block_async()
        for group, number in self._pools:
            self._sweep(number, round.new.get(group, []), round.seen.get(group, []))

    def _sweep(self, number: int, new: Sequence[int], seen: Sequence[int]) -> None:
        kept = dict(zip(seen, self._watch.digests(seen, group=number), strict=True))
        if unknown := [*new, *(block for block in seen if kept[block] is None)]:
            self._sweeping.append(self._watch.keep_async(unknown, group=number))
        if known := [block for block in seen if kept[block] is not None]:
            self._sweeping.append(self._watch.prefix_hit_async(known, group=number))
