"""Checks a worker's own pool: after warm-up, in the sweep, and as blocks are allocated, filled or hit."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from kvguard.agents import Verdict
from kvguard.agents.execution import Pending
from kvguard.agents.health.loads import Store
from kvguard.agents.serving import FilledBlocks, ServingWatch
from kvguard.integrations.common.cache_spec import NULL_BLOCK
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.request import (
    Action,
    ByGroup,
    Decision,
    Filled,
    PrefixHit,
    Request,
    Running,
    Tables,
)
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
            watch.open_stored_digests(stores.capacity(cache.pools), stores.folder)
        # The engine's number for each pool's cache group, and the pool's own.
        self._groups = [
            (group, pool.layout.group) for group, pool in zip(cache.groups, cache.pools, strict=True)
        ]
        # Each comes with the requests in which it has found NaN, once it is done.
        self._unread: deque[tuple[Pending[Verdict], Mapping[str, Action]]] = deque()
        self._bad_blocks, self._rejected = set[int](), set[int]()
        self._null: Pending[Verdict] | None = None
        self._sample_due = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._unread or self._bad_blocks)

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
        self.sample(self._cache.full_blocks(request.tables, request.num_tokens))

    def sample(self, blocks: ByGroup) -> None:
        """Now and then samples a prompt's fp8 values. It takes two blocks, since one may be all padding."""
        if (now := time.monotonic()) < self._sample_due:
            return
        for group, pool in zip(self._cache.groups, self._cache.pools, strict=True):
            if pool in self._cache.fp8_pools and (own := blocks.get(group)):
                self._watch.fp8_range_async({own[0], own[-1]}, group=pool.layout.group)
                self._sample_due = now + _SAMPLE_SECONDS

    def scrub(self, to_compute: ByGroup) -> None:
        """A state's block is rightly stale until its request's first step has written it."""
        if self._cache.overlaid and not self._cache.engine_zeroes:
            return
        for (group, number), pool in zip(self._groups, self._cache.pools, strict=True):
            if group in to_compute and not pool.layout.is_state:
                blocks = to_compute[group]
                if self._rejected and (reported := self._rejected.intersection(blocks)):
                    self._watch.scrub_unreported(pool, list(reported))
                    blocks = [block for block in blocks if block not in reported]
                if blocks:
                    self._watch.scrub(blocks, group=number)
        if self._rejected:
            self._rejected.difference_update(*to_compute.values())

    def rejected(self, blocks: Sequence[int]) -> None:
        self._rejected.update(blocks)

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
        self._rejected.difference_update(to_load)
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
        if self._cache.fp8_pools:
            self.sample({each.group: list(each.blocks) for each in fills if len(each.blocks) > 1})

    def _by_pool(self, fills: Sequence[Filled]) -> list[FilledBlocks]:
        return [
            FilledBlocks(pool, blocks, request_id, content, model, on_nan)
            for group, pool in zip(self._cache.groups, self._cache.pools, strict=True)
            for request_id, own, blocks, content, keys, _, on_nan in fills
            if own == group and (blocks and {*blocks} != {NULL_BLOCK})
            for model in [stored_model_tag(self._weights, keys) if content else 0]
        ]

    def prefix_hit(self, hit: PrefixHit) -> Pending[Verdict]:
        by_pool = zip(self._cache.pools, self._cache.groups, strict=True)
        blocks = {pool: hit.blocks.get(group, ()) for pool, group in by_pool}
        return self._watch.hit_async(hit.request_id, blocks)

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
            knows_every_writer=self._stores.knows_every_writer(store) and not request.has_other_writer,
            zero=zero,
        )

    def sweep(self, round: SweepRound) -> None:
        if self._cache.separate_pools:
            self._clean_padding()
        elif not self._cache.overlaid and (not self._null or self._null.done()):
            self._null = self._watch.null_block_async()
        for group, number in self._groups:
            seen = round.seen.get(group, [])
            kept = dict(zip(seen, self._watch.digests(seen, group=number), strict=True))
            if unknown := [*round.new.get(group, []), *(block for block in seen if kept[block] is None)]:
                self._unread.append((self._watch.keep_async(unknown, group=number), {}))
            if known := [block for block in seen if kept[block] is not None]:
                self._unread.append((self._watch.swept_async(known, number), {}))

    def _clean_padding(self) -> None:
        """Where padding writes to block 0, a healthy server can have NaN there, and so that is no finding."""
        for pool in self._cache.pools:
            if not pool.layout.is_state:
                self._watch.scrub_unreported(pool, [NULL_BLOCK])

    def take_decisions(self) -> list[Decision]:
        """Decides on the requests whose filled blocks were found to have NaN."""
        decisions = []
        while self._unread and self._unread[0][0].done():
            check, with_nan = self._unread.popleft()
            self._bad_blocks.update(check.result().bad_blocks)
            decisions += [Decision.nan(*each) for each in with_nan.items()]
        return decisions

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks
