"""A hybrid's radix cache with a GPU's defaults: checkpoints in extra slots, and overlapped steps."""

import pytest

from tests.sglang.servers import Plan, new_prompt, tokens_of
from tests.sglang.traffic import mixed_requests, texts

CHECKPOINTS = "--page-size 16 --mamba-radix-cache-strategy extra_buffer --mamba-track-interval 64"
HOST_TIER = "--enable-hierarchical-cache --hicache-io-backend direct --hicache-mem-layout page_first_direct"
ARGUMENTS = f"{CHECKPOINTS} {HOST_TIER} --hicache-ratio 8 --max-total-tokens 1024 --max-mamba-cache-size 40"
LENGTH = 129  # so that a hit leaves one token, whose text depends on the state


@pytest.fixture(scope="module")
def fleet(start_fleet):
    with start_fleet(
        stock=Plan(policy=None, arguments=ARGUMENTS, kind="short_conv"),
        one=Plan(policy="", arguments=ARGUMENTS, kind="short_conv"),
    ) as started:
        yield started


def push_off_the_device(server):
    for _ in range(3):
        server.generate(new_prompt(500), max_new_tokens=1).raise_for_status()


def first_and_second_texts(server, prompts, between):
    first = [tokens_of(server.generate(prompt)) for prompt in prompts]
    between()
    return first, [tokens_of(server.generate(prompt)) for prompt in prompts]


def test_healthy_hits_and_loads_are_ok_with_their_states(fleet, tally):
    requests = mixed_requests(60) * 2
    assert texts(fleet.one.generate, requests, 4) == texts(fleet.stock.generate, requests, 4)
    tally.none("findings")
    for check in ("ownership", "kept_digest", "store_load"):
        assert tally.count("checks", check=check, status="ok") > 3


@pytest.mark.parametrize("value", ["nan", "9"])
def test_a_changed_state_in_the_radix_cache(fleet, tally, value):
    server = fleet.one
    server.flush()
    first, second = first_and_second_texts(
        server, [new_prompt(LENGTH)] * 2, lambda: server.order(f"cached-state:{value}:all")
    )
    server.flush()
    assert first == second
    tally.expect_at_least(1, "findings", kind="late_write")


def test_a_changed_state_in_the_host_tier(fleet, tally):
    def between():
        push_off_the_device(server)
        server.order("host-state:9:all")

    first, second = first_and_second_texts(server := fleet.one, [new_prompt(LENGTH)], between)
    server.flush()
    assert first == second
    assert tally.incident()["kind"] == "bad_reload"


def hits_two_prefixes(server):
    first, second = first_and_second_texts(server, [new_prompt(LENGTH) for _ in range(3)], lambda: None)
    return first == second


def loads_two_prefixes(server):
    prompts = [new_prompt(LENGTH) for _ in range(3)]
    first, second = first_and_second_texts(server, prompts, lambda: push_off_the_device(server))
    return first == second


BUGS = {
    "the_null_slot_is_a_state": (hits_two_prefixes, "missing_block"),
    "a_state_is_seeded_from_another_slot": (hits_two_prefixes, "other_tokens"),
    "a_checkpoint_is_skipped": (hits_two_prefixes, "unwritten_block"),
    "attention_hits_deeper_than_the_state": (hits_two_prefixes, "missing_block"),
    "a_part_is_left_behind": (loads_two_prefixes, "bad_reload"),
    "a_load_is_of_other_pages": (loads_two_prefixes, "bad_reload"),
}


def is_right(server, bug):
    server.flush()
    server.order(f"bug:{bug}:all")
    try:
        return BUGS[bug][0](server)
    finally:
        server.order("bug:none:all")
        server.flush()


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_gives_wrong_text_only_without_kvguard(fleet, tally, bug):
    assert not is_right(fleet.stock, bug)
    assert is_right(fleet.one, bug)
    tally.expect_at_least(1, "findings")
    assert {each["kind"] for each in tally.incidents()} == {BUGS[bug][1]}
