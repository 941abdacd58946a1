"""The rules of ownership on vLLM's own schedulers, with bugs planted in them, and with none."""

import random
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from vllm import SamplingParams
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.request import Request

from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.ownership import BlockContents
from kvguard.integrations.vllm.ownership import BlockOwners, why_no_ownership
from kvguard.integrations.vllm.specs import ServerSpec
from kvguard.integrations.vllm.tracked import TrackedRequest
from tests.tally import Tally
from tests.vllm import connectors, engine_bugs
from tests.vllm.rig import Engine, Pair, right_text
from tests.vllm.servers import BLOCK
from tests.vllm.test_steps import either_scheduler
from tests.vllm.test_steps_with_stores import UNHEARD_OF

PROMPT = list(range(1, 3 * BLOCK + 6))
ALMOST = [*PROMPT[:BLOCK], 400, *PROMPT[BLOCK + 1 :]]


@pytest.fixture
def tally(collector):
    return Tally(collector)


@pytest.fixture
def start(template, sweep_clock, tally, monkeypatch):
    """Its connector has a store, which no request of these tests may use."""

    def start(policy="recompute", overlap=False):
        monkeypatch.setenv("KVGUARD_ATTACH", "true")
        monkeypatch.setenv("KVGUARD_POLICY", policy)
        engine = stack.enter_context(closing(Engine(template, UNHEARD_OF, overlap)))
        engine.after_forward = lambda *_: connectors.entries.clear()
        monkeypatch.setattr(type(engine.connector), "get_num_new_matched_tokens", lambda *_: (0, False))
        return engine

    with ExitStack() as stack:
        yield start


def text(engine, name, prompt, count=4):
    engine.add(name, prompt, count)
    engine.drain()
    return engine.texts[name]


def hits_a_prompt_that_differs_in_one_token(engine):
    text(engine, "first", PROMPT)
    return text(engine, "second", ALMOST) == right_text(ALMOST, 4)


