"""Takes in messages, and gives out metrics, suspects and incidents."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kvguard.collector import page, receipts
from kvguard.collector.audits import RecentAudits, outlier_suspects
from kvguard.collector.exposition import MAX_AGENTS_IN_FULL, Scrape, exposition
from kvguard.collector.fleet import AgentState, Fleet
from kvguard.collector.history import History
from kvguard.collector.incidents import KEEP_DAYS, KEEP_INCIDENTS
from kvguard.collector.naming import Suspects
from kvguard.collector.probes import probe_suspects
from kvguard.collector.query import Query
from kvguard.collector.storage import Storage
from kvguard.collector.suspects import Suspect
from kvguard.collector.totals import Labels, Totals, parse_totals, split_message
from kvguard.collector.web import NotFound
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
_DEFAULT_LIMIT = 100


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
        self._storage = Storage(folder, keep, days, self._fleet, self.refusals, self._began)
        self._audits, self._history, self.suspects = (
            RecentAudits(),
            History(),
            Suspects(peers, self._lock, clock),
        )
        self._receipts = receipts.ReceiptLog()
        self._unparsed: dict[tuple[Identity, str], bytes] = {}
        self._unparsed_bytes, self._is_compact = 0, False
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
                    self._storage.add(message)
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
            self._storage.commit(now, with_totals=is_due)

    def close(self) -> None:
        self.prune_and_commit()
        with self._lock:
            self._storage.close()

    def scrape(self) -> Scrape:
        states, refused = self._states(), self.refusals.counts
        named = self._named(states)
        self._is_compact |= len(states) > MAX_AGENTS_IN_FULL
        own: dict[Metric, dict[Labels, float]] = {
            SUSPECT: {tuple(getattr(each, name) for name in SUSPECT.labels): each.findings for each in named},
            REFUSED: {(reason,): count for reason, count in refused.items()},
            REMOVED: {(reason,): count for reason, count in self._storage.removed.items()},
            PEER_UP: {(peer,): is_up for peer, is_up in self.suspects.peers_up().items()},
        }
        return Scrape(states, {each.worker for each in named if each.kind == "worker"}, own, self._is_compact)

    def metrics(self, _: str = "") -> Iterator[str]:
        return (part.decode() for part in exposition(self.scrape())[1])

    def suspect_list(self, _: str = "") -> Iterator[str]:
        named = [each._asdict() for each in self._named(self._states(parse=False))]
        yield json.dumps({"suspects": named, "unconfirmed": self._unconfirmed()})

    def summary(self, text: str = "") -> Iterator[str]:
        yield msgspec.json.encode(self.suspects.summary(with_links=text == "links")).decode()

    def incidents(self, text: str = "") -> Iterator[str]:
        query = Query.parse(text)
        with self._lock:
            found = self._storage.read(lambda incidents: incidents.find(query, _DEFAULT_LIMIT))
        yield json.dumps({"total": found.total, "next": found.next, "incidents": found.incidents})

    def receipts(self, text: str = "") -> Iterator[str]:
        if not (query := Query.parse(text)).request_id:
            raise ValueError("give the id that the client has, as /receipts?request_id=ID")
        found, oldest = self._find_receipts(query.request_id)
        yield json.dumps({"receipts": found, "oldest": oldest})

    def incident(self, name: str) -> Iterator[str]:
        yield json.dumps(self._incident(name))

    def incident_page(self, name: str) -> Iterator[str]:
        return page.incident_page(self._incident(name), depth=1 + name.count("/"))

    def page(self, text: str = "", events: str = "tcp://HOST:PORT") -> Iterator[str]:
        """`events` is the address that the page tells servers to publish to."""
        query, states = Query.parse(text), self._states()
        named = self._named(states)
        with self._lock:
            rows = self._storage.read(lambda incidents: incidents.rows(query, page.ROWS_SHOWN))
            groups = self._storage.read(lambda incidents: incidents.groups(query, page.GROUPS_SHOWN))
            oldest = self._storage.read(lambda incidents: incidents.oldest())
            minutes = self._history.minutes(query.has_worker, self._clock())
        lost = self.refusals.counts["not_stored"] + sum(self._storage.removed.values())
        peers, aside = self.suspects.peers_up(), self._storage.set_aside
        found, oldest_receipt = self._find_receipts(query.request_id)
        notices = page.Notices(self._unconfirmed(), peers, aside, oldest, lost, events, oldest_receipt)
        return page.page(query, states, named, rows, groups, minutes, notices, found)

    def _find_receipts(self, text: str) -> tuple[list[dict[str, Any]], float | None]:
        """Gives the time of the oldest that is kept too. A finding can come after its request has ended."""
        if not text:
            return [], None
        with self._lock:
            batches = list(self._receipts.batches)
            query = Query(request_id=text)
            incidents = self._storage.read(lambda own: own.find(query, _DEFAULT_LIMIT)).incidents
        actions = {(each["request_id"], each["agent"]["worker"]): each["action"] for each in incidents}
        # The reference in a client's error is known only to its incident.
        if named := next((each["request_id"] for each in incidents if each["reference"] == text), None):
            found = [each for each in receipts.find(batches, named) if each["request_id"] == named]
        else:
            found = receipts.find(batches, text)
        for receipt in found:
            action = actions.get((receipt["request_id"], receipt["agent"]["worker"]))
            if action and receipt["state"] != "hurt":
                receipt |= {"state": "hurt", "detail": action}
        return found, batches[0].time if batches else None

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

    def _states(self, parse: bool = True) -> list[AgentState]:
        if parse:
            self._parse_series()
        with self._lock:
            now = self._clock()
            return list(self._fleet.states(now)) if now - self._began >= GATHER_SECONDS else []

    def _named(self, states: Sequence[AgentState]) -> list[Suspect]:
        with self._lock:
            audits = self._audits.by_pair(now := self._clock())
            quiet = {worker: int(now - at) for worker, at in self._audits.latest.items()}
        models = {state.identity.worker: state.identity.model_name for state in states}
        workers = {
            own.name: own for own in (*probe_suspects(states), *outlier_suspects(audits, models, quiet))
        }
        return sorted([*self.suspects.named(), *workers.values()], key=lambda own: -own.findings)

    def _unconfirmed(self) -> int:
        with self._lock:
            return self.suspects.links.unconfirmed(self._clock())

    def _incident(self, name: str) -> dict[str, Any]:
        with self._lock:
            found = self._storage.read(lambda incidents: incidents.by_name(name))
        if not found:
            raise NotFound("there is no such incident here: it may be too old, or on another collector")
        return found
