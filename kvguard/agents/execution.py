"""Defines a check, and runs those of the public agents. A server runs its own with a `Checker`.

A check starts on the caller's thread. Once its arguments are accepted, it is counted and never raises. A
blocking call also finishes there. Any other returns a `Pending`, and goes through these states:

    queued --> running --> committed
       |          |
       +----------+------> withdrawn

- While it runs, on `background`, it reads its slots. Each read holds the lock of its `Access`.
- To commit is one step under that lock: the check makes its verdict, copies its evidence and repairs its
  slots. Nothing else writes to them, except a scrub, which zeroes as it starts.
- `Pending.withdraw` revokes the access and takes the lock. So it either finds the check committed and returns
  its answer, or makes sure that the check never touches the slots again. A launch that a GPU already has
  cannot be recalled, but it only reads.
- The verdict is reported after the commit, so an incident says what the engine was really told.

`BlockClaims.revoke`, which `Watch.forget` calls, takes single blocks away from that watch's checks.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Generic, TypeVar

from kvguard.agents.reporter import Folder, Reporter
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Policy, Verdict
from kvguard.agents.work_queue import WorkQueue
from kvguard.check_types import CheckSkipped, CheckType, Reason
from kvguard.events import Identity
from kvguard.evidence import Snapshot
from kvguard.kernels import Access, FirstPass, Job
from kvguard.layout.arguments import whole_number
from kvguard.pool import KVPool, Report, RequestSlots
from kvguard.pool.pool import WITHDRAWN

MAX_WAITING = 4096

Answer = TypeVar("Answer")
Pools = KVPool | Sequence[KVPool]
Blocks = Iterable[int] | Sequence[Iterable[int]]  # an agent with a list of pools takes a list of tables
Starts = int | Sequence[int]
Jobs = list[tuple[KVPool, list[Job]]]
Wait = Callable[[], list[Report]]
Results = list[list[Report]] | Exception
ReadBytes = tuple[int, int]  # that were scanned, and that only a digest covers


class Check(Generic[Answer]):
    """One check of some slots. Its methods are called in the order in which they stand here."""

    type: CheckType | None  # None for a step that is not counted as a check
    policy = Policy()
    slots: Sequence[RequestSlots] = ()  # A finding saves these two as its evidence.
    seals: Sequence[Seal] = ()
    request_id = ""  # `Agent` sets it
    is_repeat = False  # `conclude` sets it for a finding that has been reported and still lasts
    zero = False  # whether `repair` writes to its slots
    is_slow = False  # `study` may wait

    def jobs(self) -> Jobs:
        raise NotImplementedError

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Wait:
        return pool.start(jobs, in_background)

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        """Says what was read, if pass one shows that all is well. A `Checker` then calls nothing more."""
        return None

    def study(self, reports: list[list[Report]]) -> None:
        """Does what must not hold up an engine's thread. Only a `Checker` calls it."""

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        """Makes a verdict of the jobs' reports. It is left out if the check failed or was withdrawn."""
        raise NotImplementedError

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        """Zeroes what a finding calls for, and returns a verdict that says what was done."""
        return verdict

    def finish(self, verdict: Verdict) -> Answer:
        """Releases what the check holds, and returns the answer. It must not raise or touch a slot."""
        raise NotImplementedError


def clean_reports(work: Jobs, answers: list[list[FirstPass]]) -> list[list[Report]] | None:
    """Returns the reports of a check's jobs, unless pass two is needed for them."""
    if any(answer.suspects for own in answers for answer in own):
        return None
    return [pool.reports(jobs, own) for (pool, jobs), own in zip(work, answers, strict=True)]


def bytes_read(reports: Iterable[Report]) -> ReadBytes:
    scanned = unscanned = 0
    for report in reports:
        scanned += report.scanned_bytes
        unscanned += report.unscanned_bytes
    return scanned, unscanned


