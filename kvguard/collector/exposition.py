"""Gives the fleet's totals to prometheus-client, as a custom collector."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import Metric as Family
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from kvguard.collector.fleet import AgentState
from kvguard.collector.totals import Labels, sum_series
from kvguard.events.metrics import AGENT_INFO, AGENT_UP, AUDIT_OUTLIER, DROPPED_EVENTS, METRICS, SUM, Metric

# With more agents than this, a scrape has no series that is still zero, and no histogram.
MAX_AGENTS_IN_FULL = 1024
_SAMPLES_AT_ONCE = 10_000
_OPENMETRICS_END = b"# EOF\n"

_Identity = tuple[tuple[str, str], ...]  # an agent's labels


class Scrape(NamedTuple):
    states: Sequence[AgentState]
    outliers: Set[str]
    own: Mapping[Metric, Mapping[Labels, float]]  # the collector's metrics, which have no agent's labels
    is_compact: bool


class _Part(Collector):
    """Has some samples of a metric. prometheus-client holds all that it writes, so it gets few at once."""

    def __init__(self, metric: Metric, samples: Iterable[Sample]) -> None:
        self._family = Family(metric.name.removesuffix("_total"), metric.help, metric.type)
        self._family.samples = list(samples)

    def collect(self) -> list[Family]:
        return [self._family]


def exposition(scrape: Scrape, accept: str = "") -> tuple[str, Iterator[bytes]]:
    """Returns the content type that suits an Accept header, and the answer in it."""
    return choose_encoder(accept)[1], _encoded(scrape, accept)


def _encoded(scrape: Scrape, accept: str) -> Iterator[bytes]:
    identities = [tuple((name, str(value)) for name, value in state.identity) for state in scrape.states]
    for metric in METRICS:
        yield _head_and_end(metric, accept)[0]
        samples = list(_samples(metric, (), scrape.own.get(metric, {})))
        # The dashboards list their workers by the count of dropped events.
        zero_is_news = metric.is_state or metric in (DROPPED_EVENTS, AGENT_UP)
        for state, identity in zip(scrape.states, identities, strict=True):
            if not (values := _values(metric, state, scrape)):
                continue
            if not zero_is_news and (zeros := _zeros(metric, values)):
                if not scrape.is_compact:
                    yield _lines_of_zeros(metric, identity, zeros, accept)
                values = {labels: values[labels] for labels in sorted(values.keys() - zeros)}
            samples += _samples(metric, identity, values)
            if len(samples) >= _SAMPLES_AT_ONCE:
                yield _lines(metric, samples, accept)
                samples.clear()
        yield _lines(metric, samples, accept)
    yield _head_and_end(METRICS[-1], accept)[1]


def _values(metric: Metric, state: AgentState, scrape: Scrape) -> Mapping[Labels, float]:
    if metric is AGENT_UP:
        return {} if state.up is None else {(): state.up}
    if metric is AGENT_INFO:
        about = state.about
        return {(about.version, about.release, about.node): 1} if about.version and state.up else {}
    if metric is AUDIT_OUTLIER:
        return {(): 1} if state.identity.worker in scrape.outliers else {}
    if scrape.is_compact and metric.type == "histogram":
        return {}
    return sum_series(metric, state.running if metric.is_state else state.parts)


def _zeros(metric: Metric, values: Mapping[Labels, float]) -> tuple[Labels, ...]:
    """A histogram's series are zero only if all of them are."""
    if metric.type != "histogram":
        return tuple([labels for labels, value in values.items() if not value])
    used = {labels[:-1] for labels, value in values.items() if value}
    return tuple([labels for labels in values if labels[:-1] not in used])


@lru_cache(maxsize=12 * MAX_AGENTS_IN_FULL)
def _lines_of_zeros(metric: Metric, identity: _Identity, zeros: tuple[Labels, ...], accept: str) -> bytes:
    """Two series in three stay zero. Writing them again for 1,000 agents would take most of ten seconds."""
    return _lines(metric, _samples(metric, identity, dict.fromkeys(zeros, 0)), accept)


def _lines(metric: Metric, samples: Iterable[Sample], accept: str) -> bytes:
    head, end = _head_and_end(metric, accept)
    return choose_encoder(accept)[0](_Part(metric, samples)).removeprefix(head).removesuffix(end)


@lru_cache(maxsize=4 * len(METRICS))
def _head_and_end(metric: Metric, accept: str) -> tuple[bytes, bytes]:
    """Returns the lines that come before a metric's samples, and those that end the whole answer."""
    head, end, _ = choose_encoder(accept)[0](_Part(metric, ())).partition(_OPENMETRICS_END)
    return head, end


def _samples(metric: Metric, identity: _Identity, values: Mapping[Labels, float]) -> Iterator[Sample]:
    name, agent = metric.name, dict(identity)
    if metric.type != "histogram":
        for labels, value in values.items():
            yield Sample(name, dict(zip(metric.labels, labels, strict=True), **agent), value)
        return
    buckets = metric.buckets
    for labels in dict.fromkeys(each[:-1] for each in values):
        own = dict(zip(metric.labels, labels, strict=True), **agent)
        counts = list(accumulate(values.get((*labels, bucket), 0) for bucket in buckets))
        for bucket, count in zip(buckets, counts, strict=True):
            yield Sample(f"{name}_bucket", {**own, "le": bucket}, count)
        yield Sample(f"{name}_count", own, counts[-1])
        yield Sample(f"{name}_sum", own, values.get((*labels, SUM), 0))
