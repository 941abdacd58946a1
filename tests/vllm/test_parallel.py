"""Tests heterogeneous TP and a pipeline, on real servers."""

import re

import pytest

from tests.tally import Tally
from tests.vllm.servers import Plan, attached, guarded, http, route, story, tokens_of


@pytest.fixture(scope="module")
def fleet(start_fleet):
    transfer = guarded("kv_both", "recompute")
    with start_fleet(one=Plan(transfer), two=Plan(transfer, "--tensor-parallel-size 2")) as fleet:
        fleet.right = tokens_of(fleet.one.complete(story(1), "alone"))
        yield fleet


@pytest.mark.parametrize(("sender", "receiver", "ranks"), [("one", "two", 2), ("two", "one", 1)])
def test_a_healthy_transfer_is_ok_on_every_rank(fleet, tally, sender, receiver, ranks):
    assert (
        tokens_of(route(getattr(fleet, sender), getattr(fleet, receiver), story(1), "healthy")) == fleet.right
    )
    for rank in range(ranks):
        tally.expect(1, "checks", check="verify", status="ok", worker=receiver, tp_rank=str(rank))
    tally.expect(3 - ranks, "checks", check="source_recheck", status="ok", worker=sender)
    tally.none("findings")


def test_both_sizes_have_one_fingerprint_of_the_weights(fleet):
    one, two = (re.findall(r"checkpoint (\w{16})", each.log.read_text()) for each in (fleet.one, fleet.two))
    assert two == 2 * one != []


@pytest.mark.parametrize("fault", ["nan-on-the-way", "finite-on-the-way"])
def test_one_ranks_rejection_is_the_decision_of_both(fleet, tally, fault):
    assert tokens_of(route(fleet.one, fleet.two, story(1), fault)) == fleet.right
    tally.expect(1, "checks", check="verify", status="ok", tp_rank="0")
    found = tally.incident(check="verify")
    assert (found["blame"], found["agent"]["tp_rank"], found["head"]) == ("transit", 1, 6)


def test_the_sending_rank_that_had_the_nan_is_named(fleet, tally):
    assert tokens_of(route(fleet.two, fleet.one, story(1), "nan-at-source", "salt")) == fleet.right
    found = tally.incident(check="verify")
    assert (found["blame"], found["sender"]["tp_rank"], found["head"]) == ("sender", 1, 6)
    assert tokens_of(fleet.two.complete(story(1), "again", salt="salt")) == fleet.right


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("scheduling", ["--async-scheduling", "--no-async-scheduling"])
def test_seals_that_end_after_their_step_all_reach_the_receiver(start_fleet, ranks, scheduling):
    arguments, late = f"--tensor-parallel-size {ranks} {scheduling}", (("LATE_RESULTS", "1"),)
    plans = Plan(guarded("kv_producer"), arguments, variables=late), Plan(guarded("kv_consumer"))
    with start_fleet(prefill=plans[0], decode=plans[1]) as fleet:
        tally = Tally(fleet.collector)
        for number in range(6):
            right = tokens_of(fleet.decode.complete(story(number), "alone"))
            assert tokens_of(route(fleet.prefill, fleet.decode, story(number), "healthy")) == right
        tally.expect(6, "checks", check="verify", status="ok")
        route(fleet.prefill, fleet.decode, story(7), "nan-at-source")
        assert tally.incident(check="verify")["blame"] == "sender"
        tally.none("findings", check="kept_digest", worker="prefill")


@pytest.mark.long
def test_a_pooling_model_in_a_pipeline_with_no_connector_gives_the_same_embeddings(start_fleet, version):
    # In eager mode, the older CPU runner skips the warm-up that allocates a pipeline's buffers.
    plan = Plan(None, "--runner pooling --pipeline-parallel-size 2", compiled=version < "0.35")
    with start_fleet(guarded=plan._replace(variables=attached()), unguarded=plan) as fleet:
        theirs, ours = (
            http.post(f"{server.url}/v1/embeddings", json={"input": story(1)}).raise_for_status()
            for server in (fleet.unguarded, fleet.guarded)
        )
        assert ours.json()["data"] == theirs.json()["data"]
        assert "connector: none" in fleet.guarded.log.read_text()