class Run(Generic[Answer]):
    """Takes one check through its steps, on whichever threads call them."""

    def __init__(self, reporter: Reporter, check: Check[Answer]) -> None:
        self.check, self._reporter, self._began = check, reporter, perf_counter()
        self._waits: list[Wait] = []
        self._snapshot: Snapshot | None = None

    def start(self, access: Access | None) -> None:
        try:
            for pool, jobs in self.check.jobs():
                own = [job._replace(access=access) for job in jobs] if access else jobs
                self._waits.append(self.check.start(pool, own, bool(access)))
        except Exception as error:
            self._waits.append(partial(_raise, error))

    def read(self) -> Results:
        """Waits for all jobs even if one fails, so that no launch is left uncollected."""
        reports, errors = [], []
        for finish in self._waits:
            try:
                reports.append(finish())
            except Exception as error:
                errors.append(error)
        return errors[0] if errors else reports

    def count_as_passed(self, read: ReadBytes) -> None:
        if self.check.type:
            self._reporter.passed(self.check.type, *read, perf_counter() - self._began, self.check.seals)

    def commit(self, results: Results, in_background: bool) -> Verdict:
        return self.repair(self.judge(results), in_background)

    def judge(self, results: Results) -> Verdict:
        """Makes the verdict, and copies a finding's evidence."""
        check = self.check
        try:
            verdict = self._unverified(results) if isinstance(results, Exception) else check.conclude(results)
        except Exception as error:
            verdict = self._unverified(error)
        if verdict.status != "ok":
            verdict = check.policy.apply(verdict, check.slots)
        if verdict.status != "corrupt":
            return verdict
        try:
            self._snapshot = None if check.is_repeat else self._reporter.snapshot(verdict, check.slots)
        except Exception as error:
            self._reporter.log(logging.ERROR, "a finding's blocks could not be copied", error=error)
        return verdict

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        try:
            return self.check.repair(verdict, in_background) if verdict.status == "corrupt" else verdict
        except Exception as error:
            self._reporter.log(logging.ERROR, "a finding's blocks could not be zeroed", error=error)
            return verdict

    def answer(self, verdict: Verdict) -> Answer:
        check, seconds = self.check, perf_counter() - self._began
        if check.type:
            evidence = self._snapshot, check.seals
            self._reporter.report(check.type, check.request_id, verdict, seconds, *evidence, check.is_repeat)
        return check.finish(verdict)

    def _unverified(self, error: Exception) -> Verdict:
        reason = error.reason if isinstance(error, CheckSkipped) else Reason.INTERNAL_ERROR
        if reason is Reason.INTERNAL_ERROR:
            self._reporter.log(logging.ERROR, "a check failed inside kvguard, and is unverified", error=error)
        return Verdict(status="unverified", reason=reason, detail=str(error) or type(error).__name__)


class State(Enum):
    QUEUED = auto()
    RUNNING = auto()
    COMMITTED = auto()
    WITHDRAWN = auto()


class Pending(Future[Answer]):
    """A check that does not block returns this future. Its state changes only under its access's lock."""

    def __init__(self, run: Run[Answer] | None = None) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # a check that was asked for is always counted
        self.access, self.state = Access(), State.QUEUED if run else State.COMMITTED
        self._run = run
        self._verdict: Verdict | None = None

    @classmethod
    def of(cls, answer: Answer) -> "Pending[Answer]":
        (pending := cls()).set_result(answer)
        return pending

    def withdraw(self) -> Answer | None:
        """Returns the answer if the check has committed. If not, it is unverified and its slots are free."""
        if (run := self._run) is not None:
            self.access.revoked.value = True
            with self.access.lock:
                if is_mine := self.state in (State.QUEUED, State.RUNNING):
                    self._verdict, self.state = run.commit(CheckSkipped(*WITHDRAWN), False), State.WITHDRAWN
            if is_mine:
                self._resolve(run)
        return self.result() if self.state is State.COMMITTED else None

    def _advance(self, run: Run[Answer]) -> None:
        """Runs on `background`. A withdrawn check reads nothing here, and only collects its launches."""
        with self.access.lock:
            if self.state is State.QUEUED:
                self.state = State.RUNNING
        results = run.read()
        with self.access.lock:
            if self.access.revoked:
                return
            self._verdict, self.state = run.commit(results, True), State.COMMITTED
        self._resolve(run)

    def _resolve(self, run: Run[Answer]) -> None:
        assert self._verdict
        self.set_result(run.answer(self._verdict))
        _unfinished.pop(self, None)
        self._run = self._verdict = None

    def _resolve_in_child(self) -> None:
        """Ends a check that a fork has copied. Its thread is gone, and it is the parent that reports it."""
        run = self._run
        assert run
        verdict = self._verdict or run.commit(CheckSkipped(*WITHDRAWN), False)
        state = State.COMMITTED if self.state is State.COMMITTED else State.WITHDRAWN
        Pending.__init__(self)  # for new locks
        self.state = state
        self.set_result(run.check.finish(verdict))


