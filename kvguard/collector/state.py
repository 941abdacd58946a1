"""Messages in, metrics and incidents out."""

import json
import logging
import threading
import time
from collections.abc import Callable

from kvguard.collector.exposition import exposition
from kvguard.collector.fleet import Fleet, FleetFull
from kvguard.collector.incidents import Incidents, described
from kvguard.events import Heartbeat, decode
from kvguard.events.messages import NewerSchema

_REASONS = {NewerSchema: "newer_schema", FleetFull: "too_many_agents", ValueError: "malformed"}
_LOG_EVERY_SECONDS = 60

_log = logging.getLogger("kvguard.collector")


class State:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._fleet, self._incidents = Fleet(), Incidents()
        self._refused = dict.fromkeys(_REASONS.values(), 0)
        self._logged: dict[str, float] = {}

    def take(self, data: bytes) -> None:
        try:
            message = decode(data)
            with self._lock:
                if isinstance(message, Heartbeat):
                    self._fleet.hear(message, self._clock())
                else:
                    self._incidents.add(message)
        except ValueError as error:
            reason, now = _REASONS.get(type(error), "malformed"), self._clock()
            self._refused[reason] += 1
            if reason not in self._logged or now - self._logged[reason] >= _LOG_EVERY_SECONDS:
                self._logged[reason] = now
                _log.warning(
                    "refused a message (%s, %d so far): %r", reason, self._refused[reason], str(error)
                )

    def forget(self) -> None:
        with self._lock:
            self._fleet.forget(self._clock())

    def metrics(self) -> bytes:
        with self._lock:
            states = list(self._fleet.states(self._clock()))
        return exposition(states, self._refused)

    def incidents(self) -> bytes:
        with self._lock:
            events = self._incidents.newest_first()
        return json.dumps({"incidents": described(events)}).encode()
