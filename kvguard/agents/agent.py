"""How every check is run: once its arguments are accepted, it is counted and it never raises."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Generic, Protocol, TypeVar

from kvguard.agents.background import MAX_WAITING, background
from kvguard.agents.reporter import Reporter, log
from kvguard.agents.verdict import Verdict
from kvguard.events import Identity
from kvguard.events.tally import CheckType
from kvguard.kernels import CheckSkipped, Job
from kvguard.pool import KVPool, Report

Answer = TypeVar("Answer", covariant=True)

COMMON_REASONS = (
    "empty",
    "overloaded",
    "cache_changed",
    "self_test_failed",
    "graph_capture",
    "device_timeout",
    "internal_error",
)


class Check(Protocol[Answer]):
    def jobs(self) -> Sequence[Job]: ...

    def conclude(self, reports: list[Report]) -> tuple[Answer, Verdict]: ...

    def give_up(self, verdict: Verdict) -> Answer: ...


class Agent(Generic[Answer]):
    def __init__(
        self, pool: KVPool, check: CheckType, identity: Identity | None, collector: str | None
    ) -> None:
        if not isinstance(pool, KVPool):
            raise ValueError(f"pool must be a KVPool, not {type(pool).__name__}: see KVPool.from_tensors")
        self._pool = pool
        self._reporter = Reporter(check, identity, collector)

    def _run(self, request_id: str, check: Check[Answer]) -> Answer:
        return self._finish(request_id, check, perf_counter(), self._start(check, in_background=False))

    def _submit(self, request_id: str, check: Check[Answer]) -> "Future[Answer]":
        began = perf_counter()
        future: Future[Answer] = Future()
        future.set_running_or_notify_cancel()  # a check that was asked for is always counted
        try:
            if background.full:
                raise _Overloaded(f"{MAX_WAITING} checks are already waiting")
            wait = self._start(check, in_background=True)
            background.submit(lambda: future.set_result(self._finish(request_id, check, began, wait)))
        except Exception as error:
            future.set_result(self._finish(request_id, check, began, partial(_raise, error)))
        return future

    def _start(self, check: Check[Answer], in_background: bool) -> Callable[[], list[Report]]:
        try:
            return self._pool.start(check.jobs(), in_background)
        except Exception as error:
            return partial(_raise, error)

    def _finish(
        self, request_id: str, check: Check[Answer], began: float, wait: Callable[[], list[Report]]
    ) -> Answer:
        try:
            answer, verdict = check.conclude(wait())
        except Exception as error:
            reason = error.reason if isinstance(error, CheckSkipped) else "internal_error"
            if reason == "internal_error":
                log.exception("a check failed inside kvguard, and is unverified")
            verdict = Verdict(status="unverified", reason=reason, detail=str(error) or type(error).__name__)
            answer = check.give_up(verdict)
        self._reporter.report(request_id, verdict, perf_counter() - began)
        return answer


class _Overloaded(CheckSkipped):
    reason = "overloaded"


def _raise(error: Exception) -> list[Report]:
    raise error