def withdraw_all() -> None:
    for pending in list(_unfinished):
        pending.withdraw()


def _reset_in_child() -> None:
    BlockClaims.lock = threading.Condition()
    while _unfinished:
        _unfinished.popitem()[0]._resolve_in_child()


background = WorkQueue("kvguard-checks", give_up=withdraw_all)
_unfinished: dict[Pending[Any], None] = {}
os.register_at_fork(after_in_child=_reset_in_child)


class BlockClaims:
    """Records which blocks each check in flight may still report or zero. Hold `lock` to act on that."""

    lock = threading.Condition()  # one for the process, so that a forked child can replace it

    def __init__(self) -> None:
        self._claims, self._being_zeroed = dict[Check[Any], set[int]](), dict[Check[Any], set[int]]()

    def claim(self, check: Check[Any], blocks: Iterable[int]) -> set[int]:
        """Returns the claimed blocks as a set, which shrinks when the engine takes some of them back."""
        with self.lock:
            return self._claims.setdefault(check, set(blocks))

    @contextmanager
    def zeroing(self, check: Check[Any], blocks: set[int]) -> Iterator[set[int]]:
        """Gives those of the blocks that the check still claims. It frees `lock`, as a GPU may be slow."""
        with self.lock:
            own = self._being_zeroed[check] = blocks & self._claims[check]
        try:
            yield own
        finally:
            self.release(check)

    def release(self, check: Check[Any]) -> None:
        with self.lock:
            self._claims.pop(check, None)
            if self._being_zeroed.pop(check, None):
                self.lock.notify_all()

    def revoke(self, blocks: set[int]) -> None:
        """It waits only if one of these very blocks is being zeroed, since that write must come first."""
        with self.lock:
            for claimed in self._claims.values():
                claimed -= claimed & blocks
            if self._being_zeroed:
                self.lock.wait_for(lambda: all(map(blocks.isdisjoint, self._being_zeroed.values())))


def checked_pools(pools: Pools) -> tuple[KVPool, ...]:
    listed: tuple[Any, ...] = tuple(pools) if isinstance(pools, list | tuple) else (pools,)
    for pool in listed or (pools,):
        if not isinstance(pool, KVPool):
            raise ValueError(f"pool must be a KVPool, not {type(pool).__name__}: see KVPool.from_tensors")
    if len({pool.layout.group for pool in listed}) < len(listed):
        raise ValueError("two pools are of the same cache group: give each its own group=")
    return listed


class Agent:
    """`Sender`, `Receiver`, `Watch` and `Auditor` run their checks through this base class."""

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
        check.request_id, run = request_id, Run(self._reporter, check)
        run.start(None)
        return run.answer(run.commit(run.read(), in_background=False))

    def _submit(self, request_id: str, check: Check[Answer]) -> Pending[Answer]:
        check.request_id, run = request_id, Run(self._reporter, check)
        pending = Pending(run)
        try:
            if background.waiting >= MAX_WAITING:
                raise CheckSkipped(Reason.OVERLOADED, f"{MAX_WAITING} checks are already waiting")
            run.start(pending.access)
            _unfinished[pending] = None
            background.submit(partial(pending._advance, run))
        except Exception as error:
            _unfinished.pop(pending, None)
            return Pending.of(run.answer(run.commit(error, in_background=False)))
        return pending


def _raise(error: Exception) -> list[Report]:
    raise error
