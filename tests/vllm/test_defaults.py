"""Real servers with nothing but KVGUARD_ATTACH. A client gets the right text or an error, never garbage."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest

from tests.models import saved
from tests.servers import get, samples
from tests.tally import Tally
from tests.vllm.servers import BLOCK, Plan, attached, route, stock, tokens_of

ATTACH = attached()
_seeds = count()


def new_prompt(length=70):
    return random.Random(next(_seeds)).choices(range(3, 500), k=length)


def plan(model, transfer=None, arguments="", variables=ATTACH):
    return Plan(transfer, f"--skip-tokenizer-init --max-model-len 4096 {arguments}", model, variables)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved("plain", tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def fleet(start_fleet, model):
    with start_fleet(
        unguarded=plan(model, variables=()),
        one=plan(model),
        prefill=plan(model, stock("kv_producer")),
        decode=plan(model, stock("kv_consumer")),
    ) as fleet:
        yield fleet


def right(fleet, prompt):
    return tokens_of(fleet.unguarded.complete(prompt, "right"))


def is_right_beside_a_neighbour(fleet, send, prompt, name):
    with ThreadPoolExecutor(1) as thread:
        neighbour = thread.submit(send, other := new_prompt(), "neighbour")
        texts = [tokens_of(send(prompt, name)), tokens_of(neighbour.result())]
    return texts == [right(fleet, prompt), right(fleet, other)]


@pytest.mark.parametrize("value", ["nan", "finite"])
def test_a_bad_transfer(fleet, tally, value):
    send = partial(route, fleet.prefill, fleet.decode)
    assert is_right_beside_a_neighbour(fleet, send, new_prompt(), f"{value}-on-the-way")
    assert tally.incident()["action"] == "recompute"


def test_changed_blocks_anywhere_in_a_prefix_of_3000_tokens(fleet, tally):
    send, prompt = partial(fleet.one.complete, salt="long"), new_prompt(3000)
    right_text = tokens_of(send(prompt, "fills"))
    for number, places in enumerate([[92], [88, 91], [2, 50, 90]], 1):
        send(prompt, f"remember-{number}")
        table = fleet.one.call("blocks_of", f"remember-{number}")
        fleet.one.spoil("finite", [table[place] for place in places])
        assert tokens_of(send(prompt, "hit")) == right_text
    assert {each["kind"] for each in tally.incidents()} == {"late_write"}


@pytest.mark.parametrize("token", [5, 2 * BLOCK + 2, 72], ids=["full block", "partial block", "generated"])
def test_nan_in_a_requests_own_kv(fleet, tally, token):
    assert is_right_beside_a_neighbour(
        fleet, fleet.one.complete, new_prompt(), name := f"nan-at-token-{token}"
    )
    tally.expect_at_least(1, "findings")
    assert {(name in each["request_id"], each["action"]) for each in tally.incidents()} == {
        (True, "recompute")
    }


def test_a_prefill_worker_with_one_mlp_times_minus_three(fleet, tally):
    send, prompts = partial(route, fleet.prefill, fleet.decode, salt="mlp"), [new_prompt() for _ in range(4)]
    fleet.prefill.call("multiply_mlp", -3)
    try:
        assert [tokens_of(send(each, "wrong")) for each in prompts] == [
            right(fleet, each) for each in prompts
        ]
    finally:
        fleet.prefill.call("multiply_mlp", 1)
    found = {(each["kind"], each["sender"]["worker"], each["action"]) for each in tally.incidents()}
    assert found == {("recompute_mismatch", "prefill", "recompute")}
    for prompt in (prompts[0], prompts[1] + new_prompt(40)):  # whose wrong blocks the sender still has
        assert tokens_of(send(prompt, "repaired")) == right(fleet, prompt)


@pytest.mark.long
@pytest.mark.parametrize(
    "arguments",
    [
        "--pipeline-parallel-size 2",
        '--speculative-config {"method":"draft_model","model":"MODEL","num_speculative_tokens":2}',
        "--no-enable-prefix-caching",
    ],
)
def test_nan_in_other_modes(fleet, start_fleet, model, arguments):
    with start_fleet(server=plan(model, arguments=arguments.replace("MODEL", model))) as own:
        tally = Tally(own.collector)
        for token in (5, 72):
            assert is_right_beside_a_neighbour(
                fleet, own.server.complete, new_prompt(), f"nan-at-token-{token}"
            )
        assert {each["action"] for each in tally.incidents()} == {"recompute"}


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_healthy_requests_with_other_rounding_on_each_side_raise_no_alarm(start_fleet, tmp_path):
    model, source = saved("plain", tmp_path, initializer_range=0.05), random.Random(0)
    stems = [new_prompt(160) for _ in range(12)]

    def send(number):
        prompt = stems[number % 12][: number % 5 * 40] + new_prompt(1 + number % 60)
        prompt = [source.randrange(3, 500)] * len(prompt) if number % 10 == 0 else prompt
        return route(fleet.prefill, fleet.decode, prompt, "healthy", "salt", max_tokens=3).status_code

    sides = {
        "prefill": plan(model, stock("kv_producer"), "--dtype bfloat16 --tensor-parallel-size 2"),
        "decode": plan(model, stock("kv_consumer"), "--dtype bfloat16"),
    }
    with start_fleet(**sides) as fleet, ThreadPoolExecutor(16) as threads:
        tally = Tally(fleet.collector)
        assert set(threads.map(send, range(500))) == {200}
        tally.none("findings")
        assert not samples(get(f"{fleet.collector.http}/metrics"), "kvguard_suspect")
        print("computed again:", again := fleet.decode.metric("vllm:num_preemptions_total"))
        assert again < 5
