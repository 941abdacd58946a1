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
from kvguard.collector.totals import Labels, Totals, parse_totals, split_message
from kvguard.events import Heartbeat, Identity, sockets
from kvguard.events.metrics import PEER_UP, REFUSED, REMOVED, SUSPECT, Metric
from kvguard.events.rate import Refusals

REASONS = (*sockets.REASONS, "too_many_agents", "too_many_series", "not_stored")
# Until each process of a worker has been heard, their sum is too low, and Prometheus would see a reset.
GATHER_SECONDS = 1.5
# With more processes than this, a heartbeat's series are parsed only once they are wanted. The next one
# mostly replaces them before that.
MAX_PARSED_AT_ONCE = 200
_MAX_UNPARSED_BYTES, _MAX_UNPARSED_SECONDS = 128 << 20, 30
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
        self._unparsed: dict[tuple[Identity, str], bytes] = {}
        self._unparsed_bytes = self._most_agents = 0
        self._parsed_at = self._pruned_at = self._began

    @property
    def is_large(self) -> bool:
        return self._fleet.size > MAX_PARSED_AT_ONCE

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
        if not is_periodic or now - self._parsed_at > _MAX_UNPARSED_SECONDS:
            self._parse_series()
        with self._lock:
            is_due = not is_periodic or now - self._pruned_at >= self._fleet.size // _PROCESSES_A_SECOND
            if is_due:
                self._pruned_at = now
                self._parse_silent(now)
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
        key, fleet = (heartbeat.agent, heartbeat.boot), self._fleet
        may_wait = self.is_large and self._unparsed_bytes < _MAX_UNPARSED_BYTES
        if may_wait and not heartbeat.closing and fleet.renew(heartbeat, now):
            self._unparsed_bytes += len(series) - len(self._unparsed.get(key, b""))
            self._unparsed[key] = series
        else:
            totals = parse_totals(series)
            before = fleet.record_heartbeat(heartbeat, totals, now)
            self._unparsed_bytes -= len(self._unparsed.pop(key, b""))
            self._note_change(heartbeat.agent, before, totals, now)
        self.suspects.links.add_heartbeat(heartbeat, now)
        self._receipts.add(heartbeat)

    def _note_change(self, agent: Identity, before: Totals | None, after: Totals, now: float) -> None:
        if before is not None:
            self._audits.add(agent, before, after, now)
            self._history.add(agent, before, after, now)

    def _parse_series(self) -> None:
        """Frees the lock after each process, so that events are taken meanwhile."""
        self._parsed_at = now = self._clock()
        with self._lock:
            keys = list(self._unparsed)
        for key in keys:
            with self._lock:
                self._parse(key, now)

    def _parse_silent(self, now: float) -> None:
        """The totals of a process that has ended are about to be stored."""
        for identity, boot, process in list(self._fleet.processes()) if self._unparsed else ():
            if not process.is_up(now):
                self._parse((identity, boot), now)

    def _parse(self, key: tuple[Identity, str], now: float) -> None:
        if series := self._unparsed.pop(key, b""):
            self._unparsed_bytes -= len(series)
            try:
                totals = parse_totals(series)
                self._note_change(key[0], self._fleet.replace_totals(*key, totals), totals, now)
            except ValueError as error:
                self.refusals.add(error)
                self._fleet.mark_silent(*key, now)

    def states(self, parse: bool = True) -> list[AgentState]:
        if parse:
            self._parse_series()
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
