"""Runs work on threads of kvguard's own, which outlive the main thread and are drained at exit."""

import logging
import os
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize
from queue import SimpleQueue

EXIT_SECONDS = 10  # for each queue


class WorkQueue:
    """Runs its work in order on one thread. The work may submit more to the queues that were made earlier."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._work = SimpleQueue[Callable[[], object]]()
        self.give_up: Callable[[], None] = lambda: None  # at exit, once the queue is empty or out of time
        self._thread: threading.Thread | None = None
        _queues.insert(0, self)

    @property
    def waiting(self) -> int:
        return self._work.qsize()

    def submit(self, work: Callable[[], object]) -> None:
        if not self._thread:
            _start_all()
        self._work.put(work)

    def drain(self, seconds: float) -> bool:
        """Waits for all that has been submitted. Returns False if the time ran out first."""
        if not self._thread:
            return True
        self._work.put((done := threading.Event()).set)
        return done.wait(seconds)

    def _run(self) -> None:
        while True:
            try:
                self._work.get()()
            except Exception:
                logging.getLogger("kvguard").exception("work on the thread %s failed", self._name)


_queues: list[WorkQueue] = []
_starting = threading.Lock()


def drain_all(seconds: float) -> bool:
    """Waits for every check in flight, and then for the evidence and the log lines of its findings."""
    return all(queue.drain(seconds) for queue in _queues)


def _start_all() -> None:
    """Starts every queue at once, because Python starts no thread while it exits."""
    with _starting:
        if not any(queue._thread for queue in _queues):
            # This runs before the publishers close, and unlike atexit also in multiprocessing's children.
            Finalize(None, _finish_all, exitpriority=1)
        for queue in _queues:
            if not queue._thread:
                (thread := threading.Thread(target=queue._run, name=queue._name, daemon=True)).start()
                queue._thread = thread


def _finish_all() -> None:
    for queue in _queues:
        queue.drain(EXIT_SECONDS)
        queue.give_up()


def _reset_in_child() -> None:
    """A forked child has none of the threads, and must not repeat its parent's work."""
    global _starting
    _starting = threading.Lock()
    for queue in _queues:
        queue._thread, queue._work = None, SimpleQueue()


os.register_at_fork(after_in_child=_reset_in_child)
