"""Who is named, in simulated fleets and with real agents."""

import json
import os
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

from benchmarks.campaigns.suspects import KINDS, Fleet, beat, with_a_fault, without_a_fault
from kvguard import Identity, Receiver, Seal, Sender
from kvguard.collector import views
from kvguard.collector.confirmations import CONFIRM_SECONDS
from kvguard.collector.peers import Summary
from kvguard.events import decode, publisher
from kvguard.events.recent import RecentCounts
from tests.agents.transfers import pair
from tests.collector.messages import ClockedState, finding
from tests.servers import collector_at, eventually, free_port, get


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("workers", "runs"), [(8, 10), (200, 1)])
def test_a_fault_in_one_transfer_of_twenty_is_named_within_a_minute(workers, runs, kind):
    for seed in range(runs):
        seconds, others = with_a_fault(workers, kind, seed)
        assert (seconds is not None, others) == (True, []), seed


@pytest.mark.parametrize(("workers", "runs"), [(8, 60), (200, 3)])
def test_nobody_is_named_in_a_healthy_or_evenly_noisy_fleet(workers, runs):
    assert [seed for seed in range(runs) if without_a_fault(workers, seed)] == []


def test_a_busy_sender_with_most_of_the_findings_is_no_suspect():
    fleet = Fleet(8, 0, noise=0.05)
    fleet.rates[0] *= 30
    assert fleet.run(60)[-1] == []


@pytest.mark.parametrize(("size", "rate"), [(8, 0.08), (1 / 8, 0.01)], ids=["each byte", "each transfer"])
def test_a_sender_is_not_named_for_the_length_of_its_prompts(size, rate):
    for seed in range(20):
        fleet = Fleet(8, seed, noise=0.01)
        fleet.sizes[0] *= size
        fleet.faults[0] = rate
        assert not any(fleet.run(60)), seed
    fleet.faults[0] = 0.9
    assert fleet.run(60)[-1] == [("sender", "p0")]


def test_a_suspect_that_has_gone_quiet_says_so_and_moves_down():
    fleet = Fleet(8, 2)
    fleet.faults[0] = 0.5
    fleet.run(30)
    fleet.faults[0] = 0
    fleet.run(240)
    fleet.faults[1] = 0.05
    fleet.run(60)
    now, earlier = fleet.collectors[0].suspects()
    assert [(each["name"], each["is_quiet"]) for each in (now, earlier)] == [("p1", False), ("p0", True)]
    assert earlier["findings"] > now["findings"]


def test_a_fault_is_named_among_noise_and_beside_a_worse_one():
    fleet = Fleet(16, 1, noise=0.002)
    fleet.faults[2] = 0.9
    fleet.faults[:, 5] += 0.05
    assert fleet.run(60)[-1] == [("sender", "p2"), ("receiver", "d5")]


def test_an_earlier_culprit_is_forgotten_and_does_not_hide_the_next():
    fleet = Fleet(8, 2)
    fleet.faults[0] = 0.5
    fleet.run(30)
    fleet.faults[0], fleet.faults[1] = 0, 0.05
    assert sorted(fleet.run(60)[-1]) == [("sender", "p0"), ("sender", "p1")]
    fleet.collectors[0].now += 600
    assert fleet.run(60)[-1] == [("sender", "p1")]


def test_a_release_is_named_in_the_place_of_all_its_workers():
    fleet = Fleet(24, 3)
    fleet.faults[[fleet.about[each]["release"] == "new" for each in fleet.senders]] = 0.05
    assert fleet.run(60)[-1] == [("version", "new")]


def test_the_only_receiver_has_a_bad_sender_and_no_bad_link():
    fleet = Fleet(8, 4)
    fleet.rates[:, 1:], fleet.rates[:, 0], fleet.faults[1] = 0, 10, 0.2
    assert fleet.run(30)[-1] == [("sender", "p1")]


def test_a_worker_that_joins_as_the_whole_fleet_begins_to_fail_is_no_suspect():
    fleet = Fleet(10, 6)
    rates, fleet.rates[4] = fleet.rates[4].copy(), 0
    fleet.run(400)
    fleet.rates[4], fleet.faults[:] = rates, 0.04
    during = fleet.run(60)
    fleet.faults[:] = 0
    assert [each for each in (*during, *fleet.run(120)) if each] == []


@pytest.mark.parametrize(("workers", "bad"), [(8, 2), (8, 3), (16, 5)])
def test_several_bad_senders_do_not_hide_each_other(workers, bad):
    fleet = Fleet(workers, 7)
    fleet.about, fleet.rates[:], fleet.faults[:bad] = {name: {} for name in fleet.about}, 5, 0.05
    assert sorted(fleet.run(60)[-1]) == [("sender", f"p{n}") for n in range(bad)]