def hits_blocks_that_were_refilled(engine):
    text(engine, "before", PROMPT)
    source = random.Random(0)
    for number in range(engine.num_blocks // 8 + 1):
        text(engine, f"first-{number}", source.choices(range(1, 500), k=8 * BLOCK), 1)
    return text(engine, "second", PROMPT) == right_text(PROMPT, 4)


def goes_on_from_an_answer(engine):
    prompt = [*PROMPT, *text(engine, "first", PROMPT, 4 * BLOCK - len(PROMPT)), 7]
    return text(engine, "second", prompt) == right_text(prompt, 4)


def runs_beside_another(engine):
    engine.add("first", PROMPT, 20)
    for _ in range(4):
        engine.step()
    other = list(range(200, 200 + 2 * BLOCK))
    return [text(engine, "second", other), engine.texts["first"]] == [
        right_text(other, 4),
        right_text(PROMPT, 20),
    ]


BUGS = {
    "keys_collide": (hits_a_prompt_that_differs_in_one_token, "other_tokens"),
    "eviction_leaves_its_entry": (hits_blocks_that_were_refilled, "other_tokens"),
    "the_last_token_is_cached": (goes_on_from_an_answer, "unwritten_block"),
    "a_block_is_given_twice": (runs_beside_another, "block_in_use"),
}


@either_scheduler
@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_of_the_engine_gives_the_right_text_and_names_both_requests(start, tally, bug, overlap):
    is_right, kind = BUGS[bug]
    with getattr(engine_bugs, bug)():
        assert is_right(start(overlap=overlap))
    tally.expect(1, "findings")
    found = tally.incident()
    assert [found[name] for name in ("check", "kind", "blame", "action")] == [
        "ownership",
        kind,
        "engine",
        "recompute",
    ]
    assert (found["request_id"], "request 'first" in found["detail"]) == ("second", True)


@pytest.mark.parametrize("bug", BUGS)
def test_under_observe_it_is_reported_and_the_text_is_wrong(start, tally, bug):
    is_right, kind = BUGS[bug]
    with getattr(engine_bugs, bug)():
        assert not is_right(start("observe"))
    tally.expect(1, "findings", check="ownership")
    assert tally.incident(check="ownership", kind=kind)["action"] == "continue"


def test_under_fail_only_the_request_with_the_wrong_hit_fails(start, tally):
    engine = start("fail")
    with engine_bugs.keys_collide():
        engine.add("first", PROMPT, 20)
        engine.step()
        assert text(engine, "second", ALMOST) == []
    tally.expect(1, "findings")
    assert "kvguard failed this request" in engine.finished["second"].stop_reason
    assert (engine.texts["first"], tally.incident()["action"]) == (right_text(PROMPT, 20), "fail")


def test_blocks_of_another_salt_are_a_finding_although_the_tokens_are_the_same(start, tally):
    engine = start()
    with engine_bugs.keys_leave_out_the_extras():
        for name in ("first", "second"):
            engine.add(name, PROMPT, 4)
            engine.scheduler.requests[name].cache_salt = name
            engine.drain()
    tally.expect(1, "findings", kind="other_tokens")


@either_scheduler
def test_a_prefill_worker_sends_no_kv_from_a_wrong_hit(template, tally, overlap):
    with engine_bugs.keys_collide(), closing(Pair(template, overlap=overlap)) as pair:
        assert [pair.text(name, own) for name, own in (("first", PROMPT), ("second", ALMOST))] == [
            right_text(PROMPT, 4),
            right_text(ALMOST, 4),
        ]
        pair.drain()
    tally.expect(2, "findings", check="ownership")  # the decode worker has the same bug


@either_scheduler
def test_a_busy_engine_breaks_no_rule(start, tally, overlap):
    engine = start(overlap=overlap)
    engine.churn([f"r{number}" for number in range(150)], random.Random(1))
    assert engine.preemptions
    assert tally.expect_at_least(50, "checks", check="ownership", status="ok")
    tally.none("unverified", check="ownership")
    tally.none("findings")


def test_after_a_failure_of_ours_a_hit_is_unverified_and_no_alarm(start, tally, monkeypatch):
    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(BlockOwners, "_key_blocks", lambda *_: 1 / 0)
        text(engine, "first", PROMPT)
    assert [text(engine, name, PROMPT) for name in ("second", "third", "fourth")] == [
        right_text(PROMPT, 4)
    ] * 3
    tally.expect(2, "unverified", check="ownership")
    tally.expect(1, "checks", check="ownership", status="ok")
    tally.none("findings")


def test_a_block_that_a_window_gives_back_may_come_to_the_same_request_in_another_group():
    def request(name, tables, computed):
        own = Request(name, PROMPT, SamplingParams(), None)
        own.num_computed_tokens = computed
        manager.tables = {name: tables}.get
        return TrackedRequest(name, own, manager, groups, hit=computed, started_at=computed)

    groups = [CacheGroup(BLOCK), CacheGroup(BLOCK, window=BLOCK)]
    manager = SimpleNamespace(num_blocks=9, hash_size=BLOCK, has_prefix_cache=True, blocks=lambda *_: [0])
    contents = BlockContents(9, True, Mock(), SimpleNamespace(errors=0))
    owners = BlockOwners(manager, groups, ServerSpec("", "both", "", 0), contents)
    owners.begin(first := request("first", None, 3 * BLOCK), [[1, 2], [3, 4]], [0, 0], 0)
    owners.grown([("first", [[3], [5]])])
    owners.end(first)
    owners.begin(
        second := request("second", tables := [[1, 2, 3, 6], [0, 0, 5, 7]], 3 * BLOCK), tables, [3, 3], 0
    )
    assert owners.check([second], {}, True) == []
    contents._reporter.passed.assert_called_once()


def preempts_a_prompt_that_the_same_step_has_scheduled(engine):
    """The prompt's second chunk takes the last free blocks. Then a more urgent request needs one."""
    engine.scheduler.policy = SchedulingPolicy.PRIORITY
    pool = engine.scheduler.kv_cache_manager.block_pool
    engine.add("long", prompt := list(range(1, 12 * BLOCK + 2)), 4)
    engine.add("urgent", list(range(400, 400 + BLOCK)), 4)
    engine.scheduler.requests["long"].priority = 1
    engine.scheduler.scheduler_config.long_prefill_token_threshold = 3 * BLOCK
    engine.step()
    taken = pool.get_new_blocks(pool.get_num_free_blocks() - 3)
    engine.step()
    assert engine.preemptions == 1
    pool.free_blocks(taken)
    engine.drain()
    return engine.texts["long"] == right_text(prompt, 4)


def test_vllms_own_bug_with_priorities_gives_wrong_text_only_without_kvguard(
    template, start, tally, monkeypatch
):
    """vLLM has cached the chunk's blocks by then, and the prompt hits them although no step wrote them."""
    assert preempts_a_prompt_that_the_same_step_has_scheduled(start())
    tally.expect(1, "findings", kind="unwritten_block")
    monkeypatch.delenv("KVGUARD_ATTACH")
    with closing(Engine(template, UNHEARD_OF)) as unguarded:
        assert not preempts_a_prompt_that_the_same_step_has_scheduled(unguarded)


@pytest.mark.parametrize(
    ("in_flight", "is_load", "broken"), [(0, True, 0), (BLOCK, True, 1), (BLOCK, False, 0)]
)
def test_a_load_may_not_have_a_windows_block_that_a_step_in_flight_reads(in_flight, is_load, broken):
    groups = [CacheGroup(BLOCK, window=BLOCK)]
    manager = SimpleNamespace(num_blocks=9, hash_size=BLOCK, has_prefix_cache=True, blocks=lambda *_: [0])
    contents = BlockContents(9, True, Mock(), SimpleNamespace(errors=0))
    owners = BlockOwners(manager, groups, ServerSpec("", "both", "", 0), contents)
    reader, writer = (
        TrackedRequest(name, Request(name, PROMPT, SamplingParams(), None), manager, groups) for name in "ab"
    )
    reader.request.num_computed_tokens, reader.request.num_in_flight_tokens = 2 * BLOCK, in_flight
    writer.is_admitted = not is_load
    owners.begin(reader, [[1, 2]], [0], 0)
    owners.begin(writer, [[1]], [0], BLOCK * is_load)
    assert [(each.violation.kind, each.others) for each in owners.check([], {}, True)] == [
        ("block_in_use", [reader])
    ] * broken


def test_a_group_that_is_not_covered_leaves_the_others_their_rules():
    groups = [CacheGroup(BLOCK), CacheGroup(BLOCK, not_covered="a cache in host memory")]
    manager = SimpleNamespace(num_blocks=9, hash_size=BLOCK, has_prefix_cache=True, blocks=lambda *_: [1])
    contents = BlockContents(9, True, Mock(), SimpleNamespace(errors=0))
    owners = BlockOwners(manager, groups, ServerSpec("", "both", "", 0), contents)
    for name, block in {"a": 1, "b": 2, "c": 1}.items():
        state = TrackedRequest(name, Request(name, PROMPT, SamplingParams(), None), manager, groups)
        owners.begin(state, [[block], [500]], [0, 0], 0)
    assert why_no_ownership(groups) is None
    assert [each.state.request_id for each in owners.check([], {}, True)] == ["c"]
