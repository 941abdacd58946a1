"""The latest findings."""

from collections import OrderedDict
from typing import Any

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


def described(events: list[tuple[str, FindingEvent]]) -> list[dict[str, Any]]:
    """A receiver cannot see that its source changed on offer. Once the sender says so, the blame moves."""
    changed = {
        seal
        for _, event in events
        if event.incident.kind == "source_changed"
        for seal in event.incident.seal_ids
    }
    listed = []
    for name, event in events:
        fields = {
            "id": name,
            "time": event.time,
            "agent": event.agent.model_dump(),
            **event.incident.model_dump(),
        }
        moved = event.incident.blame == "transit" and not changed.isdisjoint(event.incident.seal_ids)
        listed.append({**fields, "blame": "sender", "first_blame": "transit"} if moved else fields)
    return listed
