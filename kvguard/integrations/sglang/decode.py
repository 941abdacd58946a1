"""Hooks a decode server, to verify a request before its first use, or to have it prefilled again."""

import uuid
from functools import partial
from typing import Any

from sglang.srt.disaggregation.common.conn import CommonKVManager
from sglang.srt.disaggregation.decode import DecodePreallocQueue, DecodeTransferQueue
from sglang.srt.disaggregation.utils import pre_alloc_fill_len
from sglang.srt.managers.req import Req
from sglang.srt.runtime_context import get_serving

from kvguard.check_types import CheckType, Reason
from kvguard.integrations.common.decode import strictly
from kvguard.integrations.common.patcher import Original
from kvguard.integrations.common.radix_cache import Rejection
from kvguard.integrations.common.request import Decision, Request
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.audits import Audits
from kvguard.integrations.sglang.frames import SealFrames, envelope_from
from kvguard.integrations.sglang.rank import RankGuard
from kvguard.integrations.sglang.rejections import Rejections
from kvguard.integrations.sglang.tracked import may_retry, take_back_tokens, tracked

# SGLang's own retry keeps the first token, and so leaves out what only that token needs.
_FOR_SAMPLING = "json_schema", "regex", "ebnf", "structural_tag", "logit_bias", "sampling_seed"
_FOR_OUTPUT = "return_logprob", "return_sampling_mask", "require_reasoning", "custom_logit_processor"


class DecodeHooks:
    def __init__(
        self,
        scheduler: Any,
        rank: RankGuard,
        frames: SealFrames,
        rejections: Rejections,
        audits: Audits | None,
    ) -> None:
        self._scheduler, self._rank, self._frames, self._rejections = scheduler, rank, frames, rejections
        self._boundary, self._audits = rank.boundary, audits
        wrap = rank.patcher.wrap
        wrap(scheduler, "Scheduler._verify_kv_checksums", self._before_first_use)
        # A change of role makes new queues.
        wrap(DecodePreallocQueue, "DecodePreallocQueue._init_receiver", self._expect)
        wrap(DecodeTransferQueue, "DecodeTransferQueue._commit_transfer_to_req", self._commit)
        wrap(DecodeTransferQueue, "DecodeTransferQueue._abort_failed_transfer", self._failed)
        wrap(Req, "Req.build_rebootstrap_payload", self._payload)
        wrap(CommonKVManager, "CommonKVManager._get_prefill_recompute_session", _with_api_key)

    def _expect(self, original: Original, queue: Any, decode_req: Any, prefill_dp_rank: int) -> None:
        with self._boundary:
            if introspect.has_peer(req := decode_req.req):
                own = self._frames.rooms[req.bootstrap_room] = tracked(req)
                own.frames, own.prefill_dp_rank = [], prefill_dp_rank
        original()

    def _commit(self, original: Original, queue: Any, decode_req: Any) -> None:
        with self._boundary:
            own = tracked(req := decode_req.req)
            own.has_arrived = introspect.has_peer(req)
            if own.needs_first_token:
                own.needs_first_token = decode_req.is_rebootstrap = False
                take_back_tokens(req)
        original()

    def _failed(self, original: Original, queue: Any, decode_req: Any) -> None:
        with self._boundary:
            self._boundary.reporter.unverified(CheckType.VERIFY, Reason.TRANSFER_FAILED)
            self._rejections.retry_failed(decode_req.req)
        original()

    def _before_first_use(self, original: Original, batch: Any) -> None:
        """SGLang calls this before it caches the batch's pages, and before it sends their first tokens."""
        original()
        with self._boundary:
            self._rank.admit(batch)
            arrived = [req for req in batch.reqs if tracked(req).has_arrived]
            found = self._without_doubts(arrived, self._checked(arrived)) if arrived else []
            self._rejections.agree(batch.reqs, found + self._rank.rejections())
            if self._audits:
                self._boundary.attempt(None, self._audits.arrived, arrived)
            for req in arrived:
                self._rank.guard.first_use(req.rid, waited=False)
            if rejected := [req for req in batch.reqs if tracked(req).decision]:
                for req in rejected:  # A bad prefill may have sampled a bad token too.
                    tracked(req).needs_first_token = len(req.output_ids) == 1 and not req.send_token_offset
                self._rejections.carry_out(rejected)
                batch.filter_batch(reqs_to_exclude=rejected)
                self._rejections.requeue(())

    def _checked(self, reqs: list[Any]) -> list[Rejection]:
        """A failure of ours leaves unverified only the requests that it touches."""
        attempt = partial(self._boundary.attempt, CheckType.VERIFY)
        requests = [request for req in reqs if (request := attempt(self._described, req))]
        if (decisions := attempt(self._verify, requests)) is None:
            requests, decisions = [], []
        checked = {each.request_id for each in requests}
        failed = [req.rid for req in reqs if req.rid not in checked]
        strict = (strictly(self._rank.controls, each, Reason.INTERNAL_ERROR) for each in failed)
        if self._rank.guard.runs_ahead:
            return self._rank.transfer_rejections([*decisions, *filter(None, strict)])
        # A pipeline acts only once the pages are in its radix cache.
        hits = {req.rid: tracked(req).hit for req in reqs} if introspect.has_pipeline() else {}
        return [Rejection(each, hits.get(each.request_id)) for each in (*decisions, *strict) if each]

    def _without_doubts(self, reqs: list[Any], found: list[Rejection]) -> list[Rejection]:
        """The same sender would send the same KV again, so this server settles a doubt by itself."""
        if self._rank.guard.runs_ahead:  # only a store's load is then doubted
            return found
        doubts = [each for each in found if each.decision.cause == "doubt"]
        others, by_id = [each for each in found if each not in doubts], {req.rid: req for req in reqs}
        if self._audits:
            for request_id, doubt in {
                e.decision.request_id: e.decision for e in self._rejections.gather(doubts)
            }.items():
                others += self._boundary.attempt(None, self._audits.settle, by_id[request_id], doubt) or []
        return others

    def _described(self, req: Any) -> Request:
        own = tracked(req)
        frames, own.frames, own.has_arrived = own.frames, [], False
        own.received = pre_alloc_fill_len(req)
        request, tables = self._rank.described(req, own.received)
        starts = [req.kv.cache_protected_len] * len(tables)
        return request._replace(
            starts=starts,
            envelope=envelope_from(frames),
            has_first_token=True,
            is_drill=own.is_drill,
            may_doubt=bool(self._audits and not self._audits.is_off and introspect.is_only_text(req)),
            is_last_try=not may_retry(req, "decode"),
        )

    def _verify(self, requests: list[Request]) -> list[Decision]:
        self._rank.guard.verify_now(requests)
        return self._rank.guard.decisions()

    def _payload(self, original: Original, req: Any) -> Any:
        payload = original()
        with self._boundary:
            if tracked(req).recomputations:
                _ask_for_fresh_prefill(payload, req, self._rank.keys.adapter(req))
        return payload


