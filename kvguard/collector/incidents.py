"""The latest findings."""

from collections import OrderedDict

from kvguard.events import FindingEvent

MAX_INCIDENTS = 1000


class Incidents:
    def __init__(self) -> None:
        self._events: OrderedDict[str, FindingEvent] = OrderedDict()

    def add(self, event: FindingEvent) -> None:
        self._events.setdefault(f"{event.boot}-{event.sequence}", event)
        if len(self._events) > MAX_INCIDENTS:
            self._events.popitem(last=False)

    def newest_first(self) -> list[tuple[str, FindingEvent]]:
        return list(reversed(self._events.items()))
