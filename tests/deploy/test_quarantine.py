"""`kvguard quarantine` and `kvguard release`, with a real collector and a real kube-apiserver."""

import json
import os
from contextlib import contextmanager

import pytest

from benchmarks.campaigns.suspects import bad_transfer, beat
from tests.collector.test_limits import agent
from tests.deploy.pods import LABEL, Namespace
from tests.deploy.test_kubernetes import accept, chart, of_kind, parse
from tests.servers import collector_at, eventually, free_port, get

PREFILLS, DECODES = [f"prefill-{n}" for n in range(4)], [f"decode-{n}" for n in range(8)]


@contextmanager
def naming(bad):
    """Gives a collector that names these senders, by their findings on each link."""
    with collector_at() as collector, agent(collector) as socket:
        for receiver in DECODES[:2]:
            socket.send(
                beat(receiver, [("verify", each, 1000, bad.get(each, 0)) for each in (*PREFILLS, "gone")])
            )
            for sender in (*PREFILLS, "gone"):
                socket.send(
                    beat(sender, sealed=(hashes := [os.urandom(8).hex() for _ in range(bad.get(sender, 0))]))
                )
                for each in hashes:
                    socket.send(bad_transfer(sender, receiver, each))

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
        assert "'prefill-2' would be taken out of rotation" in said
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


@pytest.mark.parametrize("values", ["", ",quarantine.dryRun=false,quarantine.maxShare=0.5"])
def test_the_chart_has_no_quarantine_unless_asked_and_then_begins_with_a_dry_run(cluster, values):
    assert of_kind(chart(), "Role") == []
    accept(cluster, resources := chart(f"quarantine.enabled=true{values}"), "strict")
    (container,) = of_kind(resources, "Deployment")[1]["spec"]["template"]["spec"]["containers"]
    own = parse(container["args"])
    assert (own["dry_run"], own["max_share"]) == ((False, 0.5) if values else (True, 0.25))
