"""Runs a server's checks in batches, on the engine's own thread.

The checks that begin together share one launch in each pool. `poll` takes the launches that are over, in
order. A healthy check ends there, and on a GPU no other thread has touched it. A CPU's pass one runs on
`background`.

A read is harmless, so nothing keeps the engine from reusing blocks that are being read. Each check knows when
its own result counts. What follows a failure and may take long goes to `background`, while the check's
request is held: pass two, a look at a store's digests, and the zeroing of bad blocks.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from kvguard.agents.execution import MAX_WAITING, Check, Results, Run, background
from kvguard.agents.health.scan import ScrubCheck
from kvguard.agents.reporter import Reporter
from kvguard.agents.verdict import Verdict
from kvguard.check_types import CheckSkipped, Reason
from kvguard.kernels import Access, FirstPass, Job, Launch, PassOne
from kvguard.kernels.backend import wait_until
from kvguard.pool import KVPool
from kvguard.pool.pool import WITHDRAWN

Then = Callable[["Op"], object]


class Read:
    """This is pass one of a batch's jobs in one pool. Any thread may ask for its answers."""

    def __init__(self, pool: KVPool, jobs: list[Job]) -> None:
        self.pool = pool
        self.jobs = jobs
        self._wait: PassOne | None = None
        self._answers: list[FirstPass] | Exception | None = None
        self._collecting = threading.Lock()

    def start(self, launch: Callable[[], PassOne]) -> None:
        try:
            self._wait = launch()
            if not isinstance(self._wait, Launch):
                background.submit(self.answers)
        except Exception as error:
            self._answers = error

    def is_done(self) -> bool:
        return self._answers is not None or (isinstance(self._wait, Launch) and self._wait.is_done())

    def answers(self) -> list[FirstPass] | Exception:
        with self._collecting:
            if self._answers is None:
                assert self._wait
                try:
                    self._answers = self._wait()
                except Exception as error:
                    self._answers = error
            return self._answers


class Op(Run[Any]):
    """This is one check of a batch. Once it is over, it has a verdict unless it has simply passed."""

    def __init__(self, reporter: Reporter, check: Check[Any], then: Then | None) -> None:
        super().__init__(reporter, check)
        self.then = then
        self.access = Access()  # of whatever `background` does for it
        self.deadline = inf
        self.parts: list[tuple[Read, slice]] = []  # its jobs, in each pool
        self.results: Results | None = None
        self.verdict: Verdict | None = None
        self.is_being_repaired = False
        self.is_over = False
        self._explaining = threading.Lock()

    @property
    def is_corrupt(self) -> bool:
        return self.verdict is not None and self.verdict.status == "corrupt"

    def digest_of(self, pool: KVPool) -> tuple[Job, tuple[Read, slice]] | None:
        """Returns its first job that digests all layers of a pool, also as a part for `Checker.add_to`."""
        for read, own in self.parts:
            for index in range(own.start or 0, own.stop) if read.pool is pool else ():
                job = read.jobs[index]
                if job.digest and job.locate and len(job.layers) == len(pool.all_layers):
                    return job, (read, slice(index, index + 1))
        return None

    def is_read(self) -> bool:
        for read, _ in self.parts:  # noqa: SIM110, since a generator costs two more calls
            if not read.is_done():
                return False
        return True

    def answers(self) -> list[list[FirstPass]]:
        by_pool = []
        for read, jobs in self.parts:
            if isinstance(answers := read.answers(), Exception):
                raise answers
            by_pool.append(answers[jobs])
        return by_pool

    def count_if_passed(self) -> bool:
        if read := self.check.passes(self.answers()):
            self.count_as_passed(read)
            return True
        return False

    def has_results(self) -> bool:
        """Any thread may ask. The first to find pass one over has the reports made."""
        if self.results is None and self.is_read() and self._explaining.acquire(blocking=False):
            try:
                answers = self.answers()
                if self.check.is_slow or any(map(_needs_pass_two, answers)):
                    background.submit(partial(self.explain, answers, self.access))
                else:
                    self.explain(answers, None)
            except Exception as error:
                self.results = error
        return self.results is not None

    def repair_in_background(self) -> None:
        with self.access.lock:
            if self.verdict and not self.access.revoked:
                self.verdict = self.repair(self.verdict, in_background=True)
        self.is_being_repaired = False

    def explain(self, answers: list[list[FirstPass]], access: Access | None) -> None:
        results: Results
        try:
            results = [
                read.pool.reports(_under(access, read.jobs[jobs]), own)
                for (read, jobs), own in zip(self.parts, answers, strict=True)
            ]
            self.check.study(results)
        except Exception as error:
            results = error
        if self.results is None:
            self.results = results


