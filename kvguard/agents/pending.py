"""The future of a check that does not block."""

from concurrent.futures import Future
from typing import TypeVar

from kvguard.kernels import CheckSkipped

Answer = TypeVar("Answer")


class Withdrawn(CheckSkipped):
    reason = "timeout"


class Pending(Future[Answer]):
    def __init__(self) -> None:
        super().__init__()
        self.withdrawn = False
        self.set_running_or_notify_cancel()  # a check that was asked for is always counted

    @classmethod
    def of(cls, answer: Answer) -> "Pending[Answer]":
        (pending := cls()).set_result(answer)
        return pending

    def withdraw(self) -> Answer | None:
        """The answer, if there is one yet. If not, the blocks may be reused: the check is unverified."""
        self.withdrawn = True
        return self.result() if self.done() else None
