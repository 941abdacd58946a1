"""Keeps what an agent has checked and sealed since its last heartbeat, from which suspects are named."""

from collections import deque
from collections.abc import Collection

from kvguard.check_types import CheckType
from kvguard.events.messages import MAX_ACCUSED, MAX_SEAL_HASHES, MAX_SERIES, Incident, Recent

WEIGHED_CHECKS = frozenset((CheckType.SEAL, CheckType.VERIFY, CheckType.RECHECK, CheckType.STORE_LOAD))
_MAX_HASHES = 16_384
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
        self._counts: dict[tuple[str, str], list[int]] = {}  # checks, findings and bytes, by check and peer
        self._sealed: deque[str] = deque(maxlen=_MAX_HASHES)
        self._accused: deque[tuple[str, str]] = deque(maxlen=_MAX_HASHES)

    def count(self, check: str, senders: Collection[str], incident: Incident | None, size: int) -> None:
        """A transfer has several senders if their ranks are in several pods, and counts for each."""
        if (accused := weighed_peer(incident) if incident else None) is not None:
            self._add((check, accused), 1, size)
            if check == CheckType.VERIFY and incident and incident.seal_hash:
                self._accused.append((accused, incident.seal_hash))
        for peer in senders or ([""] if accused is None else ()):
            if peer != accused:
                self._add((check, peer), 0, size)

    def sealed(self, seal_hash: str) -> None:
        self._sealed.append(seal_hash)

    def take(self) -> Recent:
        """Leaves the hashes for which one heartbeat has no room."""
        counts, self._counts = self._counts, {}
        return Recent(
            checks=[(*key, checks, findings) for key, (checks, findings, _) in counts.items()],
            sizes=tuple(size for _, _, size in counts.values()),
            sealed="".join(self._sealed.popleft() for _ in range(min(len(self._sealed), MAX_SEAL_HASHES))),
            accused=tuple(self._accused.popleft() for _ in range(min(len(self._accused), MAX_ACCUSED))),
        )

    def _add(self, key: tuple[str, str], findings: int, size: int) -> None:
        if own := self._counts.get(key):
            own[0] += 1
            own[1] += findings
            own[2] += size
        elif len(self._counts) < MAX_SERIES:
            self._counts[key] = [1, findings, size]
