"""A prefill server and a decode server over NIXL, each with a radix cache, beside an unmodified pair."""

import json
from functools import partial

import pytest

from tests.servers import eventually
from tests.sglang.servers import Pair, Plan, failed_by_kvguard, new_prompt, router, together, tokens_of
from tests.sglang.traffic import mixed_requests, texts, with_hang_ups

PAGE, CHUNK = 16, 96
PREFILL = f"--page-size {PAGE} --chunked-prefill-size {CHUNK}"
DECODE = f"--page-size {PAGE} --disaggregation-decode-enable-radix-cache"
RETRACTS = (("RETRACT_EVERY", "20"),)

either_policy = pytest.mark.parametrize("policy", ["recompute", "fail"])


@pytest.fixture(scope="module")
def fleet(start_fleet):
    with start_fleet(
        prefill=Plan("prefill", arguments=PREFILL),
        decode=Plan("decode", arguments=DECODE, variables=RETRACTS),
        stock_prefill=Plan("prefill", None, PREFILL),
        stock_decode=Plan("decode", None, DECODE),
    ) as started:
        started.pair = Pair(started.prefill, started.decode)
        started.stock = Pair(started.stock_prefill, started.stock_decode)
        yield started


@pytest.fixture
def pair(fleet):
    """Its free pages are clean, so that no test meets another's NaN."""
    fleet.pair.control("recompute")
    for server in (*fleet.pair, *fleet.stock):
        server.flush()
        server.order("free:0:all")
    return fleet.pair


@pytest.fixture
def right(fleet):
    return lambda prompt, **options: tokens_of(fleet.stock.generate(prompt, **options))


@pytest.fixture
def tally(pair, tally):
    return tally


def test_the_start_up_line_says_what_is_covered(fleet):
    assert "scanned and digested: 4 layers as f32" in (log := fleet.decode.log.read_text())
    assert "transfers over nixl: sealed and verified" in log
    assert "kvguard: " not in fleet.stock_decode.log.read_text()


def test_200_mixed_requests_through_the_router_give_the_unmodified_text_and_no_alarm(
    fleet, pair, tally, tmp_path
):
    pair.control("fail")
    requests = mixed_requests(200)
    with router(pair, tmp_path / "router.log") as url:
        assert texts(with_hang_ups(url), requests) == texts(fleet.stock.generate, requests)
    tally.none("findings")
    assert "Testing retraction" in fleet.decode.log.read_text()
    assert tally.count("checks", check="verify", status="ok") > 180
    assert tally.count("checks", check="source_recheck", status="ok") >= 200
    for worker in ("prefill", "decode"):
        assert tally.count("checks", check="kept_digest", status="ok", worker=worker) > 40
    expected = sum(
        tally.count("unverified", check="verify", reason=each) for each in ("empty", "transfer_failed")
    )
    assert tally.count("unverified", check="verify") == expected


@either_policy
@pytest.mark.parametrize(
    ("fault", "kind", "blame"),
    [
        ("source:nan", "non_finite", "sender"),
        ("transit:nan", "non_finite", "transit"),
        ("transit:donor", "digest_mismatch", "transit"),
    ],
)
def test_a_fault_is_caught_with_its_blame_and_harms_no_other_request(
    pair, right, tally, policy, fault, kind, blame
):
    pair.control(policy)
    pair.generate(new_prompt(), "donor")
    # The others fill whole chunks, so that none of the struck prompt is sent ahead, in whatever order.
    prompt, others = new_prompt(), [new_prompt(CHUNK) for _ in range(3)]
    calls = [
        partial(pair.generate, prompt, f"{fault}:all"),
        *(partial(pair.generate, each) for each in others),
    ]
    struck, *neighbours = together(calls)
    assert tokens_of(struck) == right(prompt) if policy == "recompute" else failed_by_kvguard(struck)
    assert list(map(tokens_of, neighbours)) == list(map(right, others))
    found = tally.incident(check="verify")
    assert (found["kind"], found["blame"], found["action"]) == (kind, blame, policy)
    for _ in range(2):  # the second is a prefix hit on both sides
        assert tokens_of(again := pair.generate(prompt)) == right(prompt)
    assert again.json()["meta_info"]["cached_tokens"] >= 4 * PAGE
    tally.expect(1, "findings", check="verify")


