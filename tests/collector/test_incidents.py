"""Tests incidents: filters, pages, storms and the state directory."""

import json
import os
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from kvguard.collector import State, advice, fleet, incidents, views
from tests.collector.messages import ClockedState, finding, page_of

GOLDEN = Path(__file__).parent.parent / "golden"
FLIPS = int(os.environ.get("FLIPS", "60"))


def listed(state, query=""):
    return json.loads(views.incidents(state, query))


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
        ("worker=P", 3),
        ("search=D1", 1),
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
    state = (clocked := ClockedState(keep=150)).state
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
    clocked.now += 15 * 86_400
    state.prune_and_commit()
    assert names(state) == []


def test_a_jump_of_the_clock_deletes_nothing_even_at_the_start(tmp_path, monkeypatch):
    stored(tmp_path, 3)
    right = time.time()
    monkeypatch.setattr(time, "time", lambda: right + days * 86_400)
    clocked = ClockedState(tmp_path)
    for days, seconds in ((15, 1), (0, 600), (15, 7200), (-400, 1), (400, 86_400)):  # noqa: B007
        clocked.now += seconds
        clocked.state.prune_and_commit()
        assert len(names(clocked.state)) == 3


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
    (database := sqlite3.connect(tmp_path / "collector.sqlite")).execute("PRAGMA user_version = 2")
    database.close()
    with pytest.raises(ValueError, match="format version 2"):
        State(tmp_path)


def test_a_full_disk_loses_no_count_and_counts_each_incident_that_it_loses(tmp_path):
    clocked = ClockedState(tmp_path)
    (database := clocked.state.storage.database).execute("PRAGMA max_page_count = 40")
    for number in range(600):
        clocked.state.ingest(finding(str(number)))
        if number % 70 == 0:
            clocked.state.prune_and_commit()
    clocked.beat(3)
    clocked.state.prune_and_commit()
    assert clocked.values() == [3]
    (lost,) = clocked.values("kvguard_collector_refused_messages_total", reason="not_stored")
    assert 0 < lost == 600 - listed(clocked.state)["total"] < 600
    database.execute("PRAGMA max_page_count = 100000")
    clocked.state.ingest(finding("later"))
    assert names(clocked.state, "limit=1") == ["later"]


def stored(folder, count=300):
    clocked = ClockedState(folder)
    for number in range(count):
        clocked.state.ingest(finding(str(number), detail=os.urandom(200).hex()))
    clocked.beat(5, boot="left", closing=True)
    clocked.state.close()
    return folder / "collector.sqlite"


