"""`kvguard quarantine` and `kvguard release`, with a real collector and a real kube-apiserver."""

import json
import os
from contextlib import contextmanager
from datetime import timedelta

import pytest

from benchmarks.campaigns.suspects import beat
from kvguard.quarantine.controller import with_traffic
from kvguard.quarantine.pods import Quarantined, now
from tests.collector.test_limits import agent
from tests.deploy.pods import LABEL, Namespace
from tests.deploy.test_kubernetes import accept, chart, of_kind, parse
from tests.servers import collector_at, eventually, free_port, get

PREFILLS, DECODES = [f"prefill-{n}" for n in range(4)], [f"decode-{n}" for n in range(8)]
SENDERS = *PREFILLS, "gone"


@contextmanager
def naming(bad):
    """Gives a collector that names these senders, by their findings on each link."""
    with collector_at() as collector, agent(collector) as socket:
        for receiver in DECODES[:2]:
            hashes = {sender: [os.urandom(8).hex() for _ in range(bad.get(sender, 0))] for sender in SENDERS}
            rows = [("verify", sender, 1000, len(own)) for sender, own in hashes.items()]
            accused = [(sender, each) for sender, own in hashes.items() for each in own]
            socket.send(beat(receiver, rows, accused=accused))
            for sender, own in hashes.items():
                socket.send(beat(sender, sealed=own))

        def named():
            return {
                own["name"]: own["findings"] // 2
                for own in json.loads(get(f"{collector.http}/suspects"))["suspects"]
            }

        eventually(lambda: named() == bad)
        yield "quarantine", "--once", "--collector", collector.http


def test_the_worst_suspect_goes_within_the_cap_after_a_dry_run_and_comes_back(cluster):
    space = Namespace(cluster, "cap", PREFILLS + DECODES)
    everyone = space.in_service()
    with naming({"prefill-1": 30, "prefill-2": 200}) as once:
        said = space.kvguard(*once, "--dry-run").stderr
        assert "'prefill-2' would be taken from the Service model" in said
        assert "'prefill-1' stays in rotation, because 2 of its pool's 4 pods would be out" in said
        assert (space.in_service(), space.events()) == (everyone, [])

        for _ in range(2):  # the second run has no memory of the first
            assert space.kvguard(*once).returncode == 0
            assert set(everyone) - set(space.in_service()) == {"prefill-2"}
        (pod,) = space.listed("pods", "--selector", "kvguard/quarantined")
        assert (
            "400 of 2,000 transfers from prefill-2" in pod["metadata"]["annotations"]["kvguard/quarantined"]
        )

        assert "These are: prefill-2" in space.kvguard("release", "prefill-3").stderr
        assert space.kvguard("release", "prefill-2").stdout == "prefill-2 is back in rotation\n"
        assert (space.in_service(), space.listed("pods", "--selector", "kvguard/quarantined")) == (
            everyone,
            [],
        )
        assert "'prefill-2' stays in rotation, because it was released" in space.kvguard(*once).stderr
        assert set(everyone) - set(space.in_service()) == {"prefill-1"}
    assert {
        ("prefill-1", "KVGuardNotQuarantined"),
        ("prefill-2", "KVGuardQuarantined"),
        ("prefill-2", "KVGuardReleased"),
    } <= set(space.events())


def test_pods_that_are_not_ready_count_as_out_and_the_last_one_always_stays(cluster):
    space = Namespace(cluster, "ready", PREFILLS[:2])
    space.set_ready("prefill-0", False)
    with naming({"prefill-1": 30, "gone": 200}) as once:
        said = space.kvguard(*once, "--max-share", "1").stderr
        assert ("'gone' stays in rotation, because no pod" in said, len(space.in_service())) == (True, 2)
        space.set_ready("prefill-0", True)
        space.kvguard(*once, "--max-share", "0.5")
        assert space.in_service() == ["prefill-0"]
    done = space.kvguard("quarantine", "--once", "--collector", f"127.0.0.1:{free_port()}")
    assert (done.returncode, "/suspects cannot be read" in done.stderr) == (2, True)


def test_a_pod_that_was_put_back_by_hand_or_made_again_stays(cluster):
    space = Namespace(cluster, "again", PREFILLS)
    space.kubectl("annotate", "pod", "prefill-0", "kvguard/released=soon", "kvguard/quarantined=[")
    with naming({"prefill-1": 30}) as once:
        space.kvguard(*once)
        assert "prefill-1" not in space.in_service()
        space.kubectl("label", "pod", "prefill-1", f"{LABEL}=true", "--overwrite")
        space.kvguard(*once)
        assert "because it was released" in space.kvguard(*once).stderr
        space.kubectl("delete", "pod", "prefill-1", "--force")
        space.create(["prefill-1"])
        assert "of an earlier pod with the same name" in space.kvguard(*once).stderr
    assert space.in_service() == PREFILLS


