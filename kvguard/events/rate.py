"""Limits on how often something may happen."""

import logging
from collections.abc import Iterable
from time import monotonic

_LOG_EVERY_SECONDS = 60


class Allowance:
    """A token bucket that may go into debt, so that a cost above `burst` is still let through in its turn."""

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


class Refused(ValueError):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Refusals:
    """Counts each, and logs each reason once a minute."""

    def __init__(self, reasons: Iterable[str]) -> None:
        self.counts = dict.fromkeys(reasons, 0)
        self._lines = {reason: Allowance(1 / _LOG_EVERY_SECONDS, 1) for reason in self.counts}

    def add(self, error: ValueError) -> None:
        reason = error.reason if isinstance(error, Refused) else "malformed"
        self.counts[reason] += 1
        if self._lines[reason].take():
            told = reason, self.counts[reason], str(error)[:512]
            logging.getLogger("kvguard").warning("refused a message (%s, %d so far): %r", *told)
