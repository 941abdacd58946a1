"""Packs one process's totals. Most agents have the same series, so they share the labels."""

from array import array
from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

from kvguard.events import Heartbeat
from kvguard.events.metrics import FROM_AGENTS, SUM, Metric

Labels = tuple[str, ...]

_CHARACTERS_PER_SERIES = 64  # a series with longer labels counts as several


class SeriesLabels:
    """Holds the labels of all the series of one metric."""

    def __init__(self, metric: Metric, labels: tuple[Labels, ...]) -> None:
        histogram, last = metric.type == "histogram", (*metric.buckets, SUM)
        for each in labels:
            if len(each) != len(metric.labels) + histogram or (histogram and each[-1] not in last):
                raise ValueError(f"a series of {metric.name} has the wrong labels")
        if len(set(labels)) < len(labels):
            raise ValueError(f"a series of {metric.name} is there twice")
        self.labels = labels
        self.size = sum(1 + sum(map(len, each)) // _CHARACTERS_PER_SERIES for each in labels)


PackedSeries = tuple[SeriesLabels, Sequence[float]]
Totals = dict[Metric, PackedSeries]

_shared_labels: WeakValueDictionary[tuple[str, tuple[Labels, ...]], SeriesLabels] = WeakValueDictionary()


def parse_totals(heartbeat: Heartbeat) -> Totals:
    """Returns a heartbeat's totals, without the metrics that only a newer agent knows."""
    own = ((metric, heartbeat.series.get(metric.name)) for metric in FROM_AGENTS)
    return {metric: pack_series(metric, series) for metric, series in own if series}


def count_series(totals: Totals) -> int:
    return sum(shared.size for shared, _ in totals.values())


def sum_series(metric: Metric, parts: Iterable[Totals]) -> dict[Labels, float]:
    tables = [part[metric] for part in parts if metric in part]
    values = dict(zip(tables[0][0].labels, tables[0][1], strict=True)) if tables else {}
    for shared, numbers in tables[1:]:
        for labels, value in zip(shared.labels, numbers, strict=True):
            total = values.get(labels, 0)
            values[labels] = max(total, value) if metric.type == "gauge" else total + value
    return values


def merge_totals(*parts: Totals) -> Totals:
    sums = {metric: sum_series(metric, parts) for metric in FROM_AGENTS}
    return {metric: pack_series(metric, series.items()) for metric, series in sums.items() if series}


def pack_series(metric: Metric, series: Iterable[tuple[Labels, float]]) -> PackedSeries:
    labels, values = zip(*series, strict=True)
    if (shared := _shared_labels.get((metric.name, labels))) is None:
        shared = _shared_labels[metric.name, labels] = SeriesLabels(metric, labels)
    return shared, array("d", values)
