"""Servers with no disaggregation: the radix cache, the forward checks and HiCache."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.models import BAD_IN_KEYS_2, BAD_IN_LOGITS, BAD_IN_MLP_1
from tests.servers import eventually
from tests.sglang.servers import Plan, failed_by_kvguard, http, new_prompt, together, tokens_of
from tests.sglang.traffic import mixed_requests, texts, with_hang_ups

NO_SWEEP = (("KVGUARD_SWEEP_BYTES_PER_SECOND", "0"),)
FORWARD = ("KVGUARD_TOKEN_FLAGS", "true"), ("KVGUARD_CONTROL_FILE", "")
CHUNKS = "--chunked-prefill-size 64"

either_scheduler = pytest.mark.parametrize("name", ["overlap", "serial"])


@pytest.fixture(scope="module")
def fleet(start_fleet):
    with start_fleet(
        overlap=Plan(arguments=f"{CHUNKS} --enable-mixed-chunk", variables=NO_SWEEP),
        serial=Plan(
            arguments=f"{CHUNKS} --page-size 4 --disable-overlap-schedule",
            variables=(*NO_SWEEP, ("DIRTY_PAGES", "0 5")),
        ),
        sweeps=Plan(arguments="--admin-api-key test"),
        forward=Plan(policy="fail", kind="head_norms", arguments=CHUNKS, variables=FORWARD),
        stock=Plan(policy=None),
    ) as started:
        yield started


def cached(server, tally, prompt):
    """Returns once the prompt's pages have their digests."""
    server.generate(prompt, max_new_tokens=1)
    before = tally.count("checks", check="kept_digest", status="ok", worker=server.name)

    def is_compared():
        server.generate([*prompt, 3], max_new_tokens=1)
        return tally.count("checks", check="kept_digest", status="ok", worker=server.name) > before

    eventually(is_compared)


def test_nan_from_the_warm_up_is_a_finding_except_in_the_padding_page(fleet):
    (found,) = eventually(lambda: [each for each in fleet.collector.incidents() if each["check"] == "pool"])
    assert (found["kind"], found["bad_blocks"], found["agent"]["worker"]) == ("warmup_residue", [5], "serial")


@either_scheduler
def test_a_busy_server_gives_the_unmodified_text_and_no_alarm(fleet, tally, name):
    (server := getattr(fleet, name)).control("fail")
    requests = mixed_requests(120)
    assert texts(with_hang_ups(server.url), requests) == texts(fleet.stock.generate, requests)
    tally.none("findings")
    assert tally.count("checks", check="kept_digest", status="ok") > 20


@either_scheduler
@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("own_tokens", [5, 150])
def test_a_bad_prefix_hit_stops_those_who_share_the_page_and_no_other(fleet, tally, name, policy, own_tokens):
    (server := getattr(fleet, name)).control(policy)
    cached(server, tally, stem := new_prompt(48))
    server.order("cached:9:all", stem)
    prompts = stem + new_prompt(own_tokens), stem[:40] + new_prompt(9), new_prompt()
    struck, *others = together(partial(server.generate, each) for each in prompts)
    right = [tokens_of(fleet.stock.generate(each)) for each in prompts]
    assert tokens_of(struck) == right[0] if policy == "recompute" else failed_by_kvguard(struck)
    assert list(map(tokens_of, others)) == right[1:]
    assert tokens_of(server.generate(prompts[0])) == right[0]
    found = tally.incident(check="kept_digest")
    assert (found["kind"], found["token"], found["action"]) == ("late_write", 40, policy)


@either_scheduler
@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_request_that_is_decoding_from_the_bad_page_fails_since_its_tokens_may_be_garbage(
    fleet, tally, name, policy
):
    (server := getattr(fleet, name)).control(policy)
    cached(server, tally, stem := new_prompt(48))
    body = {"input_ids": stem, "stream": True, "sampling_params": {"max_new_tokens": 600, "ignore_eos": True}}
    with http.stream("POST", f"{server.url}/generate", json=body) as early:
        next(lines := early.iter_lines())
        server.order("cached:9:all", stem)
        server.generate([*stem, 5, 6])
        last = [line for line in lines if line.startswith("data: {")][-1]
    assert "kvguard failed this request" in last
    assert tally.incident(kind="known_bad")["action"] == "fail"


