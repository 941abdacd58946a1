"""Runs each check from its call to its answer, and so decides when a check may touch blocks.

1. A check is started on the caller's thread. Once its arguments are accepted, it is counted and never raises.
2. It reads its slots from then until it has an answer, and the caller leaves them alone meanwhile. A blocking
   call finishes on the caller's thread, and the others finish in order on `background`.
3. An engine that needs the slots sooner has two ways. `Pending.withdraw` discards what a check finds.
   `BlockClaims.revoke`, which `Watch.forget` calls, takes single blocks away from that watch's checks.
4. The verdict is reported, and its evidence saved, before `Check.finish`. Only that writes, and only to
   blocks that the check still claims. A scrub zeroes as it starts, and `DecodeSide` once it rejects.

`DeferredCompletions` is the engine's side of this. It keeps a request's blocks from being used or freed until
the request's checks are over.
"""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, Generic, TypeVar

from kvguard.agents.reporter import Folder, Reporter, log
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict
from kvguard.check_types import CheckSkipped, CheckType, Reason
from kvguard.events import Identity
from kvguard.kernels import Job
from kvguard.layout.arguments import whole_number
from kvguard.pool import KVPool, Report, RequestSlots

MAX_WAITING = 4096

Answer = TypeVar("Answer")
Pools = KVPool | Sequence[KVPool]
Blocks = Iterable[int] | Sequence[Iterable[int]]  # an agent with a list of pools takes a list of tables
Starts = int | Sequence[int]
Jobs = list[tuple[KVPool, list[Job]]]
Wait = Callable[[], list[Report]]


class Check(Generic[Answer]):
    """One check of some slots. `Agent` calls its methods in the order in which they stand here."""

    type: CheckType | None  # None for a step that is not counted as a check
    slots: Sequence[RequestSlots] = ()  # A finding saves these two as its evidence.
    seals: Sequence[Seal] = ()

    def jobs(self) -> Jobs:
        raise NotImplementedError

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Wait:
        return pool.start(jobs, in_background)

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        """Makes a verdict of the jobs' reports. It is left out if the check failed or was withdrawn."""
        raise NotImplementedError

    def finish(self, verdict: Verdict) -> Answer:
        """Repairs and releases what the check holds, and returns the caller's answer. It must not raise."""
        raise NotImplementedError


class Pending(Future[Answer]):
    """A check that does not block returns this future."""

    def __init__(self) -> None:
        super().__init__()
        self.withdrawn = False
        self.set_running_or_notify_cancel()  # a check that was asked for is always counted

    @classmethod
    def of(cls, answer: Answer) -> "Pending[Answer]":
        (pending := cls()).set_result(answer)
        return pending

    def withdraw(self) -> Answer | None:
        """Returns the answer if there is one. If not, the check is unverified and its blocks are free."""
        self.withdrawn = True
        return self.result() if self.done() else None


class BlockClaims:
    """Records which blocks each check in flight may still report or zero. Hold `lock` to act on that."""

    def __init__(self) -> None:
        self.lock, self._claims = threading.RLock(), dict[Check[Any], set[int]]()

    def claim(self, check: Check[Any], blocks: Iterable[int]) -> set[int]:
        """Returns the claimed blocks as a set, which shrinks when the engine takes some of them back."""
        with self.lock:
            return self._claims.setdefault(check, set(blocks))

    def release(self, check: Check[Any]) -> None:
        with self.lock:
            self._claims.pop(check, None)

    def revoke(self, blocks: set[int]) -> None:
        with self.lock:
            for claimed in self._claims.values():
                claimed -= claimed & blocks


class DeferredCompletions:
    """Holds requests whose transfer is over, so that the engine hears of that only after their checks."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self.waiting = seconds, dict[str, tuple[Sequence[Pending[Verdict]], float]]()

    def add(self, request_id: str, *checks: Pending[Verdict]) -> None:
        self.waiting[request_id] = checks, monotonic() + self._seconds

    def release(self) -> dict[str, Verdict | None]:
        """Returns each request that is done or overdue, with its first check's verdict if it has one."""
        released, now = {}, monotonic()
        # Checks finish in order, and deadlines come in order.
        for request_id, (checks, deadline) in self.waiting.items():
            if now < deadline and not all(check.done() for check in checks):
                break
            released[request_id], *_ = [check.withdraw() for check in checks]
        for request_id in released:
            del self.waiting[request_id]
        return released


