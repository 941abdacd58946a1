"""Tests the collector with no socket, and with a clock that the test sets."""

import json
from pathlib import Path

import pytest
from prometheus_client import parser as text_parser
from prometheus_client.openmetrics import parser as openmetrics_parser

from kvguard.check_types import CheckType
from kvguard.collector import exposition, fleet, views
from kvguard.events import decode
from kvguard.events.counters import Counters
from kvguard.events.metrics import METRICS
from tests.collector.messages import FINDING, MESSAGES, ClockedState, finding, metrics_of

ROOT = Path(__file__).parent.parent.parent


@pytest.fixture
def clocked():
    return ClockedState()


def test_events_of_schema_1_give_the_golden_metrics_and_their_incident(clocked):
    for message in MESSAGES * 2:
        clocked.state.ingest(message)
    assert metrics_of(clocked.state) == (ROOT / "tests/golden/metrics.txt").read_text()
    (incident,) = json.loads(views.incidents(clocked.state))["incidents"]
    assert FINDING["incident"].items() <= incident.items()


def test_lost_repeated_and_reordered_heartbeats_lose_no_count(clocked):
    for count in (1, 7, 7, 3):
        clocked.beat(count)
    assert clocked.values() == [7]


def test_a_restart_adds_to_the_count_even_once_the_old_boot_is_forgotten(clocked):
    clocked.beat(5, closing=True)
    clocked.now = fleet.FORGET_SECONDS + 1
    clocked.beat(2, boot="b")
    assert clocked.values() == [7]
    clocked.state.prune_and_commit()
    assert clocked.values() == [7]
    clocked.now *= 2
    clocked.state.prune_and_commit()
    assert clocked.values() == []


def test_a_silent_agent_is_down_and_one_that_said_goodbye_is_not(clocked):
    clocked.beat(1, worker="killed")
    clocked.beat(1, worker="left", closing=True)
    assert clocked.values("kvguard_agent_up") == [1]
    clocked.now = fleet.SILENT_SECONDS + 1
    assert clocked.values("kvguard_agent_up", worker="killed") == clocked.values("kvguard_agent_up") == [0]
    assert clocked.values() == [1, 1]


def test_labels_stay_text(clocked):
    worker = 'a"} 1\nkvguard_checks_total{worker="b\\'
    clocked.beat(3, worker=worker)
    assert clocked.values(worker=worker) == clocked.values() == [3]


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
def test_a_bad_message_is_refused_counted_and_logged_once(clocked, caplog, monkeypatch, change, reason):
    monkeypatch.setattr(fleet, "MAX_PROCESSES", 1)
    clocked.beat(1)
    for _ in range(2):
        clocked.beat(2, **change)
    assert clocked.values() == [1]
    assert clocked.values("kvguard_collector_refused_messages_total", reason=reason) == [2]
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "data", [b"", b"\x80\x04K\x01.", b"[" * 100_000, b"null"], ids=lambda data: repr(data[:5])
)
def test_what_is_no_message_is_refused(clocked, data):
    clocked.state.ingest(data)
    assert clocked.values("kvguard_collector_refused_messages_total", reason="malformed") == [1]


def test_series_past_the_limits_are_refused_but_a_known_agent_is_still_heard(clocked, monkeypatch):
    def layers(count, length=1):
        return {"kvguard_layer_findings_total": [[[str(n).ljust(length)], 1] for n in range(count)]}

    monkeypatch.setattr(fleet, "MAX_SERIES", 1000)
    clocked.beat(1)
    clocked.beat(1, worker="big", series=layers(999))
    clocked.beat(2, worker="big", series=layers(999, 256))
    clocked.beat(1, worker="new")
    clocked.beat(2, series=layers(5))
    assert clocked.values("kvguard_collector_refused_messages_total", reason="too_many_series") == [2]
    assert len(clocked.values("kvguard_layer_findings_total", worker="w")) == 5


def test_a_collector_that_has_just_started_shows_no_partial_sum(clocked):
    clocked.now = -1
    clocked.beat(1)
    assert clocked.values() == []


def test_findings_are_a_sign_of_life(clocked):
    clocked.state.ingest(MESSAGES[0])
    clocked.now = fleet.SILENT_SECONDS + 1
    clocked.state.ingest(json.dumps(FINDING).encode())
    assert clocked.values("kvguard_agent_up") == [1]


def test_a_larger_fleets_scrape_has_the_same_totals_without_zeros_and_then_histograms(clocked, monkeypatch):
    for message in MESSAGES:
        clocked.state.ingest(message)
    scrapes = [set(metrics_of(clocked.state).splitlines())]
    for limit in ("MAX_AGENTS_WITH_ZEROS", "MAX_AGENTS_WITH_HISTOGRAMS"):
        monkeypatch.setattr(exposition, limit, 0)
        scrapes.append(set(metrics_of(clocked.state).splitlines()))
    full, without_zeros, least = scrapes
    assert least < without_zeros < full
    assert all(line.endswith(" 0.0") for line in full - without_zeros)
    assert all("duration_seconds" in line for line in without_zeros - least)


def test_a_thousand_idle_ranks_have_few_series_and_a_first_finding_is_there(clocked):
    counters = Counters()
    for check in CheckType:
        counters.declare(check)
    for number in range(1000):
        clocked.beat(1, worker=str(number), series=counters.series())
    assert len(metrics_of(clocked.state).splitlines()) < 3000
    counters.count_finding(decode(finding("r")).incident, 5.0, is_repeat=False)
    clocked.beat(2, worker="7", series=counters.series())
    assert clocked.values("kvguard_last_finding_timestamp_seconds") == [5]


@pytest.mark.parametrize("accept", ["", "application/openmetrics-text; version=1.0.0"])
def test_a_scrape_is_valid_in_either_format(clocked, accept):
    for message in MESSAGES:
        clocked.state.ingest(message)
    clocked.beat(1, worker='a"\\\n\t é')
    text = "".join(exposition.exposition(clocked.state.scrape(), accept)[1])
    families = list((openmetrics_parser if accept else text_parser).text_string_to_metric_families(text))
    assert len(families) == len(METRICS)
    assert 'a"\\\n\t é' in {sample.labels["worker"] for sample in families[0].samples}


def test_a_crashed_worker_is_down_until_it_is_replaced(tmp_path):
    def beat(worker, role="decode", boot="a", **more):
        clocked.beat(1, boot, agent={"worker": worker, "role": role}, **more)

    def crashed():
        clocked.state.prune_and_commit()
        return [each.identity.worker for each in clocked.state.states() if each.crash and each.up is False]

    clocked = ClockedState(tmp_path)
    for worker in ("d0", "d1"):
        beat(worker, crash="RuntimeError")
    clocked.now += 5 * fleet.FORGET_SECONDS
    beat("p0", "prefill")
    assert crashed() == ["d0", "d1"]
    clocked.state.close()
    clocked = ClockedState(tmp_path)
    assert crashed() == ["d0", "d1"]
    beat("d1", boot="restarted")
    assert crashed() == ["d0"]
    beat("d2")
    assert (crashed(), clocked.values("kvguard_agent_up", role="decode")) == ([], [1, 1])
