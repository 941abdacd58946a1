"""Keeps kvguard's own failures inside its hooks, and counts them and the time spent there."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from kvguard.agents import Verdict
from kvguard.agents.checks import SEAL, VERIFY
from kvguard.agents.reporter import Reporter, log
from kvguard.events.metrics import HOOK_ERRORS, HOOK_SECONDS
from kvguard.events.tally import CheckType
from kvguard.integrations.vllm.settings import ConnectorSettings

Answer = TypeVar("Answer")


class Shield:
    def __init__(self, settings: ConnectorSettings, side: str) -> None:
        self._reporter = Reporter((SEAL, VERIFY), settings.reporting, settings.collector, "")
        self._side, self._errors, self._began = (side,), 0, 0.0
        for metric in (HOOK_ERRORS, HOOK_SECONDS):
            self._reporter.count(metric, self._side, 0)

    def __enter__(self) -> None:
        """Around all that a hook adds to the stock connector's."""
        self._began = perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if failed := isinstance(error, Exception):
            self._failed(error)
        self._reporter.count(HOOK_SECONDS, self._side, perf_counter() - self._began)
        return failed

    def attempt(
        self, check: CheckType | None, request_id: str, step: Callable[..., Answer], *arguments: Any
    ) -> Answer | None:
        """For one request's share of a hook, so that the others' go on."""
        try:
            return step(*arguments)
        except Exception as error:
            self._failed(error)
            if check:
                self.unchecked(check, request_id, "internal_error")
            return None

    def unchecked(self, check: CheckType, request_id: str, reason: str) -> None:
        self._reporter.report(check, request_id, Verdict(status="unverified", reason=reason), 0)

    def _failed(self, error: BaseException | None) -> None:
        self._errors += 1
        self._reporter.count(HOOK_ERRORS, self._side, 1)
        if self._errors <= 8 or self._errors.bit_count() == 1:  # one that comes at every step must not flood
            log.error("kvguard failed in a hook (failure %d), and vLLM goes on", self._errors, exc_info=error)
