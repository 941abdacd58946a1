"""Fails a request or has it computed again, on every rank alike, and keeps others from its bad pages."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any
from zlib import crc32

from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.scheduler_components.request_list import move
from sglang.srt.managers.scheduler_components.request_retirer import _leave_owner_list

from kvguard.integrations.common.bad_prefixes import BadPrefixes
from kvguard.integrations.common.radix_cache import Rejection
from kvguard.integrations.common.request import Decision
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.ranks import Ranks
from kvguard.integrations.sglang.tracked import ROOM_STRIDE, tracked

MAX_RECOMPUTATIONS = 2  # of one request


class Rejections:
    """With no `ranks`, no policy can enforce here, and so the ranks have nothing to agree on."""

    def __init__(self, scheduler: Any, ranks: Ranks | None) -> None:
        self._scheduler, self._ranks, self._bad_prefixes = scheduler, ranks, BadPrefixes()
        self._due: dict[Any, None] = {}  # requests whose decision is still to be carried out
        self._retracted: list[Any] = []  # and still in a batch or in a step

    @property
    def has_work(self) -> bool:
        return bool(self._due or self._retracted)

    def agree(self, reqs: Iterable[Any], own: list[Rejection]) -> None:
        """Every rank must call it at the same point. One rank's rejection holds for all."""
        found = (
            self._ranks.gather([each for each in own if each.decision.action != "continue"])
            if self._ranks
            else []
        )
        by_id = {req.rid: req for req in reqs} if found else {}
        for rejection in found:
            if req := by_id.get(rejection.decision.request_id):
                self._decide(req, rejection.decision)
                if rejection.good_tokens is not None:
                    self._avoid(req, rejection, rejection.good_tokens)

    def queued(self, req: Any) -> None:
        """Call it before a request is matched with the radix cache."""
        if self._bad_prefixes and (
            suffix := self._bad_prefixes.suffix(introspect.namespace(req), introspect.token_ids(req))
        ):
            req.extra_key = (req.extra_key or "") + suffix

    def before_schedule(self, batches: Iterable[Any]) -> None:
        """A prefill server does not call this: `before_result` does all of its work."""
        self.carry_out(list(self._due))
        self.requeue(batches)

    def requeue(self, batches: Iterable[Any]) -> None:
        """Takes the retracted requests out of these batches, and queues those that are in no step."""
        for batch in filter(None, batches):
            if stopped := [req for req in self._retracted if req in batch.reqs]:
                batch.filter_batch(reqs_to_exclude=stopped)
                batch.batch_is_full = False
        # A step in flight would give its token to a request that is running again by the time it ends.
        for req in [req for req in self._retracted if not req.inflight_steps]:
            self._retracted.remove(req)
            if req.owner_list is None and not req.finished():
                self._queue_again(req)

    def aborted(self, message: Any) -> None:
        """SGLang looks for the requests of an `AbortReq` only in its own lists."""
        for req in self._retracted:
            if req.owner_list is None and not req.finished() and message.matches(req.rid):
                self._scheduler.request_retirer.abort(req)

    def before_result(self, batch: Any, is_sent: bool) -> None:
        """Keeps a step's tokens from the requests that were rejected since, unless those are already sent."""
        self._due = {req: None for req in self._due if not req.finished()}
        reqs = [req for req in batch.reqs if req in self._due]
        if introspect.role(self._scheduler) != "prefill":
            # With a later step in flight, a grammar may have taken this token. So those wait for the next.
            is_latest = batch.forward_iter == self._scheduler.forward_ct
            self.carry_out(req for req in reqs if not is_sent and (is_latest or not self.may_go_on(req)))
            return
        for req in (req for req in reqs if req is not batch.chunked_req):
            del self._due[req]
            if (decision := (own := tracked(req)).decision) and req.to_finish is None and not req.finished():
                req.request_finish(_abort_reason(decision))
            else:  # its client has aborted it
                own.decision = None

    def may_go_on(self, req: Any) -> bool:
        """Says whether a rejected request may take one more token before it is computed again."""
        return req.grammar is not None and self._recomputes(req)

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

    def carry_out(self, reqs: Iterable[Any]) -> None:
        """A chunked request first runs to its last chunk, since only then can SGLang let go of it."""
        scheduler = self._scheduler
        for req in [req for req in reqs if req in self._due and req is not scheduler.chunked_req]:
            del self._due[req]
            if not (decision := (own := tracked(req)).decision) or not scheduler.still_in_batch(req):
                own.decision = None
            elif self._recomputes(req):
                self._retract(req)
                _leave_owner_list(req)
                self._retracted.append(req)
            elif req.beam_group is not None:  # only its own end frees its other rows
                req.request_finish(_abort_reason(decision))
            else:
                reason = _abort_reason(decision)
                scheduler.request_retirer.abort(req, reason=reason, finished_reason=reason.to_json())

    def _decide(self, req: Any, decision: Decision) -> None:
        if not (own := tracked(req)).decision or decision.action == "fail":
            own.decision = decision
        self._due[req] = None
        _keep_out_of_cache(req)

    def _avoid(self, req: Any, rejection: Rejection, good_tokens: int) -> None:
        """The cache gives a request its own copy of any page that it inserts, so others must not insert."""
        namespace, length = introspect.namespace(req), good_tokens + self._scheduler.page_size
        self._bad_prefixes.add(namespace, prefix := introspect.token_ids(req, length))
        for other in [each for own in self._scheduler.request_lists().values() for each in own]:
            if introspect.namespace(other) != namespace or introspect.token_ids(other, length) != prefix:
                continue
            _keep_out_of_cache(other)
            holds_it = max(other.kv.cache_protected_len, tracked(other).hit) > good_tokens
            if rejection.stops_others and holds_it and self._scheduler.still_in_batch(other):
                self._decide(other, Decision.corrupt(other.rid, rejection.decision.action))

    def _recomputes(self, req: Any) -> bool:
        own, role = tracked(req), introspect.role(self._scheduler)
        if not own.decision or own.decision.action != "recompute" or own.recomputations >= MAX_RECOMPUTATIONS:
            return False
        if req.beam_group is not None or introspect.is_streaming(req):
            return False
        if role == "prefill":  # what has been sent cannot be sent again
            return bool(req.start_send_idx <= req.disagg_decode_prefix_len)
        return bool(req.resumable_by_rebootstrap if role == "decode" else req.resumable_by_reprefill)

    def _retract(self, req: Any) -> None:
        if offload := self._scheduler.decode_offload_manager:
            offload.drain_before_retraction()
        self._scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
        own = tracked(req)
        own.decision, own.recomputations, own.hit = None, own.recomputations + 1, 0
        req.skip_radix_cache_insert, own.skipped_cache = bool(own.skipped_cache), None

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


def _abort_reason(decision: Decision) -> Any:
    return FINISH_ABORT(decision.message, HTTPStatus.INTERNAL_SERVER_ERROR)
