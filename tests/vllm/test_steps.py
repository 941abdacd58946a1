"""What takes a hand on each step to bring about: races, delays, failures of our own, and long runs."""

import copy
import gc
import random
import threading
import time
from base64 import b64decode
from collections import Counter
from contextlib import ExitStack, closing

import pytest
import torch

from kvguard.agents import Seal, Verdict, reporter
from kvguard.agents.execution import background
from kvguard.agents.health.blocks import KEPT
from kvguard.agents.sender import SealCheck
from kvguard.integrations.common.decode import DecodeSide
from kvguard.integrations.common.plugin import UnguardedError
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefill import PendingEntries, PrefillSide
from kvguard.integrations.common.request import FIRST_MEDIA_TOKEN
from kvguard.integrations.common.scans import PoolScans
from kvguard.integrations.vllm import scheduler_hooks, seals
from kvguard.integrations.vllm.audits import is_audit
from kvguard.integrations.vllm.introspect import ScheduledStep
from kvguard.integrations.vllm.metadata import GuardMetadata
from kvguard.integrations.vllm.scheduler import SchedulerGuard
from kvguard.kernels.cpu import CpuBackend
from kvguard.pool import KVPool
from tests.integrations.leftovers import leftovers
from tests.tally import Tally
from tests.vllm.rig import GARBAGE, Engine, Pair, after_more_steps, right_text
from tests.vllm.servers import BLOCK, guarded, stock

PROMPT, OTHER = list(range(1, 151)), list(range(300, 400))
either_scheduler = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


@pytest.fixture
def tally(collector):
    return Tally(collector)


@pytest.fixture
def start(template, sweep_clock, tally):
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            closing(Pair(template, *arguments, **options))
        )


@pytest.fixture
def gate(monkeypatch):
    """A backend whose results lag, as a GPU's do: none comes while this is clear."""
    start, gate = CpuBackend.start, threading.Event()

    def delayed(backend, jobs, in_background):
        wait = start(backend, jobs, in_background)
        return (lambda: gate.wait(120) and wait()) if in_background else wait

    monkeypatch.setattr(CpuBackend, "start", delayed)
    monkeypatch.setattr(KVPool, "is_async", True)
    gate.set()
    yield gate
    gate.set()


def prefilled(pair, name, prompt):
    pair.prefill.add(name, prompt, 1, {"do_remote_decode": True})
    pair.until(lambda: name in pair.prefill.finished)
    return pair.prefill.finished[name].kv_transfer_params


def state_of(pair):
    """Returns all that the connectors still keep for requests, by the name of each part that keeps any."""
    found = {}
    for side, engine in (("prefill", pair.prefill), ("decode", pair.decode)):
        scheduler = engine.scheduler.kvguard.guard
        found[f"{side} seals"] = list(scheduler.seals.by_serial)
        found[f"{side} worker"] = leftovers(
            engine.guard, engine.worker.kvguard.rank._due, request_ids=engine.request_ids
        )
        found[f"{side} scheduler"] = leftovers(scheduler, request_ids=engine.request_ids)
    return {name: entries for name, entries in found.items() if entries}


def holds_a_request(engine):
    return bool(engine.guard._checker._held)


def state_some_steps_later(pair):
    return after_more_steps(lambda: state_of(pair), pair.prefill, pair.decode)


def test_the_stand_in_model_shows_damage(start):
    pair = start("observe")
    params = prefilled(pair, "a", PROMPT)
    pair.prefill.values[1, params["remote_block_ids"][0][-1], 0, -1] = torch.nan
    pair.decode.add("a", PROMPT, 2, params)
    pair.drain()
    assert pair.decode.texts["a"] == [GARBAGE] * 2


@either_scheduler
def test_a_prompt_is_read_twice_to_send_it_and_once_to_receive_it_with_no_verdict(
    start, overlap, monkeypatch
):
    pair, rows, made = start("recompute", overlap), Counter(), []
    pair.text("first", OTHER, 1)  # with the sweep's first round
    pair.drain()

    def count_rows(backend, jobs, in_background, original=CpuBackend.start):
        rows[backend] += sum(sum(job.bounds[1::2]) - sum(job.bounds[::2]) for job in jobs)
        return original(backend, jobs, in_background)

    monkeypatch.setattr(CpuBackend, "start", count_rows)
    monkeypatch.setattr(Verdict, "__init__", lambda _, **fields: made.append(fields))
    prompt = list(range(1, 4 * BLOCK - 3))  # which one step computes
    assert pair.text("a", prompt, 1) == right_text(prompt, 1)
    pair.drain()
    assert ([round(count / len(prompt)) for count in rows.values()], made) == ([2, 1], [])


