"""Heterogeneous TP with pages of one token, and Mooncake."""

from functools import partial

import pytest

from tests.sglang.servers import Pair, Plan, failed_by_kvguard, new_prompt, together, tokens_of
from tests.sglang.traffic import mixed_requests, texts

RADIX = "--disaggregation-decode-enable-radix-cache"
MOONCAKE = "--disaggregation-transfer-backend mooncake"


@pytest.fixture(scope="module")
def fleet(start_fleet):
    with start_fleet(
        prefill=Plan("prefill"),
        wide_decode=Plan("decode", arguments=f"--tp-size 2 {RADIX}"),
        wide_prefill=Plan("prefill", arguments=f"--tp-size 2 {MOONCAKE}"),
        decode=Plan("decode", arguments=f"{MOONCAKE} --disable-overlap-schedule"),
        stock=Plan(policy=None),
    ) as started:
        started.nixl_1_to_2 = Pair(started.prefill, started.wide_decode)
        started.mooncake_2_to_1 = Pair(started.wide_prefill, started.decode)
        yield started


def right(fleet, prompt):
    return tokens_of(fleet.stock.generate(prompt))


@pytest.mark.parametrize(("name", "ranks"), [("nixl_1_to_2", 2), ("mooncake_2_to_1", 1)])
def test_healthy_transfers_are_ok_on_every_rank(fleet, tally, name, ranks):
    (pair := getattr(fleet, name)).control("fail")
    requests = mixed_requests(24)
    assert texts(pair.generate, requests) == texts(fleet.stock.generate, requests)
    tally.expect(24 * ranks, "checks", check="verify")
    assert tally.count("unverified", check="verify") == tally.count(
        "unverified", check="verify", reason="empty"
    )
    tally.none("findings")


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize(
    ("name", "fault", "blame"),
    [
        ("nixl_1_to_2", "transit:nan:1", "transit"),
        ("nixl_1_to_2", "transit:9:0", "transit"),
        ("mooncake_2_to_1", "source:nan:1", "sender"),
        ("mooncake_2_to_1", "transit:9:0", "transit"),
    ],
)
def test_a_fault_on_one_rank_is_one_decision_for_all(fleet, tally, policy, name, fault, blame):
    (pair := getattr(fleet, name)).control(policy)
    prompt, other = new_prompt(), new_prompt()
    struck, neighbour = together([partial(pair.generate, prompt, fault), partial(pair.generate, other)])
    assert tokens_of(struck) == right(fleet, prompt) if policy == "recompute" else failed_by_kvguard(struck)
    assert tokens_of(neighbour) == right(fleet, other)
    assert tokens_of(pair.generate(prompt)) == right(fleet, prompt)
    assert tally.incident(check="verify")["blame"] == blame


@pytest.mark.parametrize(("name", "side"), [("nixl_1_to_2", "decode"), ("mooncake_2_to_1", "prefill")])
def test_a_cached_page_that_is_bad_on_one_rank_is_a_miss_on_all(fleet, tally, name, side):
    (pair := getattr(fleet, name)).control("recompute")
    pair.generate(stem := new_prompt())
    tally.expect_at_least(2, "checks", check="pool", worker=f"wide_{side}")
    getattr(pair, side).order("cached:nan:1", stem)
    for prompt in (stem + new_prompt(9), stem + new_prompt(9)):
        assert tokens_of(pair.generate(prompt)) == right(fleet, prompt)
    assert tally.incident(check="kept_digest")["agent"]["tp_rank"] == 1
