"""The latest totals of every agent. No socket and no clock: the caller says what time it is."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvguard.collector.totals import Totals, added, size_of, totals_of
from kvguard.events import FindingEvent, Heartbeat, Identity
from kvguard.events.rate import Refused

SILENT_SECONDS = 10
FORGET_SECONDS = 3600
MAX_BOOTS = 20_000
MAX_SERIES = 2_000_000
MAX_SERIES_OF_A_BOOT = 8192
_SURE_SERIES = 2048  # a known process may grow this far, however full the collector is
_SILENT_BOOTS = 8  # of one agent. They are kept apart, since one that was only cut off may come back.
RETIRED = ""  # in the place of a boot's name: the sum of those that ended long ago

_NEVER = float("-inf")


class Boot(NamedTuple):
    sequence: int
    heard: float
    closing: bool
    totals: Totals
    size: int


@dataclass
class _Agent:
    """Processes that share an identity, at once or one after another, add up to one set of series."""

    heard: float
    boots: dict[str, Boot] = field(default_factory=dict)
    is_shown: bool = False  # restored boots alone would be a drop, which Prometheus takes for a reset


class AgentState(NamedTuple):
    identity: Identity
    up: bool | None  # None after a clean exit
    parts: list[Totals]


class Fleet:
    def __init__(self) -> None:
        self._agents: dict[Identity, _Agent] = {}
        self._boots = self._series = 0

    def hear(self, heartbeat: Heartbeat, now: float) -> None:
        totals, agent = totals_of(heartbeat), self._agents.get(heartbeat.agent) or _Agent(now)
        last, size = agent.boots.get(heartbeat.boot), size_of(totals)
        if last and heartbeat.sequence <= last.sequence:
            return
        if not last and self._boots >= MAX_BOOTS:
            raise Refused("too_many_agents", f"this collector already holds {MAX_BOOTS} agent processes")
        if size > MAX_SERIES_OF_A_BOOT:
            raise Refused("too_many_series", f"it has {size} series, past {MAX_SERIES_OF_A_BOOT}")
        if self._series + size > MAX_SERIES and (not last or size > max(last.size, _SURE_SERIES)):
            raise Refused("too_many_series", f"this collector already holds {self._series} series")
        self._put(agent, heartbeat.boot, Boot(heartbeat.sequence, now, heartbeat.closing, totals, size))
        self._agents[heartbeat.agent], agent.heard, agent.is_shown = agent, now, True

    def touch(self, event: FindingEvent, now: float) -> None:
        """In a storm, a heartbeat can wait long behind findings."""
        if (agent := self._agents.get(event.agent)) and (boot := agent.boots.get(event.boot)):
            agent.boots[event.boot], agent.heard = boot._replace(heard=now), now

    def restore(self, identity: Identity, name: str, boot: Boot, now: float) -> None:
        self._put(self._agents.setdefault(identity, _Agent(now)), name, boot._replace(heard=_NEVER))

    def ended(self, now: float) -> Iterator[tuple[Identity, str, Boot]]:
        """What no agent will tell a restarted collector."""
        for identity, agent in self._agents.items():
            yield from ((identity, name, boot) for name, boot in agent.boots.items() if not _is_up(boot, now))

    def forget(self, now: float) -> None:
        for identity, agent in list(self._agents.items()):
            if now - agent.heard > FORGET_SECONDS:
                for name in list(self._agents.pop(identity).boots):
                    self._take(agent, name)
            for name, boot in list(agent.boots.items()):
                is_old = name != RETIRED and now - boot.heard > FORGET_SECONDS
                if is_old and (boot.closing or len(agent.boots) > _SILENT_BOOTS):
                    before = agent.boots.get(RETIRED, Boot(0, _NEVER, True, {}, 0))
                    totals = added(before.totals, self._take(agent, name).totals)
                    self._put(
                        agent, RETIRED, Boot(before.sequence + 1, _NEVER, True, totals, size_of(totals))
                    )

    def states(self, now: float) -> Iterator[AgentState]:
        for identity, agent in self._agents.items():
            if agent.is_shown:
                boots = agent.boots.values()
                up = any(_is_up(boot, now) for boot in boots)
                left = not up and max(boots, key=lambda boot: boot.heard).closing
                yield AgentState(identity, None if left else up, [boot.totals for boot in boots])

    def _put(self, agent: _Agent, name: str, boot: Boot) -> None:
        last, agent.boots[name] = agent.boots.get(name), boot
        self._boots, self._series = (
            self._boots + (not last),
            self._series + boot.size - (last.size if last else 0),
        )

    def _take(self, agent: _Agent, name: str) -> Boot:
        boot = agent.boots.pop(name)
        self._boots, self._series = self._boots - 1, self._series - boot.size
        return boot


def _is_up(boot: Boot, now: float) -> bool:
    return not boot.closing and now - boot.heard <= SILENT_SECONDS
