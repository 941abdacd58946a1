"""Keeps the latest totals of every agent. It has no socket and no clock: the caller says what time it is."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvguard.collector.totals import Totals, count_series, merge_totals, parse_totals
from kvguard.events import FindingEvent, Heartbeat, Identity
from kvguard.events.rate import Refused

SILENT_SECONDS = 10
FORGET_SECONDS = 3600
MAX_PROCESSES = 20_000
MAX_SERIES = 2_000_000
MAX_SERIES_PER_PROCESS = 8192
_GUARANTEED_SERIES = 2048  # a known process may grow this far, however full the collector is
_MAX_SILENT_PROCESSES = 8  # per agent. They are not merged, since one that was only cut off may come back.
RETIRED = ""  # the boot id under which the processes that ended long ago are summed

_NEVER = float("-inf")


class ProcessTotals(NamedTuple):
    """Holds the latest heartbeat of one run of a process. Events name that run by its `boot` id."""

    sequence: int
    last_seen: float
    closing: bool
    totals: Totals
    size: int


@dataclass
class _AgentEntry:
    """Processes that share an identity, at once or one after another, add up to one set of series."""

    last_seen: float
    processes: dict[str, ProcessTotals] = field(default_factory=dict)
    is_shown: bool = False  # restored totals alone would be a drop, which Prometheus takes for a reset


class AgentState(NamedTuple):
    identity: Identity
    up: bool | None  # None after a clean exit
    parts: list[Totals]
    running: list[Totals]  # those of the processes that are up


class Fleet:
    def __init__(self) -> None:
        self._agents: dict[Identity, _AgentEntry] = {}
        self._num_processes = self._num_series = 0

    def record_heartbeat(self, heartbeat: Heartbeat, now: float) -> tuple[Totals, Totals] | None:
        """Returns the process's totals before and after, if it has been heard before."""
        totals, agent = parse_totals(heartbeat), self._agents.get(heartbeat.agent) or _AgentEntry(now)
        last, size = agent.processes.get(heartbeat.boot), count_series(totals)
        if last and heartbeat.sequence <= last.sequence:
            return None
        if not last and self._num_processes >= MAX_PROCESSES:
            raise Refused("too_many_agents", f"this collector already holds {MAX_PROCESSES} agent processes")
        if size > MAX_SERIES_PER_PROCESS:
            raise Refused("too_many_series", f"it has {size} series, past {MAX_SERIES_PER_PROCESS}")
        if self._num_series + size > MAX_SERIES and (not last or size > max(last.size, _GUARANTEED_SERIES)):
            raise Refused("too_many_series", f"this collector already holds {self._num_series} series")
        process = ProcessTotals(heartbeat.sequence, now, heartbeat.closing, totals, size)
        self._store(agent, heartbeat.boot, process)
        self._agents[heartbeat.agent], agent.last_seen, agent.is_shown = agent, now, True
        return (last.totals, totals) if last else None

    def mark_alive(self, event: FindingEvent, now: float) -> None:
        """Takes a finding as a sign of life, since in a storm a heartbeat can wait long behind findings."""
        if (agent := self._agents.get(event.agent)) and (process := agent.processes.get(event.boot)):
            agent.processes[event.boot], agent.last_seen = process._replace(last_seen=now), now

    def restore(self, identity: Identity, boot: str, process: ProcessTotals, now: float) -> None:
        agent = self._agents.setdefault(identity, _AgentEntry(now))
        self._store(agent, boot, process._replace(last_seen=_NEVER))

    def ended(self, now: float) -> Iterator[tuple[Identity, str, ProcessTotals]]:
        """Yields the processes that are not up, whose totals no agent will tell a restarted collector."""
        for identity, agent in self._agents.items():
            for boot, process in agent.processes.items():
                if not _is_up(process, now):
                    yield identity, boot, process

    def expire(self, now: float) -> None:
        for identity, agent in list(self._agents.items()):
            if now - agent.last_seen > FORGET_SECONDS:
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
        for identity, agent in self._agents.items():
            if agent.is_shown:
                processes = agent.processes.values()
                running = [process.totals for process in processes if _is_up(process, now)]
                left = not running and max(processes, key=lambda process: process.last_seen).closing
                parts = [process.totals for process in processes]
                yield AgentState(identity, None if left else bool(running), parts, running)

    def _store(self, agent: _AgentEntry, boot: str, process: ProcessTotals) -> None:
        last, agent.processes[boot] = agent.processes.get(boot), process
        self._num_processes += not last
        self._num_series += process.size - (last.size if last else 0)

    def _remove(self, agent: _AgentEntry, boot: str) -> ProcessTotals:
        process = agent.processes.pop(boot)
        self._num_processes -= 1
        self._num_series -= process.size
        return process


def _is_up(process: ProcessTotals, now: float) -> bool:
    return not process.closing and now - process.last_seen <= SILENT_SECONDS
