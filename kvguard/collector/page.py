"""Renders the pages. The templates escape everything, and have no script."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from kvguard.collector.fleet import AgentState
from kvguard.collector.history import Minute
from kvguard.collector.incidents import IncidentGroup, Row, Rows
from kvguard.collector.query import Query
from kvguard.collector.remediation import FOR_SUSPECT, remediation
from kvguard.collector.suspects import Suspect
from kvguard.collector.totals import sum_series
from kvguard.events.metrics import CHECKS, ENABLED, POLICY, PROMPT_TOKENS, UNGUARDED, UNVERIFIED
from kvguard.events.receipts import SOURCES

ROWS_SHOWN, GROUPS_SHOWN, WORKERS_SHOWN = 25, 5, 20
_LAYERS_SHOWN, _BLOCKS_SHOWN = 32, 32
_BLAMES = ("sender", "transit", "receiver", "config", "worker", "store", "router", "engine", "unknown")
_LAST_SECOND = 253_402_300_799  # the last that a date can show


class Notices(NamedTuple):
    """These limit what the page can tell."""

    unconfirmed: int
    peers_up: Mapping[str, bool]
    set_aside: Path | None
    oldest: float | None  # the time of the oldest incident
    unlisted: int  # incidents that were removed or could not be stored
    events: str  # where this collector listens
    oldest_receipt: float | None


@dataclass
class _WorkerRow:
    up: int = 0
    down: int = 0
    findings: float = 0
    transfers: Counter[str] = field(default_factory=Counter)  # these two are by status
    others: Counter[str] = field(default_factory=Counter)  # loads and prefix hits
    reasons: Counter[str] = field(default_factory=Counter)
    policies: set[str] = field(default_factory=set)
    versions: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)

    def add(self, state: AgentState) -> None:
        self.up, self.down = self.up + (state.up is True), self.down + (state.up is False)
        for (check, status), count in sum_series(CHECKS, state.parts).items():
            self.findings += count if status == "corrupt" else 0
            if check in ("verify", "store_load", "kept_digest"):
                (self.transfers if check == "verify" else self.others)[status] += int(count)
        if self.transfers["unverified"]:
            for (check, reason), count in sum_series(UNVERIFIED, state.parts).items():
                if count and check == "verify":
                    self.reasons[reason] += int(count)
        if sum_series(UNGUARDED, state.running).get(()):
            self.policies.add("not guarded")
        elif sum_series(ENABLED, state.running).get(()) == 0:
            self.policies.add("switched off")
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
    query: Query,
    states: Sequence[AgentState],
    suspects: Sequence[Suspect],
    found: Rows,
    groups: Mapping[str, list[IncidentGroup]],
    minutes: Sequence[Minute],
    notices: Notices,
    receipts: Sequence[Mapping[str, Any]],
) -> Iterator[str]:
    workers = dict[tuple[str, str, str], _WorkerRow]()
    tokens = {source: Counter[str]() for source in SOURCES}  # by status
    for state in states:
        own = state.identity
        if own.role not in ("drill", "probe") and query.has_worker(own.model_name, own.worker):
            workers.setdefault((own.worker, own.role, own.model_name), _WorkerRow()).add(state)
            for (source, status), count in sum_series(PROMPT_TOKENS, state.parts).items():
                if source in tokens:
                    tokens[source][status] += int(count)
    fleet = _WorkerRow()
    for row in workers.values():
        fleet.up, fleet.down, fleet.findings = (
            fleet.up + row.up,
            fleet.down + row.down,
            fleet.findings + row.findings,
        )
        fleet.transfers.update(row.transfers)
        fleet.others.update(row.others)
    named = {worker for each in suspects for worker in each.workers}

    def worst_first(key: tuple[str, str, str]) -> tuple[object, ...]:
        row = workers[key]
        return key[0] not in named, -row.down, -row.findings, -row.transfers["unverified"], key

    return _JINJA.get_template("fleet.html").generate(
        root="",
        query=query,
        fleet=fleet,
        suspects=[each for each in suspects if query.model in ("", each.model_name)],
        named=named,
        workers=[(key, workers[key]) for key in sorted(workers, key=worst_first)[:WORKERS_SHOWN]],
        num_workers=len(workers),
        found=found,
        groups=groups,
        minutes=minutes,
        notices=notices,
        tokens=tokens,
        all_tokens=sum(tokens.values(), Counter[str]()),
        receipts=receipts,
    )


def incident_page(incident: Mapping[str, Any], depth: int) -> Iterator[str]:
    """Its links are relative, so that they hold behind a proxy. `depth` is how far it lies below the root."""
    return _JINJA.get_template("incident.html").generate(root="../" * depth, query=Query(), each=incident)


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


def _storm(row: Row) -> dict[str, Any]:
    """Describes a storm, with the filters that list its incidents."""
    senders, workers = {each.sender for each in row.storm}, {each.worker for each in row.storm}
    first = row.storm[0]
    filters = {"model": first.model, "kind": first.kind, "blame": first.blame, "each": 1}
    filters |= {"sender": first.sender} if len(senders) == 1 else {}
    filters |= {"found_by": first.worker} if len(workers) == 1 else {}
    count = sum(each.incidents for each in row.storm)
    return {"count": count, "senders": len(senders), "workers": len(workers), "filters": filters}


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
_JINJA.globals.update(block_map=_block_map, storm_of=_storm, share=_share, format_time=_format_time)
_JINJA.globals.update(remediation=remediation, for_suspect=FOR_SUSPECT, blames=_BLAMES)
_JINJA.globals.update(number="{:,.0f}".format, in_path=lambda text: quote(text, safe=""))
