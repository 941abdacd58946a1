"""Checks a transfer or a load with a sidecar, while its request already runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from kvguard.agents.execution import Op
from kvguard.agents.health.loads import LoadCheck
from kvguard.check_types import CheckSkipped, CheckType, Reason
from kvguard.integrations.common.decode import DecodeSide, strictly
from kvguard.integrations.common.receipts import CORRUPT
from kvguard.integrations.common.request import Filled, Request, report_victim
from kvguard.pool import KVPool, RequestSlots
from kvguard.sidecar.checker import Moment, SidecarChecker


@dataclass(eq=False)
class _Arrival:
    request: Request
    slots: list[RequestSlots]
    moment: Moment
    tickets: list[str]
    fills: list[Filled] = field(default_factory=list)  # that are to take their digests from its verify


class SidecarDecodeSide(DecodeSide):
    """It holds no request back. What the request's first step overwrites is copied for the sidecar."""

    _checker: SidecarChecker

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arrivals: dict[str, _Arrival] = {}  # the transfers that have no verdict yet

    def dropped(self, request_id: str) -> None:
        super().dropped(request_id)
        self._arrivals.pop(request_id, None)

    def takes(self, fill: Filled) -> bool:
        """Keeps a transfer's first blocks until its verdict, so that the sidecar reads them only once."""
        arrival = self._arrivals.get(fill.request_id)
        if arrival and fill.received and not self._blocks.stored:
            arrival.fills.append(fill)
            return True
        return False

    def _loaded(self, request_id: str) -> Literal[False]:
        if request := self._arrived(request_id, False):
            self._hold(request)
        return False

    def _hold(self, request: Request) -> bool:
        if not (slots := self._slots_to_check(request)):
            return False
        tickets = [] if request.store else request.envelope.tickets(self._cache.heads)
        if request.is_drill and request.envelope.seals:
            self._damage(request.request_id, slots[0])
        try:
            moment = self._checker.now(_overwritten(request, slots))
        except CheckSkipped as error:
            self._checker.skip(
                self._check(request, slots, zero=False), request.request_id, error, self._decide
            )
            return False
        arrival = self._arrivals[request.request_id] = _Arrival(request, slots, moment, tickets)
        if tickets:
            self._checker.fetch(tickets, moment, partial(self._attempt_check, arrival, self._redeem))
        else:
            self._attempt_check(arrival, self._add_check)
        return False

    def _attempt_check(self, arrival: _Arrival, step: Callable[..., bool], *arguments: object) -> None:
        request_id = arrival.request.request_id
        is_started = self._boundary.attempt(CheckType.VERIFY, step, arrival, *arguments)
        if not is_started:
            self._checker.forget(arrival.moment)
            self._forget(arrival)
        if is_started is None and (decision := strictly(self.controls, request_id, Reason.INTERNAL_ERROR)):
            self._decisions.append(decision)

    def _redeem(self, arrival: _Arrival, answers: list[bytes], problem: str | None) -> bool:
        envelope = arrival.request.envelope.redeemed(answers, problem)
        request = arrival.request = arrival.request._replace(envelope=envelope)
        if not envelope.is_spoiled:
            return self._add_check(arrival)
        policy = self.controls.actions.without_retry() if request.is_last_try else self.controls.actions
        is_reused = self._checker.were_reused(arrival.slots, arrival.moment)
        blocks = [] if is_reused else [block for own in arrival.slots for block in own.used_blocks]
        reporter = self._checker.reporter
        reporter.unverified(CheckType.VERIFY, Reason.SENDER_UNVERIFIED)
        self._decisions.append(report_victim(reporter, request.request_id, blocks, policy.on_corrupt))
        self._blocks.outcomes.append((request.request_id, "transfer", CORRUPT))
        return False

    def _add_check(self, arrival: _Arrival) -> bool:
        check = self._check(arrival.request, arrival.slots, zero=False)
        if isinstance(check, LoadCheck):
            check.copied = [block for copies in arrival.moment.copies.values() for block in copies]
        then = partial(self._checked_late, arrival)
        self._checker.add(check, arrival.request.request_id, then, arrival.moment)
        return True

    def _checked_late(self, arrival: _Arrival, op: Op) -> None:
        self._checker.dispute(op, arrival.tickets)
        self._decide(op)
        if self._forget(arrival) and arrival.fills and not op.is_corrupt:
            self._blocks.transfers[op.check.request_id] = op
            self._blocks.filled(arrival.fills, {})
            del self._blocks.transfers[op.check.request_id]

    def _forget(self, arrival: _Arrival) -> bool:
        """Says whether the request's blocks still hold what has arrived."""
        if self._arrivals.get(arrival.request.request_id) is not arrival:
            return False
        del self._arrivals[arrival.request.request_id]
        return not self._checker.were_reused(arrival.slots, arrival.moment)


def _overwritten(request: Request, slots: list[RequestSlots]) -> Iterator[tuple[KVPool, int]]:
    """With no first token from the sender, the engine computes the prompt's last token again, in place."""
    for pool, blocks, bounds, *_ in slots:
        if bounds and (pool.layout.is_state or not request.has_first_token):
            yield pool, blocks[(bounds[-1] - 1) // pool.layout.block_size]