def test_where_either_end_could_be_at_fault_only_their_link_is_named():
    fleet = Fleet(8, 8)
    fleet.rates[:] = 10 * np.eye(4)
    fleet.rates[1, 0], fleet.faults[0, 0] = 0.1, 0.1
    assert fleet.run(60)[-1] == [("link", "p0 -> d0")]


def test_a_healthy_worker_on_a_suspect_node_is_not_listed():
    fleet = Fleet(24, 9)
    fleet.about = {
        name: {"node": "bad" if name in ("p0", "p1", "p2", "p3") else name} for name in fleet.about
    }
    fleet.rates[:], fleet.rates[3], fleet.faults[:3] = 2, 0.5, 0.05
    fleet.run(60)
    (suspect,) = fleet.collectors[0].suspects()
    assert (suspect["name"], sorted(suspect["workers"])) == ("bad", ["p0", "p1", "p2"])


def test_a_transfer_counts_for_each_of_its_senders_pods_and_a_sealed_nan_for_no_link():
    counts, incident = RecentCounts(), decode(finding("r", "b")).incident
    for each in (None, incident, incident.model_copy(update={"blame": "sender"})):
        counts.count("verify", {"a", "b"}, each, 1)
    assert sorted(counts.take().checks) == [("verify", "a", 3, 0), ("verify", "b", 3, 1)]


def test_a_check_that_only_a_newer_agent_knows_names_nobody():
    (clocked := ClockedState()).state.ingest(beat("a", [("newer", "x", 50, 50)]))
    assert clocked.suspects() == []


def accuse(clocked, hashes, sealed=(), ranks=1):
    """p1's transfers to two receivers fail, with these seals. p0's are intact."""
    for worker, own in (("p0", ()), ("p1", sealed)):
        clocked.state.ingest(beat(worker, sealed=own))
    for number, receiver in enumerate(("d0", "d1")):
        for rank in range(ranks):
            rows = ("verify", "p0", 100, 0), ("verify", "p1", 100, len(hashes[number::2]))
            accused = [("p1", each) for each in hashes[number::2]]
            clocked.state.ingest(beat(receiver, rows, tp_rank=rank, accused=accused))


def test_a_request_that_all_ranks_find_corrupt_counts_once():
    accuse(clocked := ClockedState(), hashes := [os.urandom(8).hex() for _ in range(40)], hashes, ranks=4)
    (suspect,) = clocked.suspects()
    assert suspect["reason"] == (
        "In the last 10 minutes, 40 of 200 transfers from p1 to 2 workers were corrupt, "
        "against 0 of 200 elsewhere."
    )
    assert clocked.values("kvguard_suspect", kind="sender", worker="p1", sender="p1") == [40]


@pytest.mark.parametrize("is_replayed", [False, True])
def test_seals_that_the_sender_did_not_make_or_that_come_again_count_against_nobody(is_replayed):
    real, clocked = os.urandom(8).hex(), ClockedState()
    accuse(clocked, [real if is_replayed else os.urandom(8).hex() for _ in range(80)], [real])
    assert clocked.suspects() == []
    clocked.now += CONFIRM_SECONDS
    answer = json.loads(views.suspects(clocked.state))
    assert answer == {"suspects": [], "unconfirmed": 80 - is_replayed}


def test_a_store_that_gives_back_other_bytes_is_named():
    clocked = ClockedState()
    for worker, bad in (("a", 3), ("b", 4), ("c", 0)):
        clocked.state.ingest(beat(worker, [("store_load", "", 50, 0), ("store_load", "lmcache", bad, bad)]))
        assert bool(clocked.suspects()) == (worker != "a")
    (suspect,) = clocked.suspects()
    assert [suspect[key] for key in ("kind", "name", "workers", "findings")] == [
        "store",
        "lmcache",
        ["b", "a"],
        7,
    ]


class SplitFleet(Fleet):
    """Each worker publishes to one of three collectors, and to a standby."""

    def send(self, worker, message):
        for collector in self.collectors[int(worker[1:]) % 2 if worker[0] == "d" else 2], self.collectors[3]:
            collector.state.ingest(message)

    def step(self):
        super().step()
        for reader in (each.state.suspects for each in self.collectors):
            for number, peer in enumerate(self.collectors):
                answer = views.peer(peer.state, reader.query_for_peers())
                reader.take(str(number), msgspec.json.decode(answer, type=Summary))


