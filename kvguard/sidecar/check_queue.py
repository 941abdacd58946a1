"""Queues the sidecar's checks for the one thread that reads and scans, while another serves the sockets."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvguard.agents.reporter import log
from kvguard.check_types import CheckType, Reason
from kvguard.events.rate import Refusals, Refused
from kvguard.sidecar.session import WorkerSession

MAX_WAITING = 1024
MAX_WAITING_BYTES = 64 << 20  # of their notices and seals


class Task(NamedTuple):
    worker: WorkerSession
    check: CheckType
    size: int
    run: Callable[[], object]


class CheckQueue:
    """A worker's checks wait until its hello has been accepted or refused."""

    def __init__(self, refusals: Refusals) -> None:
        self._refusals, self._changed, self._stopping = refusals, threading.Condition(), False
        self._first: deque[Callable[[], object]] = deque()
        self._tasks: list[Task] = []
        self._size = 0
        self.thread = threading.Thread(target=self._run, name="kvguard-checks", daemon=True)

    def run_first(self, run: Callable[[], object]) -> None:
        """Runs something ahead of every check. NIXL is used on this thread alone."""
        with self._changed:
            self._first.append(run)
            self._changed.notify()

    def add(self, task: Task) -> None:
        """Queues a check. The oldest makes room, since its blocks are the likeliest to have been reused."""
        with self._changed:
            self._tasks.append(task)
            self._size += task.size
            while len(self._tasks) > MAX_WAITING or self._size > MAX_WAITING_BYTES:
                oldest = self._take(0)
                oldest.worker.skip(oldest.check, Reason.OVERLOADED)
            self._changed.notify()

    def drop(self, worker: WorkerSession, reason: Reason) -> None:
        with self._changed:
            for place in reversed(range(len(self._tasks))):
                if self._tasks[place].worker is worker:
                    worker.skip(self._take(place).check, reason)

    def stop(self, timeout: float) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self.thread.join(timeout)

    def _take(self, place: int) -> Task:
        self._size -= (task := self._tasks.pop(place)).size
        return task

    def _next(self) -> Callable[[], object] | Task | None:
        with self._changed:
            while not self._stopping:
                if self._first:
                    return self._first.popleft()
                for place, task in enumerate(self._tasks):
                    if task.worker.is_connected or task.worker.refusal:
                        return self._take(place)
                self._changed.wait()
        return None

    def _run(self) -> None:
        while work := self._next():
            try:
                if not isinstance(work, Task):
                    work()
                elif work.worker.is_connected:
                    work.run()
                else:
                    work.worker.skip(work.check, Reason.TRANSFER_FAILED)
            except Exception as error:
                if isinstance(error, Refused):
                    self._refusals.add(error)
                else:
                    log.exception("the sidecar failed in a check, which is unverified")
                if isinstance(work, Task):
                    reason = Reason.NOTICE_LOST if isinstance(error, Refused) else Reason.INTERNAL_ERROR
                    work.worker.skip(work.check, reason)
