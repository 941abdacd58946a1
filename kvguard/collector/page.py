"""Renders the pages. The templates escape everything, and have no script."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from kvguard.collector import advice
from kvguard.collector.fleet import AgentState
from kvguard.collector.history import Minute
from kvguard.collector.incidents import Fields, Rows
from kvguard.collector.outcomes import OUTCOMES
from kvguard.collector.query import Query
from kvguard.collector.situation import RECENT, RECENT_SECONDS, Situation
from kvguard.collector.storms import Alike
from kvguard.collector.suspects import Suspect
from kvguard.collector.totals import sum_series
from kvguard.events import metrics
from kvguard.events.metrics import CHECKS, ENABLED, POLICY, PROMPT_TOKENS, UNGUARDED, UNVERIFIED

ROWS_SHOWN, LINKS_SHOWN, WORKERS_SHOWN = 25, 5, 20
_LAYERS_SHOWN, _BLOCKS_SHOWN = 32, 32
_BLAMES = ("sender", "transit", "receiver", "config", "worker", "store", "router", "engine", "unknown")
_SOURCES = {
    "computed": "computed here",
    "prefix_cache": "from the prefix cache",
    "store": "from a store",
    "transfer": "transferred",
}
_LAST_SECOND = 253_402_300_799  # the last that a date can show


class Notices(NamedTuple):
    """These limit what the page can tell."""

    watched: float  # seconds since the collector started
    unconfirmed: int
    peers_up: Mapping[str, bool]
    set_aside: Path | None
    oldest: float | None  # the time of the oldest incident
    removed: Mapping[str, int]  # incidents, by reason
    events: str  # where this collector listens
    oldest_receipt: float | None
    mistakes: Sequence[str]


class Selected(NamedTuple):
    """Holds what the filters select."""

    query: Query
    states: Sequence[AgentState]
    found: Rows
    groups: Sequence[Alike]
    blamed: Counter[str]
    minutes: Sequence[Minute]
    receipts: Sequence[Mapping[str, Any]]


@dataclass
class _WorkerRow:
    up: int = 0
    down: int = 0
    crash: str = ""
    transfers: Counter[str] = field(default_factory=Counter)  # these two are by status
    others: Counter[str] = field(default_factory=Counter)  # loads and prefix hits
    reasons: Counter[str] = field(default_factory=Counter)
    policies: set[str] = field(default_factory=set)
    versions: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)

    def add(self, state: AgentState) -> None:
        self.up += state.up is True
        self.down += state.up is False
        self.crash = self.crash or state.crash
        for (check, status), count in sum_series(CHECKS, state.parts).items():
            if check in ("verify", "store_load", "kept_digest"):
                (self.transfers if check == "verify" else self.others)[status] += int(count)
        if self.transfers["unverified"]:
            for (check, reason), count in sum_series(UNVERIFIED, state.parts).items():
                if count and check == "verify":
                    self.reasons[reason] += int(count)
        if why := _why_off(state):
            self.policies.add(why)
        else:
            self.policies.update(
                name for (name,), is_on in sum_series(POLICY, state.running).items() if is_on
            )
        self.versions.update(filter(None, [state.about.versions]))
        self.nodes.update(filter(None, [state.about.node]))


class _BlockMap(NamedTuple):
    blocks: list[int]
    rows: list[tuple[str, list[tuple[str, str]]]]  # a layer, and each cell's class and title
    is_cut: bool


def page(
    now: Situation, lead: Fields | None, everyone: Sequence[AgentState], selected: Selected, notices: Notices
) -> Iterator[str]:
    """`lead` is the newest incident of the loudest fault that has no suspect."""
    workers = dict[tuple[str, str, str], _WorkerRow]()
    for state in selected.states:
        own = state.identity
        workers.setdefault((own.worker, own.role, own.model_name), _WorkerRow()).add(state)
    fleet = _WorkerRow()
    for row in workers.values():
        fleet.up += row.up
        fleet.down += row.down
        fleet.transfers.update(row.transfers)
        fleet.others.update(row.others)
    found_by, links = Counter[str](), Counter[tuple[str, str]]()
    for each in selected.groups:
        found_by[each.found_by] += each.incidents
        if each.sender:
            links[each.sender, each.found_by] += each.incidents
    named = {worker for each in now.suspects for worker in each.workers}

    def worst_first(key: tuple[str, str, str]) -> tuple[object, ...]:
        name, row = key[0], workers[key]
        counts = row.down, selected.blamed[name], found_by[name], row.transfers["unverified"]
        return name not in named, *(-count for count in counts), key

    tokens = _tokens(everyone)
    return _JINJA.get_template("fleet.html").generate(
        selected._asdict(),
        root="",
        now=now,
        lead=lead,
        notices=notices,
        num_up=sum(state.up is True for state in everyone),
        is_observing=any(sum_series(POLICY, state.running).get(("observe",)) for state in everyone),
        unguarded=sorted({state.identity.worker for state in everyone if _why_off(state)}),
        unlisted=_unlisted(everyone),
        tokens=tokens,
        all_tokens=sum(tokens.values(), Counter[str]()),
        fleet=fleet,
        named=named,
        workers=[(key, workers[key]) for key in sorted(workers, key=worst_first)[:WORKERS_SHOWN]],
        num_workers=len(workers),
        found_by=found_by,
        links=links.most_common(LINKS_SHOWN),
    )


def incident_page(incident: Fields, suspects: Sequence[Suspect], depth: int) -> Iterator[str]:
    """Its links are relative, so that they hold behind a proxy. `depth` is how far it lies below the root."""
    template = _JINJA.get_template("incident.html")
    return template.generate(root="../" * depth, query=Query(), each=incident, suspects=suspects)


def message_page(message: str, depth: int) -> Iterator[str]:
    return _JINJA.get_template("message.html").generate(root="../" * depth, query=Query(), message=message)


def _why_off(state: AgentState) -> str:
    if sum_series(UNGUARDED, state.running).get(()):
        return "not guarded"
    return "switched off" if sum_series(ENABLED, state.running).get(()) == 0 else ""


def _tokens(states: Sequence[AgentState]) -> dict[str, Counter[str]]:
    tokens = {source: Counter[str]() for source in _SOURCES}  # by status
    for state in states:
        for (source, status), count in sum_series(PROMPT_TOKENS, state.parts).items():
            if source in tokens:
                tokens[source][status] += int(count)
    return tokens


def _unlisted(states: Sequence[AgentState]) -> Counter[str]:
    """Counts the findings that have no incident here. What a dead process had waiting has been dropped."""
    counts = Counter[str]()
    for state in states:
        for part in state.parts:
            counts["dropped"] += int(sum_series(metrics.DROPPED_EVENTS, [part]).get((), 0))
            waiting = int(sum_series(metrics.WAITING_EVENTS, [part]).get((), 0))
            counts["waiting" if part in state.running else "dropped"] += waiting
    return counts


def _suspect_filters(suspect: Suspect) -> dict[str, str]:
    if suspect.kind == "link":
        return {"sender": suspect.sender, "found_by": suspect.worker}
    return {
        suspect.kind if suspect.kind in Query.model_fields.keys() - {"sender"} else "worker": suspect.name
    }


def _block_map(incident: Mapping[str, Any]) -> _BlockMap:
    """Maps an incident's layers by blocks. A digest places a fault only in its first layer, if in any."""
    places = {(each["layer"], each["block"]): each for each in incident["places"]}
    blocks = list(dict.fromkeys([*incident["bad_blocks"], *(block for _, block in places)]))
    layers = list(dict.fromkeys(layer for layer, _ in places)) or [incident["layer"] or "some layer"]

    def cell(layer: str, block: int) -> tuple[str, str]:
        if place := places.get((layer, block)):
            return "nan", f"block {block}: {place['nan']} NaN, {place['inf']} Inf"
        return ("", "") if places else ("differs", f"block {block} is in a range that differs")

    shown = blocks[:_BLOCKS_SHOWN]
    rows = [(layer, [cell(layer, block) for block in shown]) for layer in layers[:_LAYERS_SHOWN]]
    is_cut = len(shown) < incident["num_bad_blocks"] or len(rows) < len(layers) or len(places) > 255
    return _BlockMap(shown, rows, is_cut)


def _duration(seconds: float) -> str:
    seconds = max(int(seconds), 0)
    return f"{seconds} s" if seconds < 120 else f"{seconds // 60} min"


def _with_code(text: str) -> Markup:
    """Advice marks code as Markdown does."""
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(text))))


def _share(counts: Counter[str], status: str) -> str:
    """Only all is 100%, and only none is 0%."""
    if not (total := counts.total()):
        return ""
    share = 100 * counts[status] / total
    return "<0.1%" if 0 < share < 0.1 else ">99.9%" if 99.9 < share < 100 else f"{share:.3g}%"


def _format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(min(seconds, _LAST_SECOND), timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


_JINJA = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.globals.update(
    advice=advice,
    age=lambda moment: _duration(time.time() - moment),
    blames=_BLAMES,
    block_map=_block_map,
    duration=_duration,
    everything=Query(),
    format_time=_format_time,
    in_path=lambda text: quote(text, safe=""),
    number="{:,.0f}".format,
    outcomes=OUTCOMES,
    recent=RECENT,
    recent_seconds=RECENT_SECONDS,
    share=_share,
    sources=_SOURCES,
    suspect_filters=_suspect_filters,
    with_code=_with_code,
)
