"""Keeps an agent's cumulative counts."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from kvguard.check_types import CheckType
from kvguard.events import metrics
from kvguard.events.messages import MAX_SERIES, Incident, Series
from kvguard.events.metrics import Metric

# Series per link and per layer come from outside text. Past this many, they share one.
MAX_OPEN_SERIES = 256
OTHER = "(other)"


@dataclass(slots=True)
class _Costs:
    """Holds what one kind of check has added since the series were last read."""

    passed: int = 0
    scanned_bytes: int = 0
    unscanned_bytes: int = 0
    seconds: float = 0
    by_bucket: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))


class Counters:
    def __init__(self) -> None:
        self._values: dict[str, dict[tuple[str, ...], float]] = {m.name: {} for m in metrics.FROM_AGENTS}
        self._costs: dict[str, _Costs] = {}
        self._peers: dict[str, None] = {}  # in the order of their latest audits
        self.add(metrics.DROPPED_EVENTS, (), 0)

    def declare(self, check: CheckType) -> None:
        """Tells the collector that this agent makes the check, so that its series can exist at zero."""
        self.add(metrics.CHECKS, (check, "ok"), 0)

    def count_checks(self, check: str, status: str, reason: str | None, count: int = 1) -> None:
        self.add(metrics.CHECKS, (check, status), count)
        if reason:
            self.add(metrics.UNVERIFIED, (check, reason), count)

    def count_cost(
        self, check: str, scanned_bytes: int, unscanned_bytes: int, seconds: float, passed: int = 0
    ) -> None:
        """`passed` checks are counted as ok with it."""
        if check not in self._costs:
            self._costs[check] = _Costs()
        costs = self._costs[check]
        costs.passed += passed
        costs.scanned_bytes += scanned_bytes
        costs.unscanned_bytes += unscanned_bytes
        costs.seconds += seconds
        costs.by_bucket[bisect_left(metrics.DURATION.bounds, seconds)] += 1

    def count_audit(self, peer: str, status: str, difference: float) -> None:
        """Peers come and go, so the one that was audited longest ago makes room for a new one."""
        self._peers[peer] = self._peers.pop(peer, None)
        self._observe(metrics.AUDIT_DIFFERENCE, (peer, status), difference)
        values = self._values[metrics.AUDIT_DIFFERENCE.name]
        while len(values) > MAX_SERIES:
            del self._peers[oldest := next(iter(self._peers))]
            for labels in [each for each in values if each[0] == oldest]:
                del values[labels]

    def count_finding(self, incident: Incident, time: float, is_repeat: bool) -> None:
        """A finding that lasts is counted once. Its time is kept fresh, and so its alert goes on."""
        labels = (incident.check, incident.kind, incident.blame)
        self.set(metrics.LAST_FINDING, labels, time)
        if is_repeat:
            return
        self.add(metrics.FINDINGS, labels)
        if incident.sender:
            self._add_open(metrics.LINK_FINDINGS, (incident.sender.worker, incident.blame))
        if incident.store:
            self._add_open(metrics.STORE_FINDINGS, (incident.store,))
        if incident.layer:
            self._add_open(metrics.LAYER_FINDINGS, (incident.layer,))

    def add(self, metric: Metric, labels: tuple[str, ...], amount: float = 1) -> None:
        values = self._values[metric.name]
        values[labels] = values.get(labels, 0) + amount

    def set(self, metric: Metric, labels: tuple[str, ...], value: float) -> None:
        self._values[metric.name][labels] = value

    def series(self) -> dict[str, Series]:
        while self._costs:
            check, costs = self._costs.popitem()
            if costs.passed:
                self.add(metrics.CHECKS, (check, "ok"), costs.passed)
            self.add(metrics.SCANNED_BYTES, (check,), costs.scanned_bytes)
            self.add(metrics.UNSCANNED_BYTES, (check,), costs.unscanned_bytes)
            self.add(metrics.DURATION, (check, metrics.SUM), costs.seconds)
            for bucket, count in costs.by_bucket.items():
                self.add(metrics.DURATION, (check, metrics.DURATION.buckets[bucket]), count)
        return {name: list(values.items()) for name, values in self._values.items() if values}

    def _observe(self, histogram: Metric, labels: tuple[str, ...], value: float) -> None:
        self.add(histogram, (*labels, histogram.bucket_of(value)))
        self.add(histogram, (*labels, metrics.SUM), value)

    def _add_open(self, metric: Metric, labels: tuple[str, ...]) -> None:
        values = self._values[metric.name]
        fits = labels in values or len(values) < MAX_OPEN_SERIES
        self.add(metric, labels if fits else (OTHER, *labels[1:]))
