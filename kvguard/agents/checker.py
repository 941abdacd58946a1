"""Runs a server's checks in batches, on the engine's own thread.

The checks that begin together share one launch in each pool. `poll` takes the launches that are over, in
order. A healthy check ends there, and on a GPU no other thread has touched it. A CPU's pass one runs on
`background`.

A read is harmless, so nothing keeps the engine from reusing blocks that are being read. Each check knows when
its own result counts. What follows a failure and may take long goes to `background`, while the check's
request is held: pass two, a look at a store's digests, and the zeroing of bad blocks.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from kvguard.agents.execution import MAX_WAITING, Check, Op, Part, Then, background, overloaded
from kvguard.agents.reporter import Reporter
from kvguard.kernels import Launch
from kvguard.kernels.backend import wait_until
from kvguard.pool import Batch, KVPool


class Checker:
    """The checks that are added inside `with checker` are one batch. Wait for none of them there."""

    def __init__(self, reporter: Reporter, timeout: float) -> None:
        self.reporter = reporter
        self._timeout = timeout
        self._depth = 0
        self._batches: dict[KVPool, Batch] = {}
        self._reading: deque[Op] = deque()
        self._failed: list[Op] = []  # and not yet over
        self._held: list[Op] = []

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        if self._batches and not self._depth:
            self._launch()

    @property
    def is_idle(self) -> bool:
        return not (self._reading or self._failed)

    def add(self, check: Check[Any], request_id: str = "", then: Then | None = None) -> Op:
        """Starts a check after all that the engine has enqueued. A later `poll` calls `then`."""
        op = Op(self.reporter, check, request_id, then)
        if len(self._reading) < MAX_WAITING or check.scrubs:
            op.start(True, self._batches)
        else:
            op.results = overloaded()
        for _, batch, _ in op.parts:
            _read_on_host(batch)
        (self._failed if op.results and not op.parts else self._reading).append(op)
        if self._batches and not self._depth:
            self._launch()
        return op

    def hold(self, check: Check[Any], request_id: str, then: Then) -> Op:
        """Works like `add`, for a held request. Its read has the timeout, and a failure has it again."""
        op = self.add(check, request_id, then)
        op.deadline = monotonic() + self._timeout
        self._held.append(op)
        return op

    def add_to(self, parts: list[Part], check: Check[Any], then: Then) -> None:
        """Gives a check the answers to some jobs of another, so that it reads nothing itself."""
        op = Op(self.reporter, check, "", then)
        op.parts = parts
        self._reading.append(op)

    def run(self, check: Check[Any], request_id: str, then: Then) -> Op:
        """Runs a check at once, on the caller's thread."""
        op = Op(self.reporter, check, request_id, then)
        op.start()
        if op.count_if_passed():
            self._end(op)
        else:
            op.explain()
            self.withdraw(op)
        return op

    def poll(self) -> None:
        """Ends the checks that can be ended with no wait."""
        reading = self._reading
        while reading and reading[0].is_read():
            op = reading.popleft()
            if op.is_over:
                op.answers()  # which gives the launch's memory back
            elif self._passes(op):
                self._end(op)
            else:
                op.deadline = monotonic() + self._timeout  # the engine may have been away for long
                self._failed.append(op)
                self._advance(op)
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
        op.verdict = op.verdict or op.judge()
        self._end(op)

    def stop(self) -> None:
        """Ends all checks. No thread of ours touches the cache's memory after this."""
        self.finish([*self._reading, *self._failed])

    def _launch(self) -> None:
        batches, self._batches = self._batches, {}
        for pool, batch in batches.items():
            batch.launch(pool.pass_one, True)
            _read_on_host(batch)

    def _passes(self, op: Op) -> bool:
        return op.count_if_passed()

    def _advance(self, op: Op) -> None:
        if op.verdict is None and op.has_results():
            op.verdict = op.judge()
            if op.is_corrupt and op.check.zero and not op.check.scrubs:
                op.is_being_repaired = True
                background.submit(partial(_repair, op))
            else:
                op.verdict = op.repair(op.verdict, in_background=False)
        if op.verdict and not op.is_being_repaired:
            self._end(op)

    def _end(self, op: Op) -> None:
        op.is_over = True
        if op.verdict:
            if op in self._failed:
                self._failed.remove(op)
            op.report(op.verdict)
        if op.then:
            op.then(op)

    def _are_over(self, ops: Sequence[Op]) -> bool:
        self.poll()
        return all(op.is_over for op in ops)


def _read_on_host(batch: Batch) -> None:
    if batch.wait and type(batch.wait) is not Launch:
        try:
            background.submit(batch.collect)
        except RuntimeError:  # the process can start no thread
            batch.collect()


def _repair(op: Op) -> None:
    with op.access.lock:
        if op.verdict and not op.access.revoked:
            op.verdict = op.repair(op.verdict, in_background=True)
    op.is_being_repaired = False
