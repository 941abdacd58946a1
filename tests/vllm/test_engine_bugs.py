"""`make campaign-engines`: bugs in vLLM's bookkeeping, over HTTP, with nothing but KVGUARD_ATTACH.

Each must give wrong text on an unguarded server, and the right text on a guarded one.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.models import saved
from tests.servers import eventually
from tests.vllm.servers import BLOCK, connector, tokens_of
from tests.vllm.test_defaults import new_prompt, plan

pytestmark = pytest.mark.long

SMALL = "--num-gpu-blocks-override 40 --max-model-len 1024"
# As on a GPU, a step has room for a whole prompt, and so saves a state in the middle of it.
HYBRID = "--dtype bfloat16 --enable-prefix-caching --max-num-batched-tokens 2048"
STATE_BLOCK = 576  # tokens, in the model that has recurrent state


@pytest.fixture(scope="module")
def fleet(start_fleet, tmp_path_factory):
    plans = {}
    for kind, arguments in {"plain": SMALL, "delta_net": HYBRID}.items():
        model = saved(kind, tmp_path_factory.mktemp("models"))
        plans[f"unguarded_{kind}"] = plan(model, arguments=arguments, variables=())
        plans[kind] = plan(model, arguments=arguments)
    store, model = connector("OffloadingConnector", cpu_bytes_to_use=64 << 20), plans["plain"].model
    plans |= {"store": plan(model, store, SMALL), "unguarded_store": plan(model, store, SMALL, ())}
    for prefix in ("", "unguarded_"):
        plans[f"{prefix}state_store"] = plans[f"{prefix}delta_net"]._replace(transfer=store)
    with start_fleet(**plans) as fleet:
        yield fleet


# Each takes a server and a function that sends it a prompt. It returns prompts, each with its answer.


def hits_a_prompt_that_differs_in_one_token(server, send):
    send(prompt := new_prompt(BLOCK + 2), "first")
    other = [prompt[0] + 1, *prompt[1:]]
    return [(other, send(other, "second"))]


def hits_blocks_that_were_refilled(server, send):
    send(prompt := new_prompt(100), "before")
    for _ in range(6):
        send(new_prompt(8 * BLOCK), "first", max_tokens=1)
    return [(prompt, send(prompt, "second"))]


def goes_on_from_an_answer(server, send):
    prompts = [new_prompt(BLOCK - 8) for _ in range(6)]  # since one stale token need not change the text
    longer = [[*prompt, *send(prompt, "first"), 7] for prompt in prompts]
    return [(prompt, send(prompt, "second")) for prompt in longer]


def runs_beside_another(server, send):
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(send, prompt := new_prompt(), "first", max_tokens=200)
        eventually(lambda: server.metric("vllm:num_requests_running"))
        answer = send(other := new_prompt(2 * BLOCK + 20), "second", max_tokens=40)
    return [(prompt, running.result()), (other, answer)]


def hits_two_prefixes(server, send):
    """It takes one token, since in bf16 a prefill in two steps can round otherwise than one in one step."""
    prompts = [new_prompt(STATE_BLOCK + 1) for _ in range(4)]
    for prompt in prompts:
        send(prompt, "first")
    return [(prompt, send(prompt, "second", max_tokens=1)) for prompt in prompts]


def loads(server, send, first, second):
    send(first, "first")
    for _ in range(6):
        send(new_prompt(8 * BLOCK), "first", max_tokens=1)
    return [(second, send(second, "second"))]


def loads_a_prompt_that_differs_in_one_token(server, send):
    prompt = new_prompt(BLOCK + 2)
    return loads(server, send, prompt, [prompt[0] + 1, *prompt[1:]])


def loads_the_same_prompt(server, send):
    return loads(server, send, prompt := new_prompt(2 * BLOCK + 2), prompt)


def loads_states(server, send):
    prompts = [new_prompt(STATE_BLOCK + 1) for _ in range(4)]
    for prompt in prompts:
        send(prompt, "first", max_tokens=1)
    server.empty_prefix_cache()
    for _ in range(2):  # which leave other states in the same blocks
        send(new_prompt(STATE_BLOCK + 1), "other", max_tokens=1)
    return [(prompt, send(prompt, "second", max_tokens=1)) for prompt in prompts[::-1]]


BUGS = {
    "keys_collide": ("plain", hits_a_prompt_that_differs_in_one_token, "other_tokens"),
    "eviction_leaves_its_entry": ("plain", hits_blocks_that_were_refilled, "other_tokens"),
    "the_last_token_is_cached": ("plain", goes_on_from_an_answer, "unwritten_block"),
    "a_block_is_given_twice": ("plain", runs_beside_another, "block_in_use"),
    "the_null_block_is_a_state": ("delta_net", hits_two_prefixes, "missing_block"),
    # The state's block may since have been given to a request that has not filled it.
    "a_state_is_of_another_hit": ("delta_net", hits_two_prefixes, "other_tokens unwritten_block"),
    "a_state_is_seeded_from_another_block": ("delta_net", hits_two_prefixes, "other_tokens"),
}
IN_A_STORE = {
    "keys_collide": ("store", loads_a_prompt_that_differs_in_one_token, "config_mismatch"),
    "a_part_is_left_behind": ("store", loads_the_same_prompt, "bad_reload"),
    "a_store_publishes_the_null_block": ("state_store", loads_states, "bad_reload"),
    "a_store_restores_no_state": ("state_store", loads_states, "bad_reload"),
}


def is_right(server, bug, traffic):
    def send(prompt, name, salt=bug, **options):
        return tokens_of(server.complete(prompt, name, salt=salt, **options))

    server.call("plant", bug)
    try:
        answers = traffic(server, send)
    finally:
        server.call("plant")
        server.empty_prefix_cache()
    alone = partial(send, name="alone", salt=None)
    return all(answer == alone(prompt, max_tokens=len(answer)) for prompt, answer in answers)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_gives_wrong_text_only_without_kvguard(fleet, tally, bug):
    model, traffic, kinds = BUGS[bug]
    assert not is_right(getattr(fleet, f"unguarded_{model}"), bug, traffic)
    assert is_right(getattr(fleet, model), bug, traffic)
    tally.expect_at_least(1, "findings")
    found = {(each["kind"], each["blame"], each["action"]) for each in tally.incidents()}
    assert found
    assert found <= {(kind, "engine", "recompute") for kind in kinds.split()}


@pytest.mark.parametrize("bug", IN_A_STORE)
def test_a_planted_bug_in_a_store_gives_wrong_text_only_without_kvguard(fleet, tally, bug):
    name, traffic, kind = IN_A_STORE[bug]
    assert not is_right(getattr(fleet, f"unguarded_{name}"), bug, traffic)
    assert is_right(getattr(fleet, name), bug, traffic)
    tally.expect_at_least(1, "findings")
    assert {(each["kind"], each["blame"]) for each in tally.incidents()} == {(kind, "store")}


def test_a_skipped_checkpoint_gives_wrong_text_only_without_kvguard(fleet, tally):
    """A block that has not changed may have held the same state, so it is evicted with no finding."""
    assert not is_right(fleet.unguarded_delta_net, "a_checkpoint_is_skipped", hits_two_prefixes)
    assert is_right(fleet.delta_net, "a_checkpoint_is_skipped", hits_two_prefixes)
    tally.expect_at_least(4, "unverified", check="ownership", reason="inconclusive")
    tally.none("findings")


@pytest.mark.parametrize("model", ["delta_net", "state_store"])
def test_healthy_hits_and_loads_of_a_hybrid_are_ok(fleet, tally, model):
    server, prompts = getattr(fleet, model), [new_prompt(STATE_BLOCK + 40) for _ in range(2)]
    send = partial(server.complete, salt="healthy", max_tokens=1)
    first = [tokens_of(send(prompt, "first")) for prompt in prompts]
    if model == "state_store":
        server.empty_prefix_cache()
    assert [tokens_of(send(prompt, "second")) for prompt in prompts] == first
    tally.expect_at_least(
        2, "checks", check="store_load" if model == "state_store" else "kept_digest", status="ok"
    )
    tally.none("findings")
