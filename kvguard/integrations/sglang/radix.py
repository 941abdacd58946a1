"""Tells the rules of ownership and the digests what happens to the pages and states of the radix cache."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf
from typing import Any

import numpy as np

from kvguard.check_types import CheckType
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import CacheGuard, WorkerGuard
from kvguard.integrations.common.ownership import ownership_reporter
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.radix_cache import Array, Prefix, RadixCacheGuard, Rejection
from kvguard.integrations.common.radix_ownership import RadixOwnership
from kvguard.integrations.common.request import Action, report_victim
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.sglang import introspect, states
from kvguard.integrations.sglang.allocations import Allocations
from kvguard.integrations.sglang.formats import SECOND
from kvguard.integrations.sglang.tracked import draw, may_retry, tracked


class RadixHooks:
    """There are digests only with an `CacheGuard`. `agrees` says that each step can stop a request."""

    def __init__(
        self,
        scheduler: Any,
        groups: Sequence[CacheGroup],
        guard: WorkerGuard,
        keys: introspect.ModelKeys,
        settings: GuardSettings,
        boundary: ErrorBoundary,
        patcher: Patcher,
    ) -> None:
        self._scheduler = scheduler
        self._guard = guard
        self._keys = keys
        self._boundary = boundary
        self._controls = settings.controls
        self.agrees = False
        self._copy_tables = introspect.table_reader(scheduler, groups)
        self._has_state = groups[-1].holds == "state"
        self._caches_states = self._has_state and states.caches_states(scheduler)
        self._groups = groups[:SECOND] if self._has_state and not self._caches_states else groups
        self._sees_checkpoints = self._caches_states and states.sees_checkpoints(scheduler)
        self._rejections: list[Rejection] = []
        self._load_done: Any = None  # the event of the latest load
        self._is_loading = False
        self._allocations = Allocations(scheduler, self._groups, self._allocated, guard, boundary, patcher)
        sizes = [introspect.num_pages(scheduler, group) for group in range(len(self._groups))]
        reporter = ownership_reporter(settings, introspect.is_first_rank())
        self._owners = RadixOwnership(self._groups, sizes, self._sees_checkpoints, reporter, boundary)
        self._owners.has_every_group = len(self._groups) == introspect.num_groups(scheduler)
        self._digests: RadixCacheGuard | None = None
        if isinstance(guard, CacheGuard) and guard.blocks.tables:
            free_pages = partial(introspect.free_pages, scheduler)
            self._digests = RadixCacheGuard(
                guard, scheduler.page_size, free_pages, settings, boundary.reporter
            )
            self._digests.hears_late(self._allocations.catch_up, self._allocations.defer)
        patcher.wrap(scheduler.tree_cache, "BasePrefixCache.checkpoint", self._checkpoint)
        if introspect.store(scheduler):
            controller = scheduler.tree_cache.cache_controller
            patcher.wrap(controller, "HiCacheController.start_loading", self._start_loading)
            patcher.wrap(
                controller.l2_transfer_engine, "L2TransferEngine.submit_host_to_device", self._copy_to_device
            )

    @property
    def has_work(self) -> bool:
        return bool(self._allocations.deferred or (self._digests and self._digests.has_work))

    def computed(self, step: int, controls: Controls) -> None:
        """Every step up to this one is over."""
        self._controls = controls
        if self._digests:
            self._digests.controls = controls
        self._allocations.computed(step)
        if self._digests:
            self._digests.computed(step)

    def launching(self, batch: Any) -> None:
        if self._sees_checkpoints and (slots := states.checkpoints(batch)):
            self._allocations.defer(lambda: self._owners.checkpointed(slots()))

    def admit(self, batch: Any, hitters: Sequence[Any]) -> None:
        """Copies the tables of these requests' prefix hits, with no wait."""
        attempt = partial(self._boundary.attempt, CheckType.KEPT_DIGEST)
        sources = cache(states.sources(batch)) if self._caches_states else dict
        hits = [hit for req in hitters if (hit := attempt(self._hit, req, sources))]
        self._allocations.defer(partial(self._start_hits, hits))

    def rejections(self) -> list[Rejection]:
        """Checks the hits that `admit` has noted. It waits, so it is best called after the step's launch."""
        self._allocations.computed(inf)
        if (done := self._load_done) is not None:
            self._load_done = None
            done.synchronize()
        rejections, self._rejections = self._rejections, []
        return rejections + (self._digests.rejections() if self._digests else [])

    def late_rejections(self) -> list[Rejection]:
        return self._digests.rejections() if self._digests else []

    def wrong_pages(self, step: int) -> list[Rejection]:
        """Names the requests that the radix cache gave another's pages, before this step was launched."""
        rejections: list[Rejection] = []
        found = self._owners.wrong_pages
        if self._allocations.deferred or found:
            self._allocations.computed(step - 1)
            while found and found[0][0] < step:
                rejections.append(found.popleft()[1])
        return rejections

    def holders(self, requests: Callable[[], list[Any]]) -> list[Rejection]:
        """Rejects the running requests whose pages the sweep has found bad. Their tokens may be garbage."""
        if not (self._digests and self._digests.swept_bad):
            return []
        self._allocations.catch_up()
        live = (req for req in requests() if req.kv.holds_kv and self._scheduler.still_in_batch(req))
        by_id = {req.rid: req for req in live if not tracked(req).decision}
        prefixes = (self._prefix(req, req.kv.kv_committed_len)() for req in by_id.values())
        rejections = []
        for request_id, page, good_tokens in self._digests.holders(prefixes):
            action = self._action(req := by_id[request_id]) if self.agrees else "continue"
            if action == "recompute" and len(req.output_ids) > tracked(req).outputs_at_start:
                action = "fail"
            decision = report_victim(self._boundary.reporter, request_id, [page], action)
            rejections.append(Rejection(decision, good_tokens))
        return rejections

    def suspect(self, prefix: Prefix, hit_tokens: int) -> None:
        if self._digests:
            self._allocations.catch_up()
            self._digests.suspect(prefix, hit_tokens)

    def forget_digests(self) -> None:
        if self._digests:
            self._digests.forget_all()

    def _allocated(self, group: int, pages: Array, is_loaded: bool = False) -> None:
        self._owners.allocated(group, pages, is_loaded)
        if self._digests:
            self._digests.allocated(group, pages, is_loaded)

    def _prefix(self, req: Any, num_tokens: int) -> Callable[[], Prefix]:
        """The result waits for the device, and gives the request's pages and its own slot as they are now."""
        num_tokens -= num_tokens % self._scheduler.page_size
        tables = self._copy_tables(req, num_tokens)
        prefix = Prefix(
            req.rid,
            (),
            introspect.token_ids(req, num_tokens),
            introspect.namespace(req),
            req.lora_id or "",
            self._keys.of(req) if self._scheduler.enable_hierarchical_cache else {},
            introspect.has_own_tokens(req),
            introspect.role(self._scheduler) != "decode",
            req.kv.kv_committed_len,
        )
        return lambda: prefix._replace(tables=tables())

    def _hit(self, req: Any, sources: Callable[[], dict[int, int]]) -> Callable[[], None]:
        read_prefix, role = self._prefix(req, tracked(req).hit), introspect.role(self._scheduler)
        options = draw(req), introspect.store(self._scheduler), may_retry(req, role)
        action = self._action(req) if self._controls.enabled else None
        is_drill = tracked(req).is_drill and role != "decode"  # where the transfer is damaged
        # A load fills the cache's slot and the request's own alike, and only the first stays as it is.
        is_loaded = self._caches_states and req.mamba_host_hit_length
        loaded_slot = states.cached_slot(self._scheduler, req) if is_loaded else None

        def start() -> None:
            prefix = read_prefix()
            if self._caches_states:
                own_slot = prefix.tables[SECOND]
                self._allocated(SECOND, own_slot)
                slot = sources().get(own_slot.item(), NULL_BLOCK)
                if loaded_slot and slot == NULL_BLOCK:
                    slot = loaded_slot()
                    prefix = prefix._replace(is_text=prefix.is_text and slot != NULL_BLOCK)
                prefix = _with_state(prefix, slot)
            if rejection := self._owners.hit(prefix, action):
                self._rejections.append(rejection)
            elif self._digests:
                self._digests.hit(prefix._replace(is_drill=prefix.is_text) if is_drill else prefix, *options)

        return start

    def _start_hits(self, hits: list[Callable[[], None]]) -> None:
        if self._digests:
            self._digests.next_step()
        with self._guard.batch():
            for start in hits:
                self._boundary.attempt(CheckType.KEPT_DIGEST, start)

    def _checkpoint(self, original: Original, req: Any) -> None:
        original()
        with self._boundary:
            if req.kv.holds_kv and req.kv.cache_protected_len:
                # To wait for the table here would hold this step's tokens until the next step had ended.
                prefix = self._prefix(req, req.kv.cache_protected_len)
                slot = states.cached_slot(self._scheduler, req) if self._caches_states else None
                action = self._action_for_wrong_pages(req)
                self._allocations.defer(
                    partial(self._cached, prefix, slot, self._scheduler.forward_ct, action)
                )

    def _cached(
        self, read: Callable[[], Prefix], slot: Callable[[], int] | None, step: int, action: Action | None
    ) -> None:
        prefix = _with_state(read(), slot()) if slot else read()
        self._owners.cached(prefix, step, action)
        if self._digests:
            self._digests.cached(prefix, step)

    def _action_for_wrong_pages(self, req: Any) -> Action | None:
        """The ranks agree on it with the logits. A prefill server has sent its last chunk by then."""
        if req.finished() or not self._controls.enabled:
            return None
        if not self._controls.enforces and tracked(req).hit:  # whose check may have reported the same pages
            return None
        is_sent = introspect.role(self._scheduler) == "prefill" and req.extend_end >= len(
            req.origin_input_ids
        )
        return self._action(req) if self.agrees and not is_sent else "continue"

    def _action(self, req: Any) -> Action:
        actions, role = self._controls.actions, introspect.role(self._scheduler)
        return (actions if may_retry(req, role) else actions.without_retry()).on_corrupt

    def _start_loading(self, original: Original) -> Any:
        """The same copies also bring a retracted request back, whose pages are not the radix cache's."""
        self._is_loading = True
        try:
            return original()
        finally:
            self._is_loading = False

    def _copy_to_device(self, original: Original, transfers: list[Any]) -> Any:
        if not self._is_loading:
            return original()
        # This comes first, since HiCache allocates a window's pages past our hook.
        with self._boundary:
            self._allocations.catch_up()
            for group in range(len(self._groups)):
                self._allocated(group, introspect.loaded_pages(self._scheduler, group, transfers), True)
        completion = original()
        self._load_done = getattr(completion, "finish_event", None)
        return completion


def _with_state(prefix: Prefix, slot: int) -> Prefix:
    slots = np.zeros_like(pages := prefix.tables[0])
    slots[-1:] = slot
    return prefix._replace(tables=[pages, slots])
