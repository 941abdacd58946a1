"""Keeps a request from finishing while a sidecar checks the KV that it began with.

Its last output and its pages are held until then, and all its outputs unless its client streams. Every rank
has the same requests here, and lets each go at the same point.
"""

import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler_components.request_retirer import _leave_owner_list

from kvguard.integrations.common.patcher import Original
from kvguard.integrations.sglang.rank import RankGuard
from kvguard.integrations.sglang.ranks import Ranks
from kvguard.integrations.sglang.rejections import Rejections
from kvguard.integrations.sglang.tracked import tracked


class UncheckedRequests:
    def __init__(self, scheduler: Any, rank: RankGuard, ranks: Ranks, rejections: Rejections) -> None:
        self._scheduler = scheduler
        self._rank = rank
        self._ranks = ranks
        self._rejections = rejections
        self._unchecked = rank.unchecked
        self._releases: dict[Any, Callable[[], object]] = {}  # of the finished ones
        wrap = rank.patcher.wrap
        wrap(type(scheduler.output_streamer), "SchedulerOutputStreamer.stream_output", self._stream)
        wrap(scheduler.request_retirer, "RequestRetirer.release", self._release)
        wrap(scheduler, "Scheduler.is_fully_idle", self._is_fully_idle)

    def settle(self) -> None:
        """Takes the verdicts that have come. Every rank calls it between two steps, while there are any."""
        guard, boundary = self._rank.guard, self._rank.boundary
        decisions = boundary.attempt(None, guard.decisions) or []
        first = guard.first_unchecked_step()
        self._rejections.agree((), self._rank.transfer_rejections(decisions) + self._rank.late_rejections())
        first = self._ranks.least(sys.maxsize if first is None else first)
        finished = []
        for req in list(self._unchecked):
            if (tracked(req).unchecked_step or 0) < first and not self._rejections.is_due(req):
                is_held = self._rejections.is_held(req)
                del self._unchecked[req]
                tracked(req).unchecked_step = None
                release = self._releases.pop(req, None)
                if is_held:
                    finished.append(req)
                    if release:
                        release()
        if finished:
            self._scheduler.output_streamer.stream_output(
                finished, any(req.return_logprob for req in finished)
            )

    def _stream(self, original: Original, reqs: list[Any]) -> Any:
        if not self._unchecked:
            return original()
        return original(reqs=[req for req in reqs if req not in self._unchecked or self._may_send(req)])

    def _may_send(self, req: Any) -> bool:
        return (
            not self._rejections.is_held(req) if req.finished() else req.stream and not tracked(req).decision
        )

    def _release(self, original: Original, req: Any) -> None:
        if self._rejections.is_held(req):
            _leave_owner_list(req)
            self._releases[req] = original
        else:
            self._releases.pop(req, None)
            original()

    def _is_fully_idle(self, original: Original, for_health_check: bool) -> bool:
        """SGLang would take the held pages for a leak."""
        return bool(original() and (for_health_check or not self._unchecked))
