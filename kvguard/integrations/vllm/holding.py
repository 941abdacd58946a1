"""Requests whose finished transfer vLLM is not told of until their checks are over."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from kvguard.agents import Verdict
from kvguard.agents.pending import Pending


class _Held(NamedTuple):
    checks: Sequence[Pending[Verdict]]
    deadline: float


class Holding:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._held: dict[str, _Held] = {}

    def add(self, request_id: str, *checks: Pending[Verdict]) -> None:
        self._held[request_id] = _Held(checks, time.monotonic() + self._seconds)

    def release(self) -> list[tuple[str, Verdict | None]]:
        """Each with its first check's verdict, unless that came too late."""
        released, now = [], time.monotonic()
        # Checks finish in order, and deadlines come in order.
        for request_id, (checks, deadline) in self._held.items():
            if now < deadline and not all(check.done() for check in checks):
                break
            verdicts = [check.withdraw() for check in checks]
            released.append((request_id, verdicts[0]))
        for request_id, _ in released:
            del self._held[request_id]
        return released
