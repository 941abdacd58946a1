"""Audits a sample of blocks. Every rank must run the same forward pass, so all plan alike and then agree."""

import logging
from collections.abc import Sequence
from typing import Any

from kvguard.check_types import CheckType
from kvguard.integrations.common.audit_plan import AuditPlanner, Origin, Plan
from kvguard.integrations.common.radix_cache import Rejection
from kvguard.integrations.common.request import Audit
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.rank import RankGuard
from kvguard.integrations.sglang.ranks import Ranks
from kvguard.integrations.sglang.recompute import Recomputer
from kvguard.integrations.sglang.rejections import Rejections
from kvguard.integrations.sglang.tracked import draw, tracked

# An audit has a forward pass to itself, with no CUDA graph, and the host waits for the step before it.
_EXTRA_STEPS = 4
_CANNOT_RUN = "SGLang could not run the forward pass of one"


class Audits:
    def __init__(
        self, scheduler: Any, rank: RankGuard, ranks: Ranks, rejections: Rejections, settings: GuardSettings
    ) -> None:
        self._rank, self._ranks, self._rejections = rank, ranks, rejections
        self._planner = AuditPlanner(rank.groups, scheduler.page_size, settings, _EXTRA_STEPS)
        self._recomputer, self._enforces = Recomputer(scheduler, ranks), settings.audit_policy != "observe"
        self._has_state = any(each.holds == "state" for each in rank.groups)
        self._launched: Any = None  # the latest batch, if the budget allows an audit
        self._is_off = False

    @property
    def has_work(self) -> bool:
        return self._launched is not None

    def launched(self, batch: Any) -> None:
        num_tokens = batch.extend_num_tokens if batch.forward_mode.is_extend() else len(batch.reqs)
        self._launched = batch if self._planner.step(num_tokens or 0) and not self._is_off else None

    def turn_off(self, why: str) -> None:
        if not self._is_off:
            self._is_off, self._launched = True, None
            logging.getLogger("kvguard").warning("kvguard: there are no more audits, because %s", why)

    def warm_up(self) -> None:
        try:
            self._recomputer.warm_up()
        except Exception:
            self.turn_off(_CANNOT_RUN)
            raise

    def after_step(self) -> None:
        """Call it before the next batch is chosen. It audits a prefix hit, or what this worker computed."""
        batch, self._launched = self._launched, None
        if not batch.reqs:
            return
        req, is_prefill = batch.reqs[self._planner.any_of(len(batch.reqs))], batch.forward_mode.is_extend()
        own, origins = tracked(req), list[Origin]()
        if self._planner.wants_own:
            # Past the prompt, the latest token's KV may be a draft's, and a state is ahead of the tokens.
            is_prompt = is_prefill and not req.output_ids[1:] and req.extend_end == req.kv.kv_committed_len
            known = len(req.origin_input_ids) + max(len(req.output_ids) - 1, 0)
            stop = min(req.kv.kv_committed_len, known)
            has_state = self._has_state and is_prompt and stop == req.extend_end
            origins.append(Origin("own", max(own.hit, own.received), stop, has_state))
        if is_prefill:
            origins.append(Origin("cache", 0, own.hit))
        self._audit(req, origins)

    def arrived(self, reqs: Sequence[Any]) -> None:
        """Call it once these transfers are verified, and before their first step moves their states on."""
        if reqs and self._planner.is_due and not self._is_off:
            own = tracked(req := reqs[self._planner.any_of(len(reqs))])
            self._audit(
                req, [Origin("transfer", own.hit, own.received, self._has_state), Origin("cache", 0, own.hit)]
            )

    def _audit(self, req: Any, origins: Sequence[Origin]) -> None:
        if not req.kv.holds_kv or req.finished() or tracked(req).decision or not introspect.is_only_text(req):
            return
        for origin in origins:
            if not self._planner.is_due:
                return
            if plan := self._planner.plan(
                origin, lambda start, stop: self._recomputer.hit_for(req, start, stop)
            ):
                self._run(req, origin, plan)

    def _run(self, req: Any, origin: Origin, plan: Plan) -> None:
        """A control file reaches the ranks at different times, so only one of them may decline."""
        rank = self._rank
        if self._ranks.gather([True] if rank.controls.skips(draw(req)) else []):
            return
        self._recomputer.wait_for_step()
        rank.boundary.attempt(CheckType.AUDIT, self._save, req, origin, plan)
        try:
            with self._recomputer.recomputed(req, plan.hit, plan.stop) as recomputed:
                rank.boundary.attempt(CheckType.AUDIT, self._compare, req, recomputed, plan)
        except Exception:
            rank.guard.dropped(req.rid)
            self.turn_off(_CANNOT_RUN)
            raise
        if self._enforces:
            good_tokens = None if origin.source == "transfer" else origin.start
            self._rejections.agree([req], [Rejection(each, good_tokens) for each in rank.guard.decisions()])

    def _save(self, req: Any, origin: Origin, plan: Plan) -> None:
        own, _ = self._rank.described(req, plan.stop)
        audit = Audit(req.rid, req.rid, own.tables, plan.starts, plan.stop, origin.source, own.token_ids)
        self._rank.guard.save_for_audit(audit)

    def _compare(self, req: Any, recomputed: Any, plan: Plan) -> None:
        self._rank.guard.recomputed(req.rid, self._rank.described(recomputed, plan.stop)[0].tables)