@either_scheduler
def test_faults_among_healthy_requests_are_recomputed(start, tally, gate, overlap):
    pair, rng = start("recompute", overlap), random.Random(0)

    def spoil_some(name, table):
        if name.endswith("0") and pair.prefill.scheduler.requests[name].num_tokens <= BLOCK * len(table):
            pair.prefill.values[2, table[-1], 1, 0] = torch.nan

    pair.prefill.after_forward = spoil_some
    pair.churn(map(str, range(100)), rng)
    assert 5 <= len(tally.incidents(check="verify")) == len(tally.incidents(check="verify", blame="sender"))
    tally.none("findings", blame="transit")
    tally.none("hook_errors")
    assert state_some_steps_later(pair) == {}


@either_scheduler
def test_preemption_on_either_side_is_no_alarm(start, tally, overlap):
    pair, rng = start("fail", overlap, kv_lease_duration=600), random.Random(1)
    prompts = {str(number): [rng.randint(1, 499) for _ in range(90)] for number in range(14)}
    for name, prompt in prompts.items():  # a router that leaves max_tokens as the client set it
        pair.prefill.add(name, prompt, 130, {"do_remote_decode": True})

    def all_are_answered():
        background.drain(60)  # slow checks would let the requests in one by one, and none be preempted
        for name in prompts.keys() & pair.prefill.finished.keys() - pair.decode.texts.keys():
            params = pair.prefill.finished[name].kv_transfer_params
            # vLLM takes the last of the offered blocks for the prompt's.
            params.update(remote_block_ids=[params["remote_block_ids"][0][:3]], remote_num_tokens=90)
            pair.decode.add(name, prompts[name], 200, params)
        return len(pair.decode.finished) == len(prompts)

    pair.until(all_are_answered)
    pair.drain()
    assert min(pair.prefill.preemptions, pair.decode.preemptions) > 0
    assert pair.decode.texts == {name: right_text(prompt, 200) for name, prompt in prompts.items()}
    tally.expect(len(prompts), "checks", check="verify", status="ok")
    tally.none("findings")
    assert state_some_steps_later(pair) == {}


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_nothing_is_left_of_many_requests_of_which_a_tenth_are_aborted(start, tally, monkeypatch):
    monkeypatch.setattr(reporter, "_MAX_TRACED", 256)  # so that this table is full at the first count
    pair, rng = start("fail", overlap=True, kv_lease_duration=12), random.Random(2)

    def objects_after(names):
        pair.churn(map(str, names), rng)
        assert state_some_steps_later(pair) == {}  # an aborted request holds its blocks for the lease
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(400))
    assert objects_after(range(400, 10_400)) - before < 500
    assert tally.count("checks", check="verify", status="ok") > 9000
    tally.none("findings")
    tally.none("hook_errors")


@either_scheduler
def test_a_slow_seal_holds_back_its_own_response_and_no_step(start, gate, overlap):
    pair, began = start(overlap=overlap, kvguard={"seal_timeout": 60}), time.time()
    prefill = pair.prefill
    gate.clear()
    prefill.add("slow", OTHER, 1, {"do_remote_decode": True})
    prefill.add("local", PROMPT, 20)
    pair.until(lambda: "local" in prefill.finished)
    assert (prefill.status("slow"), "slow" in prefill.finished) == ("FINISHED_LENGTH_CAPPED", False)
    gate.set()
    pair.until(lambda: "slow" in prefill.finished)
    params = prefill.finished["slow"].kv_transfer_params
    (entry,) = params["kvguard"]["seals"]
    assert (Seal.from_bytes(b64decode(entry["seal"])).status, prefill.texts["slow"]) == (
        "ok",
        right_text(OTHER, 1),
    )
    assert params["kvguard"]["lease_ends"] > began


def test_a_request_that_goes_on_past_its_prompt_is_sealed_before_the_next_step(start, gate):
    pair = start()
    gate.clear()
    threading.Timer(0.5, gate.set).start()
    pair.prefill.add("longer", OTHER, 3, {"do_remote_decode": True})
    pair.prefill.step()
    assert gate.is_set()


def test_a_response_is_sent_with_no_seal_if_its_rank_never_answers(start, gate, monkeypatch):
    monkeypatch.setattr(seals, "_SPARE_SECONDS", 0)
    monkeypatch.setattr(PendingEntries, "is_ready", lambda *_: False)
    assert prefilled(start(kvguard={"seal_timeout": 0.1}), "a", OTHER)["kvguard"]["seals"] == []


