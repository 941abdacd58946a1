"""Hooks a prefill server, to seal a request at its last send and to recheck it before it is released."""

from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.utils import KVClassType, get_kv_class

from kvguard.check_types import CheckType
from kvguard.integrations.common.patcher import Original
from kvguard.integrations.common.radix_cache import Prefix
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.frames import SealFrames
from kvguard.integrations.sglang.rank import RankGuard
from kvguard.integrations.sglang.tracked import tracked


class PrefillHooks:
    def __init__(self, scheduler: Any, rank: RankGuard, frames: SealFrames) -> None:
        self._rank, self._frames, self._boundary = rank, frames, rank.boundary
        self._held: dict[int, Any] = {}  # sealed requests by room, until they are rechecked
        rank.patcher.wrap(scheduler, "Scheduler._send_kv", self._send_kv)
        rank.patcher.wrap(scheduler.request_retirer, "RequestRetirer.release", self._release)
        sender = get_kv_class(scheduler.transfer_backend, KVClassType.SENDER)
        rank.patcher.wrap(sender, "BaseKVSender.poll", self._poll)

    def _send_kv(self, original: Original, req: Any, end_idx: int) -> None:
        with self._boundary:
            if tracked(req).decision:  # it is to fail or to begin again, and what is sent stays sent
                return
            if end_idx == len(req.origin_input_ids) and introspect.has_peer(req):
                self._boundary.attempt(CheckType.SEAL, self._seal, req)
        original()

    def _seal(self, req: Any) -> None:
        own, guard = tracked(req), self._rank.guard
        # In a pipeline, the radix cache may have given it pages that a later step is still writing.
        if written := getattr(req.disagg_kv_sender, "_next_send_wait_event", None):
            written.wait()
        request, own.sealed_tables = self._rank.described(req, len(req.origin_input_ids))
        own.seal, own.is_rechecking = guard.prefilled_async([request]), False
        guard.held(req.rid, request.tables)
        self._frames.rooms[req.bootstrap_room], self._held[req.bootstrap_room] = own, req
        self._spoil_corrupt()

    def _poll(self, original: Original, sender: Any) -> Any:
        """The ranks take the least of their answers. So all keep the pages until each has rechecked."""
        status = original()
        if status == KVPoll.Success and (req := self._held.get(sender.bootstrap_room)):
            with self._boundary:
                if sender.bootstrap_room in self._frames.concluding or self._is_rechecking(req):
                    return KVPoll.Transferring
        return status

    def _is_rechecking(self, req: Any) -> bool:
        own, guard = tracked(req), self._rank.guard
        own.is_rechecking = own.is_rechecking or guard.sent(req.rid)
        done = guard.poll().sent | (set() if own.is_rechecking else {req.rid})
        self._spoil_corrupt()
        for room in [room for room, each in self._held.items() if each.rid in done] if done else ():
            del self._held[room]
        return req.rid not in done

    def _release(self, original: Original, req: Any) -> None:
        if (room := req.bootstrap_room) in self._held and self._held[room] is req:
            with self._boundary:
                self._spoil_corrupt()
                del self._held[room]
                self._rank.guard.freed_early(req.rid)
        original()

    def _spoil_corrupt(self) -> None:
        self._rank.guard.advance()
        if bad := self._rank.guard.take_bad_blocks():
            for req in self._held.values():
                if bad.issuperset((own := tracked(req)).sealed_tables[0].tolist()):
                    self._rank.suspect(Prefix(req.rid, own.sealed_tables), own.hit)
