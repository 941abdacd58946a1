"""Tests incidents: filters, pages, storms and the state directory."""

import json
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from kvguard.collector import State, fleet, incidents
from tests.collector.messages import ClockedState, finding

GOLDEN = Path(__file__).parent.parent / "golden"


def listed(state, query=""):
    return json.loads("".join(state.incidents(query)))


def names(state, query=""):
    return [each["request_id"] for each in listed(state, query)["incidents"]]


def test_filters_combine_and_stay_text():
    state = State()
    for message in (
        finding("cmpl-a-0", sender="p0", worker="d0"),
        finding("cmpl-b-0", sender="p1", worker="d0", blame="sender"),
        finding("100%' OR 1 --", sender="p1", worker="d1", model="other"),
    ):
        state.ingest(message)
    for query, count in [
        ("", 3),
        ("worker=p1", 2),
        ("worker=d0&blame=+Sender", 1),
        ("model=other", 1),
        ("request_id=cmpl-", 2),
        ("request_id=%25", 1),
        ("request_id=' OR 1 --&worker=&blame=", 1),
        ("worker=p", 0),
    ]:
        assert listed(state, query)["total"] == len(names(state, query)) == count, query
    for query, cause in [("wroker=a", "the filters are"), ("limit=0", "limit"), ("model=a&model=b", "twice")]:
        with pytest.raises(ValueError, match=cause):
            listed(state, query)


def test_pages_miss_and_repeat_nothing_while_more_arrive_late_and_twice():
    state, now = State(), time.time()
    messages = [finding(f"r{number}", at=now - 50 + number // 2) for number in range(10)]
    for message in [*messages[4:], *messages]:
        state.ingest(message)
    seen, query = [], "?limit=3"
    while query:
        page = listed(state, query[1:])
        seen, query = seen + [each["request_id"] for each in page["incidents"]], page["next"]
        state.ingest(finding("new"))
    assert seen == [f"r{number}" for number in reversed(range(10))]


@pytest.mark.parametrize("step", [1, -1])
def test_the_blame_moves_in_whichever_order_the_two_sides_report(step):
    state = State()
    for message in [
        finding("a", seal_ids=["s"]),
        finding("b", kind="source_changed", blame="sender", seal_ids=["s"]),
    ][::step]:
        state.ingest(message)
    state.ingest(finding("c", seal_ids=["other"]))
    assert (sorted(names(state, "blame=sender")), names(state, "blame=transit")) == (["a", "b"], ["c"])


def test_the_oldest_go_by_count_by_size_and_by_age(monkeypatch):
    state = State(keep=150)
    for number in range(400):
        # A clock that is far off hides nothing.
        state.ingest(finding(str(number), at=0 if number % 2 else None))
    state.prune_and_commit()
    assert (listed(state)["total"], names(state, "limit=2")) == (150, ["399", "398"])
    monkeypatch.setattr(incidents, "_MIN_BYTES", 0)
    monkeypatch.setattr(incidents, "_BYTES_PER_INCIDENT", 1)
    state.prune_and_commit()
    assert (listed(state)["total"] < 150, names(state, "limit=1")) == (True, ["399"])
    later = time.time() + 15 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    state.prune_and_commit()
    assert names(state) == []


def test_a_restarted_collector_keeps_the_counts_of_processes_that_had_ended(tmp_path):
    first = ClockedState(tmp_path)
    first.beat(5, boot="left", closing=True)
    first.now += fleet.FORGET_SECONDS / 2
    first.beat(30, boot="killed")
    first.now += fleet.FORGET_SECONDS / 2 + 1
    first.beat(100, boot="running")
    first.state.close()
    second = ClockedState(tmp_path)
    assert second.values() == [], "35 would be a drop"
    second.beat(200, boot="running")
    assert second.values() == [235]
    second.beat(40, boot="killed")  # it was only cut off
    assert second.values() == [245]


def test_a_state_directory_of_version_1_opens_whole(tmp_path, monkeypatch):
    shutil.copy(GOLDEN / "collector-v1.sqlite", tmp_path / "collector.sqlite")
    clocked = ClockedState(tmp_path)
    (incident,) = listed(clocked.state)["incidents"]
    assert (incident["request_id"], incident["places"][0]["layer"]) == ("req-1", "layers.1")
    clocked.beat(1)
    assert clocked.values() == [6]


def test_a_state_directory_that_cannot_be_used_is_left_as_it_is(tmp_path):
    state = State(tmp_path)
    with pytest.raises(OSError, match="another collector is using it"):
        State(tmp_path)
    state.close()
    (database := sqlite3.connect(path := tmp_path / "collector.sqlite")).execute("PRAGMA user_version = 2")
    database.close()
    with pytest.raises(ValueError, match="format version 2"):
        State(tmp_path)
    path.write_text(text := "some notes of mine\n" * 100)
    with pytest.raises(OSError, match="not a database"):
        State(tmp_path)
    assert path.read_text() == text


def test_a_full_disk_loses_incidents_and_no_count(tmp_path):
    clocked = ClockedState(tmp_path)
    clocked.state._database.execute("PRAGMA max_page_count = 1")
    for number in range(200):
        clocked.state.ingest(finding(str(number)))
    clocked.beat(3)
    clocked.state.prune_and_commit()
    assert clocked.values() == [3]
    assert clocked.values("kvguard_collector_refused_messages_total", reason="not_stored") > [0]