def test_nan_under_a_slow_seal_is_one_finding(start, tally, gate):
    pair = start("observe")
    pair.prefill.after_forward = lambda name, table: pair.prefill.values[0, table[0]].fill_(torch.nan)
    gate.clear()
    threading.Timer(0.5, gate.set).start()
    prefilled(pair, "a", OTHER)
    tally.expect(1, "findings", check="seal")
    tally.none("findings", check="kept_digest")


def test_a_seal_that_comes_too_late_says_so_and_still_cleans_the_prefix_cache(start, tally, gate):
    pair = start(kvguard={"seal_timeout": 0.1})
    pair.prefill.after_forward = lambda name, table: pair.prefill.values[0, table[0]].fill_(torch.nan)
    gate.clear()
    params = prefilled(pair, "late", OTHER)
    (entry,) = params["kvguard"]["seals"]
    assert Seal.from_bytes(b64decode(entry["seal"])).reason == "timeout"
    gate.set()
    pair.until(lambda: tally.incidents(check="seal"))
    pair.prefill.after_forward = lambda name, table: None
    pair.decode.add("late", OTHER, 4, params)
    pair.drain()
    assert tally.incident(check="verify")["blame"] == "unknown"
    assert pair.decode.texts["late"] == pair.text("again", OTHER) == right_text(OTHER, 4)
    tally.expect(2, "checks", check="seal")
    tally.expect(1, "findings", check="seal")


def test_a_slow_check_holds_its_own_request_and_its_source_and_no_other(start, tally, gate):
    pair = start(kvguard={"check_timeout": 600})
    params = prefilled(pair, "held", PROMPT)
    gate.clear()
    pair.decode.add("held", PROMPT, 4, params)
    pair.until(lambda: holds_a_request(pair.decode) and holds_a_request(pair.prefill))
    for engine in (pair.prefill, pair.decode):
        engine.add("local", OTHER, 20)
        pair.until(lambda engine=engine: "local" in engine.finished)
    assert pair.decode.status("held") == "WAITING_FOR_REMOTE_KVS"
    assert "held" in pair.prefill.scheduler.requests
    assert state_of(pair).keys() == {"prefill worker", "decode worker", "decode scheduler"}
    gate.set()
    pair.drain()
    assert pair.decode.texts["held"] == right_text(PROMPT, 4)
    tally.expect(1, "checks", check="verify", status="ok")


def test_a_check_that_never_answers_is_unverified_and_no_alarm_once_it_does(start, tally, gate):
    pair = start("fail", kvguard={"check_timeout": 0.2})
    params = prefilled(pair, "a", PROMPT)
    gate.clear()
    pair.decode.add("a", PROMPT, 4, params)
    pair.drain()
    assert pair.decode.texts["a"] == right_text(PROMPT, 4)
    for engine in (pair.prefill, pair.decode):
        engine.cache[:, 1:].fill_(7)  # other requests have the blocks by now
    gate.set()
    tally.expect(1, "unverified", check="verify", reason="timeout")
    tally.expect(1, "unverified", check="source_recheck", reason="timeout")
    tally.none("findings")


@pytest.mark.parametrize("moment", ["transfer", "check"])
def test_an_abort_frees_the_blocks_only_when_they_are_no_longer_read_or_written(start, tally, gate, moment):
    pair = start("fail")
    params = prefilled(pair, "a", PROMPT)
    gate.clear()
    pair.decode.add("a", PROMPT, 4, params)
    pair.decode.step()
    if moment == "check":
        pair.until(lambda: holds_a_request(pair.decode))
    pair.decode.abort("a")
    if moment == "check":
        pair.step()
        assert "a" in pair.decode.scheduler.requests
    gate.set()
    pair.drain()
    tally.expect(int(moment == "check"), "checks", check="verify")
    tally.none("findings")
    assert state_some_steps_later(pair) == {}


def test_a_strict_server_recomputes_a_transfer_that_came_with_no_seal(start, tally):
    pair = start(kvguard={"on_unverified": "recompute"})
    params = prefilled(pair, "a", PROMPT)
    pair.prefill.values[:, params["remote_block_ids"][0][1]] += 1
    pair.decode.add("a", PROMPT, 4, {**params, "kvguard": None})
    pair.drain()
    assert pair.decode.texts["a"] == right_text(PROMPT, 4)
    tally.expect(1, "unverified", check="verify", reason="no_seal")


