"""Holds the findings that are still to be sent. A storm costs only some of its own."""

from collections import Counter, deque

from kvguard.events.messages import Incident

MAX_WAITING, MAX_FAILED = 1024, 65_536

Waiting = tuple[float, Incident]  # with its time
_Kind = tuple[str | None, ...]


class WaitingFindings:
    """Like findings share a queue. The queues take turns, and each gives its newest first."""

    def __init__(self) -> None:
        self.queues: dict[_Kind, deque[Waiting]] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, time: float, incident: Incident) -> int:
        """Returns how many were dropped to make room."""
        sender = incident.sender.worker if incident.sender else incident.store
        key: _Kind = incident.check, incident.kind, incident.blame, incident.action, sender
        self.queues.setdefault(key, deque()).append((time, incident))
        if self._size < MAX_WAITING:
            self._size += 1
            return 0
        key = max(self.queues, key=lambda own: len(self.queues[own]))
        if len(self.queues[key]) == 1:  # each has another sender, and a client can make those up
            ((commonest, _),) = Counter(own[:-1] for own in self.queues).most_common(1)
            key = next(own for own in self.queues if own[:-1] == commonest)
        self.queues[key].popleft()
        if not self.queues[key]:
            del self.queues[key]
        return 1

    def pop(self) -> Waiting:
        queue = self.queues.pop(key := next(iter(self.queues)))
        self._size -= 1
        if len(queue) > 1:
            self.queues[key] = queue
        return queue.pop()


class FailedRequests:
    """Their clients hold their incidents' ids, so far more of these may wait. Most do so without a map."""

    def __init__(self) -> None:
        self.queue: deque[tuple[float, str]] = deque(maxlen=MAX_FAILED)

    def __len__(self) -> int:
        return len(self.queue)

    def add(self, time: float, incident: Incident) -> int:
        """Returns how many were dropped to make room."""
        if (before := len(self.queue)) >= MAX_WAITING:
            incident = incident.model_copy(update={"places": [], "bad_blocks": incident.bad_blocks[:8]})
        self.queue.append((time, incident.model_dump_json()))  # which takes a third of the memory
        return before + 1 - len(self.queue)

    def pop(self) -> Waiting:
        time, text = self.queue.popleft()
        return time, Incident.model_validate_json(text)
