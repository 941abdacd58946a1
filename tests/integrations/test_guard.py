"""What `integrations/common` does for a request, on the small engine."""

import gc
import random
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from benchmarks.campaigns.healthy import round_otherwise
from kvguard import KVPool, Part
from kvguard.agents.sender import SealCheck
from kvguard.integrations.common import prefix_cache
from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer
from kvguard.integrations.common.decode import DecodeSide
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import CacheGuard
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefill import PrefillSide
from kvguard.integrations.common.request import Request
from kvguard.integrations.common.scans import PoolScans
from kvguard.integrations.common.start import create_guard
from kvguard.kernels.cpu import CpuBackend
from tests.integrations.leftovers import leftovers
from tests.integrations.pair import Pair, right_text
from tests.integrations.small_engine import BLOCK, GARBAGE, TOKENS_A_STEP, Engine

PROMPT, OTHER = list(range(1, 2 * TOKENS_A_STEP + 5)), list(range(300, 340))
POLICIES = ["observe", "recompute", "fail"]

pytestmark = pytest.mark.usefixtures("counts")


def remembered(pair, *request_ids):
    return leftovers(pair.prefill.guard, pair.decode.guard, request_ids=request_ids)


def damaging(engine, request_id, value, place=1):
    def damage(sequence):
        if sequence.request_id == request_id and len(sequence.table) > place:
            engine.cache[1, sequence.table[place], 3, 1] = value

    return damage


def test_a_chunked_prompt_is_sealed_verified_and_rechecked_once(counts):
    assert Pair().text("a", PROMPT) == right_text(PROMPT, 4)
    for check in ("seal", "verify", "source_recheck"):
        assert counts.by("checks", check) == {"ok": 1}
        assert counts.by("scanned_bytes", check) == {"": len(PROMPT) * 3 * 2 * 4 * 4}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("side", "hook", "value", "finding"),
    [
        ("prefill", "after_forward", torch.nan, "non_finite sender"),
        ("decode", "after_transfer", torch.nan, "non_finite transit"),
        ("decode", "after_transfer", 9000, "digest_mismatch transit"),
    ],
)
def test_a_fault_is_blamed_rightly_and_harms_one_request_at_most(counts, policy, side, hook, value, finding):
    pair, right = Pair(policy), right_text(PROMPT, 4)
    setattr(engine := getattr(pair, side), hook, damaging(engine, "bad", value))
    pair.add("neighbour", OTHER)
    text = pair.text("bad", PROMPT)
    assert (text == right, text is None) == (policy == "recompute", policy == "fail")
    assert pair.decode.outputs == {"neighbour": right_text(OTHER, 4)}
    assert (counts.by("findings", "verify"), counts.by("checks", "verify")) == (
        {finding: 1},
        {"ok": 1, "corrupt": 1},
    )
    # Neither side's prefix cache may have kept the damage.
    assert (pair.text("again", PROMPT) == right) == (policy != "observe")


def test_the_bad_blocks_of_a_rejected_request_are_zeroed_and_no_others():
    pair, tables = Pair("fail"), []
    damage = damaging(pair.decode, "a", 9000)
    pair.decode.after_transfer = lambda sequence: (damage(sequence), tables.append(sequence.table))
    assert pair.text("a", OTHER) is None
    assert [bool(pair.decode.cache[:, block].any()) for block in tables[0]] == [True, False, True]


def test_a_rejected_request_is_zeroed_off_the_engines_thread(monkeypatch):
    pair, threads, zero = Pair("fail"), [], KVPool.zero_from

    def noted(*arguments, **named):
        threads.append(threading.get_ident())
        zero(*arguments, **named)

    monkeypatch.setattr(KVPool, "zero_from", noted)
    pair.decode.after_transfer = damaging(pair.decode, "a", 9000)
    assert pair.text("a", OTHER) is None
    assert (len(threads), threading.get_ident() in threads) == (1, False)


