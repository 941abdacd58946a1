"""Keeps the collector running when its file is damaged or its disk is full, and counts what that loses."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from kvguard.collector import database
from kvguard.collector.database import DamagedState, TotalsStore, is_damage
from kvguard.collector.fleet import Fleet
from kvguard.collector.incidents import Incidents, unpacked
from kvguard.events import FindingEvent
from kvguard.events.rate import Refusals, Refused

Answer = TypeVar("Answer")

TRUST_CLOCK_SECONDS = 3600  # after its start, before which the collector takes nothing for too old
_NUMBERED = (
    "events ORDER BY rowid",
    "incidents ORDER BY rowid",
    "incidents ORDER BY at",
    "incidents ORDER BY id",
)


class Storage:
    """It has no lock."""

    def __init__(
        self, folder: Path | None, keep: int, days: float, fleet: Fleet, refusals: Refusals, now: float
    ) -> None:
        self._folder, self._limits, self._fleet, self._refusals = folder, (keep, days), fleet, refusals
        self._now, self._num_uncommitted = now, 0
        self._clock_offset = float("inf")
        self.removed = {"too_old": 0, "too_many": 0, "damaged": 0}
        self.set_aside: Path | None = None  # the latest damaged file
        self.database: sqlite3.Connection | None = None
        try:
            self._open()
        except database.ERRORS as error:
            if not is_damage(error):
                raise OSError(f"cannot use {str(folder)!r}: {error}") from None
            self._recover(error)

    def read(self, step: Callable[[Incidents], Answer]) -> Answer:
        try:
            return step(self._incidents)
        except database.ERRORS as error:
            if not is_damage(error):
                raise
            self._recover(error)
            return step(self._incidents)

    def add(self, event: FindingEvent) -> None:
        self._num_uncommitted += 1
        with self._writing():
            self._num_uncommitted -= not self.read(lambda incidents: incidents.add(event, time.time()))

    def commit(self, now: float, with_totals: bool) -> None:
        """Incidents age by the steady clock `now`, from the earliest time of day that has been seen."""
        self._clock_offset = min(self._clock_offset, time.time() - now)
        time_of_day = now + self._clock_offset if now - self._now >= TRUST_CLOCK_SECONDS else None
        with self._writing():
            removed = self.read(lambda incidents: incidents.trim(time_of_day))
            self._connection.commit()
            self._num_uncommitted = 0
            for reason, count in removed.items():
                self.removed[reason] += count
            if with_totals and self._totals:
                self._totals.save(now)

    def close(self) -> None:
        self._connection.close()

    @property
    def _connection(self) -> sqlite3.Connection:
        assert self.database
        return self.database

    def _open(self) -> None:
        self.database = database.open_database(self._folder)
        self._incidents = Incidents(self.database, *self._limits)
        self._totals = TotalsStore(self.database, self._fleet, self._now) if self._folder else None

    def _recover(self, error: Exception) -> None:
        """Sets the file aside, and begins a new one with every row that can still be read."""
        assert self._folder
        if self.database:
            with suppress(sqlite3.Error):
                self.database.commit()
            self.database.close()
        try:
            self.set_aside = aside = database.set_aside(self._folder)
            self._open()
        except (sqlite3.Error, OSError) as second:
            line = "%r is damaged (%s) and cannot be replaced (%s), so incidents are now kept only in memory."
            logging.getLogger("kvguard").error(line, str(self._folder / database.FILE_NAME), error, second)
            self._folder = None
            return self._open()
        with database.mended_copy(aside) as copy:
            numbers, kept = database.row_numbers(copy, *_NUMBERED), 0
            for _, packed in database.readable_rows(copy, "events", numbers):
                with suppress(DamagedState):
                    event = unpacked(packed)
                    kept += self._incidents.add(event, min(event.time, time.time()))
            for row in database.readable_rows(
                copy, "boots", database.row_numbers(copy, "boots ORDER BY rowid")
            ):
                with suppress(DamagedState):
                    database.restore_process(self._fleet, row, self._now)
        self._connection.commit()
        self.removed["damaged"] += len(numbers) - kept
        line = "%r is damaged (%s). It is now %r, and a new file has the %d incidents that could be read."
        logging.getLogger("kvguard").error(
            line, str(self._folder / database.FILE_NAME), error, str(aside), kept
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Every incident since the last commit is lost with a write that fails."""
        try:
            yield
        except (*database.ERRORS, OSError) as error:
            if is_damage(error):
                with suppress(sqlite3.Error, OSError):
                    self._recover(error)
            with suppress(sqlite3.Error):
                self._connection.rollback()
            lost, self._num_uncommitted = self._num_uncommitted, 0
            detail = f"incidents cannot be stored, but are counted: {error}"
            self._refusals.add(Refused("not_stored", detail), lost)
