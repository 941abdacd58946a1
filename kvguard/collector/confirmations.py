"""Has each sender confirm the seals that accuse it.

A seal can come from an end client, with any worker's name in it. So a transfer's finding is confirmed only
once that worker's own heartbeat has listed the seal's hash, and only for the first transfer of that seal.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from kvguard.collector.periods import Periods
from kvguard.events import Identity
from kvguard.events.messages import SEAL_HASH_BYTES

CONFIRM_SECONDS = 30  # for which a finding waits for its sender's word
MAX_WAITING = 10_000
MAX_SEALED_BYTES = 16 << 20  # in one period
_SEALS_SECONDS, _SEALS_PERIODS = 150, 5

NamedSeal = tuple[str, str]  # a sender, and the seal's hash


class Accusation(NamedTuple):
    time: float
    agent: Identity
    seal: NamedSeal


@dataclass
class _Seals:
    """Nearly every hash is never asked for, so they are kept packed and are searched only once for each."""

    by_worker: defaultdict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    size: int = 0
    used: set[tuple[str, int, int]] = field(default_factory=set)  # a hash, with the ranks that found it bad


class Confirmations:
    def __init__(self) -> None:
        self._seals, self.waiting = Periods(_Seals, _SEALS_SECONDS, _SEALS_PERIODS), list[Accusation]()
        self._asked: dict[NamedSeal, float] = {}  # with the time, and so the oldest first
        self._found: set[NamedSeal] = set()
        self._asked_senders: dict[str, float] = {}

    def sealed(self, worker: str, hashes: str, now: float) -> None:
        if (seals := self._seals.at(now)).size < MAX_SEALED_BYTES:
            seals.by_worker[worker] += bytes.fromhex(hashes)
            seals.size += len(hashes) // 2
        if worker in self._asked_senders:
            step = 2 * SEAL_HASH_BYTES
            listed = ((worker, hashes[at : at + step]) for at in range(0, len(hashes), step))
            self._found.update(seal for seal in listed if seal in self._asked)

    def accused(self, accusation: Accusation) -> None:
        if len(self.waiting) < MAX_WAITING:
            self.waiting.append(accusation)

    def has_sealed(self, seal: NamedSeal, now: float) -> bool:
        if seal not in self._asked:
            self._asked[seal] = self._asked_senders[seal[0]] = now
            wanted = bytes.fromhex(seal[1])
            if any(wanted in each.by_worker.get(seal[0], b"") for each in self._seals.until(now)):
                self._found.add(seal)
        return seal in self._found

    def settled(self, now: float, sealed_elsewhere: Set[NamedSeal]) -> Iterator[tuple[Accusation, bool]]:
        """Yields each finding that is now confirmed or refuted. Other collectors may know its sender."""
        used = self._seals.at(now).used
        periods, waiting, self.waiting = self._seals.until(now), self.waiting, []
        for each in waiting:
            if each.seal in sealed_elsewhere or self.has_sealed(each.seal, now):
                use = each.seal[1], each.agent.tp_rank, each.agent.pp_rank
                yield each, not any(use in period.used for period in periods)
                used.add(use)
            elif now - each.time < CONFIRM_SECONDS:
                self.waiting.append(each)
            else:
                yield each, False
        oldest = now - 2 * CONFIRM_SECONDS
        if next(iter(self._asked.values()), now) < oldest:
            self._asked = {seal: at for seal, at in self._asked.items() if at > oldest + CONFIRM_SECONDS / 2}
            self._asked_senders = {seal[0]: at for seal, at in self._asked.items()}
            self._found &= self._asked.keys()
