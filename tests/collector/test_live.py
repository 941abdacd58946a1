"""Tests with real agents, real sockets, a real collector process and real Prometheus."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import quote

import pytest
import torch
import zmq

from kvguard import Identity, Receiver, Sender, Watch
from kvguard.events import Publisher, decode, publisher, waiting
from tests.agents.transfers import pair, seal
from tests.collector.messages import finding
from tests.compatibility.record import damaged_transfer
from tests.servers import KVGUARD, collector_at, eventually, free_port, get, running, samples


def test_checks_findings_and_incidents_reach_the_collector(collector):
    source, target = pair()
    sender = Sender(source.pool, identity=Identity(role="prefill", worker="p0"))
    receiver = Receiver(target.pool, policy="fail", identity=Identity(role="decode", worker="d0"))
    sealed = sender.seal("a", source.blocks, 40)
    receiver.verify("a", target.blocks, 40, [sealed])
    receiver.verify("b", target.blocks, 40)
    target.put(torch.nan, layer=2, token=20)
    receiver.verify('<b>"\n\ud800', target.blocks, 40, [sealed])

    (incident,) = eventually(collector.incidents)
    assert (incident["request_id"], incident["action"]) == ('<b>"\n\\ud800', "fail")
    assert (incident["sender"]["worker"], incident["agent"]["worker"]) == ("p0", "d0")
    assert (incident["seal_ids"], incident["layer"], incident["bad_blocks"]) == ([sealed.id], "layers.2", [2])
    eventually(lambda: collector.total("kvguard_checks_total") == 4)
    for name, labels, value in [
        ("kvguard_checks_total", {"check": "seal", "status": "ok", "worker": "p0"}, 1),
        ("kvguard_checks_total", {"check": "verify", "status": "corrupt", "role": "decode"}, 1),
        ("kvguard_unverified_total", {"reason": "no_seal"}, 1),
        ("kvguard_findings_total", {"check": "verify", "kind": "non_finite", "blame": "transit"}, 1),
        ("kvguard_link_findings_total", {"sender": "p0", "worker": "d0"}, 1),
        ("kvguard_layer_findings_total", {"layer": "layers.2"}, 1),
        ("kvguard_scanned_bytes_total", {"check": "verify"}, 3 * 81920),
        ("kvguard_check_duration_seconds_bucket", {"check": "verify", "le": "+Inf"}, 3),
        ("kvguard_agent_up", {}, 2),
    ]:
        assert collector.total(name, **labels) == value, name
    assert collector.total("kvguard_last_finding_timestamp_seconds") == pytest.approx(
        incident["time"], abs=1e-3
    )
    assert get(f"{collector.http}/healthz") == "ok\n"
    with pytest.raises(HTTPError, match="404"):
        get(f"{collector.http}/nothing")


def test_no_series_is_born_at_one_but_those_of_links_and_layers(collector):
    def series():
        lines = get(f"{collector.http}/metrics").splitlines()
        return {line.rpartition(" ")[0] for line in lines if line.startswith("kvguard")}

    source, target = pair()
    sender, receiver, watch = Sender(source.pool), Receiver(target.pool, model="a"), Watch(source.pool)
    before = eventually(lambda: any('check="recycle"' in name for name in series()) and series())
    target.flip(layer=0, token=0)
    for seals in ([], [seal(source, collector="")], [seal(source, model="b", collector="")]):
        receiver.verify("r", target.blocks, 40, seals)
    receiver.abandon("r", "peer_lost")
    sender.seal("r", [0], 16)
    watch.recycled([0])
    eventually(lambda: collector.total("kvguard_checks_total") == 6)
    born = {name.partition("{")[0] for name in series() - before}
    assert born == {"kvguard_link_findings_total", "kvguard_layer_findings_total"}


def test_a_late_or_restarted_collector_shows_the_full_counts(monkeypatch, caplog):
    """More findings than any queue holds are made with nobody listening: a call that waited would hang."""
    caplog.set_level("ERROR", "kvguard")
    events, count = f"tcp://127.0.0.1:{free_port()}", 3 * waiting.MAX_WAITING
    callers, send = set(), zmq.Socket.send
    monkeypatch.setattr(
        zmq.Socket, "send", lambda *args: callers.add(threading.current_thread()) or send(*args)
    )
    watch = Watch(pair(layers=1)[0].pool, collector=events)
    for number in range(count):
        watch.recycled([0], f"request-{number}")
    times = []
    for _ in range(2):
        with collector_at(events) as collector:
            eventually(lambda: collector.total("kvguard_findings_total") == count)
            assert collector.total("kvguard_events_dropped_total") == count - waiting.MAX_WAITING
            if not times:
                last = f"request-{count - 1}"
                eventually(
                    lambda last=last: [each["request_id"] for each in collector.incidents()[:1]] == [last]
                )
            times.append(collector.total("kvguard_last_finding_timestamp_seconds"))
    assert 0 < times[0] == times[1]
    assert [thread.name for thread in callers] == ["kvguard-events"]
    publisher.publisher_for(events, Identity()).close()


def test_a_storm_loses_no_kind_and_no_failed_request_and_the_rest_is_counted():
    events = f"tcp://127.0.0.1:{free_port()}"
    own = Publisher(events, Identity(), None)

    def found(name, sender="p", **fields):
        own.record("verify", "corrupt", incident=decode(finding(name, sender, **fields)).incident)

    found("rare", kind="digest_mismatch", action="recompute")
    for number in range(6000):
        found(str(number), f"p{number % 2000}", action="fail" if number < 1500 else "recompute")
    with collector_at(events) as collector:
        eventually(lambda: collector.incidents("request_id=rare"))
        assert "3,477 were dropped" in eventually(lambda: "dropped" in (text := get(collector.http)) and text)

        def total(query):
            return json.loads(get(f"{collector.http}/incidents?limit=1&{query}"))["total"]

        eventually(lambda: total("outcome=failed") == 1500)
        own.close()
        eventually(lambda: total("") + collector.total("kvguard_events_dropped_total") == 6001)


def test_a_storms_suspect_has_all_its_findings_though_most_are_dropped(collector):
    sender, receiver = (Publisher(collector.events, Identity(worker=name), None) for name in "pd")
    (healthy := Publisher(collector.events, Identity(worker="q"), None)).record("seal", "ok")
    incident = decode(finding("r", action="recompute")).incident
    for number in range(6000):
        sender.record("seal", "ok", sealed=(seal := f"{number:016x}"))
        own = incident.model_copy(update={"seal_hash": seal})
        receiver.record("verify", "corrupt", incident=own, senders=["p"])
        receiver.record("verify", "ok", cost=(1, 0, 0), senders=["q"])

    def named():
        answer = json.loads(get(f"{collector.http}/suspects"))
        return [(each["name"], each["findings"]) for each in answer["suspects"]], answer["unconfirmed"]

    eventually(lambda: named() == ([("p", 6000)], 0))
    for each in (sender, receiver, healthy):
        each.close()


@pytest.mark.parametrize(
    ("end", "said"), [("1 / 0", "crashed with <bdi>ZeroDivisionError"), ("exit(3)", ">stopped")]
)
def test_a_process_that_dies_of_an_exception_has_crashed(collector, end, said):
    program = (
        "from kvguard.events import *; import sys; Publisher(sys.argv[1], Identity(), None).record('a', 'ok')"
    )
    subprocess.run([sys.executable, "-c", f"{program}; {end}", collector.events], capture_output=True)
    eventually(lambda: said in get(collector.http))


def test_a_first_finding_waits_for_no_heartbeat(collector):
    own = Publisher(collector.events, Identity(), None)
    own.settings = own.settings.model_copy(update={"heartbeat_seconds": 3600})
    own.record("verify", "ok")
    eventually(lambda: collector.total("kvguard_checks_total"))
    own.record("verify", "corrupt", incident=decode(finding("r")).incident)
    eventually(lambda: collector.total("kvguard_last_finding_timestamp_seconds"))
    own.close()


SHORT_LIVED = """
import multiprocessing, torch, kvguard
watch = kvguard.Watch(kvguard.KVPool.from_tensors({"a": torch.full((1, 4, 4), torch.nan)}, "block token dim"))
watch.recycled([0], "parent")
child = multiprocessing.get_context("fork").Process(target=lambda: watch.recycled([0], "child"))
child.start()
child.join()
watch.recycled_async([0], "last")
"""


def test_a_process_and_its_forked_child_each_flush_their_own_counts_at_exit(collector):
    subprocess.run([sys.executable, "-c", SHORT_LIVED], check=True, timeout=120)
    eventually(lambda: len(collector.incidents()) == 3)
    assert {incident["request_id"] for incident in collector.incidents()} == {"parent", "child", "last"}
    eventually(lambda: not samples(get(f"{collector.http}/metrics"), "kvguard_agent_up"))
    assert collector.total("kvguard_checks_total") == 3


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("COLLECTOR", "9741", "not HOST:PORT"),
        ("COLLECTOR", "tcp://*:1", "to listen on"),
        ("TP_RANK", "x", "integer"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, value, cause):
    monkeypatch.setenv(f"KVGUARD_{name}", value)
    with pytest.raises(ValueError, match=f"KVGUARD_{name} is .*{cause}"):
        Sender(pair()[0].pool)


def test_the_command_names_a_taken_port_and_stops_cleanly(collector):
    taken = collector.http.removeprefix("http://")
    for events, http in [(collector.events, "127.0.0.1:0"), ("tcp://127.0.0.1:0", taken)]:
        second = subprocess.run(
            [*KVGUARD, "collector", "--events", events, "--http", http], capture_output=True
        )
        assert second.returncode == 2
        assert second.stderr.endswith(b": Address already in use\n")
    collector.process.send_signal(signal.SIGTERM)
    assert collector.process.wait(30) == 0


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
def test_prometheus_accepts_the_metrics_and_sees_the_first_finding_as_an_increase(collector, tmp_path):
    watch, port = Watch(pair()[0].pool, identity=Identity(worker='a"\\\n')), free_port()
    scrape = {
        "job_name": "kvguard",
        "static_configs": [{"targets": [collector.http.removeprefix("http://")]}],
    }
    (tmp_path / "config").write_text(
        json.dumps({"global": {"scrape_interval": "200ms"}, "scrape_configs": [scrape]})
    )

    def query(expression):
        try:
            found = json.loads(get(f"http://127.0.0.1:{port}/api/v1/query?query={expression}"))["data"][
                "result"
            ]
        except URLError:
            return None
        return [(each["metric"]["worker"], float(each["value"][1]) > 0) for each in found]

    stale = quote('kvguard_findings_total{kind="stale_block"}')
    flags = ["--config.file=config", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with running(["prometheus", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL):
        assert eventually(lambda: query(stale)) == [('a"\\\n', False)]
        watch.recycled([0])
        eventually(lambda: query(f"increase({stale}[5m])") == [('a"\\\n', True)])
    subprocess.run(
        ["promtool", "check", "metrics"], input=get(f"{collector.http}/metrics").encode(), check=True
    )


def test_incidents_survive_a_restart_by_default_in_files_that_only_their_owner_reads():
    address = f"127.0.0.1:{free_port()}"
    with collector_at("tcp://127.0.0.1:0", "--http", address) as collector:
        damaged_transfer(collector=collector.events)
        before = eventually(collector.incidents)
        files = [each for each in Path(os.environ["XDG_STATE_HOME"]).rglob("*") if each.is_file()]
        assert {each.stat().st_mode & 0o777 for each in files} == {0o600}
        collector.process.terminate()
        collector.process.wait()
    with collector_at("tcp://127.0.0.1:0", "--http", address) as collector:
        assert [each["id"] for each in collector.incidents()] == [each["id"] for each in before]
