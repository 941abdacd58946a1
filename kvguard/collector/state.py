"""Takes in messages, and gives out metrics and incidents."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kvguard.collector.audits import RecentAudits, outliers
from kvguard.collector.database import TotalsStore, open_database
from kvguard.collector.exposition import exposition
from kvguard.collector.fleet import AgentState, Fleet
from kvguard.collector.incidents import KEEP_DAYS, KEEP_INCIDENTS, Incidents, Query
from kvguard.collector.page import GROUPS_SHOWN, INCIDENTS_SHOWN, page
from kvguard.events import Heartbeat, decode, sockets
from kvguard.events.rate import Refusals, Refused

REASONS = (*sockets.REASONS, "too_many_agents", "too_many_series", "not_stored")
# Until each process of a worker has been heard, their sum is too low, and Prometheus would see a reset.
GATHER_SECONDS = 1.5
_DEFAULT_LIMIT = 100


class State:
    def __init__(
        self,
        folder: Path | None = None,
        keep: int = KEEP_INCIDENTS,
        days: float = KEEP_DAYS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock, self._began, self._lock = clock, clock(), threading.Lock()
        self._database, self._fleet = open_database(folder), Fleet()
        self._incidents = Incidents(self._database, keep, days)
        self._totals_store = TotalsStore(self._database, self._fleet, clock()) if folder else None
        self._audits = RecentAudits()
        self.refusals = Refusals(REASONS)

    def ingest(self, data: bytes) -> None:
        try:
            message = decode(data)
            with self._lock:
                if isinstance(message, Heartbeat):
                    if change := self._fleet.record_heartbeat(message, self._clock()):
                        self._audits.add(message.agent, *change, self._clock())
                else:
                    self._fleet.mark_alive(message, self._clock())
                    self._incidents.add(message, time.time())
        except ValueError as error:
            self.refusals.add(error)
        except sqlite3.Error as error:
            self._not_stored(error)

    def prune_and_commit(self) -> None:
        """Forgets what is old, and makes the rest survive a crash."""
        with self._lock:
            self._fleet.expire(self._clock())
            try:
                self._incidents.trim(time.time())
                self._database.commit()
                if self._totals_store:
                    self._totals_store.save(self._clock())
            except sqlite3.Error as error:
                self._not_stored(error)

    def close(self) -> None:
        self.prune_and_commit()
        with self._lock:
            self._database.close()

    def metrics(self, _: str = "") -> Iterator[str]:
        return exposition(self._states(), self.refusals.counts, self._outliers())

    def incidents(self, text: str = "") -> Iterator[str]:
        query = Query.parse(text)
        with self._lock:
            found = self._incidents.find(query, _DEFAULT_LIMIT)
        yield f'{{"total": {found.total}, "next": {json.dumps(found.next)}, "incidents": ['
        for place, incident in enumerate(found.as_dicts()):
            yield (", " if place else "") + json.dumps(incident)
        yield "]}"

    def page(self, text: str = "") -> Iterator[str]:
        query = Query.parse(text)
        with self._lock:
            found = self._incidents.find(query, INCIDENTS_SHOWN)
            groups = self._incidents.groups(query, GROUPS_SHOWN)
        return page(query, self._states(), found, groups, self._outliers())

    def _states(self) -> list[AgentState]:
        with self._lock:
            now = self._clock()
            return list(self._fleet.states(now)) if now - self._began >= GATHER_SECONDS else []

    def _outliers(self) -> set[str]:
        with self._lock:
            audits = self._audits.by_pair(self._clock())
        return outliers(audits)

    def _not_stored(self, error: sqlite3.Error) -> None:
        self.refusals.add(Refused("not_stored", f"incidents cannot be stored, but are counted: {error}"))