@pytest.mark.parametrize("controls", [{"policy": "observe"}, {"policy": "fail", "enabled": False}])
def test_with_no_enforcement_the_fault_reaches_the_client_and_the_next_request(pair, right, tally, controls):
    pair.control(**controls)
    prompt = new_prompt()
    assert tokens_of(pair.generate(prompt, "transit:nan:all")) != right(prompt)
    assert tokens_of(pair.generate(prompt)) != right(prompt)
    tally.expect(int("enabled" not in controls), "findings", check="verify")


@pytest.mark.parametrize("value", ["nan", "9"])
@pytest.mark.parametrize("side", ["prefill", "decode"])
@either_policy
def test_a_bad_cached_prefix_is_caught_and_gives_no_further_hit(pair, right, tally, policy, side, value):
    pair.control(policy)
    stem = new_prompt(4 * PAGE)
    first, second, third = (stem + new_prompt(110) for _ in range(3))
    pair.generate(first)
    tally.expect_at_least(1, "checks", check="pool", worker=side, status="ok")
    getattr(pair, side).order(f"cached:{value}:all", stem)
    hit = pair.generate(second)
    # The sweep may have come by first, and then the page is only a miss.
    found = tally.incident(check="kept_digest")
    assert (found["kind"], found["agent"]["worker"]) == ("late_write", side)
    if policy == "fail" and found["request_id"]:
        assert hit.status_code == 500
    else:
        assert tokens_of(hit) == right(second)
    assert tokens_of(pair.generate(third)) == right(third)


def test_a_bad_prefix_of_an_unmodified_sender_is_recomputed_with_its_first_token(fleet, pair, right, tally):
    mixed, prompt = Pair(fleet.stock_prefill, pair.decode), new_prompt()
    fields = {"return_logprob": True, "top_logprobs_num": 2}
    expected = fleet.stock.generate(prompt, fields=fields, logit_bias={"7": 3.0}).json()
    fleet.stock_prefill.order("cached:nan:all", prompt)
    assert right(prompt)[0] != expected["output_ids"][0]
    got = mixed.generate(prompt, fields=fields, logit_bias={"7": 3.0}).json()
    assert got["output_ids"] == expected["output_ids"]
    ours, theirs = (each["meta_info"]["output_token_logprobs"] for each in (got, expected))
    assert [each[0] for each in ours] == pytest.approx([each[0] for each in theirs], abs=1e-3)
    assert len(got["meta_info"]["output_top_logprobs"]) == len(ours)
    assert tally.incident(check="verify")["blame"] == "unknown"


def test_nan_in_a_chunk_that_has_been_sent_fails_the_request_and_gives_no_hit(pair, right, tally):
    assert pair.generate(prompt := new_prompt(200), "source:nan:all").status_code == 500
    found = tally.incident(check="logits")
    assert (found["agent"]["worker"], found["action"]) == ("prefill", "fail")
    assert tokens_of(pair.generate(prompt)) == right(prompt)


def test_a_recomputed_request_keeps_to_its_grammar(pair, right):
    prompt, grammar = new_prompt(), {"regex": "(Lisbon|Osaka)(day|ferry)", "ignore_eos": False}
    assert tokens_of(pair.generate(prompt, "source:nan:all", **grammar)) == right(prompt, **grammar)


def test_a_first_token_from_a_bad_cache_is_rejected_although_no_bad_page_was_sent(pair, right, tally):
    prompt = new_prompt()
    pair.generate(prompt)
    pair.prefill.flush()
    assert tokens_of(pair.generate(prompt, "source:nan:all")) == right(prompt)
    assert tally.incident(check="verify")["blame"] == "sender"


