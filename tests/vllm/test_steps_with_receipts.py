"""Receipts and drills on vLLM's schedulers, stepped by hand."""

import random
from contextlib import ExitStack, closing

import pytest

from kvguard.drill_salts import new_drill_salt
from tests.client.commands import SECRET
from tests.vllm import on_cpu
from tests.vllm.rig import Engine, Pair, right_text
from tests.vllm.test_steps import PROMPT, either_scheduler
from tests.vllm.test_steps_with_stores import OFFLOADING


@pytest.fixture
def started(counts, sweep_clock, monkeypatch, tmp_path):
    (controls := tmp_path / "controls").write_text(f"drill_secret: {SECRET}")
    monkeypatch.setenv("KVGUARD_CONTROL_FILE", str(controls))
    monkeypatch.setenv("KVGUARD_ATTACH", "true")
    monkeypatch.setattr(
        "kvguard.integrations.vllm.rank.outcome_of_computing", lambda _: ("", "computed", "ok")
    )
    on_cpu.host_tiers.clear()
    with ExitStack() as stack:
        yield lambda engine: stack.enter_context(closing(engine))


@either_scheduler
def test_preempted_aborted_shared_and_loaded_prompts_add_up_and_are_checked(
    started, template, counts, overlap
):
    engine = started(Engine(template, OFFLOADING, overlap))
    engine.churn(map(str, range(200)), random.Random(0))
    tokens = counts.by("prompt_tokens")
    assert engine.preemptions
    assert sum(tokens.values()) == engine.prompt_tokens
    assert all(tokens[f"{source} ok"] for source in ("computed", "prefix_cache", "store"))
    assert sum(count for labels, count in tokens.items() if "ok" in labels) > 0.95 * engine.prompt_tokens, (
        tokens
    )


@either_scheduler
def test_transfers_add_up_and_are_checked(started, template, counts, overlap):
    pair = started(Pair(template, overlap=overlap))
    pair.churn(map(str, range(60)), random.Random(0))
    tokens = counts.by("prompt_tokens")
    assert sum(tokens.values()) == pair.prefill.prompt_tokens + pair.decode.prompt_tokens
    assert tokens.keys() == {"computed ok", "prefix_cache ok", "transfer ok"}


@either_scheduler
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_drill_damages_no_block_that_another_request_has(started, template, counts, overlap, is_shared):
    engine, salt = started(Engine(template, OFFLOADING, overlap)), new_drill_salt(SECRET)
    engine.add("unrelated", PROMPT, 60)
    engine.step()  # with which the control file holds
    engine.add("first", PROMPT, 60 if is_shared else 1, salt=salt)
    while not (engine.texts["first"] and (is_shared or "first" in engine.finished)):
        engine.step()
    engine.guard.drain()
    engine.add("second", PROMPT, 6, salt=salt)
    engine.drain()
    assert [engine.texts[name][:6] for name in ("unrelated", "second")] == [right_text(PROMPT, 6)] * 2
    assert [(each.request_id, each.kind) for each in counts.incidents()] == (
        [] if is_shared else [("second", "drill")]
    )
