"""Binds one rank's cache to kvguard's checks, and tells them what happens to its pages."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np

from kvguard.check_types import CheckType, Reason
from kvguard.integrations.common.audit_plan import describe_budget, why_no_audits
from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.controls import ControlFile, Controls
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.forward import ForwardGuard
from kvguard.integrations.common.guard import InProcessGuard, NullGuard, WorkerGuard, create_guard
from kvguard.integrations.common.ownership import BlockContents, ownership_reporter, ownership_summary
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.plugin import UnguardedError
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.radix_cache import (
    Array,
    Prefix,
    RadixCacheGuard,
    Rejection,
    radix_cache_summary,
)
from kvguard.integrations.common.request import Action, Request
from kvguard.integrations.common.rounds import Rounds
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import StorePlan
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.allocations import Allocations
from kvguard.integrations.sglang.formats import describe_cache
from kvguard.integrations.sglang.tracked import draw, may_retry, tracked


class RankGuard:
    """If its cache cannot be checked, it counts each transfer as unverified and does nothing else."""

    def __init__(
        self,
        scheduler: Any,
        settings: GuardSettings,
        boundary: ErrorBoundary,
        patcher: Patcher,
        refuse: Callable[[Controls], None],
        notes: Sequence[str],
        cannot_audit: str | None,
    ) -> None:
        self.groups: Sequence[CacheGroup] = ()
        self._cannot_audit = cannot_audit
        self._scheduler, self._settings, self.controls = scheduler, settings, settings.controls
        self.boundary = boundary
        self.patcher = patcher
        self._control_file = ControlFile(settings.control_file, self.controls, self.boundary.reporter, refuse)
        self.keys = introspect.ModelKeys(scheduler, settings, self.boundary)
        self.guard: WorkerGuard = NullGuard(self.boundary, settings)
        self._radix: RadixCacheGuard | None = None
        self._copy_tables: introspect.TableReader = lambda req, num_tokens: lambda: [np.zeros(0, int)]
        self._load_done: Any = None  # the event of the latest load
        self._is_loading = False
        self._rounds = Rounds()
        self.forward: ForwardGuard | None = None
        try:
            with patcher.all_or_nothing():
                self._bind(notes)
        except UnguardedError:
            raise
        except Exception as error:
            self.boundary.failed_to_start(error)

    @property
    def audits(self) -> bool:
        return bool(self.groups) and not self._cannot_audit

    @property
    def has_work(self) -> bool:
        if self._radix and (self._allocations.deferred or self._radix.has_work):
            return True
        return self._control_file.current is not self.controls

    def computed(self, step: int) -> None:
        """Every step up to this one is over."""
        if (controls := self._control_file.current) is not self.controls:
            self.controls = controls
            self.guard.set_controls(controls)
            if self.forward:
                self.forward.set_controls(controls)
        if self._radix:
            self._radix.controls = controls
            self._allocations.computed(step)
            self._radix.computed(step)

    def stepped(self) -> None:
        """A step has ended, so the cache has its memory. Once a round, this cleans the padding's page."""
        self.guard.advance()
        if self._rounds.begin() and self.controls.enforces:
            self.guard.sweep(SweepRound({}, {}))

    def admit(self, reqs: Sequence[Any]) -> bool:
        """Copies the tables of new prefix hits, with no wait. All ranks say alike whether there is any."""
        hitters = []
        for req in reqs:
            if (own := tracked(req)).admitted_after != req.retraction_count:
                # Its prefix then has pages that are not the radix cache's.
                is_decode = introspect.role(self._scheduler) == "decode"
                has_own = is_decode or introspect.is_streaming(req)
                own.admitted_after = req.retraction_count
                own.decision = own.decision if is_decode else None  # where a retraction keeps the KV
                own.hit = req.kv.cache_protected_len if has_own else req.prefix_len
                own.outputs_at_start = len(req.output_ids)
                hitters += [req] if own.hit else []
                if own.recomputations and self.forward:
                    self.forward.began_again([req.rid])
        if hitters and self._radix:
            hits = (
                self.boundary.attempt(CheckType.KEPT_DIGEST, self._hit, self._radix, req) for req in hitters
            )
            start = partial(self._start_hits, self._radix, list(filter(None, hits)))
            self.boundary.attempt(CheckType.KEPT_DIGEST, self._allocations.defer, start)
        return bool(hitters)

    def rejections(self) -> list[Rejection]:
        """Checks the hits that `admit` has noted. It waits, so it is best called after the step's launch."""
        return (self._radix and self.boundary.attempt(None, self._wait, self._radix)) or []

    def wrong_pages(self, step: int) -> list[Rejection]:
        """Names the requests that the radix cache gave another's pages, before this step was launched."""
        rejections: list[Rejection] = []
        if self._radix and (self._allocations.deferred or self._radix.wrong_pages):
            self._allocations.computed(step - 1)
            while self._radix.wrong_pages and self._radix.wrong_pages[0][0] < step:
                rejections.append(self._radix.wrong_pages.popleft()[1])
        return rejections

    def described(self, req: Any, num_tokens: int) -> tuple[Request, list[Array]]:
        """In the place of an image the ids are a hash of it, which two servers need not take alike."""
        tables = self._tables(req, num_tokens)
        ids = introspect.token_ids(req, num_tokens) if req.resumable_by_rebootstrap else None
        lists = [each.tolist() for each in tables]
        return Request(req.rid, lists, num_tokens, ids, self.keys.of(req), draw(req)), tables

    def suspect(self, prefix: Prefix, hit_tokens: int) -> None:
        if self._radix:
            self._allocations.catch_up()
            self._radix.suspect(prefix, hit_tokens)

    def suspect_request(self, req: Any) -> None:
        if req.kv.holds_kv:
            self.suspect(Prefix(req.rid, self._tables(req, req.kv.cache_protected_len)), tracked(req).hit)

    def rejected(self, req: Any) -> None:
        """The request has an incident, so the NaN that it computes or leaves behind is no new one."""
        if self.forward:
            self.forward.explained(req.rid)
        if req.kv.holds_kv and self._scheduler.page_size > 1:
            self.guard.rejected(np.concatenate(self._tables(req, req.kv.kv_allocated_len)).tolist())

    def settle_doubts(self, reqs: Sequence[Any]) -> None:
        """Compares what the step just enqueued has computed again with what was doubted."""
        for req in reqs:
            if 0 < (own := tracked(req)).compare_at <= req.extend_end and not own.decision:
                own.compare_at = 0
                introspect.wait_for_step(self._scheduler)
                self.guard.recomputed(req.rid, [each.tolist() for each in self._tables(req, req.extend_end)])
                self.guard.decisions()  # the doubted pages now know the verdict themselves

    def weights_changed(self) -> None:
        self.keys.weights_changed()
        self.guard.weights_changed()

    def sleep(self) -> None:
        """The cache's memory is about to be taken away. SGLang is idle, and empties the radix cache."""
        self.computed(self._scheduler.forward_ct)
        self.guard.sleep()
        if self._radix:
            self._radix.forget_all()

    def _bind(self, notes: Sequence[str]) -> None:
        scheduler, settings = self._scheduler, self._settings
        try:
            if why := introspect.why_not_covered(scheduler):
                raise ValueError(why)
            pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
            layers, groups = describe_cache(pool, introspect.shard(scheduler))
            cache = WorkerPools(layers, groups, separate_pools=True)
        except ValueError as error:
            self.boundary.report_unguarded(str(error))
            self.guard = NullGuard(self.boundary, settings, Reason.NOT_COVERED)
            return
        if introspect.has_dummy_weights():  # whose KV is rightly too small for fp8
            cache.fp8_pools.clear()
        stores, why = introspect.store_plan(scheduler, settings), introspect.why_no_digests(scheduler)
        has_digests = not why and not all(pool.layout.is_state for pool in cache.pools)
        own = [radix_cache_summary(cache)]
        if not has_digests:
            own = [f"prefix hits: no digests, because {why or 'nothing is covered'}"]
        own.append(ownership_summary(None if has_digests else why or "nothing is covered"))
        cache.quantized = scheduler.model_config.quantization is not None
        self._cannot_audit = why = why_no_audits(groups, stores.stores, settings) or self._cannot_audit
        own.append(f"audit: none, because {why}" if why else f"audit: {describe_budget(settings)}")
        cache.may_be_lossy = stores.may_be_lossy
        checked_stores = stores if has_digests else StorePlan()
        guard = create_guard(cache, settings, self.boundary, checked_stores, [*own, *notes])
        if not isinstance(guard, InProcessGuard):
            self.guard = guard
            return
        guard.warmed_up()
        radix = None
        if has_digests:
            free_pages = partial(introspect.free_pages, scheduler)
            reporter = ownership_reporter(settings, introspect.is_first_rank())
            contents = BlockContents(introspect.num_pages(scheduler), False, reporter, self.boundary)
            radix = RadixCacheGuard(
                guard, scheduler.page_size, free_pages, settings, self.boundary.reporter, contents
            )
        scrub = partial(guard.allocated, to_load=())
        self._allocations = Allocations(scheduler, radix, scrub, self.boundary, self.patcher)
        if radix:
            radix.hears_late(self._allocations.catch_up, self._allocations.defer)
            self.patcher.wrap(scheduler.tree_cache, "BasePrefixCache.checkpoint", self._checkpoint, radix)
        if radix and stores.stores:
            controller = scheduler.tree_cache.cache_controller
            self.patcher.wrap(controller, "HiCacheController.start_loading", self._start_loading)
            self.patcher.wrap(
                controller.l2_transfer_engine,
                "L2TransferEngine.submit_host_to_device",
                self._copy_to_device,
                radix,
            )
        self.guard, self._radix, self._copy_tables = guard, radix, introspect.table_reader(scheduler)
        self.groups = groups if cache.audited else ()

    def _tables(self, req: Any, num_tokens: int) -> list[Array]:
        return self._copy_tables(req, num_tokens)()

    def _prefix(self, req: Any, num_tokens: int) -> Callable[[], Prefix]:
        """The result waits for the device, and gives the request's pages as they are now."""
        num_tokens -= num_tokens % self._scheduler.page_size
        tables, ids = self._copy_tables(req, num_tokens), introspect.token_ids(req, num_tokens)
        keys = self.keys.of(req) if self._scheduler.enable_hierarchical_cache else {}
        namespace, is_text = introspect.namespace(req), introspect.has_own_tokens(req)
        prefix = Prefix(req.rid, (), ids, namespace, req.lora_id or "", keys, is_text)
        return lambda: prefix._replace(tables=tables())

    def _hit(self, radix: RadixCacheGuard, req: Any) -> Callable[[], None]:
        prefix = self._prefix(req, tracked(req).hit)
        rest = draw(req), introspect.store(self._scheduler), may_retry(req, introspect.role(self._scheduler))
        return lambda: radix.hit(prefix(), *rest)

    def _start_hits(self, radix: RadixCacheGuard, hits: list[Callable[[], None]]) -> None:
        radix.next_step()
        with self.guard.batch():
            for start in hits:
                self.boundary.attempt(CheckType.KEPT_DIGEST, start)

    def _wait(self, radix: RadixCacheGuard) -> list[Rejection]:
        self._allocations.computed(inf)
        if (done := self._load_done) is not None:
            self._load_done = None
            done.synchronize()
        return radix.rejections()

    def _checkpoint(self, radix: RadixCacheGuard, original: Original, req: Any) -> None:
        original()
        with self.boundary:
            if req.kv.holds_kv and req.kv.cache_protected_len:
                # To wait for the table here would hold this step's tokens until the next step had ended.
                prefix, step = self._prefix(req, req.kv.cache_protected_len), self._scheduler.forward_ct
                action = None if req.finished() else self._action_for_wrong_pages(req)
                self._allocations.defer(lambda: radix.cached(prefix(), step, action))

    def _action_for_wrong_pages(self, req: Any) -> Action | None:
        """The ranks agree on it with the logits. A prefill server has sent its last chunk by then."""
        role, actions = introspect.role(self._scheduler), self.controls.actions
        if not self.controls.enforces and tracked(req).hit:  # whose check may have reported the same pages
            return None
        if not self.forward or (role == "prefill" and req.extend_end >= len(req.origin_input_ids)):
            return "continue"
        return (actions if may_retry(req, role) else actions.without_retry()).on_corrupt

    def _start_loading(self, original: Original) -> Any:
        """The same copies also bring a retracted request back, whose pages are not the radix cache's."""
        self._is_loading = True
        try:
            return original()
        finally:
            self._is_loading = False

    def _copy_to_device(self, radix: RadixCacheGuard, original: Original, transfers: list[Any]) -> Any:
        if not self._is_loading:
            return original()
        # This comes first, since HiCache allocates a window's pages past our hook.
        with self.boundary:
            self._allocations.catch_up()
            for group, pool in enumerate(introspect.paged_pools(self._scheduler)):
                for own in (each for each in transfers if each.device_pool is pool):
                    pages = np.unique(own.device_indices.cpu().numpy() // pool.page_size)
                    radix.allocated(group, pages, is_loaded=True)
        completion = original()
        self._load_done = getattr(completion, "finish_event", None)
        return completion
