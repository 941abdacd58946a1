"""The guard in a GPU's order: on the simulated device, and on a real one if there is one."""

import random
from functools import partial

import pytest
import torch

from kvguard import Verdict
from kvguard.agents.execution import background
from kvguard.integrations.common.request import Filled, Request
from kvguard.kernels import DeviceIds
from kvguard.kernels.gpu.streams import SideStream
from tests.integrations.overlapped import (
    GRACE_SECONDS,
    OnGpu,
    OnSimulatedDevice,
    OverlappedEngine,
    OverlappedPair,
)
from tests.integrations.pair import right_text
from tests.integrations.simulated_device import SimulatedDevice
from tests.integrations.small_engine import BLOCK, TOKENS_A_STEP

PROMPT, OTHER = list(range(1, 2 * TOKENS_A_STEP + 5)), list(range(300, 340))
STEP = 0.01  # seconds

pytestmark = pytest.mark.usefixtures("counts")


@pytest.fixture
def device():
    with SimulatedDevice().installed() as device:
        yield device


@pytest.fixture(params=["simulated", "gpu"])
def new_runtime(request):
    if request.param == "simulated":
        return partial(OnSimulatedDevice, request.getfixturevalue("device"))
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return OnGpu


def text_of(engine, request_id, prompt, max_tokens=4):
    engine.add(request_id, prompt, max_tokens)
    while not engine.is_idle:
        engine.step()
    return engine.outputs[request_id]


def leave_nan_in_free_blocks(engine, source):
    """In some steps a block that nothing uses gets NaN, which the guard must zero and nothing else."""
    end_of_step = engine._advance_transfers

    def with_nan():
        end_of_step()
        unused = [block for block in engine.blocks.free if engine.blocks.key(block) is None]
        if unused and source.random() < 0.3:
            engine.runtime.enqueue(partial(engine.cache[1, source.choice(unused)].fill_, torch.nan))

    engine._advance_transfers = with_nan


def churn_with_stale_nan(pair, source, counts):
    for engine in (pair.prefill, pair.decode):
        leave_nan_in_free_blocks(engine, source)
    pair.churn([f"r{number}" for number in range(40)], source)
    assert set(counts.by("findings")) - {"pool dirty_tail worker"} == {"recycle stale_block worker"}
    assert (pair.prefill.restarts, pair.decode.restarts, counts.by("hook_errors")) == (0, 0, {})
    assert counts.by("checks", "verify").keys() == {"ok"}


@pytest.mark.parametrize("seed", range(6))
def test_no_schedule_gives_a_false_alarm_or_a_write_to_a_live_block(counts, seed):
    """Reads take from no time to several steps, and each takes effect at a random moment."""
    source = random.Random(seed)
    with SimulatedDevice(seed, bytes_per_second=10 ** (5.5 + seed)).installed() as device:
        pair = OverlappedPair(
            lambda: OnSimulatedDevice(device, partial(source.uniform, 0, 2 * STEP)), num_blocks=32
        )
        churn_with_stale_nan(pair, source, counts)


def test_reused_blocks_give_no_false_alarm(counts, new_runtime):
    churn_with_stale_nan(OverlappedPair(new_runtime, num_blocks=32), random.Random(9), counts)


