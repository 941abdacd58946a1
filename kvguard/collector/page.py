"""Renders the incident page. The template escapes everything, and the page has no script."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from kvguard.collector.fleet import AgentState
from kvguard.collector.incidents import IncidentGroup, IncidentPage, Query
from kvguard.collector.remediation import remediation
from kvguard.collector.totals import sum_series
from kvguard.events.metrics import CHECKS, UNVERIFIED

INCIDENTS_SHOWN, GROUPS_SHOWN, WORKERS_SHOWN = 25, 5, 20
_LAYERS_SHOWN, _BLOCKS_SHOWN = 32, 32
_BLAMES = ("sender", "transit", "receiver", "config", "worker", "store", "router", "unknown")
_LAST_SECOND = 253_402_300_799  # the last that a date can show


@dataclass
class _WorkerRow:
    up: int = 0
    down: int = 0
    findings: float = 0
    transfers: float = 0
    reasons: Counter[str] = field(default_factory=Counter)

    def add(self, state: AgentState, checks: Mapping[tuple[str, ...], float]) -> None:
        self.up, self.down = self.up + (state.up is True), self.down + (state.up is False)
        for (check, status), count in checks.items():
            self.findings += count if status == "corrupt" else 0
            self.transfers += count if check == "verify" else 0
        for (check, reason), count in sum_series(UNVERIFIED, state.parts).items():
            if count and check == "verify":
                self.reasons[reason] += int(count)

    @property
    def verified(self) -> str:
        """Returns the share of transfers that were verified, rounded down so that 100% means all."""
        if not self.transfers:
            return "none yet"
        return f"{(self.transfers - self.reasons.total()) * 1000 // self.transfers / 10:g}%"


class _BlockMap(NamedTuple):
    blocks: list[int]
    rows: list[tuple[str, list[tuple[str, str]]]]  # a layer, and each cell's class and title
    is_cut: bool


def page(
    query: Query,
    states: Sequence[AgentState],
    found: IncidentPage,
    groups: Mapping[str, list[IncidentGroup]],
    outliers: Set[str],
) -> Iterator[str]:
    fleet, workers = _WorkerRow(), dict[tuple[str, str, str], _WorkerRow]()
    for state in states:
        own = state.identity
        if query.model in ("", own.model_name) and query.worker in ("", own.worker):
            checks = sum_series(CHECKS, state.parts)
            for row in (fleet, workers.setdefault((own.worker, own.role, own.model_name), _WorkerRow())):
                row.add(state, checks)
    worst = sorted(workers.items(), key=lambda w: (-w[1].down, -w[1].findings, -w[1].reasons.total(), w[0]))
    table = {"workers": worst[:WORKERS_SHOWN], "num_workers": len(worst)}
    named = sorted(outliers & {state.identity.worker for state in states})
    return _TEMPLATE.generate(query=query, fleet=fleet, found=found, groups=groups, outliers=named, **table)


def _block_map(incident: Mapping[str, Any]) -> _BlockMap:
    """Maps an incident's layers by blocks. A digest places a fault only in its first layer, if in any."""
    places = {(each["layer"], each["block"]): each for each in incident["places"]}
    blocks = list(dict.fromkeys([*incident["bad_blocks"], *(block for _, block in places)]))
    layers = list(dict.fromkeys(layer for layer, _ in places)) or [incident["layer"] or "some layer"]

    def cell(layer: str, block: int) -> tuple[str, str]:
        if place := places.get((layer, block)):
            return "nan", f"block {block}: {place['nan']} NaN, {place['inf']} Inf"
        return ("", "") if places else ("differs", f"block {block} is in a range that is not as sealed")

    shown = blocks[:_BLOCKS_SHOWN]
    rows = [(layer, [cell(layer, block) for block in shown]) for layer in layers[:_LAYERS_SHOWN]]
    is_cut = len(shown) < incident["num_bad_blocks"] or len(rows) < len(layers) or len(places) > 255
    return _BlockMap(shown, rows, is_cut)


def _format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(min(seconds, _LAST_SECOND), timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


_JINJA = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
_JINJA.globals.update(block_map=_block_map, remediation=remediation, blames=_BLAMES)
_JINJA.globals.update(format_time=_format_time, number="{:,.0f}".format)
_TEMPLATE = _JINJA.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
