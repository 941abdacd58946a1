"""Checks a worker's own pool: after warm-up, in the sweep, and as blocks are allocated, filled or hit."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain

from kvguard.agents import Verdict
from kvguard.agents.execution import Pending
from kvguard.agents.health.loads import Store
from kvguard.agents.serving import FilledBlocks, ServingWatch
from kvguard.integrations.common.cache_spec import NULL_BLOCK
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.request import ByGroup, Filled, PrefixHit, Request, Running, Tables
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import StorePlan, stored_model_tag

_SAMPLE_SECONDS = 1.0


class PoolHealth:
    """`WorkerGuard` says what each method is for."""

    def __init__(
        self, watch: ServingWatch, cache: WorkerPools, stores: StorePlan, settings: GuardSettings
    ) -> None:
        self._watch, self._cache, self._is_warm = watch, cache, False
        self._stores, self._weights = stores, settings.weights
        if stores.stores:
            watch.open_stored_digests(settings.store_digests, stores.folder)
        # The engine's number for each pool's cache group, and the pool's own.
        self._groups = [
            (group, pool.layout.group) for group, pool in zip(cache.groups, cache.pools, strict=True)
        ]
        self._unread: deque[Pending[Verdict]] = deque()
        self._null: Pending[Verdict] | None = None
        self._sample_due = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._unread

    def summary(self) -> str:
        if self._cache.overlaid:
            but = "scanned only as the engine zeroes them" if self._cache.engine_zeroes else "not scanned"
            return f"the pool: stale bytes are {but}, because cache groups of unlike formats share them"
        return "the pool: all checks"

    def warmed_up(self) -> None:
        was_warm, self._is_warm = self._is_warm, True
        if not (self._cache.overlaid or self._cache.engine_zeroes or was_warm):
            self._watch.warmed_up_from(NULL_BLOCK + self._cache.separate_pools)

    def tail(self, request_id: str, tables: Tables, num_tokens: int) -> Pending[Verdict] | None:
        """Scans past the last token, since a transfer brings whole blocks with whatever they hold."""
        if self._cache.overlaid or all(pool.layout.block_size == 1 for pool in self._cache.pools):
            return None
        return self._watch.tail_async(tables, num_tokens, request_id)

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

    def scrub(self, to_compute: ByGroup) -> None:
        """A state's block is rightly stale until its request's first step has written it."""
        if self._cache.overlaid and not self._cache.engine_zeroes:
            return
        for (group, number), pool in zip(self._groups, self._cache.pools, strict=True):
            if group in to_compute and not pool.layout.is_state:
                self._watch.scrub(to_compute[group], group=number)

    def running(self, request: Running) -> Pending[Verdict] | None:
        by_pool = zip(self._cache.pools, self._cache.groups, strict=True)
        blocks = {pool: request.blocks[group] for pool, group in by_pool if group in request.blocks}
        return self._watch.running_async(request.request_id, blocks) if blocks else None

    def began(self, request: Running) -> Verdict | None:
        """Before a request's first token, a convolution's inputs are zeros. A short step leaves some."""
        earlier = [
            (name, conv[request.blocks[group], :, : -request.first_tokens])
            for group, (name, conv) in self._cache.convs.items()
            if group in request.blocks and request.first_tokens < conv.shape[2]
        ]
        stale = next((name for name, inputs in earlier if inputs.any()), None)
        return self._watch.began(request.request_id, stale) if earlier else None

    def forget(self, blocks: Sequence[int]) -> None:
        for _, number in self._groups:
            self._watch.forget(blocks, group=number)

    def reallocated(self, by_group: ByGroup, to_load: Sequence[int]) -> None:
        """Groups that share their memory share their block ids. Separate pools even differ in size."""
        if not self._cache.separate_pools:
            self.forget([*to_load, *chain(*by_group.values())])
            return
        for group, number in self._groups:
            self._watch.forget(by_group.get(group, ()), group=number)

    def filled(self, fills: Sequence[Filled], is_reported: Callable[[str], bool]) -> None:
        """`is_reported` says whether a request's seal has found NaN or Inf."""
        if unread := self._by_pool([each for each in fills if not each.is_read]):
            self._watch.filled_unread(unread)
        if read := self._by_pool([each for each in fills if each.is_read]):
            self._unread.append(self._watch.filled_async(read, is_reported))

    def _by_pool(self, fills: Sequence[Filled]) -> list[FilledBlocks]:
        return [
            FilledBlocks(pool, blocks, request_id, content, model)
            for group, pool in zip(self._cache.groups, self._cache.pools, strict=True)
            for request_id, own, blocks, content, keys, _ in fills
            if own == group and (blocks and {*blocks} != {NULL_BLOCK})
            for model in [stored_model_tag(self._weights, keys) if content else 0]
        ]

    def prefix_hit(self, hit: PrefixHit) -> Pending[Verdict]:
        by_pool = zip(self._cache.pools, self._cache.groups, strict=True)
        blocks = {pool: hit.blocks.get(group, ()) for pool, group in by_pool}
        return self._watch.hit_async(hit.request_id, blocks, hit.left_out)

    def loaded(self, request: Request, store: Store, zero: bool) -> Pending[Verdict]:
        cache = self._cache
        return self._watch.loaded_async(
            request.request_id,
            cache.tables(request.tables, request.num_tokens),
            request.num_tokens,
            cache.starts(request.starts),
            cache.content_keys(request.content_keys, request.num_tokens),
            store,
            model=stored_model_tag(self._weights, request.keys),
            doubt=request.doubt or self._stores.doubt(store),
            zero=zero,
        )

    def sweep(self, round: SweepRound) -> None:
        if not self._cache.overlaid and (not self._null or self._null.done()):
            self._null = self._watch.null_block_async()
        for group, number in self._groups:
            seen = round.seen.get(group, [])
            kept = dict(zip(seen, self._watch.digests(seen, group=number), strict=True))
            if unknown := [*round.new.get(group, []), *(block for block in seen if kept[block] is None)]:
                self._unread.append(self._watch.keep_async(unknown, group=number))
            if known := [block for block in seen if kept[block] is not None]:
                self._unread.append(self._watch.prefix_hit_async(known, group=number))

    def take_bad_blocks(self) -> set[int]:
        blocks: set[int] = set()
        while self._unread and self._unread[0].done():
            blocks.update(self._unread.popleft().result().bad_blocks)
        return blocks
