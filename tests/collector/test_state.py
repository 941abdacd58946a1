"""The collector with no socket and a clock of our own."""

import json
from pathlib import Path

import pytest

from kvguard.collector import fleet
from kvguard.events.metrics import METRICS
from tests.collector.messages import FINDING, MESSAGES, Bench

ROOT = Path(__file__).parent.parent.parent


@pytest.fixture
def bench():
    return Bench()


def test_events_of_schema_1_give_the_golden_metrics_and_their_incident(bench):
    for message in MESSAGES * 2:
        bench.state.take(message)
    assert "".join(bench.state.metrics()) == (ROOT / "tests/golden/metrics.txt").read_text()
    (incident,) = json.loads("".join(bench.state.incidents()))["incidents"]
    assert FINDING["incident"].items() <= incident.items()


def test_lost_repeated_and_reordered_heartbeats_lose_no_count(bench):
    for count in (1, 7, 7, 3):
        bench.beat(count)
    assert bench.values() == [7]


def test_a_restart_adds_to_the_count_even_once_the_old_boot_is_forgotten(bench):
    bench.beat(5, closing=True)
    bench.now = fleet.FORGET_SECONDS + 1
    bench.beat(2, boot="b")
    assert bench.values() == [7]
    bench.state.tidy()
    assert bench.values() == [7]
    bench.now *= 2
    bench.state.tidy()
    assert bench.values() == []


def test_a_silent_agent_is_down_and_one_that_said_goodbye_is_not(bench):
    bench.beat(1, worker="killed")
    bench.beat(1, worker="left", closing=True)
    assert bench.values("kvguard_agent_up") == [1]
    bench.now = fleet.SILENT_SECONDS + 1
    assert bench.values("kvguard_agent_up", worker="killed") == bench.values("kvguard_agent_up") == [0]
    assert bench.values() == [1, 1]


def test_labels_stay_text(bench):
    worker = 'a"} 1\nkvguard_checks_total{worker="b\\'
    bench.beat(3, worker=worker)
    assert bench.values(worker=worker) == bench.values() == [3]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 2, "series": "another shape"}, "newer_schema"),
        ({"type": "gossip"}, "malformed"),
        ({"agent": {"worker": "w" * 257}}, "malformed"),
        ({"series": {"kvguard_checks_total": [[["verify"], 1]]}}, "malformed"),
        ({"series": {"kvguard_checks_total": [[["verify", "ok"], -1]]}}, "malformed"),
        ({"series": {"kvguard_checks_total": [[["verify", "ok"], float("nan")]]}}, "malformed"),
        ({"series": {"kvguard_check_duration_seconds": [[["verify", "soon"], 1]]}}, "malformed"),
        ({"boot": "one too many"}, "too_many_agents"),
    ],
)
def test_a_bad_message_is_refused_counted_and_logged_once(bench, caplog, monkeypatch, change, reason):
    monkeypatch.setattr(fleet, "MAX_BOOTS", 1)
    bench.beat(1)
    for _ in range(2):
        bench.beat(2, **change)
    assert bench.values() == [1]
    assert bench.values("kvguard_collector_refused_messages_total", reason=reason) == [2]
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "data", [b"", b"\x80\x04K\x01.", b"[" * 100_000, b"null"], ids=lambda data: repr(data[:5])
)
def test_what_is_no_message_is_refused(bench, data):
    bench.state.take(data)
    assert bench.values("kvguard_collector_refused_messages_total", reason="malformed") == [1]


def test_series_past_the_limits_are_refused_but_a_known_agent_is_still_heard(bench, monkeypatch):
    def layers(count, length=1):
        return {"kvguard_layer_findings_total": [[[str(n).ljust(length)], 1] for n in range(count)]}

    monkeypatch.setattr(fleet, "MAX_SERIES", 1000)
    bench.beat(1)
    bench.beat(1, worker="big", series=layers(999))
    bench.beat(2, worker="big", series=layers(999, 256))
    bench.beat(1, worker="new")
    bench.beat(2, series=layers(5))
    assert bench.values("kvguard_collector_refused_messages_total", reason="too_many_series") == [2]
    assert len(bench.values("kvguard_layer_findings_total", worker="w")) == 5


def test_a_collector_that_has_just_started_shows_no_partial_sum(bench):
    bench.now = -1
    bench.beat(1)
    assert bench.values() == []


def test_findings_are_a_sign_of_life(bench):
    bench.state.take(MESSAGES[0])
    bench.now = fleet.SILENT_SECONDS + 1
    bench.state.take(json.dumps(FINDING).encode())
    assert bench.values("kvguard_agent_up") == [1]


def test_the_docs_list_every_metric_with_its_labels():
    rows = (ROOT / "docs/metrics.md").read_text().splitlines()
    for metric in METRICS:
        (row,) = (row for row in rows if row.startswith(f"| `{metric.name}`"))
        assert all(f"`{label}`" in row for label in metric.labels), row
