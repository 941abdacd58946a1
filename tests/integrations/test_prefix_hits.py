"""Digests of blocks as they fill, and checks at a prefix hit and before first use, on the small engine."""

import pytest
import torch

from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.prefix_cache import PrefixCacheGuard
from kvguard.integrations.common.settings import GuardSettings
from tests.integrations.pair import Pair, right_text, text_of
from tests.integrations.small_engine import BLOCK, TOKENS_A_STEP, BlockPool, Engine

PROMPT = list(range(1, 6 * BLOCK + 5))
BLOCK_BYTES = 3 * BLOCK * 2 * 4 * 4

pytestmark = pytest.mark.usefixtures("counts")


def cached(**settings):
    """Returns an engine with no sweep, and the blocks of the prompt in its prefix cache."""
    engine = Engine(sweep_bytes_per_second=0, **settings)
    text_of(engine, "first", PROMPT)
    return engine, engine.blocks.match(PROMPT)


def test_a_healthy_hit_is_ok(counts):
    engine, _ = cached(policy="fail")
    assert text_of(engine, "again", PROMPT) == right_text(PROMPT, 4)
    assert counts.by("checks", "kept_digest") == {"ok": 1}
    assert counts.by("scanned_bytes", "kept_digest") == {"": 6 * BLOCK_BYTES}


@pytest.mark.parametrize("policy", ["observe", "recompute", "fail"])
@pytest.mark.parametrize("value", [torch.nan, 9000])
def test_a_block_that_changes_right_after_it_fills_is_found_once(counts, policy, value):
    (engine, blocks), right = cached(policy=policy), right_text(PROMPT, 4)
    engine.cache[1, blocks[2], 3] = value
    text = text_of(engine, "hit", PROMPT)
    assert (text == right, text is None) == (policy == "recompute", policy == "fail")
    assert (text_of(engine, "later", PROMPT) == right) == (policy != "observe")
    found, *victims = (each for each in counts.incidents() if each.check == "kept_digest")
    assert [(each.request_id, each.kind) for each in victims] == (
        [("later", "known_bad")] if policy == "observe" else []
    )
    assert (found.kind, found.request_id, found.bad_blocks) == ("late_write", "hit", [blocks[2]])
    assert found.token == 2 * BLOCK + (0 if value == 9000 else 3)
    assert found.action == policy.replace("observe", "continue")
    assert policy != "fail" or found.reference in engine.errors["hit"]


def test_requests_that_share_a_hit_in_one_step_share_its_check_and_its_verdict(counts):
    engine, blocks = cached(policy="recompute")
    engine.cache[0, blocks[0]] += 9
    engine.add("other", [*PROMPT, 7], 4)
    assert text_of(engine, "one", PROMPT) == right_text(PROMPT, 4)
    assert engine.outputs["other"] == right_text([*PROMPT, 7], 4)
    assert counts.by("findings", "kept_digest") == {"late_write worker": 1}


def test_a_hit_is_read_whole_however_large_it_is():
    pool, settings, blocks = BlockPool(4096), GuardSettings(), list(range(1, 4000))
    guard = PrefixCacheGuard(
        pool, [CacheGroup(BLOCK, 2 << 20)], settings, ErrorBoundary(settings, "scheduler").reporter
    )
    guard.next_step()
    assert guard.hit("a", {0: blocks}, 0, []).blocks == {0: blocks}
    assert guard.hit("shares them in the same step", {0: blocks}, 0, []) is None


def test_the_sweep_goes_round_a_large_pool_in_five_minutes():
    pool, settings = BlockPool(60_000), GuardSettings()
    pool.idle_group = lambda block: 0
    guard = PrefixCacheGuard(
        pool, [CacheGroup(BLOCK, 1 << 20)], settings, ErrorBoundary(settings, "scheduler").reporter
    )
    assert len(guard.next_round().seen[0]) == 60_000 // 300


@pytest.mark.parametrize(("strictness", "text"), [("recompute", right_text(PROMPT, 4)), ("fail", None)])
def test_a_strict_server_serves_no_hit_that_it_cannot_verify(strictness, text):
    engine, blocks = cached(policy="observe", on_unverified=strictness)
    engine.guard.rewritten(blocks[2:3])  # which drops its digest
    engine.cache[0, blocks[2]] += 9
    assert text_of(engine, "hit", PROMPT) == text


def test_a_block_that_is_nan_as_it_fills_leaves_the_prefix_cache(counts):
    engine = Engine(policy="fail", logits_guard=False)
    engine.after_forward = lambda sequence: engine.cache[0, sequence.table[1]].fill_(torch.nan)
    text_of(engine, "bad", PROMPT[:TOKENS_A_STEP], 1)
    (found,) = counts.incidents()
    assert (found.check, found.kind, found.request_id) == ("kept_digest", "non_finite", "bad")
    assert engine.blocks.key(found.bad_blocks[0]) is None


def waiting_after_its_verify(pair, length):
    pair.decode.add("a", PROMPT[:length], 4, handoff=pair.prefilled("a", PROMPT[:length]))
    pair.until(lambda: pair.decode.running)
    (sequence,) = pair.decode.running
    pair.decode.running.clear()
    pair.step()
    pair.decode.running.append(sequence)
    return sequence


@pytest.mark.parametrize("length", [2, BLOCK, BLOCK + 1, len(PROMPT)])
def test_the_last_token_that_is_computed_again_is_no_late_write(counts, length):
    sequence = waiting_after_its_verify(pair := Pair("fail"), length)
    pair.decode.cache.flatten(1, 2)[:, sequence.table[-1] * BLOCK + (length - 1) % BLOCK] += 0.25
    pair.drain()
    assert pair.decode.outputs["a"] == right_text(PROMPT[:length], 4)
    assert counts.by("checks", "recheck") == {"ok": 1}


@pytest.mark.parametrize("token", [0, len(PROMPT) - 2])
def test_a_zeroing_while_a_verified_request_waits_is_caught(counts, token):
    sequence = waiting_after_its_verify(pair := Pair(), len(PROMPT))
    pair.decode.cache[2, sequence.table[token // BLOCK], token % BLOCK] = 0
    pair.drain()
    assert pair.decode.outputs["a"] == right_text(PROMPT, 4)
    assert counts.by("findings") == {"recheck late_write receiver": 1}


def test_a_request_that_did_not_wait_is_not_read_again(counts):
    Pair().text("a", PROMPT)
    assert counts.by("checks", "recheck") == {}


def test_the_sweep_passes_over_a_cached_block_that_the_step_has_yet_to_copy_to():
    pool, settings = BlockPool(8), GuardSettings()
    pool.cache(list(range(2 * BLOCK)), [1, 2])
    guard = PrefixCacheGuard(
        pool, [CacheGroup(BLOCK, 1)], settings, ErrorBoundary(settings, "scheduler").reporter
    )
    assert guard.next_round([2]).new == {0: [1]}
