"""Keeps kvguard's own failures from reaching the engine, and counts them and the time spent in hooks."""

import logging
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from kvguard import server_status
from kvguard.agents.reporter import Reporter, log
from kvguard.check_types import CheckType, Reason
from kvguard.events.metrics import HOOK_ERRORS, HOOK_SECONDS, UNGUARDED
from kvguard.events.rate import LogThrottle
from kvguard.integrations.common.hook_table import UnhookableError
from kvguard.integrations.common.plugin import UnguardedError
from kvguard.integrations.common.settings import GuardSettings
from kvguard.variables import BadSetting

Answer = TypeVar("Answer")

_SECONDS_AT_ONCE = 0.001  # To count each hook's time would cost more than most hooks do.
_unguarded: list["ErrorBoundary"] = []  # the heartbeats with the gauge end if this is dropped


def give_up(error: Exception, settings: GuardSettings | None = None) -> None:
    """Reports that the engine could not be hooked. It raises if the server must not run so."""
    if isinstance(error, UnguardedError):
        raise error
    _unguarded.append(boundary := ErrorBoundary(settings or GuardSettings.from_environment(), "scheduler"))
    del _unguarded[:-1]
    if isinstance(error, UnhookableError):
        boundary.report_unguarded(str(error))
    else:
        boundary.failed_to_start(error)


class ErrorBoundary:
    """An engine's hook enters it around all that kvguard does there. Each thread needs one of its own."""

    def __init__(self, settings: GuardSettings, side: str) -> None:
        self.reporter = Reporter((CheckType.SEAL, CheckType.VERIFY), settings.identity, settings.collectors)
        for publisher in self.reporter.publishers:  # an engine's configuration may outrank the variables
            publisher.settings = settings
        self._is_required, self._uncounted = settings.required, 0.0
        self._side = (side,)
        server_status.update(worker=settings.worker, collector=settings.collector)
        self.errors = 0
        self._began = 0.0
        self._throttle = LogThrottle(burst=8)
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
            self.failed(error)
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
            self.failed(error)
            if check:
                self.reporter.unverified(check, Reason.INTERNAL_ERROR)
            return None

    def failed_to_start(self, error: Exception) -> None:
        if isinstance(error, BadSetting):  # which only the cache's device could show
            raise UnguardedError(f"kvguard: {error}") from None
        self.failed(error)
        self.report_unguarded(f"kvguard failed as it started: {error!r}")

    def report_unguarded(self, why: str) -> None:
        if self._is_required:
            raise UnguardedError(f"KVGUARD_REQUIRED is set, and this server cannot be guarded: {why}")
        log.error("kvguard: this server is not guarded: %s", why)
        self.reporter.set(UNGUARDED, (), 1)
        server_status.update(unguarded=why)

    def failed(self, error: BaseException | None) -> None:
        self.errors += 1
        server_status.update(hook_errors=self.errors)
        self.reporter.count(HOOK_ERRORS, self._side, 1)
        line = "kvguard failed in a hook (failure %d), and the engine goes on"
        self._throttle.log(logging.ERROR, line, self.errors, error=error)