def test_a_label_that_nothing_selects_by_is_refused_and_a_pod_with_no_known_traffic_stays(cluster):
    space = Namespace(cluster, "unselected", PREFILLS, has_service=False)
    with naming({"prefill-1": 30}) as once:
        refused = space.kvguard(*once, "--label", LABEL)
        assert (refused.returncode, "nothing in unselected selects pods" in refused.stderr) == (2, True)
        assert "stays in rotation, because no Service" in space.kvguard(*once).stderr
    assert space.listed("pods", "--selector", "kvguard/quarantined") == []


def test_a_pod_leaves_its_inference_pool_and_dynamo_as_well_as_its_service(cluster):
    own = {"llm-d.ai/guide": "pd", "nvidia.com/dynamo-discovery-enabled": "true", LABEL: "true"}
    (space := Namespace(cluster, "pool", [])).create(PREFILLS, own | {"other": "kept"})
    pool = {
        "apiVersion": "inference.networking.k8s.io/v1",
        "kind": "InferencePool",
        "metadata": {"name": "a"},
    }
    spec = {"selector": {"matchLabels": {"llm-d.ai/guide": "pd"}}}
    space.kubectl("create", "-f", "-", text=json.dumps(pool | {"spec": spec}))

    def labels():
        return space.listed("pods")[1]["metadata"]["labels"]

    before = labels()
    with naming({"prefill-1": 30}) as once:
        assert "taken from the Service model, the InferencePool a, Dynamo" in space.kvguard(*once).stderr
    assert labels() == dict.fromkeys(own, "quarantined") | {"other": "kept", "kvguard/quarantined": "true"}
    space.kvguard("release", "prefill-1")
    assert labels() == before


def test_a_release_that_leaves_out_a_router_is_refused(cluster):
    space = Namespace(cluster, "outside", PREFILLS[:1])
    record = {"time": "2026-12-01T10:00:00Z", "reason": "It was bad.", "routers": {"http://127.0.0.1:1": []}}
    space.kubectl("label", "pod", "prefill-0", "kvguard/quarantined=true")
    space.kubectl("annotate", "pod", "prefill-0", f"kvguard/quarantined={json.dumps(record)}")
    assert "give --router http://127.0.0.1:1" in space.kvguard("release", "prefill-0").stderr
    assert len(space.listed("pods", "--selector", "kvguard/quarantined")) == 1


def test_a_pod_that_the_last_release_took_out_is_released(cluster):
    space = Namespace(cluster, "earlier", PREFILLS[:1])
    record = json.dumps({"value": "true", "time": "2026-12-01T10:00:00Z", "reason": "It was bad."})
    space.kubectl(
        "label", "pod", "prefill-0", f"{LABEL}=quarantined", "kvguard/quarantined=true", "--overwrite"
    )
    space.kubectl("annotate", "pod", "prefill-0", f"kvguard/quarantined={record}")
    assert space.kvguard("release", "prefill-0", "--label", LABEL).returncode == 0
    assert space.in_service() == ["prefill-0"]


def test_requests_are_confirmed_as_stopped_or_reported_as_going_on():
    record, states = Quarantined(reason="", time=now()), []
    for seconds, traffic in ((0, 5), (5, 6), (10, 6), (20, None), (20, 6), (200, 7), (205, 7), (220, 7)):
        record = with_traffic(record, traffic, record.time + timedelta(seconds=seconds))
        states.append(record.requests)
    assert states == [*["unconfirmed"] * 4, "stopped", "going on", "going on", "stopped"]


@pytest.mark.parametrize("values", ["", ",quarantine.dryRun=false,quarantine.maxShare=0.5"])
def test_the_chart_has_no_quarantine_unless_asked_and_then_begins_with_a_dry_run(cluster, values):
    assert of_kind(chart(), "Role") == []
    accept(cluster, resources := chart(f"quarantine.enabled=true{values}"), "strict")
    (container,) = of_kind(resources, "Deployment")[1]["spec"]["template"]["spec"]["containers"]
    own = parse(container["args"])
    assert (own["dry_run"], own["max_share"]) == ((False, 0.5) if values else (True, 0.25))
