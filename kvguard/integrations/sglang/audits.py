"""Audits a sample of blocks. Every rank must run the same forward pass, so all plan alike and then agree."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from kvguard.check_types import CheckType
from kvguard.integrations.common.audit_plan import AuditPlanner, Origin, Plan
from kvguard.integrations.common.audits import PASSES_TO_BE_TRUSTED
from kvguard.integrations.common.radix_cache import Rejection
from kvguard.integrations.common.request import Action, Audit, Decision
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.rank import RankGuard
from kvguard.integrations.sglang.ranks import Ranks
from kvguard.integrations.sglang.recompute import Recomputer
from kvguard.integrations.sglang.rejections import Rejections
from kvguard.integrations.sglang.tracked import draw, tracked

# An audit has a forward pass to itself, with no CUDA graph, and the host waits for the step before it.
_EXTRA_STEPS = 4
_FIRST_PASSES, _MAX_SENDERS = 2, 4096
_CANNOT_RUN = "SGLang could not run the forward pass of one"


class Audits:
    def __init__(
        self, scheduler: Any, rank: RankGuard, ranks: Ranks, rejections: Rejections, settings: GuardSettings
    ) -> None:
        self._rank, self._ranks, self._rejections = rank, ranks, rejections
        self._planner = AuditPlanner(rank.groups, scheduler.page_size, settings, _EXTRA_STEPS)
        self._scheduler, self._recomputer = scheduler, Recomputer(scheduler, ranks)
        self._passes_due: dict[tuple[str, int], int] = {}  # by sender, before its transfers are only sampled
        self._has_state = any(each.holds == "state" for each in rank.groups)
        self._launched: Any = None  # the latest batch, if the budget allows an audit
        self.is_off = False

    @property
    def has_work(self) -> bool:
        return self._launched is not None

    def launched(self, batch: Any) -> None:
        num_tokens = batch.extend_num_tokens if batch.forward_mode.is_extend() else len(batch.reqs)
        self._launched = batch if self._planner.step(num_tokens or 0) and not self.is_off else None

    def turn_off(self, why: str) -> None:
        if not self.is_off:
            self.is_off, self._launched = True, None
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
        """Call it once these transfers are verified, and before their first step moves their states on.

        It audits every transfer of a sender that is new or has computed wrongly, and a sample of the others.
        """
        for req in reqs:
            if self._passes_due.get(_sender(req), _FIRST_PASSES) and self._can_audit(req):
                self._try(req, self._transfer(req), is_urgent=True)
        if reqs and self._planner.is_due:
            req = reqs[self._planner.any_of(len(reqs))]
            self._audit(req, [self._transfer(req), Origin("cache", 0, tracked(req).hit)])

    def settle(self, req: Any, doubt: Decision) -> list[Rejection]:
        """Computes a doubted transfer's last tokens again. If there is no room for that, it is served."""
        stop = doubt.compare_at
        hit = self._recomputer.hit_for(req, self._planner.start_before(stop), stop)
        if hit is None:
            return []
        self._recompute(req, hit, stop, None)
        is_far_off = bool(self._rank.guard.decisions())
        return [Rejection(Decision.corrupt(req.rid, "recompute"))] if is_far_off else []

    def _transfer(self, req: Any) -> Origin:
        return Origin("transfer", tracked(req).hit, tracked(req).received, self._has_state)

    def _can_audit(self, req: Any) -> bool:
        is_live = req.kv.holds_kv and not req.finished() and not tracked(req).decision
        return bool(is_live and introspect.is_only_text(req) and not self.is_off)

    def _audit(self, req: Any, origins: Sequence[Origin]) -> None:
        for origin in origins:
            if self._planner.is_due and self._can_audit(req):
                self._try(req, origin)

    def _try(self, req: Any, origin: Origin, is_urgent: bool = False) -> None:
        """A control file reaches the ranks at different times, so only one of them may decline."""
        rank = self._rank
        plan = self._planner.plan(origin, partial(self._recomputer.hit_for, req), is_urgent)
        if not plan or self._ranks.gather([True] if rank.controls.skips(draw(req)) else []):
            return
        introspect.wait_for_step(self._scheduler)
        rank.boundary.attempt(CheckType.AUDIT, self._save, req, origin, plan)
        is_transfer = origin.source == "transfer"
        action = self._rejections.action_for(req, rank.controls.actions.on_corrupt)
        if not is_transfer and len(req.output_ids) > tracked(req).outputs_at_start:
            action = "fail"  # the tokens that it has sent cannot be recalled
        self._recompute(req, plan.hit, plan.stop, action)
        # A sender that was trusted may have been wrong for some time.
        own = [Rejection(each, of_all_pages=not is_urgent) for each in rank.guard.decisions()]
        is_wrong = bool(self._rejections.agree([req], own))
        if is_transfer:
            if len(self._passes_due) > _MAX_SENDERS:
                self._passes_due.clear()
            due = self._passes_due.get(_sender(req), _FIRST_PASSES)
            self._passes_due[_sender(req)] = PASSES_TO_BE_TRUSTED if is_wrong else max(due - 1, 0)

    def _recompute(self, req: Any, hit: int, stop: int, action: Action | None) -> None:
        try:
            with self._recomputer.recomputed(req, hit, stop) as recomputed:
                self._rank.boundary.attempt(CheckType.AUDIT, self._compare, req, recomputed, stop, action)
        except Exception:
            self._rank.guard.dropped(req.rid)
            self.turn_off(_CANNOT_RUN)
            raise

    def _save(self, req: Any, origin: Origin, plan: Plan) -> None:
        own, _ = self._rank.described(req, plan.stop)
        audit = Audit(req.rid, req.rid, own.tables, plan.starts, plan.stop, origin.source, own.token_ids)
        self._rank.guard.save_for_audit(audit)

    def _compare(self, req: Any, recomputed: Any, stop: int, action: Action | None) -> None:
        self._rank.guard.recomputed(req.rid, self._rank.described(recomputed, stop)[0].tables, action)


def _sender(req: Any) -> tuple[str, int]:
    return req.bootstrap_host, req.bootstrap_port
