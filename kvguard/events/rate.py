"""Limits how often something may happen, or be logged."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import monotonic


class TokenBucket:
    """It may go into debt, so that a cost above `burst` is still let through in its turn."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._left, self._when = burst, monotonic()

    @property
    def left(self) -> float:
        now = monotonic()
        self._left, self._when = min(self._burst, self._left + (now - self._when) * self._per_second), now
        return self._left

    def take(self, cost: float = 1) -> bool:
        if allowed := self.left >= min(cost, self._burst):
            self._left -= cost
        return allowed


class LogThrottle:
    """Logs one kind of line at a limited rate. A line says how many were left out before it."""

    def __init__(self, what: str = "like it", per_second: float = 1 / 60, burst: int = 1) -> None:
        self._what, self._bucket, self._skipped = what, TokenBucket(per_second, burst), 0

    def log(self, level: int, message: str, *values: object, error: BaseException | None = None) -> bool:
        if not self._bucket.take():
            self._skipped += 1
            return False
        if self._skipped:
            message, self._skipped = f"{message} ({self._skipped} {self._what} before it were not logged)", 0
        logging.getLogger("kvguard").log(level, message, *values, exc_info=error)
        return True


class Refused(ValueError):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@contextmanager
def refusing_malformed() -> Iterator[None]:
    """Marks the code in which a ValueError is a message's fault. Anywhere else it is a bug of ours."""
    try:
        yield
    except ValueError as error:
        raise error if isinstance(error, Refused) else Refused("malformed", str(error)) from None


class Refusals:
    """Counts refused messages, and logs each reason once a minute."""

    def __init__(self, reasons: Iterable[str]) -> None:
        self.counts = dict.fromkeys(reasons, 0)
        self._lines = {reason: LogThrottle() for reason in self.counts}

    def add(self, error: ValueError, count: int = 1) -> None:
        reason = error.reason if isinstance(error, Refused) else "malformed"
        self.counts[reason] += count
        told = reason, self.counts[reason], str(error)[:512]
        self._lines[reason].log(logging.WARNING, "refused a message (%s, %d so far): %r", *told)