@pytest.mark.parametrize("action", ["recompute", "fail"])
@pytest.mark.parametrize("cause", ["no_seal", "timeout", "internal_error"])
def test_a_strict_server_serves_no_unverified_transfer(counts, monkeypatch, action, cause):
    pair = Pair(action, on_unverified=action, check_timeout=1e-9 if cause == "timeout" else 60)
    handoff, pair.decode.after_transfer = pair.prefilled("a", PROMPT), damaging(pair.decode, "a", 9000)
    if cause == "internal_error":
        monkeypatch.setattr(DecodeSide, "_check", lambda *_, **__: 1 / 0)
    pair.decode.add(
        "a", PROMPT, 4, handoff=handoff._replace(envelope=None) if cause == "no_seal" else handoff
    )
    with pair.checks_held_up() if cause == "timeout" else nullcontext():
        pair.drain()
    assert counts.by("unverified", "verify") == {cause: 1}
    assert pair.decode.outputs["a"] == (right_text(PROMPT, 4) if action == "recompute" else None)


@pytest.mark.parametrize("length", [len(OTHER) - 1, len(OTHER), len(OTHER) + 1])
def test_intact_kv_of_another_prompt_is_caught_whichever_is_longer(counts, length):
    pair = Pair()
    pair.decode.add("a", PROMPT[:length], 4, handoff=pair.prefilled("a", OTHER))
    pair.drain()
    assert pair.decode.outputs["a"] == right_text(PROMPT[:length], 4)
    assert counts.by("findings") == {"verify config_mismatch config": 1}


def test_a_strict_server_serves_a_verified_transfer(counts):
    assert Pair("fail", on_unverified="fail").text("a", PROMPT) == right_text(PROMPT, 4)


def test_checks_that_outlast_the_wait_before_sleep_never_touch_the_memory(counts):
    pair = Pair("fail", check_timeout=0.5)
    pair.decode.add("a", PROMPT, 4, handoff=pair.prefilled("a", PROMPT))
    with pair.checks_held_up():
        for _ in range(2):
            pair.decode.step()
        pair.decode.guard.sleep()
        pair.decode.cache.untyped_storage().resize_(0)
    assert counts.by("unverified", "verify") == {"timeout": 1}


def test_a_source_that_changes_while_it_is_held_is_found_and_leaves_the_prefix_cache(counts):
    pair = Pair()
    handoff = pair.prefilled("a", PROMPT)
    pair.prefill.cache[0, handoff.table[0]] += 1
    pair.decode.add("a", PROMPT, 4, handoff=handoff)
    pair.drain()
    assert counts.by("findings", "source_recheck") == {"source_changed sender": 1}
    assert (pair.decode.outputs["a"], pair.prefill.blocks.match(PROMPT)) == (right_text(PROMPT, 4), [])


def test_only_the_tokens_that_were_sent_are_compared(counts):
    pair = Pair("fail", sweep_bytes_per_second=0)
    pair.decode.after_forward = partial(round_otherwise, pair.decode, amount=0.001)
    pair.decode.add("local", PROMPT[:70], 1)
    pair.drain()
    assert pair.text("a", PROMPT) == right_text(PROMPT, 4)
    assert counts.by("checks", "verify") == {"ok": 1}
    assert counts.by("scanned_bytes", "verify") == {"": (len(PROMPT) - 4 * BLOCK) * 96}


@pytest.mark.parametrize("policy", ["observe", "fail"])
def test_nan_in_reallocated_blocks_and_past_the_last_token_is_harmless_unless_observed(counts, policy):
    pair, right = Pair(policy), right_text(OTHER, 4) if policy == "fail" else [GARBAGE] * 4
    pair.prefill.after_forward = lambda sequence: pair.prefill.cache[0, sequence.table[-1], -1].fill_(
        torch.nan
    )
    assert pair.text("tail", OTHER) == right
    pair.decode.blocks.evict(set(range(64)))
    pair.decode.cache[:, 1:] = torch.nan
    pair.decode.add("local", OTHER, 4)
    pair.drain()
    assert pair.decode.outputs["local"] == right
    assert counts.by("findings") == {"pool dirty_tail worker": 1, "recycle stale_block worker": 1}


