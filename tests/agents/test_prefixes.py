"""Every received token is compared, wherever the receiver's own prefix ends and whatever it holds."""

import pytest

from kvguard import Receiver
from tests.agents.transfers import outcome, seal, shard, verify
from tests.caches import bits, request

OK = ("ok", None, [])


def with_own_prefix(kv, start):
    """Flips the last bit of every value before `start`, as another batch shape may."""
    own = {name: values.clone() for name, values in kv.items()}
    for values in own.values():
        bits(values)[:, :start] ^= 1
    return own


@pytest.fixture(scope="module")
def long():
    kv = request(tokens=16_000, layers=2, heads=2, dim=4)
    return kv, [seal(shard(kv, heads)) for heads in (slice(0, 1), slice(1, 2))]


@pytest.mark.parametrize("start", [1, 16, 96, 1000, 2049, 4096, 7777, 11_903, 15_990])
def test_a_long_prompt_is_ok_and_its_first_and_last_received_tokens_are_compared(long, start):
    (kv, seals), options = long, {"start_token": start, "policy": "fail"}
    target = shard(with_own_prefix(kv, start))
    assert outcome(verify(target, seals, **options)) == OK
    for token in (start, start + 1, start + 9, (start + 16_000) // 2, 15_999):
        target.flip(layer=1, token=token, head=1)
        verdict = verify(target, seals, **options)
        assert (verdict.action, verdict.blame, verdict.head) == ("fail", "transit", 1)
        assert target.blocks[token // 16] in verdict.bad_blocks
        assert not set(target.blocks[: start // 16]) & set(verdict.bad_blocks)
        target.flip(layer=1, token=token, head=1)


def test_every_place_at_which_a_short_prompts_prefix_can_end():
    kv = request(tokens=70, layers=1, heads=1, dim=4)
    sealed = seal(shard(kv))
    for start in range(70):
        target = shard(with_own_prefix(kv, start))
        assert outcome(verify(target, [sealed], start_token=start)) == OK
        target.flip(layer=0, token=start)
        assert verify(target, [sealed], start_token=start).blame == "transit"


def test_a_seal_for_prefixes_of_whole_blocks_is_smaller_and_covers_just_those(long):
    kv, seals = long
    cheap = seal(shard(kv), whole_block_prefixes=True)
    assert 3 * len(cheap.to_bytes()) < sum(len(each.to_bytes()) for each in seals)
    verdicts = [verify(shard(with_own_prefix(kv, n)), [cheap], start_token=n) for n in (16, 1008, 1000)]
    assert list(map(outcome, verdicts)) == [OK, OK, ("unverified", "prefix_differs", [])]


def test_zeroing_a_rejected_request_spares_the_prefix_in_its_first_block():
    own = with_own_prefix(kv := request(), 20)
    (target := shard(own)).flip(layer=0, token=20)
    verify(target, [seal(shard(kv))], start_token=20, policy="recompute", zero=True)
    assert target.row(layer=0, token=19).equal(own["layers.0"][0, 19, 0])
    assert not target.row(layer=0, token=20).any()


def verify_stages(stages, seals, start):
    receivers = [(Receiver(each.pool), each) for each in stages]
    partials = [own.partial(each.blocks, each.tokens, seals, start_token=start) for own, each in receivers]
    return [
        own.verify("r", each.blocks, each.tokens, seals, start_token=start, partials=partials)
        for own, each in receivers
    ]


@pytest.mark.parametrize("start", [96, 1001])
def test_pipeline_stages_compare_every_received_token_too(long, start):
    kv, seals = long
    stages = [shard(with_own_prefix(kv, start), layers=[layer]) for layer in (0, 1)]
    assert list(map(outcome, verify_stages(stages, seals, start))) == [OK, OK]
    stages[1].flip(layer=1, token=start)
    assert verify_stages(stages, seals, start)[1].blame == "transit"


@pytest.mark.parametrize("start", [0, 16, 20])
def test_pipeline_stages_may_read_different_replicas(start):
    kv = request(layers=2)
    replicas = kv, with_own_prefix(kv, 40)
    seals = [seal(shard(each)) for each in replicas]
    stages = [shard(each, layers=[layer]) for layer, each in enumerate(replicas)]
    assert list(map(outcome, verify_stages(stages, seals, start))) == [OK, OK]