def _with_api_key(original: Original) -> Any:
    """A router gives both servers the same key, and whoever has reached this server knows it."""
    session = original()
    if key := get_serving().api_key:
        session.headers["Authorization"] = f"Bearer {key}"
    return session


def _ask_for_fresh_prefill(payload: dict[str, Any], req: Any, adapter: str) -> None:
    """In a namespace of its own, the prompt misses the prefill server's cache, even if that has no guard."""
    payload["extra_key"] = f"kvguard:{uuid.uuid4().hex}"
    payload["rid"] = (
        f"{req.rid}-recompute-{tracked(req).recomputations}"  # the first may not have ended there
    )
    payload |= {name: getattr(req, name) for name in _FOR_OUTPUT} | {"lora_path": adapter or None}
    payload |= {"top_logprobs_num": req.logprob.top_logprobs_num} if req.return_logprob else {}
    payload |= {"sampling_logprobs_mode": req.sampling_logprobs_mode} if req.return_sampling_mask else {}
    given, sampling = req.sampling_params, payload["sampling_params"]
    sampling |= {name: getattr(given, name) for name in _FOR_SAMPLING}
    sampling |= {
        "min_new_tokens": min(given.min_new_tokens, 1),
        "stop_token_ids": list(given.stop_token_ids or ()),
    }
    if given.custom_params:
        sampling["custom_params"] = {name: v for name, v in given.custom_params.items() if name != "__req__"}
