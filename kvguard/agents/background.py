"""The one thread on which a process's non-blocking checks finish, in the order of their calls."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

MAX_WAITING = 4096


class Background:
    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    @property
    def full(self) -> bool:
        return self._waiting >= MAX_WAITING

    def submit(self, work: Callable[[], None]) -> None:
        with self._lock:
            self._executor.submit(self._run, work)
            self._waiting += 1

    def drain(self, seconds: float) -> None:
        self._executor.submit(int).result(seconds)

    def _run(self, work: Callable[[], None]) -> None:
        with self._lock:
            self._waiting -= 1
        work()

    def _renew(self) -> None:
        self._executor = ThreadPoolExecutor(1, "kvguard-checks")
        self._lock = threading.Lock()
        self._waiting = 0


background = Background()
