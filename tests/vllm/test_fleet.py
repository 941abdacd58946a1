"""Real prefill and decode servers, seen over HTTP and on /metrics."""

import random
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import httpx
import pytest

from tests.servers import eventually
from tests.tally import Tally
from tests.vllm.servers import BLOCK, Plan, guarded, http, route, stock, story, tokens_of

FAULTS = {
    "nan-at-source": ("non_finite", "sender"),
    "nan-on-the-way": ("non_finite", "transit"),
    "finite-on-the-way": ("digest_mismatch", "transit"),
}
LAYER = "transformer.h.2.attn.attn"


@pytest.fixture(scope="module")
def fleet(start_fleet):
    # With no sweep, a fault that a test plants is found only by the check that it is for.
    quiet = {"kvguard": {"sweep_bytes_per_second": 0}}
    with start_fleet(
        prefill=Plan(guarded("kv_producer", "recompute", kv_lease_duration=600)),
        observe=Plan(guarded("kv_both", kv_lease_duration=6, **quiet)),
        recompute=Plan(guarded("kv_consumer", "recompute")),
        fail=Plan(guarded("kv_consumer", "fail", **quiet), variables=(("DIRTY_WARM_UP", "1"),)),
        doomed=Plan(guarded("kv_producer", kv_lease_duration=600)),
        stock_prefill=Plan(stock("kv_producer", kv_lease_duration=600)),
        stock_decode=Plan(stock("kv_consumer")),
    ) as fleet:
        fleet.right = cache(
            lambda prompt: tokens_of(route(fleet.stock_prefill, fleet.stock_decode, prompt, "right"))
        )
        fleet.found_at_start = eventually(fleet.collector.incidents)
        yield fleet


@pytest.fixture(autouse=True)
def _clean_caches(fleet):
    """These servers keep any damage, and no test may inherit another's."""
    yield
    for server in (fleet.observe, fleet.stock_prefill, fleet.stock_decode):
        server.empty_prefix_cache()
        server.spoil("zero")


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(*call) for call in calls]]


def test_start_up_says_what_is_covered_and_finds_what_the_warm_up_left(fleet):
    (summary,) = (line for line in fleet.fail.log.read_text().splitlines() if "kvguard: policy" in line)
    assert (
        "scanned and digested: 6 layers as cpu_vec:f32; only digested: nothing; not covered: nothing"
        in summary
    )
    (found,) = fleet.found_at_start
    assert (found["kind"], found["bad_blocks"], found["layer"]) == ("warmup_residue", [5], LAYER)
    assert found["agent"] == {"model_name": "tiny", "role": "decode", "worker": "fail"} | dict.fromkeys(
        ("tp_rank", "pp_rank", "dp_rank"), 0
    )


def test_200_mixed_concurrent_requests_give_the_stock_text_and_no_alarm(fleet, tally):
    """Prompts of one token to two chunks, some ending with a block, with prefix hits on either side."""
    rng, sources = random.Random(0), [(fleet.recompute, "external_kv_transfer")]
    sources += [(server, "local_cache_hit") for server in (fleet.prefill, fleet.recompute)]
    before = [server.tokens_from(source) for server, source in sources]
    texts = [
        http.post(f"{fleet.prefill.url}/tokenize", json={"prompt": story(n, 20)}).json()["tokens"]
        for n in range(4)
    ]
    lengths = [1, 5, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 75, 3 * BLOCK + 1, 130, 300]
    kinds = [(tuple(rng.choice(texts)[:length]), rng.randint(1, 3)) for length in lengths * 3]
    requests = [(*rng.choice(kinds), f"salt-{rng.randrange(3)}") for _ in range(200)]

    def run(prefill, decode, requests):
        def one(number, prompt, tokens, salt):
            return tokens_of(route(prefill, decode, prompt, f"mixed-{number}", salt, max_tokens=tokens))

        return together(*((one, number, *each) for number, each in enumerate(requests)))

    texts = run(fleet.stock_prefill, fleet.stock_decode, [(*kind, None) for kind in kinds])
    right = dict(zip(kinds, texts, strict=True))
    for wave in (
        requests[:100],
        requests[100:],
    ):  # the second meets the first's blocks in the decoder's cache
        assert run(fleet.prefill, fleet.recompute, wave) == [right[each[:2]] for each in wave]
    tally.expect(200, "checks", check="seal", status="ok")
    tally.expect(200, "checks", check="verify", status="ok")
    tally.expect(200, "checks", check="source_recheck", status="ok")
    assert tally.count("checks", check="kept_digest", status="ok") > 0
    assert all(
        server.tokens_from(source) > old for (server, source), old in zip(sources, before, strict=True)
    )
    tally.none("findings")