def test_a_source_that_changes_after_its_seal_takes_the_blame_and_gives_no_hit(pair, right, tally):
    prompt = new_prompt()
    assert tokens_of(pair.generate(prompt, "sealed:9:all")) == right(prompt)
    assert tally.incident(check="source_recheck")["kind"] == "source_changed"
    eventually(lambda: tally.incident(check="verify")["blame"] == "sender")
    pair.decode.flush()
    assert tokens_of(pair.generate(prompt)) == right(prompt)


def test_a_seal_that_is_still_being_made_when_the_transfer_ends_is_sent(pair, right, tally):
    pair.prefill.order("late:0.3:all")
    try:
        assert tokens_of(pair.generate(prompt := new_prompt())) == right(prompt)
    finally:
        pair.prefill.order("late:0:all")
    tally.expect(1, "checks", check="verify", status="ok")
    tally.expect(1, "checks", check="source_recheck", status="ok")


def test_a_fault_that_lasts_fails_the_request_after_two_more_prefills(pair, tally):
    assert failed_by_kvguard(pair.generate(new_prompt(), "transit-always:nan:all"))
    tally.expect(3, "checks", check="verify", status="corrupt")


def test_a_request_whose_retry_fails_is_not_said_to_be_answered(pair, tally):
    pair.control("recompute")
    assert pair.generate(new_prompt(), "transit:nan:all:unretried").status_code == 500
    assert (
        tally.incident(kind="known_bad")["outcome"] == tally.incident(check="verify")["outcome"] == "failed"
    )


def test_a_stream_that_fails_gets_no_token(pair):
    pair.control("fail")
    lines = pair.generate(new_prompt(), "transit:nan:all", {"stream": True}).text.splitlines()
    (chunk,) = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
    assert not chunk.get("output_ids")
    assert "kvguard failed this request" in json.dumps(chunk)


def test_a_guarded_server_pairs_with_an_unmodified_one_either_way(fleet, pair, tally):
    pair.control("fail")
    for seed, mixed in enumerate(
        [Pair(pair.prefill, fleet.stock_decode), Pair(fleet.stock_prefill, pair.decode)]
    ):
        requests = [(new_prompt(20 + 30 * number + seed), 6) for number in range(5)]
        assert texts(mixed.generate, requests) == texts(fleet.stock.generate, requests)
    tally.expect(5, "checks", check="seal", status="ok")
    tally.expect(5, "unverified", check="verify", reason="no_seal")
    tally.none("findings")
    assert "Dropping a PD control message" not in fleet.stock_decode.log.read_text()


def test_a_strict_server_fails_a_transfer_that_has_no_seal(fleet, pair):
    pair.control("fail", on_unverified="fail")
    assert "no_seal" in Pair(fleet.stock_prefill, pair.decode).generate(new_prompt()).text
    assert pair.generate(new_prompt()).is_success


def test_stale_nan_in_a_recycled_page_is_zeroed_on_either_side(pair, right, tally):
    for server in pair:
        server.order("free:nan:all")
    prompt = new_prompt(700)  # past the pages of rejected requests, whose NaN is zeroed with no finding
    assert tokens_of(pair.generate(prompt, max_new_tokens=40)) == right(prompt, max_new_tokens=40)
    for worker in ("prefill", "decode"):
        tally.expect_at_least(1, "findings", kind="stale_block", worker=worker)
    tally.none("findings", check="verify")


def test_a_dirty_tail_from_an_unmodified_sender_is_zeroed(fleet, pair, right, tally):
    expected = right(prompt := new_prompt())
    fleet.stock_prefill.flush()
    fleet.stock_prefill.order("free:nan:all")
    assert tokens_of(Pair(fleet.stock_prefill, pair.decode).generate(prompt)) == expected
    assert tally.incident()["kind"] == "dirty_tail"
