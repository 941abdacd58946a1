"""Runs two threads one at a time, and may stop either before any line of the code that shares a check.

A thread that would block gives the turn away instead. So a schedule decides the whole order, with no sleep.
"""

import sys
import threading
from types import SimpleNamespace

SHARED = (
    "agents/agent.py",
    "agents/execution.py",
    "kernels/backend.py",
    "pool/pool.py",
    "health/scan.py",
    "health/watched.py",
)
MAX_BLOCKED_TURNS = 100


class Schedule:
    """`should_stop(thread, line)` takes a thread's number, and how many lines it has run."""

    def __init__(self):
        self.lines, self._live, self._own = [0, 0], set(), threading.local()
        self.threading = SimpleNamespace(RLock=lambda: _Lock(self), Condition=lambda: _Condition(self))

    def run(self, should_stop, *work):
        self._should_stop, self._blocked, self._errors = should_stop, 0, []
        self.lines, self._live, self._turns = [0, 0], {0, 1}, [threading.Semaphore(n) for n in (1, 0)]
        threads = [threading.Thread(target=self._run, args=each, daemon=True) for each in enumerate(work)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
        for error in self._errors:
            raise error
        assert not self._live

    def give_way(self):
        self._blocked += 1
        assert len(self._live) == 2, "a thread waits for one that has ended"
        assert self._blocked < MAX_BLOCKED_TURNS, "the threads wait for each other"
        self._switch()

    def _switch(self):
        if len(self._live) == 2:
            self._turns[1 - self._own.number].release()
            self._turns[self._own.number].acquire()

    def _run(self, number, work):
        self._own.number = number
        self._turns[number].acquire()
        sys.settrace(lambda frame, *_: self._line if frame.f_code.co_filename.endswith(SHARED) else None)
        try:
            work()
        except BaseException as error:
            self._errors.append(error)
        sys.settrace(None)
        self._live.remove(number)
        self._turns[1 - number].release()

    def _line(self, frame, event, _):
        if event == "line":
            self.lines[number := self._own.number] += 1
            self._blocked = 0
            if self._should_stop(number, self.lines[number]):
                self._switch()
        return self._line


class _Lock:
    def __init__(self, schedule):
        self._schedule, self._lock, self._depth = schedule, threading.RLock(), 0

    def __enter__(self):
        while not self._lock.acquire(blocking=False):
            self._schedule.give_way()
        self._depth += 1

    def __exit__(self, *_):
        self._depth -= 1
        self._lock.release()


class _Condition(_Lock):
    _notices = 0

    def notify_all(self):
        self._notices += 1

    def wait(self, timeout=None):
        before, depth = self._notices, range(self._depth)
        for _ in depth:
            self.__exit__()
        while self._notices == before:
            self._schedule.give_way()
        for _ in depth:
            self.__enter__()

    def wait_for(self, predicate):
        while not predicate():
            self.wait()
