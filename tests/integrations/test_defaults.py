"""What the small engine's clients get with no setting: the right text or an error, and no false alarm."""

from base64 import b64decode

import pytest
import torch

from benchmarks.campaigns import healthy
from kvguard import KVPool, Part, Receiver, Seal, Sender
from kvguard.agents.fingerprint import Content
from kvguard.agents.work_queue import drain_all
from kvguard.events.keys import write_keys
from kvguard.integrations.common.audits import PASSES_TO_BE_TRUSTED
from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Audit, Filled, PrefixHit
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.start import create_guard
from tests.integrations.pair import Pair, right_text, text_of
from tests.integrations.small_engine import BLOCK, Engine

PROMPT = list(range(1, 2 * BLOCK + 9))
RIGHT = right_text(PROMPT, 4)

pytestmark = pytest.mark.usefixtures("counts")


def prompts(count):
    return [list(range(first, first + 40)) for first in range(1, 400, 7)][:count]


def spoil_token(engine, token, times):
    """Puts NaN into a token's KV just after the forward pass has written it."""
    spoiled_tries = set()

    def spoil(sequence):
        is_due = len(spoiled_tries) < times and engine.restarts not in spoiled_tries
        if sequence.request_id == "struck" and is_due and token < sequence.computed:
            engine.cache[1, sequence.table[token // BLOCK], token % BLOCK] = torch.nan
            spoiled_tries.add(engine.restarts)

    engine.after_forward = spoil


@pytest.mark.parametrize("token", [3, 2 * BLOCK + 2, len(PROMPT) + 1], ids=["full", "partial", "generated"])
@pytest.mark.parametrize("times", [1, 2])
def test_nan_in_a_requests_own_kv_is_computed_again_once_and_leaves_nothing_behind(counts, token, times):
    spoil_token(engine := Engine(num_blocks=12), token, times)
    engine.add("neighbour", other := list(range(100, 120)), 4)
    assert text_of(engine, "struck", PROMPT) == (RIGHT if times == 1 else None)
    assert engine.outputs["neighbour"] == right_text(other, 4)
    for prompt in (PROMPT, *prompts(8)):
        assert text_of(engine, "later", prompt) == right_text(prompt, 4)
    assert counts.by("findings", "recycle") == {}


def test_nan_in_a_filled_block_stops_its_request_even_if_the_logits_hide_it(counts):
    spoil_token(engine := Engine(logits_guard=False), 3, 1)
    assert text_of(engine, "struck", long := PROMPT * 4) == right_text(long, 4)
    assert [(each.request_id, each.action) for each in counts.incidents()] == [("struck", "recompute")]


def compute_wrongly(engine):
    def scale(sequence):
        slots = engine.cache[1:, sequence.table]
        engine.cache[1:, sequence.table] = torch.where(slots > 0, -3 * slots, slots)

    engine.after_forward = scale


def test_a_sender_that_computes_wrongly_gives_no_wrong_answer_and_is_trusted_again_once_repaired(counts):
    compute_wrongly((pair := Pair()).prefill)
    wrong, repaired = prompts(12)[:3], prompts(12)[3:]
    for prompt in wrong:
        assert pair.text("wrong", prompt) == right_text(prompt, 4)
    assert [(each.check, each.action) for each in counts.incidents()] == [("audit", "recompute")] * 3
    pair.prefill.after_forward = lambda sequence: None
    for prompt in repaired:
        assert pair.text("repaired", prompt) == right_text(prompt, 4)
    assert counts.by("checks", "audit") == {"corrupt": 3, "ok": PASSES_TO_BE_TRUSTED}


def test_a_transfer_that_was_verified_just_before_its_sender_was_found_wrong_is_computed_again():
    pair, (prompt,) = Pair(), prompts(1)
    pair.prefill.after_forward = lambda sequence: pair.prefill.cache[:, sequence.table[0]].mul_(-3)
    pair.add("a", prompt)
    pair.until(lambda: pair.decode.guard._decode.verified("a"))
    sender = pair.decode.guard._decode.verified("a").seals[0].sender.worker
    pair.decode.guard._audits._passes_due[sender] = PASSES_TO_BE_TRUSTED
    pair.drain()
    assert pair.decode.outputs["a"] == right_text(prompt, 4)


def test_what_a_sender_sent_before_it_was_found_wrong_gives_no_more_hits():
    pair, (earlier, wrong) = Pair(), prompts(2)
    pair.text("earlier", earlier)
    assert pair.decode.blocks.match(earlier)
    compute_wrongly(pair.prefill)
    pair.text("wrong", wrong)
    assert not pair.decode.blocks.match(earlier)


@pytest.mark.parametrize("step", [0, 1], ids=["one token", "two by turns"])
def test_a_run_that_is_far_off_is_computed_again_and_is_no_alarm(counts, step):
    compute_wrongly((pair := Pair("fail")).prefill)
    for token in range(1, 21):
        assert pair.text("run", run := [token, token + step] * 20) == right_text(run, 4)
    assert not counts.incidents()


@pytest.mark.parametrize("name", ["weights/norms", "lora"])
@pytest.mark.parametrize("is_alike", [True, False])
def test_weights_that_only_look_different_cost_one_recomputation_and_no_alarm(counts, name, is_alike):
    pair = Pair()
    pair.prefill.keys, pair.decode.keys = {name: "one"}, {name: "other"}
    if not is_alike:
        compute_wrongly(pair.prefill)
    for prompt in prompts(3):
        assert pair.text("a", prompt) == right_text(prompt, 4)
    assert counts.by("checks", "verify") == {"unverified": 1} | ({"ok": 2} if is_alike else {"corrupt": 3})


def test_a_sender_that_is_quantised_otherwise_gets_the_widest_tolerance(counts):
    pair = Pair()
    pair.prefill.keys, pair.decode.keys = {"weights/fp8": "a"}, {"weights/bf16": "b"}
    tolerance = pair.decode.guard._audits._auditor._audited[0].tolerance
    tolerance._limit = tolerance._least
    pair.prefill.after_forward = lambda sequence: healthy.round_otherwise(pair.prefill, sequence, 0.4)
    for first in range(1, 13):
        prompt = [*range(100 + first, 140 + first), 10 + first]
        assert pair.text("a", prompt) == right_text(prompt, 4)
    guard, table = pair.decode.guard, pair.decode.blocks.match(prompt)
    guard.save_for_audit(Audit("audit", "hit", [table], [BLOCK], 2 * BLOCK, "cache", prompt))
    pair.decode.cache[:, table] *= 1.03  # as this worker's own weights would compute it
    guard.recomputed("audit", [table])
    assert (guard.decisions(), counts.incidents(), pair.decode.restarts) == ([], [], 0)


@pytest.fixture
def signing(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGUARD_KEY_FILE", str(write_keys(tmp_path)[1]))
    return Pair("fail")


@pytest.mark.parametrize("fault", ["another prompt's seal", "changed bytes", "nan"])
def test_a_seal_that_a_client_made_costs_a_recomputation_and_blames_nobody(counts, signing, fault):
    handoff = signing.prefilled("a", PROMPT)
    (entry,) = (signing.prefilled("b", PROMPT[::-1]) if "seal" in fault else handoff).envelope["seals"]
    handoff.envelope["seals"] = [entry | {"mac": "0" * 32}]
    signing.prefill.cache[1, handoff.table[0], 3] += {"changed bytes": 9, "nan": torch.nan}.get(fault, 0)
    signing.decode.add("a", PROMPT, 4, handoff=handoff)
    signing.until(lambda: "a" in signing.decode.outputs)
    found = [(each.blame, each.sender) for each in counts.incidents() if each.check == "verify"]
    assert (signing.decode.outputs["a"], found) == (
        (None, [("unknown", None)]) if fault == "nan" else (RIGHT, [])
    )


def test_a_signed_seal_still_proves_damage(counts, signing):
    signing.decode.after_transfer = lambda sequence: signing.decode.cache[0, sequence.table[0]].add_(9)
    assert (signing.text("a", PROMPT), counts.by("findings")) == (None, {"verify digest_mismatch transit": 1})


def test_only_who_has_the_key_can_test_a_guess_against_a_seal(signing, monkeypatch):
    seals = [
        Seal.from_bytes(b64decode(signing.prefilled(name, PROMPT).envelope["seals"][0]["seal"]))
        for name in "ab"
    ]
    assert [each._manifest.token_hash for each in seals] == [None, None]
    assert seals[0]._manifest.salted.hashes != seals[1]._manifest.salted.hashes
    guess = Content.checked(PROMPT[::-1], None, 0)
    assert signing.decode.guard._decode._fingerprint.mismatch(seals[0], guess, {}).differs == "token_ids"
    monkeypatch.delenv("KVGUARD_KEY_FILE")
    assert Engine().guard._decode._fingerprint.mismatch(seals[0], guess, {}) is None


@pytest.mark.parametrize(
    ("sender", "receiver", "outcomes"),
    [
        ("one", "other", [("unverified", "bad_seal")] * 2),
        ("one", None, [("unverified", "bad_seal")] * 2),
        (None, "one", [("ok", None), ("corrupt", None)]),
    ],
)
def test_a_prompt_that_could_not_be_compared_for_want_of_a_key_is_never_ok(
    tmp_path, monkeypatch, sender, receiver, outcomes
):
    def agent(kind, key):
        monkeypatch.setenv("KVGUARD_KEY_FILE", str(write_keys(tmp_path / key)[1]) if key else "")
        return kind(pool)

    pool = KVPool.from_tensors([torch.ones(2, BLOCK, 8)], "block token dim")
    seal = agent(Sender, sender).seal("a", [1], 3, token_ids=[1, 2, 3])
    verify = agent(Receiver, receiver).verify
    verdicts = [verify("a", [1], 3, [seal], token_ids=ids) for ids in ([1, 2, 3], [3, 2, 1])]
    assert [(verdict.status, verdict.reason) for verdict in verdicts] == outcomes
    assert verify("a", [1], 3, [seal]).status == "ok"


@pytest.mark.parametrize(("scale", "value", "kind"), [(0.0, 1, "config_mismatch"), (1.0, 0, "fp8_range")])
def test_a_server_with_no_transfers_checks_its_fp8_values_and_scales(counts, scale, value, kind):
    kv = torch.full((8, BLOCK, 2, 16), value).to(torch.float8_e4m3fn)
    layer = CacheLayer("layers.0", 0, Part(kv, "block token head dim", "fp8_e4m3"), scales=lambda: [scale])
    settings = GuardSettings()
    guard = create_guard(
        WorkerPools([layer], [CacheGroup(BLOCK)]), settings, ErrorBoundary(settings, "worker")
    )
    guard.filled([Filled("a", 0, [1, 2])])
    guard.prefix_hit(PrefixHit("b", {0: [1, 2]}))
    assert [each.action for each in guard.decisions()] == ([] if scale else ["recompute"])
    drain_all(60)
    assert kind in {each.kind for each in counts.incidents()}


def test_healthy_traffic_of_every_awkward_kind_raises_no_alarm_and_is_seldom_computed_again(counts, tmp_path):
    result = healthy.run(400, tmp_path)
    assert (counts.incidents(), result.wrong) == ([], 0)
    assert result.computed_again < 8