def test_preemption_on_either_side_is_no_alarm(counts):
    pair, rng = Pair("fail", num_blocks=16), random.Random(1)
    prompts = {f"r{number}": rng.choices(range(1, 500), k=40) for number in range(8)}
    for request_id, prompt in prompts.items():
        pair.add(request_id, prompt, 90, prefill_tokens=50)
    pair.drain()
    assert min(pair.prefill.preemptions, pair.decode.preemptions) > 0
    assert pair.decode.outputs == {
        request_id: right_text(prompt, 90) for request_id, prompt in prompts.items()
    }
    assert counts.by("checks", "verify") == counts.by("checks", "source_recheck") == {"ok": 8}
    assert counts.by("checks", "seal")["ok"] > 8, "a preempted request is sealed again"
    assert (counts.by("findings"), remembered(pair, *prompts)) == ({}, [])


def test_nothing_is_left_of_many_requests_that_reuse_blocks_or_are_aborted(counts):
    pair, rng, request_ids = Pair("fail"), random.Random(2), [f"r{number}" for number in range(500)]

    def objects_after(some):
        pair.churn(some, rng)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(request_ids[:100])
    assert objects_after(request_ids[100:]) - before < 200
    assert 400 < counts.by("checks", "verify")["ok"] < 500
    assert (counts.by("findings"), counts.by("hook_errors"), remembered(pair, *request_ids)) == ({}, {}, [])


def test_a_slow_check_holds_its_own_request_and_its_source_and_no_other(counts):
    pair = Pair(check_timeout=600)
    handoff = pair.prefilled("held", PROMPT)
    with pair.checks_held_up():
        pair.decode.add("held", PROMPT, 4, handoff=handoff)
        for engine in (pair.prefill, pair.decode):
            engine.add("local", OTHER, 20)
        pair.until(lambda: "local" in pair.prefill.outputs and "local" in pair.decode.outputs)
        assert (list(pair.prefill.held), list(pair.decode.receiving)) == (["held"], ["held"])
        assert "held" in remembered(pair, "held")
    pair.drain()
    assert (pair.decode.outputs["held"], counts.by("checks", "verify")) == (right_text(PROMPT, 4), {"ok": 1})


def test_a_check_that_never_answers_is_unverified_and_no_alarm_once_it_does(counts):
    pair = Pair("fail", check_timeout=1e-9)
    with pair.checks_held_up():
        assert pair.text("a", PROMPT) == right_text(PROMPT, 4)
        for engine in (pair.prefill, pair.decode):
            engine.cache[:, 1:] = 7  # other requests have the blocks by now
    assert counts.by("unverified", "verify") == counts.by("unverified", "source_recheck") == {"timeout": 1}
    assert counts.by("findings") == {}


@pytest.mark.parametrize(("steps", "verifies"), [(1, {}), (2, {"ok": 1})], ids=["transfer", "check"])
def test_an_abort_frees_the_blocks_only_when_they_are_no_longer_read_or_written(counts, steps, verifies):
    pair = Pair("fail")
    pair.decode.add("a", PROMPT, 4, handoff=pair.prefilled("a", PROMPT))
    with pair.checks_held_up():
        for _ in range(steps):
            pair.step()
        pair.decode.abort("a")
        for _ in range(3):
            pair.step()
        assert any(pair.decode.blocks.users) == bool(verifies)
    pair.drain()
    assert (counts.by("checks", "verify"), any(pair.decode.blocks.users), remembered(pair, "a")) == (
        verifies,
        False,
        [],
    )


