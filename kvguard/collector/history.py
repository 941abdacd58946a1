"""Keeps each worker's intact, corrupt and unchecked transfers and loads, by the minute, for the page."""

from collections.abc import Callable
from typing import NamedTuple

from kvguard.check_types import CheckType
from kvguard.collector.periods import Periods
from kvguard.collector.totals import Totals, sum_series
from kvguard.events import Identity
from kvguard.events.metrics import CHECKS

MINUTES = 30
_PLACES = {
    (check.value, status): place
    for check in (CheckType.VERIFY, CheckType.STORE_LOAD)
    for place, status in enumerate(("ok", "corrupt", "unverified"))
}


class Minute(NamedTuple):
    ago: int
    intact: int
    corrupt: int
    unchecked: int


class History:
    def __init__(self) -> None:
        self._minutes = Periods(dict[tuple[str, str], list[int]], 60 * MINUTES, MINUTES)  # by model, worker

    def add(self, agent: Identity, before: Totals, after: Totals, now: float) -> None:
        """Takes two successive totals of one process."""
        earlier, later = sum_series(CHECKS, [before]), sum_series(CHECKS, [after])
        for labels, place in _PLACES.items():
            if (rise := later.get(labels, 0) - earlier.get(labels, 0)) > 0:
                minute = self._minutes.at(now)
                minute.setdefault((agent.model_name, agent.worker), [0, 0, 0])[place] += int(rise)

    def minutes(self, is_wanted: Callable[[str, str], bool], now: float) -> list[Minute]:
        """Returns the oldest first."""
        found = []
        for ago in reversed(range(MINUTES)):
            own = [row for key, row in self._minutes.at(now - 60 * ago).items() if is_wanted(*key)]
            found.append(Minute(ago, *map(sum, zip([0, 0, 0], *own, strict=True))))
        return found