def test_an_offer_that_nobody_reads_is_rechecked_and_forgotten(start, tally):
    pair = start(kv_lease_duration=1)
    prefilled(pair, "a", PROMPT)
    pair.drain()
    tally.expect(1, "checks", check="source_recheck", status="ok")
    assert state_some_steps_later(pair) == {}


def test_damage_after_a_long_wait_is_in_transit_if_the_lease_was_renewed(start, tally):
    pair = start(kv_lease_duration=600)
    params = prefilled(pair, "a", PROMPT)
    pair.prefill.values[1, params["remote_block_ids"][0][0]] += 1
    pair.decode.add("a", PROMPT, 2, params)
    params["kvguard"]["lease_ends"] -= 700
    pair.decode.scheduler.requests["a"].arrival_time -= 700
    pair.drain()
    tally.expect(1, "findings", check="verify", blame="transit")


def test_a_states_checkpoint_counts_as_written_in_its_step(template):
    """From 0.36 that block is in no request's table."""
    with closing(Engine(template, stock("kv_both"))) as engine:
        (step := engine.scheduler.schedule()).mamba_prefill_checkpoints = {1: {"a": (32, 7), "b": (64, 9)}}
    assert ScheduledStep(step).copied_to == {7, 9}


def test_the_tokens_that_an_mtp_of_several_modules_drafts_again_are_known_on_every_version(
    template, monkeypatch
):
    from kvguard.integrations.vllm.introspect import server_spec

    monkeypatch.setattr(type(template.vllm_config), "num_prefill_lookahead_tokens", 3)
    assert server_spec(template.vllm_config).redrafted == 2


@either_scheduler
def test_the_last_token_is_judged_with_its_steps_output_and_not_before(start, tally, monkeypatch, overlap):
    pair, early = start("recompute", overlap), []
    decisions = pair.decode.guard.decisions
    monkeypatch.setattr(pair.decode.guard, "decisions", lambda: early.extend(own := decisions()) or own)
    pair.prefill.after_forward = lambda name, table: pair.prefill.values.numpy().__imul__(-3)
    assert pair.text("wrong", OTHER) == right_text(OTHER, 4)
    assert "doubt" not in [decision.cause for decision in early]
    tally.expect(1, "checks", check="audit", status="corrupt")


def test_only_the_tokens_that_were_sent_are_compared(start, tally):
    pair = start("fail", kvguard={"sweep_bytes_per_second": 0})
    pair.decode.rounding = lambda: 0.004
    pair.decode.add("local", PROMPT[:100], 1)
    pair.drain()
    assert pair.text("a", PROMPT) == right_text(PROMPT, 4)
    tally.expect(1, "checks", check="verify", status="ok")


@pytest.mark.parametrize("policy", ["observe", "recompute"])
def test_the_sweep_finds_a_cached_block_that_changed_once_and_passes_over_refilled_ones(
    start, tally, sweep_clock, policy
):
    pair, names = start(policy), map(str, range(10**6))

    def idle_until(condition):
        def stepped():
            sweep_clock.next_round()
            pair.decode.add(next(names), [1], 30)
            pair.drain()
            return condition()

        pair.until(stepped)

    pair.churn([f"churn-{number}" for number in range(60)], random.Random(3))
    pair.decode.add("cached", PROMPT, 2)
    pair.decode.step()
    block = pair.decode.scheduler.kv_cache_manager.get_block_ids("cached")[0][1]
    idle_until(lambda: pair.decode.guard.blocks.tables[0][1].states[block] == KEPT)
    tally.none("findings")
    pair.decode.values[:, block] += 1
    idle_until(lambda: tally.incidents())
    sweeps = tally.count("checks", check="kept_digest")
    idle_until(lambda: tally.count("checks", check="kept_digest") > sweeps + 20)
    found = tally.incident()
    assert (found["kind"], found["bad_blocks"]) == ("late_write", [block])
    assert (pair.text("again", PROMPT) == right_text(PROMPT, 4)) == (policy != "observe")


def test_a_poisoned_null_block_is_zeroed(start, tally):
    pair = start()
    pair.decode.cache[3, 0] = torch.nan
    pair.text("a", PROMPT)
    assert tally.incident()["kind"] == "poisoned_null_block"
    pair.until(lambda: not pair.decode.cache[:, 0].any())


def test_a_step_that_computes_nothing_reads_nothing(start, tally):
    """A sleeping engine takes one when a request is aborted, and its cache has no memory then."""
    pair = start()
    tally.expect(2, "checks", check="pool")  # after warm-up
    pair.decode.add("a", PROMPT, 1)
    pair.decode.abort("a")
    pair.drain()
    tally.none("checks", check="verify")
    tally.expect(2, "checks")


