"""Gathers the jobs of several checks into one launch."""

import threading
from collections.abc import Callable
from typing import Any

from kvguard.kernels import FirstPass, Job, Launch, PassOne
from kvguard.kernels.backend import wait_until

# Only a caller that waits for a result inside its own batch meets this. It ends what would be a deadlock.
_LAUNCH_SECONDS = 30


class Batch:
    """This is pass one of some jobs in one pool. Any thread may ask for their answers."""

    wait: PassOne | None = None
    _answers: list[FirstPass] | Exception | None = None

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self._collecting = threading.Lock()

    def launch(self, start: Callable[..., PassOne], *arguments: Any) -> None:
        """A failure is not raised here. It becomes the answer."""
        if not self.jobs:
            self._answers = []
            return
        try:
            self.wait = start(self.jobs, *arguments)
        except Exception as error:
            self._answers = error

    def is_done(self) -> bool:
        """Says whether `collect` would return at once. On a CPU, `collect` itself does the work."""
        return self._answers is not None or (type(self.wait) is Launch and self.wait.is_done())

    def collect(self) -> list[FirstPass] | Exception:
        with self._collecting:
            if self._answers is None and not self.wait:
                wait_until(lambda: self.wait or self._answers is not None, _LAUNCH_SECONDS)
            if self._answers is None:
                try:
                    self._answers = self.wait() if self.wait else TimeoutError("the batch was never launched")
                except Exception as error:
                    self._answers = error
            return self._answers


class OpenBatch(threading.local):
    batch: Batch | None = None
