"""Fails a request or has it computed again, on every rank alike, and keeps others from its bad pages."""

from collections.abc import Iterable, Sequence
from http import HTTPStatus
from typing import Any
from zlib import crc32

from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.scheduler_components.request_list import move
from sglang.srt.managers.scheduler_components.request_retirer import _leave_owner_list

from kvguard.integrations.common.bad_prefixes import BadPrefixes
from kvguard.integrations.common.radix_cache import Rejection
from kvguard.integrations.common.request import Action, Decision, report_victim
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.rank import RankGuard
from kvguard.integrations.sglang.ranks import Ranks
from kvguard.integrations.sglang.stages import Stages
from kvguard.integrations.sglang.tracked import (
    ROOM_STRIDE,
    has_unchecked_tokens,
    may_retry,
    take_back_tokens,
    tracked,
)

_ALONE = "|kvguard:alone"  # a namespace in which nothing is ever cached


class Rejections:
    """With no `ranks`, no policy can enforce here, and so the ranks have nothing to agree on."""

    def __init__(self, scheduler: Any, rank: RankGuard, ranks: Ranks | None, stages: Stages | None) -> None:
        self._scheduler, self._rank, self._ranks, self._stages = scheduler, rank, ranks, stages
        self._bad_prefixes = BadPrefixes()
        self._due: dict[Any, None] = {}  # requests whose decision is still to be carried out
        self._retracted: list[Any] = []  # and still in a batch or in a step

    @property
    def has_work(self) -> bool:
        return bool(self._due or self._retracted)

    def requests(self) -> list[Any]:
        listed = (each for own in self._scheduler.request_lists().values() for each in own)
        return list({**dict.fromkeys(listed), **self._rank.unchecked})

    def is_due(self, req: Any) -> bool:
        return req in self._due

    def gather(self, own: list[Rejection]) -> list[Rejection]:
        """Every rank must call it at the same point. One rank's rejection holds for all."""
        for rejection in own:
            if rejection.decision.action == "continue":
                self._rank.receipts.decided(rejection.decision)
        return (
            self._ranks.gather([each for each in own if each.decision.action != "continue"])
            if self._ranks
            else []
        )

    def agree(self, reqs: Sequence[Any], own: list[Rejection]) -> list[Rejection]:
        """Gathers rejections and applies them. A pipeline applies them with the micro-batch's result."""
        found = self.gather(own)
        if self._stages:
            self._stages.outbox += found
        else:
            self.apply(reqs, found)
        return found

    def apply(self, reqs: Sequence[Any], found: list[Rejection]) -> None:
        by_id = {req.rid: req for req in (*self._rank.unchecked, *reqs)} if found else {}
        for rejection in found:
            if req := by_id.get(rejection.decision.request_id):
                self._decide(req, rejection.decision)
                if rejection.good_tokens is not None:
                    self._avoid(req, rejection, rejection.good_tokens)
            if rejection.of_all_pages:
                self._avoid_all()

    def action_for(self, req: Any, action: Action) -> Action:
        """Says what becomes of a corrupt request under a policy with this action."""
        return (
            "fail"
            if action == "recompute" and not may_retry(req, introspect.role(self._scheduler))
            else action
        )

    def queued(self, req: Any) -> None:
        """Call it before a request is matched with the radix cache."""
        if self._ranks and req.grammar is not None and (own := tracked(req)).grammar is None:
            own.grammar = req.grammar.copy()
        if self._bad_prefixes and (
            suffix := self._bad_prefixes.suffix(introspect.namespace(req), introspect.token_ids(req))
        ):
            req.extra_key = (req.extra_key or "") + suffix

    def before_schedule(self, batches: Iterable[Any]) -> None:
        """A prefill server does not call this. There and in a pipeline, `before_result` does all the work."""
        if not self._stages:
            self.carry_out(list(self._due))
            self.requeue(batches)

    def requeue(self, batches: Iterable[Any]) -> None:
        """Takes the retracted requests out of these batches, and queues those that are in no step."""
        for batch in filter(None, self._stages.batches if self._stages else batches):
            if stopped := [req for req in self._retracted if req in batch.reqs]:
                batch.filter_batch(reqs_to_exclude=stopped)
                batch.batch_is_full = False
        # A step in flight would give its token to a request that is running again by the time it ends.
        for req in [
            req for req in self._retracted if not req.inflight_steps and req not in self._rank.unchecked
        ]:
            self._retracted.remove(req)
            if req.owner_list is None and not req.finished():
                if tracked(req).decision:
                    self._retract(req)
                self._queue_again(req)

    def aborted(self, message: Any) -> None:
        """SGLang looks for the requests of an `AbortReq` only in its own lists."""
        for req in self._retracted:
            if req.owner_list is None and not req.finished() and message.matches(req.rid):
                self._scheduler.request_retirer.abort(req)

    def before_result(self, batch: Any, is_sent: bool) -> None:
        """Keeps a step's tokens from the requests that were rejected since, unless those are already sent."""
        self._due = {req: None for req in self._due if not req.finished() or self.is_held(req)}
        reqs = [req for req in batch.reqs if req in self._due]
        if introspect.role(self._scheduler) != "prefill":
            # A pipeline's batch is a live object, which cannot lose a request while it is in flight.
            self.carry_out(req for req in reqs if not is_sent and not (self._stages and _has_later_step(req)))
            return
        for req in (req for req in reqs if req is not batch.chunked_req):
            del self._due[req]
            if (decision := (own := tracked(req)).decision) and req.to_finish is None and not req.finished():
                req.request_finish(self._abort_reason(req, decision))
            else:  # its client has aborted it
                own.decision = None

    def prefills_again(self, req: Any) -> bool:
        """A prefill server is about to end an aborted request. If we aborted it, this may queue it again."""
        if req in self._due or not self._recomputes(req) or not req.kv.holds_kv:
            self._due.pop(req, None)
            return False
        req.clear_requested_finish()
        self._retract(req)
        req.early_send_prefix_end, req.end_send_idx = None, -1
        self.queued(req)
        move([req], self._scheduler.waiting_queue, at=0)
        return True

    def retry_failed(self, req: Any) -> None:
        """A transfer has failed. If it was to replace a corrupt one, the request fails for that finding."""
        if (proof := tracked(req).retried_for) and not req.finished() and req.to_finish is None:
            self._failed_for(req, proof)

    def carry_out(self, reqs: Iterable[Any]) -> None:
        """A chunked request first runs to its last chunk, since only then can SGLang let go of it."""
        scheduler = self._scheduler
        for req in [req for req in reqs if req in self._due and req is not scheduler.chunked_req]:
            is_live = scheduler.still_in_batch(req) or self.is_held(req)
            if not is_live and has_unchecked_tokens(req) and not req.finished():
                continue  # SGLang has retracted it, and would go on from those tokens
            del self._due[req]
            if not (decision := (own := tracked(req)).decision) or not is_live:
                own.decision = None
            elif self._recomputes(req):
                own.takes_tokens_back = has_unchecked_tokens(req)
                req.finished_reason = req.finished_len = None
                if req not in self._rank.unchecked:  # whose pages the sidecar has yet to explain
                    self._retract(req)
                _leave_owner_list(req)
                self._retracted.append(req)
            elif req.beam_group is not None and not req.finished():  # only its own end frees its other rows
                req.request_finish(self._abort_reason(req, decision))
            else:
                reason = self._abort_reason(req, decision)
                self._rank.receipts.finished(req.rid, False)
                req.finished_reason = None
                scheduler.request_retirer.abort(req, reason=reason, finished_reason=reason.to_json())

    def _decide(self, req: Any, decision: Decision) -> None:
        """Only proof fails a request, so one that is merely doubted goes on if it cannot be tried again."""
        if not decision.is_proved and self.action_for(req, decision.action) != decision.action:
            return
        if req in self._rank.unchecked and self._is_past_stopping(req):
            _keep_out_of_cache(req)
            has_left = req.finished() and req.send_token_offset and not tracked(req).decision
            if has_left and decision.is_proved and introspect.is_first_rank():
                report_victim(self._rank.boundary.reporter, req.rid, decision.bad_blocks, "continue")
            return
        if not (own := tracked(req)).decision or decision.action == "fail":
            own.decision = decision
        own.compare_at, self._due[req] = max(own.compare_at, decision.compare_at), None
        _keep_out_of_cache(req)
        if decision.is_proved:
            self._rank.receipts.decided(decision._replace(action=self.action_for(req, decision.action)))
            self._rank.rejected(req)

    def is_held(self, req: Any) -> bool:
        """It has finished, and waits for its sidecar."""
        has_succeeded = req.finished() and not isinstance(req.finished_reason, FINISH_ABORT)
        return bool(
            has_succeeded and req in self._rank.unchecked and introspect.role(self._scheduler) != "prefill"
        )

    def _is_past_stopping(self, req: Any) -> bool:
        """It has been stopped already, or its peer gets the verdict with the seal."""
        if introspect.role(self._scheduler) == "prefill":
            return bool(tracked(req).seal or not self._scheduler.still_in_batch(req))
        return req in self._retracted or (req.finished() and not self.is_held(req))

    def _avoid(self, req: Any, rejection: Rejection, good_tokens: int) -> None:
        """The cache gives a request its own copy of any page that it inserts, so others must not insert."""
        namespace, length = introspect.namespace(req), good_tokens + self._scheduler.page_size
        prefix, decision = introspect.token_ids(req, length), rejection.decision
        if decision.is_proved:
            self._bad_prefixes.add(namespace, prefix)
        for other in self.requests():
            if introspect.namespace(other) != namespace or introspect.token_ids(other, length) != prefix:
                continue
            if decision.is_proved:
                _keep_out_of_cache(other)
            holds_it = max(other.kv.cache_protected_len, (own := tracked(other)).hit) > good_tokens
            runs_ahead = other in self._rank.unchecked
            is_live = runs_ahead or self._scheduler.still_in_batch(other)
            if own.decision or not (rejection.stops_others and holds_it and is_live):
                continue
            if runs_ahead or len(other.output_ids) <= own.outputs_at_start:
                self._decide(other, decision._replace(request_id=other.rid, compare_at=0))
            elif (
                decision.is_proved
            ):  # nobody knows when the page went bad, so any of its tokens may be garbage
                self._decide(other, self._failed_for(other, decision))

    def _avoid_all(self) -> None:
        self._bad_prefixes.add_all()
        for other in self.requests():
            _keep_out_of_cache(other)
        for waiting in self._scheduler.waiting_queue:
            if not waiting.kv.holds_kv:
                self.queued(waiting)

    def _recomputes(self, req: Any) -> bool:
        decision = tracked(req).decision
        return bool(decision and self.action_for(req, decision.action) == "recompute")

    def _abort_reason(self, req: Any, decision: Decision) -> Any:
        if decision.action == "recompute" and not self._recomputes(req):
            decision = self._failed_for(req, decision)
        return FINISH_ABORT(decision.message, HTTPStatus.INTERNAL_SERVER_ERROR)

    def _failed_for(self, req: Any, decision: Decision) -> Decision:
        """The request fails for what another incident found, and so it gets one that says that."""
        if introspect.is_first_rank():
            report_victim(self._rank.boundary.reporter, req.rid, decision.bad_blocks, "fail")
        return Decision.corrupt(req.rid, "fail")

    def _retract(self, req: Any) -> None:
        if offload := self._scheduler.decode_offload_manager:
            offload.drain_before_retraction()
        self._scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
        own = tracked(req)
        cause = own.decision and own.decision.cause
        own.retried_for = own.decision if own.decision and own.decision.is_proved else None
        own.decision, own.recomputations, own.hit = None, own.recomputations + 1, 0
        own.is_last_try |= cause == "nan"
        if cause in ("nan", "doubt", "unverified"):  # no page is known to be bad, so others keep their hits
            req.extra_key, own.skipped_cache = (req.extra_key or "") + _ALONE, True
        req.skip_radix_cache_insert, own.skipped_cache = bool(own.skipped_cache), None
        if own.takes_tokens_back and introspect.role(self._scheduler) == "decode":
            del req.output_ids[1:]  # The last goes when the new transfer brings another.
            own.needs_first_token = True
        elif own.takes_tokens_back:
            take_back_tokens(req)
        own.takes_tokens_back = False
        if own.grammar is not None:
            self._rewind_grammar(req, own.grammar.copy())

    def _rewind_grammar(self, req: Any, grammar: Any) -> None:
        """Under overlap a grammar has taken the token that is dropped, and not every kind can roll back."""
        takes_last_later = introspect.role(self._scheduler) == "decode"
        for token in req.output_ids[:-1] if takes_last_later else req.output_ids:
            grammar.accept_token(token)
        if takes_last_later:
            grammar.current_token = None
        req.grammar = grammar

    def _queue_again(self, req: Any) -> None:
        req.time_stats.set_retract_time()
        if introspect.role(self._scheduler) != "decode":
            self._scheduler._add_request_to_queue(req, is_retracted=True)
            return
        # The prefill server may not yet have cleared the old room.
        other = crc32(str(req.bootstrap_room).encode())
        req.bootstrap_room = req.bootstrap_room % ROOM_STRIDE + ROOM_STRIDE * (1 + other)
        req.disagg_prefill_dp_rank = tracked(req).prefill_dp_rank  # which nobody could look up by the new one
        self.queued(req)
        self._scheduler.disagg_decode_prealloc_queue.add(req, is_rebootstrap=True)


def _keep_out_of_cache(req: Any) -> None:
    if (own := tracked(req)).skipped_cache is None:
        own.skipped_cache = req.skip_radix_cache_insert
    req.skip_radix_cache_insert = True


def _has_later_step(req: Any) -> bool:
    return bool(req.inflight_steps > 1)