@pytest.mark.parametrize("standby", ["hears all", "hears nothing"])
@pytest.mark.parametrize("kind", KINDS)
def test_collectors_that_share_a_fleet_name_what_one_would(kind, standby):
    fleet, alone = SplitFleet(8, 5, collectors=[ClockedState() for _ in range(4)]), Fleet(8, 5)
    if standby == "hears nothing":
        fleet.collectors[3].state.ingest = lambda message: None
    name = fleet.break_one(kind)
    assert (alone.break_one(kind), alone.run(60)[-1]) == (name, [(kind, name)])
    fleet.run(60)
    for collector in fleet.collectors:
        (suspect,) = collector.suspects()
        assert (suspect["name"], suspect["checks"]) == (name, alone.collectors[0].suspects()[0]["checks"])


def transfers(senders_collector, receivers_collector, fault):
    """Two senders serve two receivers. `fault` is given the caches and the seal of each of p1's transfers."""
    source, target = pair(layers=1)
    senders, receivers = (
        [kind(cache.pool, identity=Identity(worker=f"{role}{n}"), collector=events) for n in range(2)]
        for kind, cache, role, events in (
            (Sender, source, "p", senders_collector),
            (Receiver, target, "d", receivers_collector),
        )
    )
    for number in range(80):
        seal = senders[number % 2].seal(str(number), source.blocks, 40)
        target.flip(layer=0, token=0) if number % 2 and fault == "transit" else None
        if number % 2 and fault == "forged":  # with the id and the sender of a real one
            seal = replace(
                seal,
                _digests=tuple(
                    own._replace(by_range=own.by_range[::-1], by_layer=own.by_layer[::-1])
                    for own in seal._digests
                ),
            )
        own = receivers[number // 2 % 2].verify(
            str(number), target.blocks, 40, [Seal.from_bytes(seal.to_bytes())]
        )
        assert (own.status, own.sender and own.sender.worker) == (
            ("corrupt", "p1") if number % 2 else ("ok", None)
        )
        target.flip(layer=0, token=0) if number % 2 and fault == "transit" else None
    return senders, receivers


def suspects(collector):
    return json.loads(get(f"{collector.http}/suspects"))["suspects"]


def test_real_agents_name_a_bad_sender_and_not_one_whose_seals_were_changed(collector):
    _kept = transfers(collector.events, collector.events, "forged")
    eventually(lambda: collector.total("kvguard_checks_total") == 160 and len(collector.incidents()) == 40)
    assert suspects(collector) == []
    transfers(collector.events, collector.events, "transit")
    eventually(lambda: [(each["worker"], each["findings"]) for each in suspects(collector)] == [("p1", 40)])


def test_a_sender_that_seals_nan_is_named_by_its_own_events(collector):
    for worker, is_bad in (("p0", False), ("p1", True)):
        source, _ = pair(layers=1)
        source.put(torch.nan if is_bad else 1, layer=0, token=3)
        sender = Sender(source.pool, identity=Identity(worker=worker))
        for number in range(20):
            sender.seal(str(number), source.blocks, 40)
    eventually(lambda: any("20 of 20 seals of p1" in each["reason"] for each in suspects(collector)))
    assert [(each["kind"], each["worker"]) for each in suspects(collector)] == [("sender", "p1")]


def test_real_collectors_confirm_each_others_seals():
    one, other = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with (
        collector_at("tcp://127.0.0.1:0", "--http", one, "--peers", other) as first,
        collector_at("tcp://127.0.0.1:0", "--http", other, "--peers", f"http://{one}/") as second,
    ):
        _kept = transfers(first.events, second.events, "transit")
        for each in (first, second):
            eventually(
                lambda each=each: [(own["name"], own["findings"]) for own in suspects(each)] == [("p1", 40)]
            )
            assert each.total("kvguard_collector_peer_up") == 1
        for each in list(publisher._publishers.values()):
            each.close()


@pytest.mark.parametrize("receiver_gets_nan_too", [False, True])
def test_a_prompt_that_overflows_on_every_worker_counts_against_no_sender(receiver_gets_nan_too):
    clocked, nan = ClockedState(), {"kind": "non_finite", "blame": "sender"}
    for worker, bad in (("p0", 0), ("p1", 20)):
        clocked.state.ingest(beat(worker, [("seal", "", 20, bad)]))
    for request in map(str, range(20)):
        clocked.state.ingest(finding(request, "p1", check="verify", **nan))
        if receiver_gets_nan_too:
            clocked.state.ingest(finding(request, None, check="logits", **nan | {"blame": "worker"}))
    assert [each["worker"] for each in clocked.suspects()] == ([] if receiver_gets_nan_too else ["p1"])
