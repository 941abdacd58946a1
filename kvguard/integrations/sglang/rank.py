"""Binds one rank's cache to kvguard's checks, and tells them what happens to its pages."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvguard.check_types import CheckType, Reason
from kvguard.drill_salts import UsedSalts, is_drill_salt
from kvguard.events.receipts import Source
from kvguard.integrations.common.audit_plan import describe_budget, why_no_audits
from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.controls import ControlFile, Controls
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.forward import ForwardGuard
from kvguard.integrations.common.guard import CacheGuard, NullGuard, WorkerGuard
from kvguard.integrations.common.ownership import ownership_summary
from kvguard.integrations.common.patcher import Patcher
from kvguard.integrations.common.plugin import UnguardedError
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.radix_cache import (
    Array,
    Prefix,
    Rejection,
    radix_cache_summary,
)
from kvguard.integrations.common.receipts import Receipts
from kvguard.integrations.common.request import Decision, Request, drills
from kvguard.integrations.common.rounds import Rounds
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.start import create_guard
from kvguard.integrations.common.stores import StorePlan
from kvguard.integrations.sglang import introspect, states
from kvguard.integrations.sglang.allocations import Allocations
from kvguard.integrations.sglang.formats import describe_cache, why_no_recomputation
from kvguard.integrations.sglang.frames import TRANSFER_BACKENDS
from kvguard.integrations.sglang.radix import RadixHooks
from kvguard.integrations.sglang.tracked import draw, tracked


class RankGuard:
    """If its cache cannot be checked, it counts each transfer as unverified."""

    def __init__(
        self,
        scheduler: Any,
        settings: GuardSettings,
        boundary: ErrorBoundary,
        patcher: Patcher,
        refuse: Callable[[Controls], None],
        notes: Sequence[str],
        cannot_audit: str | None,
        runs_ahead: bool,
    ) -> None:
        self.groups: Sequence[CacheGroup] = ()
        self._cannot_audit = cannot_audit
        self._scheduler, self._settings, self.controls = scheduler, settings, settings.controls
        self.boundary = boundary
        self.patcher = patcher
        self._control_file = ControlFile(settings.control_file, self.controls, self.boundary.reporter, refuse)
        self.keys = introspect.ModelKeys(scheduler, settings, self.boundary)
        self.guard: WorkerGuard = NullGuard(self.boundary, settings)
        self._radix: RadixHooks | None = None
        self._allocations: Allocations | None = None  # unless the radix cache's hooks have them
        self._copy_tables: introspect.TableReader = lambda req, num_tokens: lambda: [np.zeros(0, int)]
        self._rounds = Rounds()
        self._used_salts = UsedSalts()
        self.receipts = Receipts(boundary.reporter, 1, introspect.is_first_rank())
        self.receipts.count_in_engines_registry()
        self.forward: ForwardGuard | None = None
        self.unchecked: dict[Any, None] = {}  # the requests that run ahead of their sidecar's verdict
        self.runs_ahead = runs_ahead  # alike on all ranks, even if one has no guard
        try:
            with patcher.all_or_nothing():
                self._bind(notes)
        except UnguardedError:
            raise
        except Exception as error:
            self.boundary.failed_to_start(error)
        self.guard.runs_ahead = runs_ahead

    @property
    def audits(self) -> bool:
        return bool(self.groups) and not self._cannot_audit

    @property
    def has_work(self) -> bool:
        if (self._radix and self._radix.has_work) or (self._allocations and self._allocations.deferred):
            return True
        return self._control_file.current is not self.controls

    def check_forward_with(self, forward: ForwardGuard) -> None:
        self.forward = forward
        if self._radix:
            self._radix.agrees = True

    def computed(self, step: int) -> None:
        """Every step up to this one is over."""
        if (controls := self._control_file.current) is not self.controls:
            self.controls = controls
            self.guard.set_controls(controls)
            if self.forward:
                self.forward.set_controls(controls)
        if self._radix:
            self._radix.computed(step, controls)
        elif self._allocations:
            self._allocations.computed(step)

    def stepped(self) -> None:
        """A step has ended, so the cache has its memory. Once a round, this cleans the padding's page."""
        self.guard.advance()
        if self._rounds.begin() and self.controls.enforces:
            self.guard.sweep(SweepRound({}, {}))

    def admit(self, batch: Any) -> bool:
        """Copies the tables of new prefix hits, with no wait. All ranks say alike whether there is any."""
        hitters = []
        self.receipts.take(self.guard.take_outcomes())
        self.guard.begin_step(self._scheduler.forward_ct)
        for req in batch.reqs:
            if (own := tracked(req)).admitted_after != req.retraction_count:
                # Its prefix then has pages that are not the radix cache's.
                is_decode = introspect.role(self._scheduler) == "decode"
                has_own = is_decode or introspect.is_streaming(req)
                own.admitted_after = req.retraction_count
                # A decode server's retraction keeps the KV, and any keeps the tokens that ran ahead.
                if not (is_decode or req in self.unchecked):
                    own.decision = None
                own.hit = req.kv.cache_protected_len if has_own else req.prefix_len
                own.outputs_at_start = len(req.output_ids)
                hitters += [req] if own.hit else []
                if self.runs_ahead and (own.hit or own.has_arrived):
                    self._run_ahead(req, is_decode)
                if len(req.output_ids) <= is_decode:  # whose first token comes with the transfer
                    self._open_account(req, is_decode)
                own.is_drill = bool(self.controls.drill_secret or drills) and self._is_to_be_damaged(req)
                if own.recomputations and self.forward:
                    self.forward.began_again([req.rid])
        if hitters and self._radix:
            self.boundary.attempt(CheckType.KEPT_DIGEST, self._radix.admit, batch, hitters)
        return bool(hitters)

    def finished(self, req: Any) -> None:
        """SGLang counts the prompt of each request whose end it sends, but for a health check's."""
        self.receipts.take(self.guard.take_outcomes())
        self.receipts.finished(req.rid, not req.rid.startswith("HEALTH_CHECK"))

    def launching(self, batch: Any) -> None:
        if self._radix:
            self._radix.launching(batch)

    def rejections(self) -> list[Rejection]:
        """Checks the hits that `admit` has noted. It waits, so it is best called after the step's launch."""
        return (self._radix and self.boundary.attempt(None, self._radix.rejections)) or []

    def transfer_rejections(self, decisions: list[Decision]) -> list[Rejection]:
        """A sidecar's verdict is late, so the radix cache may have a bad transfer's pages already."""
        hits = {req.rid: tracked(req).hit for req in self.unchecked} if decisions else {}
        return [Rejection(each, hits.get(each.request_id), stops_others=True) for each in decisions]

    def late_rejections(self) -> list[Rejection]:
        """Returns what a sidecar has found of hits and loads by now."""
        return (self._radix and self.boundary.attempt(None, self._radix.late_rejections)) or []

    def wrong_pages(self, step: int) -> list[Rejection]:
        return self._radix.wrong_pages(step) if self._radix else []

    def holders(self, requests: Callable[[], list[Any]]) -> list[Rejection]:
        return (self._radix and self.boundary.attempt(None, self._radix.holders, requests)) or []

    def described(self, req: Any, num_tokens: int) -> tuple[Request, list[Array]]:
        """In the place of an image the ids are a hash of it, which two servers need not take alike."""
        tables = self._tables(req, num_tokens)
        ids = introspect.token_ids(req, num_tokens) if req.resumable_by_rebootstrap else None
        lists = [each.tolist() for each in tables]
        return Request(req.rid, lists, num_tokens, ids, self.keys.of(req), draw(req)), tables

    def suspect(self, prefix: Prefix, hit_tokens: int) -> None:
        if self._radix:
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
            self._radix.forget_digests()

    def _run_ahead(self, req: Any, is_decode: bool) -> None:
        """A decode server's first token has come with the transfer, and is no better than that."""
        own = tracked(req)
        if req not in self.unchecked:
            own.checked_outputs = 0 if is_decode and len(req.output_ids) == 1 else len(req.output_ids)
        own.unchecked_step, self.unchecked[req] = self._scheduler.forward_ct, None

    def _is_to_be_damaged(self, req: Any) -> bool:
        """Takes note of any request of a drill. The first that is given KV is damaged."""
        if req.rid in drills:  # a client may choose the same id again
            drills.remove(req.rid)
        if not is_drill_salt(req.cache_salt, self.controls.drill_secret):
            return False
        drills.append(req.rid)
        return bool(tracked(req).hit or tracked(req).has_arrived) and self._used_salts.use(req.cache_salt)

    def _open_account(self, req: Any, is_decode: bool) -> None:
        length = len(req.origin_input_ids)
        hit = min(tracked(req).hit, length)
        loaded = 0 if is_decode else min(hit, req.cached_tokens_host + req.cached_tokens_storage)
        rest: Source = "transfer" if is_decode else "computed"
        tokens: dict[Source, int] = {"prefix_cache": hit - loaded, "store": loaded, rest: length - hit}
        self.receipts.began_again(req.rid)
        self.receipts.admitted(req.rid, tokens, self.controls.enabled)

    def _bind(self, notes: Sequence[str]) -> None:
        scheduler, settings = self._scheduler, self._settings
        self.guard = NullGuard(self.boundary, settings, Reason.NOT_COVERED)
        if why := introspect.why_no_page_ids(scheduler):
            self._report_unguarded(why, "")
            return
        why_no_radix = introspect.why_no_radix_cache(scheduler)
        groups = [CacheGroup(scheduler.page_size)]
        try:
            pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
            layers, described = describe_cache(pool, introspect.shard(scheduler))
            cache = WorkerPools(layers, described, separate_pools=True)
        except ValueError as error:
            self._report_unguarded(str(error), "" if why_no_radix else "the rules of ownership")
        else:
            groups = described
            self._cannot_audit = self._cannot_audit or why_no_recomputation(pool)
            self.guard = self._create_guard(cache, groups, why_no_radix, notes)
        self._copy_tables = introspect.table_reader(scheduler, groups)
        if why_no_radix:
            self._allocations = Allocations(scheduler, groups, None, self.guard, self.boundary, self.patcher)
        else:
            self._radix = RadixHooks(
                scheduler, groups, self.guard, self.keys, settings, self.boundary, self.patcher
            )

    def _create_guard(
        self, cache: WorkerPools, groups: Sequence[CacheGroup], why_no_radix: str | None, notes: Sequence[str]
    ) -> WorkerGuard:
        scheduler, settings = self._scheduler, self._settings
        stores = introspect.store_plan(scheduler, settings)
        if introspect.has_dummy_weights():  # whose KV is rightly too small for fp8
            cache.fp8_pools.clear()
        cache.quantized = scheduler.model_config.quantization is not None
        cache.may_be_lossy = stores.may_be_lossy
        cache.caches_states = not why_no_radix and states.caches_states(scheduler)
        hits = (
            f"prefix hits: no digests, because {why_no_radix}" if why_no_radix else radix_cache_summary(cache)
        )
        self._cannot_audit = why = why_no_audits(groups, stores.stores, settings) or self._cannot_audit
        audits = f"audit: none, because {why}" if why else f"audit: {describe_budget(settings)}"
        if why_no_radix or all(pool.layout.is_state for pool in cache.pools):
            stores = StorePlan()
        if why_no_radix and not scheduler.disable_radix_cache:
            cache.gaps.append(hits)
        if introspect.role(scheduler) != "null" and scheduler.transfer_backend.value not in TRANSFER_BACKENDS:
            cache.gaps.append("transfers are only scanned for NaN, since no seal travels")
        lines = [hits, ownership_summary(why_no_radix), audits, *notes]
        guard = create_guard(cache, settings, self.boundary, stores, lines)
        guard.warmed_up()
        if isinstance(guard, CacheGuard) and cache.audited:
            self.groups = groups
        return guard

    def _report_unguarded(self, why: str, others: str) -> None:
        checks = filter(
            None, [others, "the checks of the forward pass" if self._settings.checks_forward else ""]
        )
        self.boundary.report_unguarded(f"{why}. What still runs: {' and '.join(checks) or 'nothing'}")

    def _tables(self, req: Any, num_tokens: int) -> list[Array]:
        return self._copy_tables(req, num_tokens)()