def test_the_sweep_finds_a_changed_page_once_and_its_next_hit_is_a_miss(fleet, tally):
    (server := fleet.sweeps).control("fail")
    cached(server, tally, stem := new_prompt(48))
    server.order("cached:9:all", stem)
    assert (tally.incident()["kind"], tally.incident()["token"]) == ("late_write", 40)
    sweeps = tally.count("checks", check="kept_digest", worker="sweeps")
    tally.expect_at_least(sweeps + 3, "checks", check="kept_digest", worker="sweeps")
    assert tokens_of(server.generate(stem)) == tokens_of(fleet.stock.generate(stem))
    tally.expect(1, "findings")


def test_a_request_that_is_decoding_from_a_page_that_the_sweep_finds_bad_fails(fleet, tally):
    (server := fleet.sweeps).control("recompute")
    cached(server, tally, stem := new_prompt(48))
    server.order("slow:0.05:all")
    body = {"input_ids": stem, "stream": True, "sampling_params": {"max_new_tokens": 900, "ignore_eos": True}}
    with http.stream("POST", f"{server.url}/generate", json=body) as early:
        next(lines := early.iter_lines())
        server.order("cached:9:all", stem)
        last = [line for line in lines if line.startswith("data: {")][-1]
    server.order("slow:0:all")
    assert "kvguard failed this request" in last
    assert tally.incident(kind="late_write")["request_id"] == ""
    assert tally.incident(kind="known_bad")["outcome"] == "failed"


def test_the_sweep_passes_over_pages_that_were_evicted_and_filled_again(fleet, tally):
    def has_swept_thrice():
        texts(fleet.sweeps.generate, [(new_prompt(400), 4) for _ in range(12)])
        return tally.count("checks", check="kept_digest", worker="sweeps") >= 3

    eventually(has_swept_thrice, 300)
    tally.none("findings")


@pytest.mark.parametrize(
    ("token", "check", "layer"),
    [
        (BAD_IN_MLP_1, "forward", "layers.2.input_layernorm"),
        (BAD_IN_KEYS_2, "forward", "layers.2"),
        (BAD_IN_LOGITS, "logits", None),
    ],
)
def test_the_forward_checks_fail_the_request_that_overflows_and_no_other(fleet, tally, token, check, layer):
    server, healthy = fleet.forward, [new_prompt(30) for _ in range(3)]
    name = f"overflows-{token}"
    alone = [tokens_of(server.generate(each, max_new_tokens=30)) for each in healthy]
    with ThreadPoolExecutor() as threads:
        neighbours = [threads.submit(server.generate, each, max_new_tokens=30) for each in healthy]
        assert failed_by_kvguard(server.generate([*new_prompt(90), token], name))
    assert [tokens_of(each.result()) for each in neighbours] == alone
    found = tally.incident(check=check)
    assert found["request_id"] == name
    assert layer is None or (found["layer"].startswith(layer) and found["token"] == 90)
    assert {each["request_id"] for each in tally.incidents() if each["check"] != "kept_digest"} == {name}
    tally.expect_at_least(31, "checks", check=check, status="ok")


def test_a_server_that_has_slept_and_has_new_weights_raises_no_alarm(fleet, tally):
    (server := fleet.sweeps).control("fail")
    cached(server, tally, prompt := new_prompt())
    model = next(Path(server.log.parent).glob("plain"))
    post = partial(http.post, headers={"Authorization": "Bearer test"})
    post(f"{server.url}/update_weights_from_disk", json={"model_path": str(model)}).raise_for_status()
    for route in ("release_memory_occupation", "resume_memory_occupation"):
        post(f"{server.url}/{route}", json={"tags": ["kv_cache"]}).raise_for_status()
    assert tokens_of(server.generate(prompt)) == tokens_of(fleet.stock.generate(prompt))
    tally.none("findings")
