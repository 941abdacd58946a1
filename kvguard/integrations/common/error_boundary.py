"""Keeps kvguard's own failures from reaching the engine, and counts them and the time spent in hooks."""

import logging
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

from kvguard.agents.reporter import Reporter, log
from kvguard.check_types import CheckType, Reason
from kvguard.events.metrics import HOOK_ERRORS, HOOK_SECONDS, UNGUARDED
from kvguard.events.rate import LogThrottle
from kvguard.integrations.common.settings import GuardSettings

Answer = TypeVar("Answer")

_SECONDS_AT_ONCE = 0.001  # To count each hook's time would cost more than most hooks do.
_last_resort: list[Reporter] = []  # its heartbeats end if it is dropped


class UnguardedError(RuntimeError):
    """Stops a server that must not start unguarded. It is the one error that passes an `ErrorBoundary`."""


def report_unguarded(reporter: Reporter | None, is_required: bool, why: str) -> None:
    if is_required:
        raise UnguardedError(f"kvguard cannot guard this server, and `required` is set: {why}")
    log.error("kvguard: this server is not guarded, and every transfer is unverified: %s", why)
    if reporter:
        reporter.set(UNGUARDED, (), 1)


def report_unguarded_process(is_required: bool, why: str) -> None:
    """Reports with whatever of the environment can be read, since a bad setting may be the cause."""
    with suppress(ValueError):
        if not _last_resort:
            _last_resort.append(Reporter((), None, None))
    report_unguarded(next(iter(_last_resort), None), is_required, why)


class ErrorBoundary:
    """An engine's hook enters it around all that kvguard does there. Each thread needs one of its own."""

    def __init__(self, settings: GuardSettings, side: str) -> None:
        self.reporter = Reporter(
            (CheckType.SEAL, CheckType.VERIFY), settings.engine_identity, settings.collector
        )
        self._is_required, self._uncounted = settings.required, 0.0
        self._side, self._errors, self._began, self._throttle = (side,), 0, 0.0, LogThrottle(burst=8)
        for metric in (HOOK_ERRORS, HOOK_SECONDS):
            self.reporter.count(metric, self._side, 0)

    def __enter__(self) -> None:
        self._began = perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if (
            failed := error is not None
            and isinstance(error, Exception)
            and not isinstance(error, UnguardedError)
        ):
            self._failed(error)
        self._uncounted += perf_counter() - self._began
        if self._uncounted > _SECONDS_AT_ONCE:
            self.reporter.count(HOOK_SECONDS, self._side, self._uncounted)
            self._uncounted = 0
        return failed

    def attempt(self, check: CheckType | None, step: Callable[..., Answer], *arguments: Any) -> Answer | None:
        """Runs one request's share of a hook. If it fails, its check is unverified and the others go on."""
        try:
            return step(*arguments)
        except Exception as error:
            self._failed(error)
            if check:
                self.reporter.unverified(check, Reason.INTERNAL_ERROR)
            return None

    def failed_to_start(self, error: Exception) -> None:
        self._failed(error)
        report_unguarded(self.reporter, self._is_required, f"kvguard failed as it started: {error!r}")

    def _failed(self, error: BaseException | None) -> None:
        self._errors += 1
        self.reporter.count(HOOK_ERRORS, self._side, 1)
        line = "kvguard failed in a hook (failure %d), and the engine goes on"
        self._throttle.log(logging.ERROR, line, self._errors, error=error)
