"""Takes in messages, and keeps what they say."""

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kvguard.collector.audits import RecentAudits, outlier_suspects
from kvguard.collector.exposition import Scrape
from kvguard.collector.fleet import AgentState, Fleet
from kvguard.collector.history import History, Minute
from kvguard.collector.incidents import KEEP_DAYS, KEEP_INCIDENTS, Incidents
from kvguard.collector.naming import Suspects
from kvguard.collector.probes import probe_suspects
from kvguard.collector.receipts import Batch, ReceiptLog
from kvguard.collector.storage import Answer, Storage
from kvguard.collector.suspects import Suspect
from kvguard.collector.totals import Labels, parse_totals, split_message
from kvguard.events import Heartbeat, sockets
from kvguard.events.metrics import PEER_UP, REFUSED, REMOVED, SUSPECT, Metric
from kvguard.events.rate import Refusals

REASONS = (*sockets.REASONS, "too_many_agents", "too_many_series", "not_stored")
# Until each process of a worker has been heard, their sum is too low, and Prometheus would see a reset.
GATHER_SECONDS = 1.5
_LARGE = 200  # processes
_PROCESSES_A_SECOND = 1000  # A pass over more processes than this is made as many seconds apart.


class State:
    def __init__(
        self,
        folder: Path | None = None,
        keep: int = KEEP_INCIDENTS,
        days: float = KEEP_DAYS,
        clock: Callable[[], float] = time.monotonic,
        peers: Sequence[str] = (),
    ) -> None:
        self._clock, self._began, self._lock = clock, clock(), threading.Lock()
        self.refusals, self._fleet = Refusals(REASONS), Fleet()
        self.storage = Storage(folder, keep, days, self._fleet, self.refusals, self._began)
        self._audits = RecentAudits()
        self._history = History()
        self.suspects = Suspects(peers, self._lock, clock)
        self._receipts = ReceiptLog()
        self._most_agents = 0
        self._pruned_at = self._began

    @property
    def is_large(self) -> bool:
        return self._fleet.size > _LARGE

    def ingest(self, data: bytes) -> None:
        try:
            message, series = split_message(data)
            with self._lock:
                if isinstance(message, Heartbeat):
                    self._take_heartbeat(message, series, self._clock())
                elif self._fleet.mark_alive(message, now := self._clock()):
                    self.suspects.links.add_finding(message, now)
                    self.storage.add(message)
        except ValueError as error:
            self.refusals.add(error)

    def prune_and_commit(self, is_periodic: bool = False) -> None:
        """Forgets what is old, and makes the rest survive a crash."""
        now = self._clock()
        with self._lock:
            is_due = not is_periodic or now - self._pruned_at >= self._fleet.size // _PROCESSES_A_SECOND
            if is_due:
                self._pruned_at = now
                self._fleet.expire(now)
                self.suspects.links.forget_workers(now)
            self.suspects.settle(now)
            self.storage.commit(now, with_totals=is_due)

    def close(self) -> None:
        self.prune_and_commit()
        with self._lock:
            self.storage.close()

    def scrape(self) -> Scrape:
        states, refused = self.states(), self.refusals.counts
        named = self.named(states)
        self._most_agents = max(self._most_agents, len(states))
        own: dict[Metric, dict[Labels, float]] = {
            SUSPECT: {tuple(getattr(each, name) for name in SUSPECT.labels): each.findings for each in named},
            REFUSED: {(reason,): count for reason, count in refused.items()},
            REMOVED: {(reason,): count for reason, count in self.storage.removed.items()},
            PEER_UP: {(peer,): is_up for peer, is_up in self.suspects.peers_up().items()},
        }
        return Scrape(
            states, {each.worker for each in named if each.kind == "worker"}, own, self._most_agents
        )

    def read(self, step: Callable[[Incidents], Answer]) -> Answer:
        with self._lock:
            return self.storage.read(step)

    def minutes(self, is_wanted: Callable[[str, str], bool]) -> list[Minute]:
        with self._lock:
            return self._history.minutes(is_wanted, self._clock())

    def receipt_batches(self) -> list[Batch]:
        with self._lock:
            return list(self._receipts.batches)

    @property
    def watched(self) -> float:
        return self._clock() - self._began

    def _take_heartbeat(self, heartbeat: Heartbeat, series: bytes, now: float) -> None:
        if not self._fleet.is_news(heartbeat):
            return
        totals = parse_totals(series)
        if (before := self._fleet.record_heartbeat(heartbeat, totals, now)) is not None:
            self._audits.add(heartbeat.agent, before, totals, now)
            self._history.add(heartbeat.agent, before, totals, now)
        self.suspects.links.add_heartbeat(heartbeat, now)
        self._receipts.add(heartbeat)

    def states(self) -> list[AgentState]:
        with self._lock:
            now = self._clock()
            return list(self._fleet.states(now)) if now - self._began >= GATHER_SECONDS else []

    def named(self, states: Sequence[AgentState]) -> list[Suspect]:
        with self._lock:
            audits = self._audits.by_pair(now := self._clock())
            quiet = {worker: int(now - at) for worker, at in self._audits.latest.items()}
        models = {state.identity.worker: state.identity.model_name for state in states}
        workers = {
            own.name: own for own in (*probe_suspects(states), *outlier_suspects(audits, models, quiet))
        }
        return sorted(
            [*self.suspects.named(), *workers.values()], key=lambda own: (own.is_quiet, -own.findings)
        )

    def unconfirmed(self) -> int:
        with self._lock:
            return self.suspects.links.unconfirmed(self._clock())
