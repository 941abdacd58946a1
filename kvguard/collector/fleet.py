"""The latest totals of every agent. No socket and no clock: the caller says what time it is."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvguard.events import Heartbeat, Identity
from kvguard.events.metrics import BUCKETS, FROM_AGENTS, SUM, Metric

SILENT_SECONDS = 10
FORGET_SECONDS = 3600
MAX_BOOTS = 20_000

Values = dict[tuple[Metric, tuple[str, ...]], float]


class FleetFull(ValueError):
    pass


class _Boot(NamedTuple):
    sequence: int
    heard: float
    closing: bool
    values: Values


@dataclass
class _Agent:
    """Processes that share an identity, at once or one after another, add up to one set of series."""

    boots: dict[str, _Boot] = field(default_factory=dict)
    retired: Values = field(default_factory=dict)


class AgentState(NamedTuple):
    identity: Identity
    up: bool | None  # None after a clean exit
    values: Values


class Fleet:
    def __init__(self) -> None:
        self._agents: dict[Identity, _Agent] = {}
        self._boots = 0

    def hear(self, heartbeat: Heartbeat, now: float) -> None:
        values = _values_of(heartbeat)
        agent = self._agents.get(heartbeat.agent) or _Agent()
        if (last := agent.boots.get(heartbeat.boot)) is None:
            if self._boots >= MAX_BOOTS:
                raise FleetFull(f"this collector already holds {MAX_BOOTS} agent processes")
            self._boots += 1
        elif heartbeat.sequence <= last.sequence:
            return
        agent.boots[heartbeat.boot] = _Boot(heartbeat.sequence, now, heartbeat.closing, values)
        self._agents[heartbeat.agent] = agent

    def forget(self, now: float) -> None:
        for identity, agent in list(self._agents.items()):
            for name, boot in list(agent.boots.items()):
                if now - boot.heard > FORGET_SECONDS:
                    _add(agent.retired, agent.boots.pop(name).values)
                    self._boots -= 1
            if not agent.boots:
                del self._agents[identity]

    def states(self, now: float) -> Iterator[AgentState]:
        for identity, agent in self._agents.items():
            values, boots = dict(agent.retired), agent.boots.values()
            for boot in boots:
                _add(values, boot.values)
            up = any(not boot.closing and now - boot.heard <= SILENT_SECONDS for boot in boots)
            left = not up and max(boots, key=lambda boot: boot.heard).closing
            yield AgentState(identity, None if left else up, values)


def _add(totals: Values, values: Values) -> None:
    for key, value in values.items():
        total = totals.get(key, 0)
        totals[key] = max(total, value) if key[0].type == "gauge" else total + value


def _values_of(heartbeat: Heartbeat) -> Values:
    """A newer agent's further metrics are left out."""
    values = {}
    for metric in FROM_AGENTS:
        histogram = metric.type == "histogram"
        for labels, value in heartbeat.series.get(metric.name, ()):
            if len(labels) != len(metric.labels) + histogram or (
                histogram and labels[-1] not in (*BUCKETS, SUM)
            ):
                raise ValueError(f"a series of {metric.name} has the wrong labels")
            values[metric, labels] = value
    return values
