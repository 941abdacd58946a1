"""Answers the page's first questions: are users harmed now, what is at fault, and what is to be done."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvguard.collector.fleet import AgentState
from kvguard.collector.storms import Alike
from kvguard.collector.suspects import Suspect

RECENT, RECENT_SECONDS = "10m", 600
_MIN_INCIDENTS, _NEARLY_ALL = 5, 0.75
_QUIET_SECONDS = 120
_HARMLESS_KINDS = "drill", "warmup_residue"


class FleetFault(NamedTuple):
    """Incidents of one kind that no suspect explains."""

    model: str
    kind: str
    incidents: int  # with those that a suspect explains, as their list has them
    workers: int  # that have found them
    is_everywhere: bool
    newest: Alike


class Situation(NamedTuple):
    outcomes: Counter[str]  # of the recent incidents
    latest: dict[str, float]  # the time of the newest, by outcome
    suspects: list[Suspect]
    quiet_suspects: list[Suspect]
    faults: list[FleetFault]  # the loudest first
    crashed: dict[str, str]  # each worker's exception
    silent: list[str]


def situation(
    recent: Sequence[Alike], suspects: Sequence[Suspect], states: Sequence[AgentState], now: float
) -> Situation:
    outcomes, latest = Counter[str](), dict[str, float]()
    for each in recent:
        outcomes[each.outcome] += each.incidents
        latest[each.outcome] = max(each.at, latest.get(each.outcome, 0))
    faults = [each for each in _faults(recent, suspects, states) if now - each.newest.at < _QUIET_SECONDS]
    crashed = {state.identity.worker: state.crash for state in states if state.crash}
    return Situation(
        outcomes,
        latest,
        [each for each in suspects if not each.is_quiet],
        [each for each in suspects if each.is_quiet],
        sorted(faults, key=lambda each: (not each.is_everywhere, -each.incidents)),
        crashed,
        sorted({state.identity.worker for state in states if state.up is False} - crashed.keys()),
    )


def _faults(
    recent: Sequence[Alike], suspects: Sequence[Suspect], states: Sequence[AgentState]
) -> Iterator[FleetFault]:
    named = {worker for each in suspects for worker in each.workers}
    role_of = {
        state.identity.worker: (state.identity.model_name, state.identity.role)
        for state in states
        if state.up
    }
    sizes = Counter(role_of.values())

    def are_nearly_all(workers: Iterable[str | None]) -> bool:
        counts = Counter(role_of[name] for name in set(workers) if name in role_of)
        return any(count >= _NEARLY_ALL * sizes[role] for role, count in counts.items())

    by_kind = defaultdict[tuple[str, str], list[Alike]](list)
    for each in recent:
        if each.kind not in _HARMLESS_KINDS:
            by_kind[each.model, each.kind].append(each)
    for (model, kind), groups in by_kind.items():
        if not (own := [each for each in groups if not named & {each.sender, each.found_by}]):
            continue
        finders, senders = {each.found_by for each in own}, {each.sender for each in own if each.sender}
        is_everywhere = (
            sum(each.incidents for each in own) >= _MIN_INCIDENTS
            and len(finders | senders) > 1
            and are_nearly_all(finders)
            and (not senders or are_nearly_all(senders))
        )
        newest = max(own, key=lambda each: each.at)
        yield FleetFault(
            model, kind, sum(each.incidents for each in groups), len(finders), is_everywhere, newest
        )
