"""Keeps the latest totals of every agent. It has no socket and no clock: the caller says what time it is."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvguard.collector.totals import Totals, count_series, merge_totals
from kvguard.events import FindingEvent, Heartbeat, Identity
from kvguard.events.messages import About
from kvguard.events.rate import LogThrottle, Refused

SILENT_SECONDS = 10
FORGET_SECONDS, FORGET_CRASHED_SECONDS = 3600, 7 * 86_400
MAX_PROCESSES = 20_000
MAX_SERIES = 4_000_000
MAX_SERIES_PER_PROCESS = 8192
_GUARANTEED_SERIES = 2048  # a known process may grow this far, however full the collector is
_MAX_SILENT_PROCESSES = 8  # per agent. They are not merged, since one that was only cut off may come back.
RETIRED = ""  # the boot id under which the processes that ended long ago are summed

_MAX_REPEATS = 16  # per agent
_NEVER = float("-inf")


class ProcessTotals(NamedTuple):
    """Holds the latest heartbeat of one run of a process. Events name that run by its `boot` id."""

    sequence: int
    last_seen: float
    closing: bool
    totals: Totals
    size: int
    about: About = About()
    origin: str = ""
    crash: str = ""  # the class of the exception of which it died, until its worker is replaced

    def is_up(self, now: float) -> bool:
        return not (self.closing or self.crash) and now - self.last_seen <= SILENT_SECONDS


@dataclass
class _AgentEntry:
    """Processes that share an identity, at once or one after another, add up to one set of series."""

    last_seen: float
    processes: dict[str, ProcessTotals] = field(default_factory=dict)
    is_shown: bool = False  # restored totals alone would be a drop, which Prometheus takes for a reset
    repeats: list[str] = field(default_factory=list)  # boots that bring another's counts by a second address


class AgentState(NamedTuple):
    identity: Identity
    up: bool | None  # None after a clean exit
    parts: list[Totals]
    running: list[Totals]  # those of the processes that are up
    about: About  # of its latest process
    crash: str


class Fleet:
    def __init__(self) -> None:
        self._agents: dict[Identity, _AgentEntry] = {}
        self._num_processes = self._num_series = 0
        self._throttle = LogThrottle()
        self._crashed: dict[Identity, None] = {}  # the first to crash comes first

    @property
    def size(self) -> int:
        return self._num_processes

    def is_news(self, heartbeat: Heartbeat) -> bool:
        """Says that a heartbeat is neither old, nor a copy that came by this collector's other name."""
        if not (agent := self._agents.get(heartbeat.agent)):
            return True
        if (last := agent.processes.get(heartbeat.boot)) and last.last_seen != _NEVER:
            return heartbeat.sequence > last.sequence
        origins = (each.origin for each in agent.processes.values())
        if heartbeat.boot not in agent.repeats and heartbeat.origin and heartbeat.origin in origins:
            agent.repeats = [*agent.repeats[-_MAX_REPEATS:], heartbeat.boot]
            line = "%r lists this collector twice in KVGUARD_COLLECTOR. It is counted once."
            self._throttle.log(logging.WARNING, line, heartbeat.agent.worker)
        return heartbeat.boot not in agent.repeats and (not last or heartbeat.sequence > last.sequence)

    def record_heartbeat(self, heartbeat: Heartbeat, totals: Totals, now: float) -> Totals | None:
        """Returns the process's totals before, if this run of the collector has heard it."""
        agent = self._agents.get(heartbeat.agent) or _AgentEntry(now)
        if not (last := agent.processes.get(heartbeat.boot)) and self._num_processes >= MAX_PROCESSES:
            raise Refused("too_many_agents", f"this collector already holds {MAX_PROCESSES} agent processes")
        own = totals, self._allowed_size(totals, last), heartbeat.about, heartbeat.origin, heartbeat.crash
        if self._crashed and not last and not heartbeat.crash:
            self._replace_crashed(heartbeat.agent)
        self._store(agent, heartbeat.boot, ProcessTotals(heartbeat.sequence, now, heartbeat.closing, *own))
        self._agents[heartbeat.agent], agent.last_seen, agent.is_shown = agent, now, True
        if heartbeat.crash:
            self._crashed[heartbeat.agent] = None
        return last.totals if last and last.last_seen != _NEVER else None

    def mark_alive(self, event: FindingEvent, now: float) -> bool:
        """Takes a finding as a sign of life, since in a storm a heartbeat can wait long behind findings.

        It returns False for a copy that came by this collector's other name.
        """
        agent = self._agents.get(event.agent)
        if agent and (process := agent.processes.get(event.boot)) and process.last_seen != _NEVER:
            agent.processes[event.boot], agent.last_seen = process._replace(last_seen=now), now
        return not agent or event.boot not in agent.repeats

    def restore(self, identity: Identity, boot: str, process: ProcessTotals, now: float) -> None:
        if boot not in (agent := self._agents.setdefault(identity, _AgentEntry(now))).processes:
            self._store(agent, boot, process._replace(last_seen=_NEVER))
            if process.crash:
                self._crashed[identity] = None

    def processes(self) -> Iterator[tuple[Identity, str, ProcessTotals]]:
        for identity, agent in self._agents.items():
            for boot, process in agent.processes.items():
                yield identity, boot, process

    def expire(self, now: float) -> None:
        for identity, agent in list(self._agents.items()):
            if now - agent.last_seen > (
                FORGET_CRASHED_SECONDS if identity in self._crashed else FORGET_SECONDS
            ):
                self._crashed.pop(identity, None)
                for boot in list(self._agents.pop(identity).processes):
                    self._remove(agent, boot)
            for boot, process in list(agent.processes.items()):
                is_old = boot != RETIRED and now - process.last_seen > FORGET_SECONDS
                if is_old and (process.closing or len(agent.processes) > _MAX_SILENT_PROCESSES):
                    before = agent.processes.get(RETIRED, ProcessTotals(0, _NEVER, True, {}, 0))
                    totals = merge_totals(before.totals, self._remove(agent, boot).totals)
                    retired = ProcessTotals(before.sequence + 1, _NEVER, True, totals, count_series(totals))
                    self._store(agent, RETIRED, retired)

    def states(self, now: float) -> Iterator[AgentState]:
        """An agent that is known only from the state file has no totals, and is down unless it had left."""
        for identity, agent in self._agents.items():
            processes = agent.processes.values()
            running = [process.totals for process in processes if process.is_up(now)]
            latest = max(processes, key=lambda process: (process.last_seen, not process.closing))
            crash = "" if running else max(process.crash for process in processes)
            left = not (running or crash) and latest.closing
            if agent.is_shown or not left:
                parts = [process.totals for process in processes] if agent.is_shown else []
                yield AgentState(
                    identity, None if left else bool(running), parts, running, latest.about, crash
                )

    def _replace_crashed(self, new: Identity) -> None:
        """A new process replaces its own worker. A new worker replaces one with the same model and role."""
        alike = [
            each.worker
            for each in self._crashed
            if (each.model_name, each.role) == (new.model_name, new.role)
        ]
        if not alike or (new.worker not in alike and any(each.worker == new.worker for each in self._agents)):
            return
        worker = new.worker if new.worker in alike else alike[0]
        self._crashed = {each: None for each in self._crashed if each.worker != worker}
        for identity, boot, process in list(self.processes()):
            if identity.worker == worker and (process.crash or worker != new.worker):
                self._agents[identity].processes[boot] = process._replace(closing=True, crash="")

    def _allowed_size(self, totals: Totals, last: ProcessTotals | None) -> int:
        if (size := count_series(totals)) > MAX_SERIES_PER_PROCESS:
            raise Refused("too_many_series", f"it has {size} series, past {MAX_SERIES_PER_PROCESS}")
        if self._num_series + size > MAX_SERIES and (not last or size > max(last.size, _GUARANTEED_SERIES)):
            raise Refused("too_many_series", f"this collector already holds {self._num_series} series")
        return size

    def _store(self, agent: _AgentEntry, boot: str, process: ProcessTotals) -> None:
        last, agent.processes[boot] = agent.processes.get(boot), process
        self._num_processes += not last
        self._num_series += process.size - (last.size if last else 0)

    def _remove(self, agent: _AgentEntry, boot: str) -> ProcessTotals:
        process = agent.processes.pop(boot)
        self._num_processes -= 1
        self._num_series -= process.size
        return process
