"""One process's totals. Most agents have the same series, so they share the labels and keep only numbers."""

from array import array
from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

from kvguard.events import Heartbeat
from kvguard.events.metrics import BUCKETS, FROM_AGENTS, SUM, Metric

Labels = tuple[str, ...]

_CHARACTERS_OF_A_SERIES = 64  # one with longer labels counts as several


class Shape:
    """The series of one metric."""

    def __init__(self, metric: Metric, labels: tuple[Labels, ...]) -> None:
        histogram = metric.type == "histogram"
        for each in labels:
            if len(each) != len(metric.labels) + histogram or (histogram and each[-1] not in (*BUCKETS, SUM)):
                raise ValueError(f"a series of {metric.name} has the wrong labels")
        if len(set(labels)) < len(labels):
            raise ValueError(f"a series of {metric.name} is there twice")
        self.labels = labels
        self.size = sum(1 + sum(map(len, each)) // _CHARACTERS_OF_A_SERIES for each in labels)


Totals = dict[Metric, tuple[Shape, Sequence[float]]]

_shapes: WeakValueDictionary[tuple[str, tuple[Labels, ...]], Shape] = WeakValueDictionary()


def totals_of(heartbeat: Heartbeat) -> Totals:
    """A newer agent's further metrics are left out."""
    own = ((metric, heartbeat.series.get(metric.name)) for metric in FROM_AGENTS)
    return {metric: table_of(metric, series) for metric, series in own if series}


def size_of(totals: Totals) -> int:
    return sum(shape.size for shape, _ in totals.values())


def summed(metric: Metric, parts: Iterable[Totals]) -> dict[Labels, float]:
    tables = [part[metric] for part in parts if metric in part]
    values = dict(zip(tables[0][0].labels, tables[0][1], strict=True)) if tables else {}
    for shape, numbers in tables[1:]:
        for labels, value in zip(shape.labels, numbers, strict=True):
            total = values.get(labels, 0)
            values[labels] = max(total, value) if metric.type == "gauge" else total + value
    return values


def added(*parts: Totals) -> Totals:
    return {metric: table_of(metric, own.items()) for metric in FROM_AGENTS if (own := summed(metric, parts))}


def table_of(metric: Metric, series: Iterable[tuple[Labels, float]]) -> tuple[Shape, Sequence[float]]:
    labels, values = zip(*series, strict=True)
    if (shape := _shapes.get((metric.name, labels))) is None:
        shape = _shapes[metric.name, labels] = Shape(metric, labels)
    return shape, array("d", values)
