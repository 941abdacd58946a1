"""Writes the fleet's totals in Prometheus's text format.

A thousand agents have 300,000 series. prometheus_client makes objects of them all at once, and this streams.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from itertools import accumulate

from kvguard.collector.fleet import AgentState
from kvguard.collector.totals import Labels, sum_series
from kvguard.events.metrics import AGENT_UP, AUDIT_OUTLIER, METRICS, REFUSED, SUM, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def exposition(states: Sequence[AgentState], refused: Mapping[str, int], outliers: Set[str]) -> Iterator[str]:
    identities = [_format_labels(state.identity)[:-1] for state in states]
    for metric in METRICS:
        yield f"# HELP {metric.name} {metric.help}\n# TYPE {metric.name} {metric.type}\n"
        if metric is REFUSED:
            for reason, count in refused.items():
                yield f'{metric.name}{{reason="{reason}"}} {count}\n'
        for state, identity in zip(states, identities, strict=True):
            values = sum_series(metric, state.running if metric.is_state else state.parts)
            if metric is AGENT_UP and state.up is not None:
                values = {(): int(state.up)}
            if metric is AUDIT_OUTLIER and state.identity.worker in outliers:
                values = {(): 1}
            if metric.type == "histogram":
                yield "".join(_histograms(metric, identity, values))
            else:
                head, names = f"{metric.name}{{", metric.labels
                yield "".join(
                    [f"{head}{_metric_labels(names, key)}{identity}}} {n}\n" for key, n in values.items()]
                )


def _histograms(metric: Metric, identity: str, values: Mapping[Labels, float]) -> Iterator[str]:
    buckets = metric.buckets
    for labels in dict.fromkeys(each[:-1] for each in values):
        own = _metric_labels(metric.labels, labels) + identity
        counts = list(accumulate(values.get((*labels, bucket), 0) for bucket in buckets))
        for bucket, count in zip(buckets, counts, strict=True):
            yield f'{metric.name}_bucket{{{own},le="{bucket}"}} {count}\n'
        yield f"{metric.name}_count{{{own}}} {counts[-1]}\n"
        yield f"{metric.name}_sum{{{own}}} {values.get((*labels, SUM), 0)}\n"


@lru_cache(maxsize=4096)
def _metric_labels(names: Labels, labels: Labels) -> str:
    return _format_labels(zip(names, labels, strict=True))


def _format_labels(pairs: Iterable[tuple[str, object]]) -> str:
    return "".join(f'{name}="{str(value).translate(_ESCAPES)}",' for name, value in pairs)
