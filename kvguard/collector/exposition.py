"""Gives the fleet's totals to prometheus-client, as a custom collector."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import accumulate, chain, islice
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


class Scrape(NamedTuple):
    states: Sequence[AgentState]
    outliers: Set[str]
    own: Mapping[Metric, Mapping[Labels, float]]  # the collector's metrics, which have no agent's labels
    is_compact: bool


class _Part(Collector):
    """Has some samples of one metric. prometheus-client holds all that it writes, so it gets few at once."""

    def __init__(self, metric: Metric, samples: list[Sample]) -> None:
        self._family = Family(metric.name.removesuffix("_total"), metric.help, metric.type)
        self._family.samples = samples

    def collect(self) -> list[Family]:
        return [self._family]


def exposition(scrape: Scrape, accept: str = "") -> tuple[str, Iterator[bytes]]:
    """Returns the content type that suits an Accept header, and the answer in it."""
    encode, content_type = choose_encoder(accept)
    return content_type, _encoded(scrape, encode)


def _encoded(scrape: Scrape, encode: Callable[[Collector], bytes]) -> Iterator[bytes]:
    identities = [{name: str(value) for name, value in state.identity} for state in scrape.states]
    for metric in METRICS:
        if metric in scrape.own:
            samples = _samples(metric, {}, scrape.own[metric])
        else:
            pairs = zip(scrape.states, identities, strict=True)
            samples = chain.from_iterable(_agents_samples(metric, *each, scrape) for each in pairs)
        yield (head := (whole := encode(_Part(metric, []))).removesuffix(_OPENMETRICS_END))
        while part := list(islice(samples, _SAMPLES_AT_ONCE)):
            yield encode(_Part(metric, part)).removeprefix(head).removesuffix(_OPENMETRICS_END)
    yield whole.removeprefix(head)


def _agents_samples(
    metric: Metric, state: AgentState, identity: dict[str, str], scrape: Scrape
) -> Iterable[Sample]:
    values: Mapping[Labels, float]
    if metric is AGENT_UP:
        values = {} if state.up is None else {(): state.up}
    elif metric is AGENT_INFO:
        about = state.about
        values = {(about.version, about.release, about.node): 1} if about.version and state.up else {}
    elif metric is AUDIT_OUTLIER:
        values = {(): 1} if state.identity.worker in scrape.outliers else {}
    elif scrape.is_compact and metric.type == "histogram":
        values = {}
    else:
        values = sum_series(metric, state.running if metric.is_state else state.parts)
        # The dashboards list their workers by the count of dropped events.
        if scrape.is_compact and not metric.is_state and metric is not DROPPED_EVENTS:
            values = {labels: value for labels, value in values.items() if value}
    return _samples(metric, identity, values) if values else ()


def _samples(metric: Metric, identity: dict[str, str], values: Mapping[Labels, float]) -> Iterator[Sample]:
    name, buckets = metric.name, metric.buckets
    if metric.type != "histogram":
        for labels, value in values.items():
            yield Sample(name, dict(zip(metric.labels, labels, strict=True), **identity), value)
        return
    for labels in dict.fromkeys(each[:-1] for each in values):
        own = dict(zip(metric.labels, labels, strict=True), **identity)
        counts = list(accumulate(values.get((*labels, bucket), 0) for bucket in buckets))
        for bucket, count in zip(buckets, counts, strict=True):
            yield Sample(f"{name}_bucket", {**own, "le": bucket}, count)
        yield Sample(f"{name}_count", own, counts[-1])
        yield Sample(f"{name}_sum", own, values.get((*labels, SUM), 0))