@pytest.mark.parametrize("policy", ["observe", "recompute", "fail"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_blamed_rightly_and_harms_one_request_at_most(fleet, tally, fault, policy):
    decode, prompt, salt = getattr(fleet, policy), story(1), f"{fault}-{policy}"
    bad, neighbour = together(
        (route, fleet.prefill, decode, prompt, fault, salt),
        (route, fleet.prefill, decode, story(2), "neighbour"),
    )
    assert tokens_of(neighbour) == fleet.right(story(2))
    if policy == "fail":
        assert bad.status_code == 500
    else:
        assert (tokens_of(bad) == fleet.right(prompt)) == (policy == "recompute")
    kind, blame = FAULTS[fault]
    tally.expect(1, "findings", check="verify", kind=kind, blame=blame, worker=policy)
    tally.expect(1, "checks", check="verify", status="ok")
    found = tally.incident(check="verify")
    assert (found["layer"], found["sender"]["worker"]) == (LAYER, "prefill")
    assert fault in found["request_id"]
    assert found["action"] == policy.replace("observe", "continue")
    tally.expect(int(blame == "sender"), "findings", check="seal")

    # The same prompt and salt again: neither side's prefix cache may have kept the damage.
    assert tokens_of(fleet.prefill.complete(prompt, "again", salt=salt)) == fleet.right(prompt)
    again = tokens_of(route(fleet.prefill, decode, prompt, "again", salt))
    assert (again == fleet.right(prompt)) == (policy != "observe")


def test_without_the_guard_a_nan_at_the_source_poisons_later_prefix_hits(fleet):
    route(fleet.stock_prefill, fleet.stock_decode, story(1), "nan-at-source", "poisoned")
    for server in (fleet.stock_prefill, fleet.stock_decode):
        assert tokens_of(server.complete(story(1), "again", salt="poisoned")) != fleet.right(story(1))


def test_the_sweep_finds_a_cached_block_that_changed(fleet):
    def compute_until(condition):
        eventually(lambda: tokens_of(server.complete([1], "short")) and condition())

    (server := fleet.recompute).empty_prefix_cache()
    tally, own = Tally(fleet.collector), {"check": "kept_digest", "worker": "recompute"}
    assert tokens_of(server.complete(story(1), "cached", salt="swept")) == fleet.right(story(1))
    compute_until(lambda: tally.count("checks", status="ok", **own) >= 3)
    server.spoil("finite")
    compute_until(lambda: tally.count("findings", kind="late_write", blame="worker", **own))
    assert tokens_of(server.complete(story(1), "again", salt="swept")) == fleet.right(story(1))


def test_a_source_that_is_reused_on_offer_is_not_blamed_on_the_network(fleet, tally):
    params = fleet.prefill.prefill(story(3), "reused", "reused")
    fleet.prefill.spoil("finite", params["remote_block_ids"][0][:1])
    assert tokens_of(fleet.recompute.complete(story(3), "reused", params)) == fleet.right(story(3))
    tally.expect(1, "findings", check="source_recheck", kind="source_changed", blame="sender")
    assert tally.incident(check="verify", blame="sender")["first_blame"] == "transit"
    assert tokens_of(fleet.prefill.complete(story(3), "again", salt="reused")) == fleet.right(story(3))


@pytest.mark.parametrize("policy", ["observe", "fail"])
def test_recycled_nan_blocks_are_reported_and_harmless_unless_observed(fleet, tally, policy):
    server, prompts = getattr(fleet, policy), [story(number, 2) for number in range(3)]
    server.empty_prefix_cache()
    server.spoil("nan")
    texts = together(*((server.complete, prompt, "recycled") for prompt in prompts))
    server.empty_prefix_cache()
    server.spoil("zero")
    assert (list(map(tokens_of, texts)) == list(map(fleet.right, prompts))) == (policy == "fail")
    assert eventually(lambda: tally.count("findings", check="recycle", kind="stale_block", worker=policy))


def test_a_dirty_tail_from_a_stock_sender_is_zeroed(fleet, tally):
    params = fleet.stock_prefill.prefill(story(4), "nan-in-tail")
    assert tokens_of(fleet.fail.complete(story(4), "tail", params)) == fleet.right(story(4))
    tally.expect(1, "findings", kind="dirty_tail")


def test_a_guarded_server_pairs_with_a_stock_one_in_either_direction(fleet, tally):
    before = (
        fleet.stock_decode.tokens_from("external_kv_transfer"),
        fleet.fail.tokens_from("external_kv_transfer"),
    )
    right = tokens_of(fleet.stock_prefill.complete(story(5), "alone"))
    assert tokens_of(route(fleet.prefill, fleet.stock_decode, story(5), "to-stock")) == right
    assert tokens_of(route(fleet.stock_prefill, fleet.fail, story(5), "from-stock")) == right
    eventually(lambda: fleet.stock_decode.tokens_from("external_kv_transfer") > before[0])
    eventually(lambda: fleet.fail.tokens_from("external_kv_transfer") > before[1])
    tally.expect(1, "checks", check="source_recheck", status="ok")
    tally.expect(1, "unverified", check="verify", reason="no_seal")
    tally.none("checks", check="verify", status="ok")


def test_a_nan_from_a_stock_sender_is_caught_with_no_blame(fleet, tally):
    assert route(fleet.stock_prefill, fleet.fail, story(5), "nan-on-the-way").status_code == 500
    tally.expect(1, "findings", check="verify", kind="non_finite", blame="unknown")


def test_a_seal_travels_with_a_chat_request_too(fleet, tally):
    def chat(server, params):
        body = {
            "messages": [{"role": "user", "content": story(6)}],
            "max_tokens": 1,
            "kv_transfer_params": params,
        }
        return http.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status().json()

    chat(fleet.fail, chat(fleet.prefill, {"do_remote_decode": True})["kv_transfer_params"])
    tally.expect(1, "checks", check="verify", status="ok")


def test_a_malformed_or_huge_seal_leaves_its_request_unverified(fleet, tally):
    def holding(text):
        return {"seals": [{"heads": [0, 12], "seal": text}]}

    envelopes = [
        lambda _: "seal",
        lambda _: {"seals": [7, None]},
        lambda _: holding("né base64"),
        lambda _: holding(b64encode(b"KVGS" + bytes(99)).decode()),
        lambda _: holding("A" * (20 << 20)),
        lambda own: {"seals": own["seals"] * 300},
        lambda own: {**own, "lease_ends": "soon"},
        lambda own: holding(own["seals"][0]["seal"][:400]),
    ]

    def send(envelope):
        params = fleet.prefill.prefill(story(2), "malformed")
        return tokens_of(
            fleet.fail.complete(story(2), "malformed", {**params, "kvguard": envelope(params["kvguard"])})
        )

    assert together(*((send, each) for each in envelopes)) == [fleet.right(story(2))] * len(envelopes)
    tally.expect(len(envelopes), "unverified", check="verify", reason="bad_seal")
    tally.none("findings", check="verify")


def test_a_foreign_seal_fails_that_request_alone(fleet, tally):
    own, other = (fleet.prefill.prefill(story(number), "foreign", "foreign") for number in (2, 3))
    foreign, neighbour = together(
        (fleet.fail.complete, story(2), "foreign", {**own, "kvguard": other["kvguard"]}),
        (fleet.fail.complete, story(3), "neighbour", other),
    )
    assert (foreign.status_code, tokens_of(neighbour)) == (500, fleet.right(story(3)))
    assert tally.incident(check="verify", blame="config")["differs"] == "token_ids"


def test_a_cache_salt_that_only_one_side_gets_is_no_alarm(fleet, tally):
    params = fleet.prefill.prefill(story(2), "salt", "one tenant")
    assert tokens_of(fleet.fail.complete(story(2), "salt", params, "another")) == fleet.right(story(2))
    tally.none("findings")


def test_clients_that_hang_up_raise_no_alarm_and_leave_no_blocks_held(fleet, tally):
    def hang_up(seconds):
        params = fleet.prefill.prefill(story(7), "hang-up", str(seconds))
        body = {
            "prompt": story(7),
            "max_tokens": 200,
            "cache_salt": str(seconds),
            "kv_transfer_params": params,
        }
        with suppress(httpx.ReadTimeout):
            http.post(f"{fleet.fail.url}/v1/completions", json=body, timeout=httpx.Timeout(60, read=seconds))

    together(*((hang_up, 0.05 * number) for number in range(1, 9)))
    eventually(lambda: not fleet.fail.metric("vllm:kv_cache_usage_perc"))
    assert tokens_of(route(fleet.prefill, fleet.fail, story(2), "after")) == fleet.right(story(2))
    tally.none("findings", check="verify")
    tally.none("findings", check="source_recheck")


def test_a_read_after_the_lease_is_never_ok_and_never_blamed_on_the_network(fleet, tally, version):
    params = fleet.observe.prefill(story(3), "expired")
    tally.expect(1, "checks", check="source_recheck", status="ok", worker="observe")
    fleet.observe.spoil("finite", params["remote_block_ids"][0])
    assert tokens_of(fleet.recompute.complete(story(3), "expired", params)) == fleet.right(story(3))
    if version < "0.35":
        assert "lease" in tally.incident(check="verify", blame="unknown")["detail"]
    else:  # vLLM itself declines to read
        tally.expect(1, "unverified", check="verify", reason="transfer_failed")
    tally.none("findings", blame="transit")


def test_a_killed_prefill_worker_is_unverified_and_the_decoder_goes_on(fleet, tally):
    params = fleet.doomed.prefill(story(3), "orphan")
    fleet.doomed.kill()
    assert tokens_of(fleet.recompute.complete(story(3), "orphan", params)) == fleet.right(story(3))
    tally.expect(1, "unverified", check="verify", reason="transfer_failed")
    tally.none("findings", check="verify")