def test_blocks_that_nobody_reads_are_rechecked_and_a_later_read_is_unverified(counts):
    pair = Pair()
    handoff = pair.prefilled("a", PROMPT)
    pair.drain()
    assert counts.by("checks", "source_recheck") == {"ok": 1}
    pair.decode.add("a", PROMPT, 4, handoff=handoff)
    pair.drain()
    assert (pair.decode.outputs["a"], counts.by("unverified", "verify")) == (
        right_text(PROMPT, 4),
        {"transfer_failed": 1},
    )
    assert remembered(pair, "a") == []


@pytest.mark.parametrize(
    ("envelope", "reason"),
    [(None, "no_seal"), ("seal", "bad_seal"), ({"seals": [{"heads": [0, 2], "seal": "AAAA"}]}, "bad_seal")],
)
def test_a_missing_or_malformed_envelope_leaves_its_request_unverified(counts, envelope, reason):
    pair = Pair("fail")
    pair.decode.add("a", PROMPT, 4, handoff=pair.prefilled("a", PROMPT)._replace(envelope=envelope))
    pair.drain()
    assert (pair.decode.outputs["a"], counts.by("unverified", "verify")) == (
        right_text(PROMPT, 4),
        {reason: 1},
    )


@pytest.mark.parametrize(("lease_ends", "blame"), [(0, "unknown"), (2**40, "transit")])
def test_a_mismatch_after_the_lease_is_not_blamed_on_the_network(counts, lease_ends, blame):
    pair = Pair()
    handoff, pair.decode.after_transfer = pair.prefilled("a", PROMPT), damaging(pair.decode, "a", 9000)
    handoff.envelope["lease_ends"] = lease_ends
    pair.decode.add("a", PROMPT, 4, handoff=handoff)
    pair.drain()
    assert counts.by("findings", "verify") == {f"digest_mismatch {blame}": 1}


@pytest.mark.parametrize(("timeout", "blame"), [(60, "sender"), (0, "unknown")])
def test_a_devices_seal_is_waited_for_and_a_late_one_still_cleans_the_prefix_cache(
    counts, monkeypatch, timeout, blame
):
    pair, start, is_done = Pair(seal_timeout=timeout), CpuBackend.start, threading.Event()

    def delayed(backend, jobs, background):
        wait = start(backend, jobs, background)
        return (lambda: is_done.wait(60) and wait()) if background else wait

    monkeypatch.setattr(CpuBackend, "start", delayed)
    monkeypatch.setattr(KVPool, "is_async", True)
    pair.prefill.after_forward = damaging(pair.prefill, "a", torch.nan)
    threading.Timer(0.2, is_done.set).start()
    assert pair.text("a", OTHER) == right_text(OTHER, 4)
    assert (counts.by("findings", "verify"), pair.prefill.blocks.match(OTHER)) == (
        {f"non_finite {blame}": 1},
        [],
    )


@pytest.mark.parametrize("policy", ["observe", "recompute"])
def test_the_sweep_finds_a_cached_block_that_changed_once_and_passes_over_refilled_ones(
    counts, sweep_clock, policy
):
    pair = Pair(policy)

    def compute_for_a_while():
        for _ in range(6):
            sweep_clock.next_round()
            pair.decode.add("idle", [1], 4)
            pair.drain()

    for turn in range(6):
        pair.churn([f"churn-{turn}-{number}" for number in range(10)], random.Random(turn))
        compute_for_a_while()
    pair.decode.add("cached", PROMPT, 2)
    pair.drain()
    compute_for_a_while()
    assert counts.by("findings") == {}
    pair.decode.cache[:, block := pair.decode.blocks.match(PROMPT)[1]] += 1
    compute_for_a_while()
    assert [(each.kind, each.bad_blocks) for each in counts.incidents()] == [("late_write", [block])]
    assert (pair.text("again", PROMPT) == right_text(PROMPT, 4)) == (policy != "observe")


