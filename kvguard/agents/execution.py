"""Defines a check, and the `Op` that takes it from its launch to its verdict.

A check starts on the caller's thread. Once its arguments are accepted, it is counted and never raises. A
server's `Checker` polls its ops. A public agent finishes one at once, or leaves it to a `Pending`.

- Whatever `background` does to an op's slots, it does under the lock of the op's `Access`.
- Whoever withdraws an op revokes that access and takes the lock, so the op never touches the slots again. A
  launch that a GPU already has cannot be recalled, but it only reads.
- The verdict is reported last, so an incident says what the engine was really told.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, Generic, TypeVar

from kvguard.agents.reporter import Reporter
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Policy, Verdict
from kvguard.agents.work_queue import WorkQueue
from kvguard.check_types import CheckSkipped, CheckType, Reason
from kvguard.evidence import Snapshot
from kvguard.kernels import Access, FirstPass, Job
from kvguard.pool import Batch, KVPool, Report, RequestSlots
from kvguard.pool.pool import WITHDRAWN

MAX_WAITING = 4096

Answer = TypeVar("Answer")
Jobs = list[tuple[KVPool, list[Job]]]
Part = tuple[KVPool, Batch, slice]  # where an op's jobs in one pool are
Results = list[list[Report]] | Exception
ReadBytes = tuple[int, int]  # that were scanned, and that only a digest covers
Then = Callable[["Op"], object]

background = WorkQueue("kvguard-checks")


class Check(Generic[Answer]):
    """One check of some slots. Its methods are called in the order in which they stand here."""

    type: CheckType | None  # None for a step that is not counted as a check
    policy = Policy()
    slots: Sequence[RequestSlots] = ()  # A finding saves these two as its evidence.
    seals: Sequence[Seal] = ()
    request_id = ""  # `Op` sets it
    is_repeat = False  # `conclude` sets it for a finding that has been reported and still lasts
    zero = False  # whether it writes to its slots
    scrubs = False  # its jobs run ahead of the engine's next work, and do any zeroing themselves
    precedes_step = False  # the engine's next work moves its states on, so they are read ahead of that
    reads_in_turn = False  # it has many jobs, so each ends before the next is launched
    is_slow = False  # `study` may wait

    def jobs(self) -> Jobs:
        raise NotImplementedError

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        """Says what was read, if pass one shows that all is well. A `Checker` then calls nothing more."""
        return None

    def reports(self, pool: KVPool, jobs: list[Job], answers: list[FirstPass]) -> list[Report]:
        return pool.reports(jobs, answers)

    def study(self, reports: list[list[Report]]) -> None:
        """Does what must not hold up an engine's thread."""

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        """Makes a verdict of the jobs' reports. It is left out if the check failed or was withdrawn."""
        raise NotImplementedError

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        """Zeroes what a finding calls for, and returns a verdict that says what was done."""
        return verdict

    def finish(self, verdict: Verdict) -> Answer:
        """Returns the answer. It must not raise or touch a slot."""
        return verdict  # type: ignore[return-value]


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


