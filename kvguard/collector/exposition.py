"""Writes the fleet's totals for Prometheus.

prometheus-client chooses the format and writes each metric's head. It would take 10 microseconds for each
sample, so those are put together here, from labels that many agents share.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import Metric as Family
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from kvguard.check_types import POSSIBLE_FINDINGS, POSSIBLE_REASONS, SIDECAR_REASONS, CheckType
from kvguard.collector.fleet import AgentState
from kvguard.collector.totals import Labels, sum_series
from kvguard.events import metrics
from kvguard.events.metrics import METRICS, SUM, Metric
from kvguard.events.receipts import STATUSES

MAX_AGENTS_WITH_ZEROS, MAX_AGENTS_WITH_HISTOGRAMS = 256, 1024
_OPENMETRICS_END = "# EOF\n"
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
# The dashboards list their workers by the count of dropped events.
_ZERO_IS_NEWS = {metrics.DROPPED_EVENTS, metrics.AGENT_UP, *(each for each in METRICS if each.is_state)}


class Scrape(NamedTuple):
    states: Sequence[AgentState]
    outliers: Set[str]
    own: Mapping[Metric, Mapping[Labels, float]]  # the collector's metrics, which have no agent's labels
    most_agents: int  # that the collector has had at once


class _Head(Collector):
    def __init__(self, metric: Metric) -> None:
        self._family = Family(metric.name.removesuffix("_total"), metric.help, metric.type)

    def collect(self) -> list[Family]:
        return [self._family]


def exposition(scrape: Scrape, accept: str = "") -> tuple[str, Iterator[str]]:
    """Returns the content type that suits an Accept header, and the answer in it."""
    return choose_encoder(accept)[1], _text(scrape, accept)


def _text(scrape: Scrape, accept: str) -> Iterator[str]:
    agents = [(state, _labels(state.identity)) for state in scrape.states]
    has_zeros = scrape.most_agents <= MAX_AGENTS_WITH_ZEROS
    used = set[Metric]().union(*(part for state in scrape.states for part in state.parts))
    for metric in METRICS:
        head, end, _ = choose_encoder(accept)[0](_Head(metric)).decode().partition(_OPENMETRICS_END)
        yield head
        for labels, value in scrape.own.get(metric, {}).items():
            yield f"{_start(metric.name, metric.labels, labels)[:-1]}}} {float(value)}\n"
        if metric.type == "histogram" and scrape.most_agents > MAX_AGENTS_WITH_HISTOGRAMS:
            continue
        is_unused = metric in metrics.FROM_AGENTS and metric not in used and not has_zeros
        for state, identity in [] if is_unused else agents:
            values = _values(metric, state, scrape.outliers)
            if has_zeros:
                values = {**_zeros(metric, state), **values}
            if not values:
                continue
            if metric.type == "histogram":
                yield "".join(_histogram(metric, identity, values))
                continue
            name, names, keeps_zeros = metric.name, metric.labels, has_zeros or metric in _ZERO_IS_NEWS
            yield "".join(
                [
                    f"{_start(name, names, labels)}{identity}}} {value}\n"
                    for labels, value in values.items()
                    if value or keeps_zeros
                ]
            )
    yield end


def _values(metric: Metric, state: AgentState, outliers: Set[str]) -> Mapping[Labels, float]:
    if metric is metrics.AGENT_UP:
        return {} if state.up is None else {(): float(state.up)}
    if metric is metrics.AGENT_INFO:
        about = state.about
        return {(about.version, about.release, about.node): 1.0} if about.version and state.up else {}
    if metric is metrics.AUDIT_OUTLIER:
        return {(): 1.0} if state.identity.worker in outliers else {}
    return sum_series(metric, state.running if metric.is_state else state.parts)


def _zeros(metric: Metric, state: AgentState) -> dict[Labels, float]:
    """Returns each series that the agent's checks can raise, so that `increase` sees its first event."""
    made = {check for check, _ in sum_series(metrics.CHECKS, state.parts)}
    return {(check, *rest): 0.0 for check in CheckType if check in made for rest in _possible(metric, check)}


def _possible(metric: Metric, check: CheckType) -> Iterable[Labels]:
    match metric:
        case metrics.CHECKS:
            return [(status,) for status in STATUSES]
        case metrics.UNVERIFIED:
            return [(reason,) for reason in (*POSSIBLE_REASONS[check], *SIDECAR_REASONS)]
        case metrics.FINDINGS | metrics.LAST_FINDING:
            return POSSIBLE_FINDINGS[check]
        case metrics.SCANNED_BYTES | metrics.UNSCANNED_BYTES:
            return [()]
        case metrics.DURATION:
            return [(SUM,)]
    return ()


def _histogram(metric: Metric, identity: str, values: Mapping[Labels, float]) -> Iterator[str]:
    for labels in dict.fromkeys(each[:-1] for each in values):
        keys, starts = _histogram_series(metric, labels)
        *buckets, total = [values.get(key, 0.0) for key in keys]
        counts = list(accumulate(buckets))
        for start, value in zip(starts, (*counts, counts[-1], total), strict=True):
            yield f"{start}{identity}}} {value}\n"


@lru_cache(maxsize=4096)
def _histogram_series(metric: Metric, labels: Labels) -> tuple[list[Labels], list[str]]:
    """Returns the keys of its buckets and its sum, and how the lines of its buckets, count and sum begin."""
    names = *metric.labels, "le"
    starts = [_start(f"{metric.name}_bucket", names, (*labels, bucket)) for bucket in metric.buckets]
    starts += [_start(f"{metric.name}_{suffix}", metric.labels, labels) for suffix in ("count", "sum")]
    return [(*labels, bucket) for bucket in (*metric.buckets, SUM)], starts


@lru_cache(maxsize=4096)
def _start(name: str, names: Labels, values: Labels) -> str:
    return f"{name}{{{_labels(zip(names, values, strict=True))}{',' if names else ''}"


def _labels(pairs: Iterable[tuple[str, object]]) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in pairs)
