"""Tests a real collector under floods, storms, wrong keys and `kill -9`."""

import json
import os
import sys
from contextlib import closing, contextmanager
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import zmq

from kvguard import Identity, Watch
from kvguard.agents import reporter
from kvguard.collector.service import MESSAGES_PER_SECOND
from kvguard.events import publisher
from kvguard.events.keys import read_keys, write_keys
from kvguard.events.sockets import connect
from tests.agents.transfers import pair
from tests.collector.messages import finding, heartbeat
from tests.servers import collector_at, eventually, free_port, get, turning_away


@contextmanager
def agent(collector):
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.linger = 0
        connect(socket, collector.events)
        yield socket


def refused(collector, reason):
    return collector.total("kvguard_collector_refused_messages_total", reason=reason)


def test_one_agent_past_the_limits_does_not_affect_another(collector):
    with agent(collector) as noisy, agent(collector) as quiet:
        noisy.send(b" " * (2 << 20))
        for number in range(1, 50 * MESSAGES_PER_SECOND):
            noisy.send(heartbeat(number, worker="noisy"))
            if number % MESSAGES_PER_SECOND == 0:
                quiet.send(finding(f"quiet-{number}"))
        quiet.send(heartbeat(7, worker="quiet"))
        eventually(lambda: collector.total("kvguard_checks_total", worker="quiet") == 7)
        eventually(lambda: refused(collector, "too_fast"))
    assert (len(collector.incidents()), refused(collector, "too_large")) == (49, 1)


def test_a_storm_is_counted_exactly_and_its_newest_is_listed_but_the_log_is_short(collector, caplog):
    watch, count = Watch(pair(layers=1)[0].pool), 5000
    for number in range(count):
        watch.recycled([0], f"storm-{number}")
    eventually(lambda: collector.total("kvguard_findings_total") == count)
    eventually(lambda: collector.incidents("limit=1")[0]["request_id"] == f"storm-{count - 1}")
    assert reporter.LINES_AT_ONCE <= len(caplog.records) < count / 10
    assert refused(collector, "too_fast") == 0


def test_incidents_and_counts_survive_kill_9(tmp_path):
    events = f"tcp://127.0.0.1:{free_port()}"
    watch = Watch(pair(layers=1)[0].pool, collector=events)
    watch.recycled([0], "before")
    with collector_at(events, "--state-dir", tmp_path / "new") as first:
        before = eventually(first.incidents)
        eventually(lambda: b"before" in (tmp_path / "new/collector.sqlite-wal").read_bytes())
        first.incidents()  # which waits for that commit
    watch.recycled([0], "meanwhile")
    with collector_at(events, "--state-dir", tmp_path / "new") as second:
        eventually(lambda: second.total("kvguard_findings_total") == 2)
        assert second.incidents("request_id=before") == before
    publisher.publisher_for(events, Identity()).close()


def test_with_keys_only_agents_that_have_them_are_heard(command, tmp_path, monkeypatch):
    assert command("keys", tmp_path)[0] == 0
    assert command("keys", tmp_path)[0] == 2, "keys are never replaced"
    assert (tmp_path / "agent.key").stat().st_mode & 0o777 == 0o600
    own, other = read_keys(tmp_path / "agent.key", "agent"), read_keys(write_keys(tmp_path / "b")[1], "agent")
    with collector_at("tcp://127.0.0.1:0", "--key-file", tmp_path / "collector.key") as collector:
        for keys in (None, other, other.model_copy(update={"collector": own.collector})):
            before = refused(collector, "bad_handshake")
            with closing(publisher.Publisher(collector.events, Identity(), keys)) as stranger:
                stranger.record("verify", "ok")
                eventually(lambda before=before: refused(collector, "bad_handshake") > before)
        monkeypatch.setenv("KVGUARD_KEY_FILE", os.fspath(tmp_path / "agent.key"))
        Watch(pair()[0].pool, collector=collector.events).recycled([0])
        eventually(lambda: collector.total("kvguard_findings_total"))
        assert collector.total("kvguard_checks_total") == 1
        publisher.publisher_for(collector.events, Identity()).close()


def test_an_agent_that_was_turned_away_is_heard_once_the_keys_agree():
    with turning_away() as events:
        Watch(pair(layers=1)[0].pool, collector=events).recycled([0], "kept")
    with collector_at(events) as collector:
        assert [each["request_id"] for each in eventually(collector.incidents)] == ["kept"]
        publisher.publisher_for(events, Identity()).close()