def changed(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


@pytest.mark.parametrize(
    ("statement", "kept", "count"),
    [
        ("UPDATE events SET event = x'0102' WHERE number = 295", 299, 6),
        ("UPDATE events SET event = 7 WHERE number = 295", 299, 6),
        ("DELETE FROM events WHERE number = 295", 299, 6),
        ("UPDATE boots SET series = x'00'", 300, 1),
        ("UPDATE boots SET agent = '['", 300, 1),
    ],
)
def test_a_file_with_a_damaged_row_is_named_and_set_aside_and_the_rest_is_kept(
    tmp_path, caplog, statement, kept, count
):
    changed(path := stored(tmp_path), statement)
    clocked = ClockedState(tmp_path)
    assert "The state file was damaged" in page_of(clocked.state, "each=1")
    assert len(names(clocked.state, "limit=1000")) == kept
    (aside,) = tmp_path.glob("collector.sqlite.damaged-*[0-9]")
    assert (str(path) in caplog.text, str(aside) in caplog.text) == (True, True)
    clocked.beat(1)
    assert clocked.values() == [count]


def test_any_damaged_page_leaves_a_collector_that_works_and_the_file_as_it_was(tmp_path):
    whole, kept = stored(tmp_path / "whole").read_bytes(), []
    for start in range(0, len(whole), 4096):
        (folder := tmp_path / str(start)).mkdir()
        (folder / "collector.sqlite").write_bytes(data := whole[:start] + b"U" * 4096 + whole[start + 4096 :])
        with closing(State(folder)) as state:
            state.ingest(finding("new"))
            kept.append(len(names(state, "limit=1000")) - 1)
            lost = state.storage.removed["damaged"]
        (aside,) = folder.glob("collector.sqlite.damaged-*[0-9]")
        assert (aside.read_bytes(), kept[-1] + lost) == (data, 300)
    assert sum(count < 280 for count in kept) == 1, "only the root page of the events holds more"


@pytest.mark.parametrize("cut", [1, 4096, 50_000])
def test_a_file_that_is_cut_short_gives_up_the_rest(tmp_path, cut):
    os.truncate(path := stored(tmp_path, 600), path.stat().st_size - cut)
    state = State(tmp_path)
    kept = listed(state)["total"]
    assert (kept >= 600 - 10 - cut // 600, kept + state.storage.removed["damaged"]) == (True, 600)


def test_no_flipped_bit_leaves_the_page_broken(tmp_path):
    whole, random = stored(tmp_path / "whole", 20).read_bytes(), Random(0)
    in_schema = [place for place in range(100, 4096) if whole[place]]
    anywhere = [place for place in range(4096, len(whole)) if whole[place]]
    for place in random.sample(in_schema, FLIPS) + random.sample(anywhere, FLIPS):
        (data := bytearray(whole))[place] ^= 1 << random.randrange(8)
        (folder := Path(tempfile.mkdtemp(dir=tmp_path))).joinpath("collector.sqlite").write_bytes(data)
        with closing(State(folder)) as state:
            state.ingest(finding("new"))
            state.prune_and_commit()
            assert ("new" in page_of(state, "each=1"), "Incidents" in page_of(state)) == (True, True), place
            assert len(names(state)) >= (21 if place < 4096 else 12), place


def test_a_storm_does_not_push_the_rare_incidents_out(tmp_path):
    clocked = ClockedState(keep=300)
    clocked.state.ingest(finding("other kind", kind="digest_mismatch"))
    clocked.state.ingest(finding("other sender", sender="q"))
    for number in range(3000):
        clocked.state.ingest(finding(str(number), worker=f"d{number % 7}"))
    clocked.state.prune_and_commit()
    kept = names(clocked.state, "limit=1000")
    assert (len(kept), kept[0], kept[-2:]) == (300, "2999", ["other sender", "other kind"])
    assert clocked.values("kvguard_collector_removed_incidents_total", reason="too_many") == [2702]
    for number in range(3000):  # every link fails
        clocked.state.ingest(finding(str(number), sender=f"p{number}"))
    clocked.state.prune_and_commit()
    assert names(clocked.state, "kind=digest_mismatch") == ["other kind"]


def test_no_storm_pushes_out_an_incident_whose_id_a_client_holds():
    state = State(keep=100)
    for number in range(1000):
        state.ingest(finding(str(number), action="fail" if number < 300 else "recompute"))
    state.prune_and_commit()
    assert [listed(state, f"outcome={each}")["total"] for each in ("failed", "recomputed")] == [300, 100]


@pytest.mark.parametrize("step", [1, -1])
def test_each_incident_says_what_happened_to_its_user(step):
    state, nan = State(), {"kind": "non_finite", "blame": "sender"}
    stale = {"check": "recycle", "kind": "stale_block", "blame": "worker", "action": "continue"}
    cases = [
        ("wrong", finding("observed", action="continue", seal_ids=["a"])),
        ("recomputed", finding("sent", action="recompute", seal_ids=["b"], **nan)),
        ("recomputed", finding("sent", None, "p", check="seal", action="continue", seal_ids=["b"], **nan)),
        ("unknown", finding("lost", None, "p", check="seal", action="continue", seal_ids=["c"], **nan)),
        ("failed", finding("twice", action="recompute", seal_ids=[])),
        ("failed", finding("twice", None, check="logits", action="fail", seal_ids=[])),
        ("none", finding("", None, detail="1 NaN; now zeroed", seal_ids=[], **stale)),
        ("wrong", finding("", None, detail="1 NaN", seal_ids=[], **stale)),
        ("none", finding("", None, check="kept_digest", kind="late_write", action="recompute", seal_ids=[])),
        ("failed", finding("zeroed", action="fail", detail="1 NaN; now zeroed", seal_ids=[])),
        ("recomputed", finding("sent", None, "p", check="logits", action="continue", seal_ids=[], **nan)),
        ("failed", finding("bad", None, "p", check="seal", action="continue", seal_ids=["e"], **nan)),
        ("failed", finding("bad", action="recompute", seal_ids=["d", "e"], **nan)),
        ("failed", finding("bad", None, check="logits", action="fail", seal_ids=[])),
        ("wrong", finding("left", action="recompute", seal_ids=[])),
        ("wrong", finding("left", None, kind="known_bad", action="continue", seal_ids=[])),
        ("wrong", finding("self", None, kind="recompute_mismatch", blame="worker", action="recompute")),
        ("recomputed", finding("again", action="recompute", detail="1 NaN; now zeroed", seal_ids=[])),
    ]
    for _, message in cases[::step]:
        state.ingest(message)
    found = listed(state)["incidents"][::-1]
    assert [each["outcome"] for each in found] == [outcome for outcome, _ in cases]
    assert advice.for_incident(found[6]) != advice.for_incident(found[7])


def test_incidents_are_found_by_time_and_by_any_part_of_an_id_in_any_case():
    state, now = State(), time.time()
    for name, age in (("cmpl-ABC-0", 500), ("b", 100), ("c", 5)):
        state.ingest(finding(name, at=now - age))
    moment = time.strftime("%Y-%m-%d+%H:%M:%S", time.gmtime(now - 50))
    for query, expected in [
        ("since=2m", ["c", "b"]),
        ("since=2+min&until=1+minute+ago", ["b"]),
        ('search={"id": "cmpl-ABC", "object": "text_completion"}', ["cmpl-ABC-0"]),
        ("search=INFO Added request cmpl-ABC-0.", ["cmpl-ABC-0"]),
        ("since=1H&until=60s", ["b", "cmpl-ABC-0"]),
        (f"since={moment}", ["c"]),
        (f"until={moment}+UTC&request_id=abc", ["cmpl-ABC-0"]),
    ]:
        assert names(state, query) == expected, query
    with pytest.raises(ValueError, match="since: give a time ago"):
        listed(state, "since=yesterday")


def test_a_worker_that_is_down_stays_listed_across_a_restart(tmp_path):
    first = ClockedState(tmp_path)
    first.beat(1, worker="was down")
    first.now += fleet.SILENT_SECONDS + 1
    for worker in ("went down meanwhile", "up"):
        first.beat(1, worker=worker)
    first.beat(1, worker="left", closing=True)
    first.state.close()
    (second := ClockedState(tmp_path)).beat(2, worker="up")
    states = {each.identity.worker: each.up for each in second.state.scrape().states}
    assert states == {"was down": False, "went down meanwhile": False, "up": True}
    assert (second.values(), page_of(second.state).count(">not reporting")) == ([2], 2)


def test_a_collector_with_two_names_counts_once_whichever_is_heard_first_after_a_restart(tmp_path):
    for boots in ("ab", "ba"):
        clocked = ClockedState(tmp_path)
        for boot in boots:
            clocked.beat(20, boot=boot, origin="same")
        assert clocked.values() == [20]
        clocked.state.close()


def test_a_damaged_file_that_cannot_be_replaced_leaves_incidents_in_memory(tmp_path, monkeypatch, caplog):
    changed(stored(tmp_path, 3), "UPDATE events SET event = 7")
    state = State(tmp_path)
    monkeypatch.setattr(Path, "rename", lambda *_: open("/dev/full/none"))  # noqa: SIM115
    assert names(state) == []
    state.ingest(finding("later"))
    assert (names(state), "kept only in memory" in caplog.text) == (["later"], True)
