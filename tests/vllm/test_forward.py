"""Token flags and the logits guard in real servers, with a model in which three tokens overflow."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models import BAD_IN_KEYS_2, BAD_IN_LOGITS, BAD_IN_MLP_1, saved
from tests.servers import eventually
from tests.vllm.servers import Plan, guarded, http, route, stock, tokens_of

pytestmark = pytest.mark.long
CHECKS = {"token_flags": True, "logits_guard": True, "sweep_bytes_per_second": 0}
ONLY_TRACED = {"ONLY_TRACED": "1"}  # by Dynamo, without Inductor, which takes a minute
HEALTHY = [[3 + (7 * place + length) % 500 for place in range(length)] for length in (1, 33, 100, 300)]
NEXT_CHECKPOINT = {
    BAD_IN_MLP_1: "model.layers.2.input_layernorm",
    BAD_IN_KEYS_2: "model.layers.2.self_attn.k_norm",
}


@pytest.fixture(scope="module")
def fleet(start_fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model, draft = saved("head_norms", folder), saved("plain", folder, num_hidden_layers=1)
    speculation = f'{{"method":"draft_model","model":"{draft}","num_speculative_tokens":2}}'

    def plan(transfer, arguments="", compiled=False, **variables):
        own = ("VLLM_CACHE_ROOT", str(folder / "cache")), *variables.items()
        arguments += " --kernel-config.enable_jit_warmup=False"  # it cannot take interpreted kernels
        return Plan(transfer, f"--skip-tokenizer-init {arguments}", model, own, compiled)

    with start_fleet(
        stock=plan(stock("kv_consumer")),
        observe=plan(guarded("kv_consumer", kvguard=CHECKS)),
        sharded=plan(guarded("kv_consumer", "fail", kvguard=CHECKS), "--tensor-parallel-size 2"),
        compiled=plan(guarded("kv_consumer", "fail", kvguard=CHECKS), compiled=True),
        our_norm=plan(
            guarded("kv_producer", "recompute", kvguard={"flagged_norm": True}), compiled=True, **ONLY_TRACED
        ),
        drafting=plan(
            guarded("kv_consumer", "recompute", kvguard=CHECKS),
            f"--speculative-config {speculation}",
            compiled=True,
            UNCALLED_NORM="1",
            **ONLY_TRACED,
        ),
    ) as fleet:
        fleet.right = texts(fleet.stock)
        yield fleet


def texts(server, **options):
    with ThreadPoolExecutor(len(HEALTHY)) as threads:
        return list(threads.map(lambda prompt: tokens_of(server.complete(prompt, "a", **options)), HEALTHY))


def with_token(token, place):
    return [*HEALTHY[-1][:place], token, *HEALTHY[-1][place + 1 :]]


def tries(name):
    return 2 if name == "drafting" else 1


def among_neighbours(fleet, server, prompt, name, salt=None):
    with ThreadPoolExecutor(1) as thread:
        neighbours = thread.submit(texts, server)
        response = server.complete(prompt, name, salt=salt)
        assert neighbours.result() == fleet.right
    return response


def test_start_up_says_what_is_on_and_what_cannot_fire(fleet):
    logs = {
        name: getattr(fleet, name).log.read_text() for name in ("observe", "compiled", "our_norm", "drafting")
    }
    assert "17 checkpoints, 0 of them inside kvguard's norm; logits guard: only reports" in logs["observe"]
    assert "17 checkpoints, 17 of them inside kvguard's norm" in logs["our_norm"]
    assert "1 of 18 checkpoints cannot fire, first 'spare_norm'" in logs.pop("drafting")
    assert not any("cannot fire" in log for log in logs.values())


def test_healthy_logprobs_are_the_same_to_the_bit_with_flags_on_and_off(fleet):
    def logprobs(server):
        response = server.complete(HEALTHY[2], "a", logprobs=0, return_tokens_as_token_ids=True)
        return response.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]

    assert logprobs(fleet.observe) == logprobs(fleet.stock)


def test_healthy_steps_are_ok_unless_a_checkpoint_is_silent(fleet, tally):
    for name in ("observe", "sharded", "compiled", "our_norm", "drafting"):
        assert texts(getattr(fleet, name)) == fleet.right
        status = "unverified" if name == "drafting" else "ok"
        assert eventually(lambda: tally.count("checks", check="forward", status=status, worker=name))  # noqa: B023
    assert eventually(lambda: tally.count("checks", check="logits", status="ok", worker="drafting"))
    tally.none("checks", check="forward", status="ok", worker="drafting")
    tally.none("findings")


@pytest.mark.parametrize(("token", "place"), [(BAD_IN_MLP_1, 40), (BAD_IN_KEYS_2, 270)], ids=["mlp", "keys"])
@pytest.mark.parametrize("name", ["sharded", "compiled", "drafting"])
def test_a_flagged_request_is_placed_and_ends_alone_and_leaves_no_prefix(fleet, tally, name, token, place):
    server, prompt, salt = getattr(fleet, name), with_token(token, place), f"salt-{token}"
    rank = str(int(name == "sharded"))  # only the last has the bad head
    for number, request in enumerate(("first-try", "second-try"), 1):  # a prefix hit would skip the token
        assert among_neighbours(fleet, server, prompt, request, salt).status_code == 500
        tally.expect(number * tries(name), "findings", check="forward", blame="worker", tp_rank=rank)
        own = {"layer": NEXT_CHECKPOINT[token], "token": place, "action": "fail"}
        assert eventually(lambda: [each for each in tally.incidents(**own) if request in each["request_id"]])  # noqa: B023
    eventually(lambda: not server.metric("vllm:kv_cache_usage_perc"))


def test_under_observe_it_is_one_finding_and_nothing_changes(fleet, tally):
    prompt = with_token(BAD_IN_MLP_1, 40)
    garbage = tokens_of(fleet.observe.complete(prompt, "observed", salt="observed"))
    assert garbage == tokens_of(fleet.stock.complete(prompt, "observed"))
    for check in ("forward", "logits"):
        tally.expect(1, "findings", check=check, kind="non_finite")
        assert "observed" in tally.incident(check=check, action="continue")["request_id"]
    fleet.observe.complete(prompt, "again", salt="observed")
    assert eventually(lambda: tally.incidents(check="forward", token=288))  # inherited with the prefix
    for server in (fleet.observe, fleet.stock):
        server.empty_prefix_cache()
        server.spoil("zero")


@pytest.mark.parametrize("name", ["compiled", "drafting"])
def test_bad_logits_end_a_stream_before_their_token_is_sent(fleet, tally, name):
    body = {"prompt": HEALTHY[1], "max_tokens": 8, "temperature": 0, "stream": True, "return_token_ids": True}
    body["allowed_token_ids"] = [BAD_IN_LOGITS]
    with ThreadPoolExecutor(1) as thread:
        neighbours = thread.submit(texts, server := getattr(fleet, name))
        events = http.post(f"{server.url}/v1/completions", json=body, headers={"X-Request-Id": "stream"}).text
        assert neighbours.result() == fleet.right
    assert (events.count(str(BAD_IN_LOGITS) + "]"), '"code":500' in events.replace(" ", "")) == (1, True)
    found = tally.incident(check="logits", action="fail")
    assert (found["kind"], "stream" in found["request_id"]) == ("non_finite", True)
    tally.expect(tries(name), "findings", check="logits")
    tally.none("findings", check="forward")


def test_our_norm_flags_and_a_prefill_under_recompute_leaves_the_decision_to_the_decoder(fleet, tally):
    for number, request in enumerate(("first-try", "second-try"), 1):
        assert (
            route(fleet.our_norm, fleet.compiled, with_token(BAD_IN_KEYS_2, 70), request, "a").status_code
            == 500
        )
        tally.expect(number, "findings", check="forward", worker="our_norm")
        tally.expect(number, "findings", check="verify", blame="sender")
    own = {"layer": NEXT_CHECKPOINT[BAD_IN_KEYS_2], "token": 70, "action": "continue"}
    assert len(tally.incidents(check="forward", **own)) == 2
