"""Packs one process's totals. Most agents have the same series, so they share the labels."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Annotated
from weakref import WeakValueDictionary

import msgspec

from kvguard.events import FindingEvent, Heartbeat, decode
from kvguard.events.messages import MAX_AMOUNT, MAX_SERIES
from kvguard.events.metrics import FROM_AGENTS, SUM, Metric
from kvguard.events.record import MAX_LABEL_LENGTH

Labels = tuple[str, ...]

_CHARACTERS_PER_SERIES = 64  # a series with longer labels counts as several
_OBJECT, _NO_SERIES = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.Raw(b"{}")
# This is `Series` of the messages again, for a parser that is several times as fast.
_Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_LENGTH)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=MAX_AMOUNT)]
_SERIES = msgspec.json.Decoder(
    Annotated[list[tuple[tuple[_Label, ...], _Amount]], msgspec.Meta(max_length=MAX_SERIES)]
)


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


def split_message(data: bytes) -> tuple[Heartbeat | FindingEvent, bytes]:
    """Returns a message, and apart from it a heartbeat's series as JSON, which take far longer to parse."""
    try:
        fields = _OBJECT.decode(data)
    except (msgspec.DecodeError, RecursionError):
        fields = {}
    if "series" not in fields:
        return decode(data), b""
    series, fields["series"] = bytes(fields["series"]), _NO_SERIES
    return decode(msgspec.json.encode(fields)), series


def parse_totals(series: bytes) -> Totals:
    """Returns a heartbeat's totals, without the metrics that only a newer agent knows."""
    try:
        fields = _OBJECT.decode(series)
    except msgspec.DecodeError as error:
        raise ValueError(f"series: {error}") from None
    totals = {}
    for metric in FROM_AGENTS:
        if (text := fields.get(metric.name)) and (packed := _parse_series(metric, text)):
            totals[metric] = packed
    return totals


def _parse_series(metric: Metric, text: msgspec.Raw) -> PackedSeries | None:
    try:
        series = _SERIES.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f"{metric.name}: {error}") from None
    return pack_series(metric, series) if series else None


def count_series(totals: Totals) -> int:
    return sum(shared.size for shared, _ in totals.values())


def sum_series(metric: Metric, parts: Iterable[Totals]) -> dict[Labels, float]:
    values: dict[Labels, float] = {}
    for part in parts:
        if metric not in part:
            continue
        shared, numbers = part[metric]
        if not values:
            values = dict(zip(shared.labels, numbers, strict=True))
            continue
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