class _CheckThread:
    """A process's non-blocking checks finish on this one thread, in the order of their calls."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def submit(self, work: Callable[[], None]) -> None:
        with self._lock:
            self._executor.submit(self._run, work)
            self.waiting += 1

    def drain(self, seconds: float) -> None:
        self._executor.submit(int).result(seconds)

    def _run(self, work: Callable[[], None]) -> None:
        with self._lock:
            self.waiting -= 1
        work()

    def _reset(self) -> None:
        self._executor, self._lock, self.waiting = (
            ThreadPoolExecutor(1, "kvguard-checks"),
            threading.Lock(),
            0,
        )


background = _CheckThread()


def checked_pools(pools: Pools) -> tuple[KVPool, ...]:
    listed: tuple[Any, ...] = tuple(pools) if isinstance(pools, list | tuple) else (pools,)
    for pool in listed or (pools,):
        if not isinstance(pool, KVPool):
            raise ValueError(f"pool must be a KVPool, not {type(pool).__name__}: see KVPool.from_tensors")
    if len({pool.layout.group for pool in listed}) < len(listed):
        raise ValueError("two pools are of the same cache group: give each its own group=")
    return listed


class Agent:
    """`Sender`, `Receiver` and `Watch` run their checks through this base class."""

    def __init__(
        self,
        pools: Pools,
        checks: Sequence[CheckType],
        identity: Identity | None,
        collector: str | None,
        evidence: Folder | None,
    ) -> None:
        self._several = isinstance(pools, list | tuple)
        self._pools = checked_pools(pools)
        self._reporter = Reporter(checks, identity, collector, evidence)

    def save_evidence(self, request_id: str, blocks: Blocks, num_tokens: int) -> Path:
        """Saves a request's blocks with no finding, as the other side of a `kvguard diff`."""
        return self._reporter.save(request_id, self._slots(blocks, num_tokens))

    def _slots(self, blocks: Any, num_tokens: int, start_token: Starts = 0) -> list[RequestSlots]:
        tokens = whole_number(num_tokens, "num_tokens")
        starts = start_token if isinstance(start_token, list | tuple) else [start_token] * len(self._pools)
        if len(starts) != len(self._pools):
            raise ValueError(f"start_token must be one number, or {len(self._pools)}: one for each pool")
        if self._several and not (hasattr(blocks, "__len__") and len(blocks) == len(self._pools)):
            raise ValueError(f"blocks must hold {len(self._pools)} block tables, one for each pool")
        return [
            RequestSlots.find(pool, table, tokens, whole_number(start, "start_token"))
            for pool, table, start in zip(
                self._pools, blocks if self._several else (blocks,), starts, strict=True
            )
        ]

    def _run(self, request_id: str, check: Check[Answer]) -> Answer:
        return self._finish(request_id, check, perf_counter(), _start(check, in_background=False))

    def _submit(self, request_id: str, check: Check[Answer]) -> Pending[Answer]:
        future, finish = Pending[Answer](), partial(self._finish, request_id, check, perf_counter())
        try:
            if background.waiting >= MAX_WAITING:
                raise CheckSkipped(Reason.OVERLOADED, f"{MAX_WAITING} checks are already waiting")
            waits = _start(check, in_background=True)
            background.submit(lambda: future.set_result(finish(waits, future)))
        except Exception as error:
            future.set_result(finish([partial(_raise, error)]))
        return future

    def _finish(
        self,
        request_id: str,
        check: Check[Answer],
        began: float,
        waits: list[Wait],
        future: Pending[Answer] | None = None,
    ) -> Answer:
        try:
            reports = _gather(waits)
            if future and future.withdrawn:
                raise CheckSkipped(Reason.TIMEOUT, "the engine stopped waiting, and took the blocks back")
            verdict = check.conclude(reports)
        except Exception as error:
            reason = error.reason if isinstance(error, CheckSkipped) else Reason.INTERNAL_ERROR
            if reason is Reason.INTERNAL_ERROR:
                log.exception("a check failed inside kvguard, and is unverified")
            verdict = Verdict(status="unverified", reason=reason, detail=str(error) or type(error).__name__)
        if check.type:
            self._reporter.report(
                check.type, request_id, verdict, perf_counter() - began, check.slots, check.seals
            )
        return check.finish(verdict)


def _start(check: Check[Any], in_background: bool) -> list[Wait]:
    waits: list[Wait] = []
    try:
        for pool, jobs in check.jobs():
            waits.append(check.start(pool, jobs, in_background))
    except Exception as error:
        waits.append(partial(_raise, error))
    return waits


def _gather(waits: list[Wait]) -> list[list[Report]]:
    """Waits for all even if one fails, so that no launch is left uncollected."""
    reports, errors = [], []
    for wait in waits:
        try:
            reports.append(wait())
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return reports


def _raise(error: Exception) -> list[Report]:
    raise error
