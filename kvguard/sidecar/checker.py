"""The one thread that reads and scans, so that the sockets are served meanwhile."""

import threading
from collections import Counter, deque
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
    """A worker's checks wait until its hello has been accepted."""

    def __init__(self, refusals: Refusals) -> None:
        self._refusals, self._news, self._stopping = refusals, threading.Condition(), False
        self._chores: deque[Callable[[], object]] = deque()
        self._tasks: list[Task] = []
        self._unchecked: dict[bytes, tuple[Worker, Counter[tuple[CheckType, str]]]] = {}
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
                self.unchecked(oldest.worker, oldest.check, "overloaded")
            self._news.notify()

    def unchecked(self, worker: Worker, check: CheckType, reason: str, number: int = 1) -> None:
        with self._news:
            if worker.agents:
                worker.agents.unchecked(check, reason, number)
            elif number:
                self._unchecked.setdefault(worker.boot, (worker, Counter()))[1][check, reason] += number

    def welcome(self, worker: Worker, agents: Agents) -> None:
        with self._news:
            worker.agents = agents
            for (check, reason), number in self._unchecked.pop(worker.boot, (worker, Counter()))[1].items():
                agents.unchecked(check, reason, number)

    def dismiss(self, worker: Worker, reason: str) -> None:
        with self._news:
            for place in reversed(range(len(self._tasks))):
                if self._tasks[place].worker is worker:
                    self.unchecked(worker, self._take(place).check, reason)
            self._unchecked.pop(worker.boot, None)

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
                    if task.worker.agents:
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
            except Exception as error:
                if isinstance(error, ValueError):
                    self._refusals.add(error)
                else:
                    log.exception("the sidecar failed in a check, which is unverified")
                if isinstance(work, Task):
                    reason = "notice_lost" if isinstance(error, ValueError) else "internal_error"
                    self.unchecked(work.worker, work.check, reason)
