"""Gathers several requests' jobs into one launch."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache

from kvguard.kernels import FirstPass, Job, PassOne

# Only a caller that waits for a result inside its own batch meets this. It ends what would be a deadlock.
_LAUNCH_SECONDS = 30


class Batch:
    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._launched: Future[PassOne] = Future()
        self._error: Exception | None = None

    def join(self, jobs: Sequence[Job]) -> PassOne:
        own = slice(len(self._jobs), len(self._jobs) + len(jobs))
        self._jobs += jobs
        return lambda: self._answers()[own]

    def launch(self, start: Callable[[list[Job]], PassOne]) -> None:
        try:
            self._launched.set_result(cache(start(self._jobs)) if self._jobs else list)
        except Exception as error:
            self._launched.set_exception(error)

    def _answers(self) -> list[FirstPass]:
        if self._error:
            raise self._error
        try:
            return self._launched.result(_LAUNCH_SECONDS)()
        except Exception as error:
            self._error = error
            raise


class OpenBatch(threading.local):
    batch: Batch | None = None
