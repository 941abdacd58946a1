"""The fleet's totals in Prometheus's text format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import prometheus_client
from prometheus_client.registry import Collector

from kvguard.collector.fleet import AgentState, Values
from kvguard.events.metrics import AGENT_UP, BUCKETS, METRICS, REFUSED, SUM, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class _Families(Collector):
    families: Iterable[prometheus_client.Metric]

    def collect(self) -> Iterable[prometheus_client.Metric]:
        return self.families


def exposition(states: Iterable[AgentState], refused: Mapping[str, int]) -> bytes:
    families = {
        metric: prometheus_client.Metric(metric.name.removesuffix("_total"), metric.help, metric.type)
        for metric in METRICS
    }
    for state in states:
        identity = {name: str(value) for name, value in state.identity}
        histograms = {}
        for (metric, labels), value in state.values.items():
            named = {**identity, **dict(zip(metric.labels, labels, strict=False))}
            if metric.type == "histogram":
                histograms[metric, labels[:-1]] = named
            else:
                families[metric].add_sample(metric.name, named, value)
        for (metric, labels), named in histograms.items():
            _add_histogram(families[metric], metric, labels, named, state.values)
        if state.up is not None:
            families[AGENT_UP].add_sample(AGENT_UP.name, identity, state.up)
    for reason, count in refused.items():
        families[REFUSED].add_sample(REFUSED.name, {"reason": reason}, count)
    return prometheus_client.generate_latest(_Families(families.values()))


def _add_histogram(
    family: prometheus_client.Metric,
    metric: Metric,
    labels: tuple[str, ...],
    named: dict[str, str],
    values: Values,
) -> None:
    count = 0.0
    for bucket in BUCKETS:
        count += values.get((metric, (*labels, bucket)), 0)
        family.add_sample(f"{metric.name}_bucket", {**named, "le": bucket}, count)
    family.add_sample(f"{metric.name}_count", named, count)
    family.add_sample(f"{metric.name}_sum", named, values.get((metric, (*labels, SUM)), 0))