BROKEN = {
    "seal": (SealCheck, "__init__", {"seal": "internal_error", "verify": "sender_unverified"}),
    "source recheck": (PrefillSide, "_recheck", {"source_recheck": "internal_error"}),
    "verify": (DecodeSide, "_check", {"verify": "internal_error"}),
    "scrub": (PoolScans, "_scrub", {}),
    "tail": (PoolScans, "tail", {}),
    "start-up": (WorkerPools, "__init__", {"seal": "internal_error", "verify": "internal_error"}),
    "metadata": (GuardMetadata, "before_forward", {"verify": "internal_error"}),
    "scheduler": (SchedulerGuard, "allocated", {"seal": "internal_error", "verify": "internal_error"}),
    "scheduler's start-up": (SchedulerGuard, "__init__", {"verify": "internal_error"}),
    "response": (SchedulerGuard, "finished", {"verify": "no_seal"}),
}


@pytest.mark.parametrize("part", BROKEN)
def test_an_exception_of_ours_never_leaves_a_hook(start, tally, monkeypatch, part):
    owner, method, unverified = BROKEN[part]
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    pair = start("fail")
    assert pair.text("a", PROMPT) == right_text(PROMPT, 4)
    pair.drain()
    for check, reason in unverified.items():
        tally.expect(1, "unverified", check=check, reason=reason)
        tally.expect(1, "checks", check=check)
    tally.none("findings")
    assert tally.count("hook_errors") > 0


def test_context_parallel_prefill_is_unverified(start, tally, monkeypatch):
    """No backend runs it on a CPU, so only kvguard is told of it."""
    from kvguard.integrations.vllm import cache_config, rank

    def cache_groups(config, *arguments, **options):
        (config := copy.copy(config)).parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.prefill_context_parallel_size = 2
        return cache_config.cache_groups(config, *arguments, **options)

    monkeypatch.setattr(rank, "cache_groups", cache_groups)
    assert start("fail").text("a", PROMPT) == right_text(PROMPT, 4)
    tally.expect(2, "unverified", reason="not_covered")
    tally.expect(2, "checks")


def test_a_wrong_setting_is_refused_at_start_up(template):
    with pytest.raises(UnguardedError, match="no setting 'polcy'"):
        Engine(template, guarded("kv_consumer", kvguard={"polcy": "fail"}))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_that_cannot_be_computed_again_fails_and_does_not_go_on(start, tally, overlap):
    pair = start("recompute", overlap)
    pair.decode.scheduler._handle_failed_recving = lambda _: 1 / 0
    params = prefilled(pair, "a", PROMPT)
    pair.prefill.values[1, params["remote_block_ids"][0][0], 0, 0] = torch.nan
    pair.decode.add("a", PROMPT, 2, params)
    pair.drain()
    assert (pair.decode.texts["a"], pair.decode.finished["a"].finish_reason.name) == ([], "ERROR")
    tally.expect(1, "hook_errors")


def test_an_audit_that_waits_in_a_full_batch_costs_nothing_for_each_request(template, tally, monkeypatch):
    with closing(Engine(template, guarded("kv_consumer", kvguard={"audit_budget": 1}))) as engine:
        for number in range(engine.config.scheduler_config.max_num_seqs):
            engine.add(str(number), PROMPT[number : number + BLOCK + 2], 28)
        for _ in range(12):
            engine.step()
        assert [each.request_id for each in engine.scheduler.waiting if is_audit(each.request_id)]
        monkeypatch.setattr(scheduler_hooks, "is_audit", (looked_at := []).append)
        engine.step()
        assert looked_at == []


def test_a_request_whose_image_only_its_sender_had_fails_if_it_is_preempted(start, tally, monkeypatch):
    pair = start()
    monkeypatch.setattr(pair.prefill.scheduler.kvguard.guard._keys, "of", lambda _: {FIRST_MEDIA_TOKEN: "3"})
    pair.add("a", PROMPT, 20)
    pair.until(lambda: pair.decode.texts.get("a"))
    pair.decode.scheduler.reset_prefix_cache(reset_running_requests=True)
    sent = len(pair.decode.texts["a"])
    pair.drain()
    assert (pair.decode.finished["a"].finish_reason.name, len(pair.decode.texts["a"])) == ("ERROR", sent)
    assert tally.incident()["differs"] == "media"