@pytest.mark.parametrize("seed", range(3))
def test_no_schedule_lets_a_damaged_transfer_pass(counts, seed):
    source, damaged = random.Random(seed), []

    def damage(sequence):
        if source.random() < 0.5 and not sequence.is_aborted:
            token = source.randrange(sequence.computed, sequence.prompt_length)
            value = source.choice([9000, torch.nan])
            pair.decode.cache[source.randrange(3), sequence.table[token // BLOCK], token % BLOCK] = value
            damaged.append(sequence.request_id)

    with SimulatedDevice(seed, bytes_per_second=10 ** (5.5 + seed)).installed() as device:
        pair = OverlappedPair(lambda: OnSimulatedDevice(device, partial(source.uniform, 0, 2 * STEP)))
        pair.decode.after_transfer = damage
        pair.churn([f"r{number}" for number in range(30)], source)
    assert sorted(found.request_id for found in counts.incidents()) == sorted(damaged) != []


def test_the_simulated_device_shows_a_read_that_no_event_orders(counts, device, monkeypatch):
    scope = SideStream.launch_scope
    monkeypatch.setattr(SideStream, "launch_scope", lambda stream, from_engine: scope(stream, False))
    engine = OverlappedEngine(OnSimulatedDevice(device))
    text_of(engine, "first", PROMPT)
    text_of(engine, "hit", PROMPT)
    assert counts.by("findings") == {"kept_digest late_write worker": 1}


@pytest.mark.parametrize("value", [torch.nan, 9000])
def test_a_bad_transfer_is_computed_again(counts, new_runtime, value):
    pair = OverlappedPair(new_runtime)
    pair.decode.after_transfer = lambda sequence: pair.decode.cache[1, sequence.table[1], 3].fill_(value)
    assert pair.text("bad", PROMPT) == right_text(PROMPT, 4)
    assert [(found.check, found.blame) for found in counts.incidents()] == [("verify", "transit")]


@pytest.mark.parametrize("policy", ["observe", "recompute"])
def test_a_changed_prefix_is_computed_again_unless_it_is_only_observed(counts, new_runtime, policy):
    engine = OverlappedEngine(new_runtime(), policy=policy)
    text_of(engine, "first", PROMPT)
    engine.cache[1, engine.blocks.match(PROMPT)[2], 3] += 900
    engine.add("neighbour", OTHER, 9)
    assert (text_of(engine, "hit", PROMPT) == right_text(PROMPT, 4)) == (policy == "recompute")
    assert engine.outputs["neighbour"] == right_text(OTHER, 9)
    assert counts.by("findings") == {"kept_digest late_write worker": 1}


@pytest.mark.parametrize("token", [3, len(PROMPT) - 1, len(PROMPT) + 1], ids=["full", "partial", "generated"])
def test_nan_from_the_forward_pass_is_computed_again(counts, new_runtime, token):
    engine, spoiled = OverlappedEngine(new_runtime()), []

    def spoil_once(sequence):
        if sequence.request_id == "struck" and sequence.computed > token and not spoiled:
            spoiled.append(engine.cache[1, sequence.table[token // BLOCK], token % BLOCK].fill_(torch.nan))

    engine.after_forward = spoil_once
    engine.add("neighbour", OTHER, 9)
    assert text_of(engine, "struck", PROMPT, 6) == right_text(PROMPT, 6)
    assert (engine.outputs["neighbour"], engine.restarts) == (right_text(OTHER, 9), 1)
    assert text_of(engine, "later", PROMPT) == right_text(PROMPT, 4)


def test_nan_in_a_transfer_is_stopped_although_the_engine_was_away_past_the_timeout(
    counts, device, monkeypatch
):
    pair, later = OverlappedPair(partial(OnSimulatedDevice, device)), []
    pair.decode.after_transfer = lambda sequence: pair.decode.cache[1, sequence.table[-1]].fill_(torch.nan)
    pair.add("bad", PROMPT)
    pair.until(lambda: pair.decode.guard._checker._held)
    device.run_until(device.now + 2 * pair.decode.settings.check_timeout)
    with monkeypatch.context() as patch:
        patch.setattr(background, "submit", later.append)
        pair.decode.step()
    for work in later:
        work()
    pair.drain()
    assert pair.decode.outputs["bad"] == right_text(PROMPT, 4)
    assert counts.by("findings") == {"verify non_finite transit": 1}


def test_a_step_that_only_fills_blocks_never_waits_for_the_device(counts, device):
    engine = OverlappedEngine(OnSimulatedDevice(device))
    for number in range(4):
        engine.add(str(number), [number + 1] * (4 * number + 1), 80)
    waited = device.polled_seconds
    for _ in range(70):
        engine.step()
    assert (device.polled_seconds, counts.by("checks", "pool")["ok"] > 15) == (waited, True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the simulated device has no torch operations")
def test_a_sender_that_computes_wrongly_gives_no_wrong_answer_on_a_gpu(counts):
    pair = OverlappedPair(OnGpu)
    pair.prefill.after_forward = lambda sequence: pair.prefill.cache[1:].mul_(-3)
    assert pair.text("wrong", OTHER) == right_text(OTHER, 4)
    assert [(found.check, found.action) for found in counts.incidents()] == [("audit", "recompute")]


def test_the_audit_of_a_transfers_last_token_never_keeps_the_host_waiting_for_a_step(counts, device):
    pair = OverlappedPair(partial(OnSimulatedDevice, device), audit=True)
    pair.add("a", PROMPT)
    pair.until(lambda: pair.decode.receiving)
    pair.until(lambda: not pair.decode.receiving)
    waited = device.polled_seconds
    pair.drain()
    assert sum(counts.by("checks", "audit_token").values()) == 1
    assert device.polled_seconds - waited < STEP / 10


def test_a_healthy_transfer_makes_no_verdict(counts, new_runtime, monkeypatch):
    pair, made = OverlappedPair(new_runtime), []
    pair.text("first", OTHER)  # with the sweep's first round
    monkeypatch.setattr(Verdict, "__init__", lambda _, **fields: made.append(fields))
    assert pair.text("a", PROMPT) == right_text(PROMPT, 4)
    passed = [counts.by("checks", check) for check in ("seal", "verify", "source_recheck")]
    assert (made, passed) == ([], [{"ok": 2}] * 3)


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_transfers_own_read_gives_the_digests_for_later_hits(counts, new_runtime, side):
    pair, prompt = OverlappedPair(new_runtime), PROMPT[: TOKENS_A_STEP - 3]
    pair.text("first", [7], 1)  # with the sweep's first round
    before = counts.by("scanned_bytes", "pool")[""]
    pair.text("sent", prompt, 1)
    assert counts.by("scanned_bytes", "pool")[""] - before < counts.by("scanned_bytes", "seal")[""] / 4
    engine = getattr(pair, side)
    assert text_of(engine, "healthy", prompt) == right_text(prompt, 4)
    assert counts.by("checks", "kept_digest") == {"ok": 1}
    engine.cache[1, engine.blocks.match(prompt)[1], 3] += 900
    assert text_of(engine, "hit", prompt) == right_text(prompt, 4)
    assert counts.by("findings") == {"kept_digest late_write worker": 1}


@pytest.mark.parametrize("place", [0, None], ids=["one read", "two reads"])
def test_nan_in_a_seal_is_one_finding_even_if_the_request_is_sent_before_its_digests_come(
    counts, device, place
):
    engine = OverlappedEngine(OnSimulatedDevice(device))
    engine.cache[1, 1] = torch.nan
    entries = engine.guard.prefilled_async([Request("a", [[1, 2]], 2 * BLOCK)])
    engine.guard.filled([Filled("a", 0, [1, 2], place=place)])
    device.run_until(device.now + STEP)
    entries.is_ready()
    background.drain(60)
    assert not engine.guard.sent("a")
    engine.guard.advance()
    background.drain(60)
    engine.guard.drain()
    assert counts.by("findings") == {"seal non_finite sender": 1}


def test_a_seal_leaves_with_its_own_steps_response(counts, device):
    pair = OverlappedPair(partial(OnSimulatedDevice, device))
    pair.churn([f"r{number}" for number in range(20)], random.Random(0))
    assert (pair.prefill.late_seals, counts.by("checks", "seal")["ok"] > 15) == (0, True)


def test_nan_at_the_end_of_32k_tokens_delays_no_other_request(counts, device):
    engine = OverlappedEngine(runtime := OnSimulatedDevice(device), num_blocks=2100)
    engine.cache[:, 2048, -1] = torch.nan
    steps = []
    for request in (Request("long", [range(1, 2049)], 2048 * BLOCK), Request("short", [[2050]], BLOCK)):
        runtime.enqueue(lambda: None, is_model=True)
        steps.append((runtime.event(), engine.guard.prefilled_async([request])))
    for event, seals in steps:
        event.synchronize()
        assert seals.is_ready(GRACE_SECONDS)
        engine.guard.advance()
        assert device.now < event.time + GRACE_SECONDS
    assert [(found.request_id, found.token) for found in counts.incidents()] == [("long", 2048 * BLOCK - 1)]


@pytest.mark.parametrize(("rejected", "findings"), [([5, 9], {}), ([9], {"recycle stale_block worker": 1})])
def test_a_scrub_reads_its_ids_on_the_device_even_after_a_rejection(counts, new_runtime, rejected, findings):
    engine = OverlappedEngine(new_runtime())
    engine.cache[1, 5] = torch.nan
    engine.guard.rejected(rejected)
    engine.guard._cache.separate_pools = True  # as in SGLang
    engine.guard.allocated({0: (ids := DeviceIds(torch.tensor([4, 5], device=engine.device)))}, ())
    assert ids._ids is None
    engine.guard.drain()
    assert (counts.by("findings"), bool(engine.cache.isfinite().all())) == (findings, True)