class Op:
    """Takes one check through its steps. Once it is over, it has a verdict unless it has simply passed."""

    deadline = inf
    results: Results | None = None
    verdict: Verdict | None = None
    is_being_repaired = False
    is_over = False
    _snapshot: Snapshot | None = None

    def __init__(
        self, reporter: Reporter, check: Check[Any], request_id: str, then: Then | None = None
    ) -> None:
        check.request_id = request_id
        self.check = check
        self.then = then
        self.parts: list[Part] = []
        self.access = Access()
        self._reporter = reporter
        self._explaining = threading.Lock()
        self._began = perf_counter()

    @property
    def is_corrupt(self) -> bool:
        return self.verdict is not None and self.verdict.status == "corrupt"

    def start(self, in_background: bool = False, batches: dict[KVPool, Batch] | None = None) -> None:
        """Launches the check's jobs. A GPU's are only added to `batches`, if those are given."""
        check = self.check
        try:
            for pool, jobs in check.jobs():
                if check.scrubs:
                    batch, place = Batch(jobs), slice(1)
                    batch.launch(pool.scrub, check.zero)
                elif check.precedes_step and pool.layout.is_state:
                    batch, place = Batch([job._replace(locate=False) for job in jobs]), slice(len(jobs))
                    batch.launch(pool.read_ahead)
                elif batches is not None and jobs and pool.is_async:
                    batch = batches[pool] = batches[pool] if pool in batches else Batch([])
                    place = slice(len(batch.jobs), len(batch.jobs) + len(jobs))
                    batch.jobs += jobs
                else:
                    batch, place = pool.join(self._revocable(jobs) if in_background else jobs, in_background)
                self.parts.append((pool, batch, place))
                if check.reads_in_turn:
                    batch.collect()
        except Exception as error:
            self.results = error

    def digest_of(self, pool: KVPool) -> tuple[Job, Part] | None:
        """Returns its first job that digests all layers of a pool, also as a part for another op."""
        for own, batch, place in self.parts:
            for index in range(place.start or 0, place.stop) if own is pool else ():
                job = batch.jobs[index]
                if job.digest and job.locate and len(job.layers) == len(pool.all_layers):
                    return job, (pool, batch, slice(index, index + 1))
        return None

    def is_read(self) -> bool:
        for _, batch, _ in self.parts:  # noqa: SIM110, since a generator costs two more calls
            if not batch.is_done():
                return False
        return True

    def answers(self) -> list[list[FirstPass]] | None:
        """Waits for pass one. It collects every launch, and returns None if `results` has a failure."""
        by_pool = []
        for _, batch, place in self.parts:
            answers = batch.collect()
            if not isinstance(answers, Exception):
                by_pool.append(answers[place])
            elif self.results is None:
                self.results = answers
        return None if isinstance(self.results, Exception) else by_pool

    def count_if_passed(self) -> bool:
        check = self.check
        try:
            read = (answers := self.answers()) is not None and check.passes(answers)
        except Exception as error:
            self.results = error
            return False
        if read and check.type:
            self._reporter.passed(check.type, *read, perf_counter() - self._began, check.seals)
        return bool(read)

    def has_results(self) -> bool:
        """Never waits, and any thread may ask. What may take long is left to `background`."""
        if self.results is None and self.is_read() and (answers := self.answers()) is not None:
            needs_pass_two = any(each.suspects and not each.located for own in answers for each in own)
            if not (self.check.is_slow or needs_pass_two):
                self.explain()
            elif self._explaining.acquire(blocking=False):
                background.submit(partial(self.explain, in_background=True))
        return self.results is not None

    def explain(self, in_background: bool = False) -> None:
        """Waits for pass one, runs pass two where that is needed, and leaves the reports in `results`."""
        if (answers := self.answers()) is None:
            return
        results: Results
        try:
            results = reports = []
            for (pool, batch, place), own in zip(self.parts, answers, strict=True):
                jobs = self._revocable(batch.jobs[place]) if in_background else batch.jobs[place]
                reports.append(self.check.reports(pool, jobs, own))
            self.check.study(reports)
        except Exception as error:
            results = error
        if self.results is None:
            self.results = results

    def judge(self, is_withdrawn: bool = False) -> Verdict:
        """Makes the verdict, and copies a finding's evidence. With no results yet, the op is unverified."""
        check, results = self.check, self.results
        if is_withdrawn or results is None:
            results = self.results = CheckSkipped(*WITHDRAWN)
        try:
            verdict = self._unverified(results) if isinstance(results, Exception) else check.conclude(results)
        except Exception as error:
            verdict = self._unverified(error)
        if verdict.status != "ok":
            verdict = check.policy.apply(verdict, check.slots)
        if verdict.status == "corrupt" and not check.is_repeat:
            try:
                self._snapshot = self._reporter.snapshot(verdict, check.slots)
            except Exception as error:
                self._reporter.log(logging.ERROR, "a finding's blocks could not be copied", error=error)
        return verdict

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        try:
            return self.check.repair(verdict, in_background) if verdict.status == "corrupt" else verdict
        except Exception as error:
            self._reporter.log(logging.ERROR, "a finding's blocks could not be zeroed", error=error)
            return verdict

    def report(self, verdict: Verdict) -> Any:
        check, seconds = self.check, perf_counter() - self._began
        if check.type:
            evidence = self._snapshot, check.seals
            self._reporter.report(check.type, check.request_id, verdict, seconds, *evidence, check.is_repeat)
        return check.finish(verdict)

    def complete(self) -> Any:
        """Takes all the remaining steps on this thread."""
        self.explain()
        return self.report(self.repair(self.judge(), in_background=False))

    def _revocable(self, jobs: list[Job]) -> list[Job]:
        return [job._replace(access=self.access) for job in jobs]

    def _unverified(self, error: Exception) -> Verdict:
        reason = error.reason if isinstance(error, CheckSkipped) else Reason.INTERNAL_ERROR
        if reason is Reason.INTERNAL_ERROR:
            self._reporter.log(logging.ERROR, "a check failed inside kvguard, and is unverified", error=error)
        return Verdict(status="unverified", reason=reason, detail=str(error) or type(error).__name__)


def overloaded() -> CheckSkipped:
    return CheckSkipped(Reason.OVERLOADED, f"{MAX_WAITING} checks are already waiting")
