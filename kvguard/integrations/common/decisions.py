"""Gathers what the checks of a step decide about its requests, before their tokens are taken."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import wait

from kvguard.agents import Verdict
from kvguard.agents.execution import Pending
from kvguard.integrations.common.request import Decision


class Decisions:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._made = timeout, list[Decision]()
        self.decide: Callable[[str, Verdict], Decision | None] = Decision.of
        self._awaited: list[tuple[str, Pending[Verdict]]] = []
        self._others: deque[tuple[str, Pending[Verdict]]] = deque()

    @property
    def is_idle(self) -> bool:
        return not (self._made or self._awaited or self._others)

    def add(self, decision: Decision | None) -> None:
        if decision:
            self._made.append(decision)

    def add_check(self, request_id: str, check: Pending[Verdict], must_wait: bool = True) -> None:
        """A check that can stop no request, and that `Watch.forget` can take blocks from, need not wait."""
        (self._awaited if must_wait else self._others).append((request_id, check))

    def take(self) -> list[Decision]:
        if awaited := self._awaited:
            self._awaited = []
            wait([check for _, check in awaited], self._timeout)
            for request_id, check in awaited:
                check.withdraw()
                self.add(self.decide(request_id, check.result()))
        while self._others and self._others[0][1].done():
            request_id, check = self._others.popleft()
            self.add(Decision.of(request_id, check.result()))
        made, self._made = self._made, []
        return made