def test_a_key_file_may_pass_through_an_editor_and_a_wrong_one_is_named(tmp_path):
    collector_key, agent_key = write_keys(tmp_path)
    keys = read_keys(agent_key, "agent")
    agent_key.write_text("\ufeff" + json.dumps(dict(keys), indent=1) + "\n\n", newline="\r\n")
    assert read_keys(agent_key, "agent") == keys
    for path, cause in [
        (collector_key, "give agent.key"),
        (tmp_path / "none", "No such file"),
        (__file__, "not from"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read_keys(path, "agent")


def test_a_publisher_that_is_not_shared_lasts_until_it_is_closed(collector):
    with closing(publisher.Publisher(collector.events, Identity(), None)) as own:
        own.record("verify", "ok")
        own._used -= 3600
        own._close_if_unused()
        assert not own._closing.is_set()
        eventually(lambda: collector.total("kvguard_checks_total"))


def test_a_collector_that_is_listed_under_two_names_counts_everything_once(collector):
    both = f"{collector.events},{collector.events.replace('127.0.0.1', 'localhost')}"
    watch = Watch(pair(layers=1)[0].pool, collector=both)
    for number in range(3):
        watch.recycled([0], str(number))
    for each in watch._reporter.publishers:
        each.close()
    with agent(collector) as last:
        last.send(heartbeat(1, worker="last"))
        eventually(lambda: collector.total("kvguard_checks_total", worker="last"))
    eventually(lambda: collector.total("kvguard_agent_up") == 1 and len(collector.incidents()) >= 3)
    assert (collector.total("kvguard_findings_total"), len(collector.incidents())) == (3, 3)


@pytest.mark.parametrize("cause", ["a wrong port", "a missing key"])
def test_an_agent_logs_once_that_it_cannot_reach_its_collector(tmp_path, caplog, monkeypatch, cause):
    monkeypatch.setattr(publisher, "UNREACHABLE_SECONDS", 0.2)
    attempts, note = [], publisher.Publisher._note_reach
    monkeypatch.setattr(publisher.Publisher, "_note_reach", lambda *own: attempts.append(own) or note(*own))
    with collector_at("tcp://127.0.0.1:0", "--key-file", write_keys(tmp_path)[0]) as collector:
        events = collector.events if cause == "a missing key" else f"tcp://127.0.0.1:{free_port()}"
        with closing(publisher.Publisher(events, Identity(), None)) as own:
            own.record("verify", "ok")
            eventually(lambda: caplog.records)
            logged_after = len(attempts)
            eventually(lambda: len(attempts) > logged_after + 1)
    (line,) = (each for each in caplog.messages if events in each)
    assert f"the collector at {events} cannot be reached" in line


@pytest.mark.parametrize("flush_seconds", [0.5, 0.003])
def test_at_exit_every_finding_is_listed_or_counted_as_dropped(collector, monkeypatch, caplog, flush_seconds):
    caplog.set_level("ERROR", "kvguard")
    is_ready = publisher._is_ready
    watch = Watch(pair(layers=1)[0].pool)
    for number in range(2000):
        watch.recycled([0], str(number))
    (own,) = watch._reporter.publishers
    eventually(collector.incidents)
    early = 0.5 - flush_seconds  # by which the findings' time is cut
    monkeypatch.setattr(publisher, "_is_ready", lambda s, end: is_ready(s, end - early * bool(own._findings)))
    own.close()

    def told():
        listed = json.loads(get(f"{collector.http}/incidents?limit=1"))["total"]
        return listed + collector.total("kvguard_events_dropped_total")

    eventually(lambda: told() == 2000)
    assert collector.total("kvguard_findings_total") == 2000


def test_an_agent_with_slow_heartbeats_sends_its_totals_as_soon_as_it_has_connected_again():
    events = f"tcp://127.0.0.1:{free_port()}"
    with closing(publisher.Publisher(events, Identity(), None)) as own:
        own.settings = own.settings.model_copy(update={"heartbeat_seconds": 3600})
        for count in (1, 2):
            own.record("verify", "ok")
            with collector_at(events) as collector:
                eventually(lambda count=count: collector.total("kvguard_checks_total") == count)


def test_a_workers_version_release_and_node_show(collector, monkeypatch):
    monkeypatch.setenv("KVGUARD_NODE", "gpu-7")
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__="1.0.1"))
    _kept = Watch(pair(layers=1)[0].pool)
    about = {"version": version("kvguard"), "release": "sglang 1.0.1", "node": "gpu-7"}
    eventually(lambda: collector.total("kvguard_agent_info", **about))
    assert f"sglang 1.0.1, kvguard {about['version']}" in get(collector.http)