@pytest.mark.parametrize(
    ("blocks_a_second", "expected"), [(0, [0, 0]), (0.1, [1, 1]), (2, [2, 2]), (2.5, [3, 3])]
)
def test_a_round_of_the_sweep_takes_its_budget_rounded_up_to_whole_blocks(
    sweep_clock, blocks_a_second, expected
):
    (engine := Engine()).blocks.cache(PROMPT, range(1, 7))
    settings = engine.settings.model_copy(update={"sweep_bytes_per_second": blocks_a_second * 1000})
    guard = prefix_cache.PrefixCacheGuard(
        engine.blocks, [CacheGroup(BLOCK, 1000)], settings, engine._boundary.reporter
    )
    rounds = [guard.next_round()]
    assert guard.next_round() is None
    sweep_clock.next_round()
    rounds.append(guard.next_round())
    assert [len(each.new.get(0, ())) for each in rounds] == expected


def test_a_poisoned_null_block_is_zeroed_and_an_idle_step_reads_nothing(counts):
    pair = Pair()
    pair.decode.cache[2, 0] = torch.nan
    pair.step()
    assert counts.by("checks") == {"pool ok": 2}, "after warm-up"
    pair.text("a", PROMPT)
    assert (counts.by("findings"), bool(pair.decode.cache[:, 0].any())) == (
        {"pool poisoned_null_block worker": 1},
        False,
    )


BROKEN = {
    "seal": (SealCheck, "__init__", {"seal internal_error": 1, "verify sender_unverified": 1}),
    "source recheck": (PrefillSide, "_recheck", {"source_recheck internal_error": 1}),
    "verify": (DecodeSide, "_check", {"verify internal_error": 1}),
    "scrub": (PoolScans, "_scrub", {}),
    "tail": (PoolScans, "tail", {}),
    "start-up": (WorkerPools, "__init__", {"seal internal_error": 1, "verify internal_error": 1}),
    "expected": (CacheGuard, "expected", {"verify internal_error": 1}),
}


@pytest.mark.parametrize("part", BROKEN)
def test_an_exception_of_ours_never_reaches_the_engine(counts, monkeypatch, part):
    owner, method, unverified = BROKEN[part]
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    assert Pair("fail").text("a", PROMPT) == right_text(PROMPT, 4)
    assert (counts.by("unverified"), counts.by("findings")) == (unverified, {})
    assert counts.by("hook_errors")["worker"] > 0


@pytest.mark.parametrize(("zeroed", "findings"), [([2], {}), ([1, 2], {"pool fp8_range config": 1})])
def test_a_prompts_fp8_values_are_sampled_and_a_block_of_padding_is_no_alarm(counts, zeroed, findings):
    tensor, engine = torch.randn(3, BLOCK, 2, 32), Engine()
    tensor[zeroed] = 0
    part = Part(tensor.to(torch.float8_e4m3fn), "block token head dim", "fp8_e4m3")
    cache = WorkerPools([CacheLayer("a", 0, part)], [CacheGroup(BLOCK)])
    guard = create_guard(cache, engine.settings, engine._boundary)
    guard.prefilled([Request("r", [[1, 2]], 2 * BLOCK)])
    guard.drain()
    assert counts.by("findings") == findings


def test_a_failure_in_every_step_is_counted_each_time_and_logged_a_few(counts, caplog):
    boundary = ErrorBoundary(Engine().settings, "worker")
    for _ in range(100):
        with boundary:
            raise RuntimeError("again")
    assert (counts.by("hook_errors"), len(caplog.records)) == ({"worker": 100}, 8)


def test_a_cache_with_no_layer_that_can_be_checked_is_never_ok(counts, caplog):
    pair, groups = Pair("fail"), [CacheGroup(BLOCK)]
    for engine in (pair.prefill, pair.decode):
        cache = WorkerPools([CacheLayer("a", 0, "recurrent state")], groups)
        engine.guard = create_guard(cache, engine.settings, ErrorBoundary(engine.settings, "worker"))
    assert pair.text("a", PROMPT) == right_text(PROMPT, 4)
    assert counts.by("unverified") == {"seal not_covered": 1, "verify not_covered": 1}
    assert "there are only 1 layers (recurrent state)" in caplog.text
