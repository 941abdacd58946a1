"""Keeps what an agent has checked and sealed since its last heartbeat, from which suspects are named."""

from collections import deque
from collections.abc import Collection

from kvguard.check_types import CheckType
from kvguard.events.messages import MAX_SEAL_HASHES, MAX_SERIES, Incident, Recent

WEIGHED_CHECKS = frozenset((CheckType.SEAL, CheckType.VERIFY, CheckType.RECHECK, CheckType.STORE_LOAD))
_WEIGHED_BLAMES = "sender", "transit", "receiver", "store"
# Whatever else the two sides can differ in comes with the request, and so says nothing about a worker.
_WORKERS_SETTINGS = "model", "weights", "attention", "kv_scales", "format", "geometry"


def weighed_peer(incident: Incident) -> str | None:
    """Returns the sender or the store of a finding, "" if it has neither, or None if it accuses no worker."""
    if incident.check not in WEIGHED_CHECKS:
        return None
    if incident.blame not in _WEIGHED_BLAMES and incident.differs not in _WORKERS_SETTINGS:
        return None
    if incident.check == CheckType.VERIFY:
        # The sender counts a NaN that it sealed. Counted here too, it could point at a link or a receiver.
        return incident.sender.worker if incident.sender and incident.blame != "sender" else None
    return incident.store or ""


class RecentCounts:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], list[int]] = {}  # checks and findings, by check and peer
        self._sealed: deque[str] = deque(maxlen=MAX_SEAL_HASHES)

    def count(self, check: str, senders: Collection[str], incident: Incident | None) -> None:
        """A transfer has several senders if their ranks are in several pods, and counts for each."""
        if (accused := weighed_peer(incident) if incident else None) is not None:
            self._add((check, accused), 1)
        for peer in senders or ([""] if accused is None else ()):
            if peer != accused:
                self._add((check, peer), 0)

    def sealed(self, seal_hash: str) -> None:
        self._sealed.append(seal_hash)

    def as_message(self) -> Recent:
        rows = [(*key, checks, findings) for key, (checks, findings) in self._counts.items()]
        return Recent(checks=rows, sealed="".join(self._sealed))

    def _add(self, key: tuple[str, str], findings: int) -> None:
        if key in self._counts:
            own = self._counts[key]
            own[0], own[1] = own[0] + 1, own[1] + findings
        elif len(self._counts) < MAX_SERIES:
            self._counts[key] = [1, findings]
