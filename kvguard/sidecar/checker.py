"""The one thread that reads and scans, so that the sockets are served meanwhile."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvguard.agents.reporter import log
from kvguard.events.rate import Refusals
from kvguard.events.tally import CheckType
from kvguard.sidecar.worker import Agents, Worker

MAX_WAITING = 1024
MAX_WAITING_BYTES = 64 << 20  # of their notices and seals


class Task(NamedTuple):
    worker: Worker
    check: CheckType
    size: int
    run: Callable[[Agents], object]


class Checker:
    """A worker's checks wait until its hello has been accepted or refused."""

    def __init__(self, refusals: Refusals) -> None:
        self._refusals, self._news, self._stopping = refusals, threading.Condition(), False
        self._chores: deque[Callable[[], object]] = deque()
        self._tasks: list[Task] = []
        self._size = 0
        self.thread = threading.Thread(target=self._run, name="kvguard-checks", daemon=True)

    def chore(self, run: Callable[[], object]) -> None:
        """Ahead of every check. NIXL is used on this thread alone."""
        with self._news:
            self._chores.append(run)
            self._news.notify()

    def add(self, task: Task) -> None:
        """The oldest makes room, since its blocks are the likeliest to have been reused."""
        with self._news:
            self._tasks.append(task)
            self._size += task.size
            while len(self._tasks) > MAX_WAITING or self._size > MAX_WAITING_BYTES:
                oldest = self._take(0)
                oldest.worker.unchecked(oldest.check, "overloaded")
            self._news.notify()

    def dismiss(self, worker: Worker, reason: str) -> None:
        with self._news:
            for place in reversed(range(len(self._tasks))):
                if self._tasks[place].worker is worker:
                    worker.unchecked(self._take(place).check, reason)

    def stop(self, timeout: float) -> None:
        with self._news:
            self._stopping = True
            self._news.notify()
        self.thread.join(timeout)

    def _take(self, place: int) -> Task:
        self._size -= (task := self._tasks.pop(place)).size
        return task

    def _next(self) -> Callable[[], object] | Task | None:
        with self._news:
            while not self._stopping:
                if self._chores:
                    return self._chores.popleft()
                for place, task in enumerate(self._tasks):
                    if task.worker.agents or task.worker.refusal:
                        return self._take(place)
                self._news.wait()
        return None

    def _run(self) -> None:
        while work := self._next():
            try:
                if not isinstance(work, Task):
                    work()
                elif work.worker.agents:
                    work.run(work.worker.agents)
                else:
                    work.worker.unchecked(work.check, "transfer_failed")
            except Exception as error:
                if isinstance(error, ValueError):
                    self._refusals.add(error)
                else:
                    log.exception("the sidecar failed in a check, which is unverified")
                if isinstance(work, Task):
                    reason = "notice_lost" if isinstance(error, ValueError) else "internal_error"
                    work.worker.unchecked(work.check, reason)