class Checker:
    """The checks that are added inside `with checker` are one batch. Wait for none of them there."""

    def __init__(self, reporter: Reporter, timeout: float) -> None:
        self._reporter = reporter
        self._timeout = timeout
        self._depth = 0
        self._batch: dict[KVPool, Read] = {}
        self._reading: deque[Op] = deque()
        self._failed: list[Op] = []  # and not yet over
        self._held: list[Op] = []

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        if self._batch and not self._depth:
            self._launch()

    @property
    def is_idle(self) -> bool:
        return not (self._reading or self._failed)

    def add(self, check: Check[Any], request_id: str = "", then: Then | None = None) -> Op:
        """Starts a check after all that the engine has enqueued. A later `poll` calls `then`."""
        check.request_id = request_id
        op = Op(self._reporter, check, then)
        try:
            if len(self._reading) >= MAX_WAITING:
                raise CheckSkipped(Reason.OVERLOADED, f"{MAX_WAITING} checks are already waiting")
            for pool, jobs in check.jobs():
                op.parts.append(self._join(pool, jobs, op.access))
            self._reading.append(op)
        except Exception as error:
            op.results = error
            self._failed.append(op)
        if not self._depth:
            self._launch()
        return op

    def hold(self, check: Check[Any], request_id: str, then: Then) -> Op:
        """Works like `add`, for a held request. Its read has the timeout, and a failure has it again."""
        op = self.add(check, request_id, then)
        op.deadline = monotonic() + self._timeout
        self._held.append(op)
        return op

    def add_to(self, parts: list[tuple[Read, slice]], check: Check[Any], then: Then) -> None:
        """Gives a check the answers to some jobs of another, so that it reads nothing itself."""
        op = Op(self._reporter, check, then)
        op.parts = parts
        self._reading.append(op)

    def scrub(self, check: ScrubCheck, then: Then | None = None) -> None:
        """Starts a check whose jobs run ahead of the engine's next work, and zero what is dirty."""
        op = Op(self._reporter, check, then)
        for pool, (job,) in check.jobs():
            read = Read(pool, [job])
            read.start(partial(pool.scrub, job, check.zeroes))
            op.parts.append((read, slice(1)))
        self._reading.append(op)

    def run(self, check: Check[Any], request_id: str, then: Then) -> Op:
        """Runs a check at once, on the caller's thread."""
        check.request_id = request_id
        op = Op(self._reporter, check, then)
        try:
            for pool, jobs in check.jobs():
                read = Read(pool, jobs)
                read.start(partial(_in_foreground, pool, jobs))
                op.parts.append((read, slice(len(jobs))))
            if op.count_if_passed():
                self._end(op)
            else:
                op.explain(op.answers(), None)
        except Exception as error:
            op.results = error
        self.withdraw(op)
        return op

    def poll(self) -> None:
        """Ends the checks that can be ended with no wait."""
        reading = self._reading
        while reading and reading[0].is_read():
            self._take(reading.popleft())
        if self._failed:
            for op in tuple(self._failed):
                self._advance(op)
        if self._held:
            now = monotonic()
            for op in self._held:
                if op.deadline <= now:
                    self.withdraw(op)
            self._held = [op for op in self._held if not op.is_over]

    def wait(self, ops: Sequence[Op], seconds: float) -> None:
        wait_until(partial(self._are_over, ops), seconds)

    def finish(self, ops: Sequence[Op]) -> None:
        """Waits for the checks, and withdraws those that outlast the timeout."""
        self.wait(ops, self._timeout)
        for op in ops:
            self.withdraw(op)

    def drain(self) -> None:
        """Waits for all checks, but no longer than the timeout."""
        self.wait([*self._reading, *self._failed], self._timeout)

    def withdraw(self, op: Op) -> None:
        """Ends a check now. It is unverified unless it has its results. No thread touches its slots again."""
        if op.is_over:
            return
        op.access.revoked.value = True
        with op.access.lock:
            op.is_being_repaired = False
        if op.verdict is None:
            if op.results is None:
                op.results = CheckSkipped(*WITHDRAWN)
            op.verdict = op.judge(op.results)
        self._end(op)

    def stop(self) -> None:
        """Ends all checks. No thread of ours touches the cache's memory after this."""
        self.finish([*self._reading, *self._failed])

    def _join(self, pool: KVPool, jobs: list[Job], access: Access) -> tuple[Read, slice]:
        """On a CPU each check is read by itself, since the first would only wait for the others."""
        if not (jobs and pool.is_async):
            read = Read(pool, _under(access, jobs))
            read.start(partial(pool.pass_one, read.jobs, True) if jobs else _no_launch)
            return read, slice(len(jobs))
        if pool not in self._batch:
            self._batch[pool] = Read(pool, [])
        read = self._batch[pool]
        first = len(read.jobs)
        read.jobs += jobs
        return read, slice(first, len(read.jobs))

    def _launch(self) -> None:
        batch, self._batch = self._batch, {}
        for pool, read in batch.items():
            read.start(partial(pool.pass_one, read.jobs, True))

    def _take(self, op: Op) -> None:
        if op.is_over:
            for read, _ in op.parts:
                read.answers()  # which gives the launch's memory back
            return
        try:
            has_passed = op.count_if_passed()
        except Exception as error:
            op.results = error
            has_passed = False
        if has_passed:
            self._end(op)
        else:
            op.deadline = monotonic() + self._timeout  # the engine may have been away for long
            self._failed.append(op)
            self._advance(op)

    def _advance(self, op: Op) -> None:
        if op.verdict is None and op.has_results():
            assert op.results is not None
            op.verdict = op.judge(op.results)
            if op.check.zero and op.is_corrupt:
                op.is_being_repaired = True
                background.submit(op.repair_in_background)
            else:
                op.verdict = op.repair(op.verdict, in_background=False)
        if op.verdict and not op.is_being_repaired:
            self._end(op)

    def _end(self, op: Op) -> None:
        op.is_over = True
        if op.verdict:
            if op in self._failed:
                self._failed.remove(op)
            op.answer(op.verdict)
        if op.then:
            op.then(op)

    def _are_over(self, ops: Sequence[Op]) -> bool:
        self.poll()
        return all(op.is_over for op in ops)


def _needs_pass_two(answers: list[FirstPass]) -> bool:
    return any(answer.suspects and not answer.located for answer in answers)


def _under(access: Access | None, jobs: list[Job]) -> list[Job]:
    return [job._replace(access=access) for job in jobs] if access else jobs


def _in_foreground(pool: KVPool, jobs: list[Job]) -> Launch:
    return Launch(pool.pass_one(jobs, False), lambda: True)


def _no_launch() -> Launch:
    return Launch(list, lambda: True)
