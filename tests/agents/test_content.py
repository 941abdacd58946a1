"""Seals and kept digests are bound to whose KV they cover, so intact bytes under the wrong key are found."""

import pytest
import torch

from kvguard import KVPool, Receiver, Sender, Watch
from tests.agents.transfers import outcome, pair, seal, verify
from tests.caches import DIMS, Paged, request

IDS, KEYS = list(range(48)), ["lora-a", b"\x00image"]


class TestSeals:
    @pytest.mark.parametrize(
        ("here", "named"),
        [
            (["lora-b", b"\x00image"], "extra_keys[0]"),
            (["lora-a", b"\x01image"], "extra_keys[1]"),
            (KEYS[::-1], "extra_keys[0]"),
            (KEYS[:1], "other extra_keys"),
            ([], "other extra_keys"),
            ([b"lora-a\x00image"], "extra_keys[0]"),
        ],
    )
    def test_other_keys_are_corrupt_and_named(self, here, named):
        source, target = pair()
        verdict = verify(target, [seal(source, extra_keys=KEYS)], extra_keys=here)
        assert (*outcome(verdict), verdict.differs) == ("corrupt", "config", [1, 2, 5], "extra_keys")
        assert named in verdict.detail

    def test_the_same_keys_or_none_on_one_side_are_ok(self):
        source, target = pair()
        for there, here in [(KEYS, (b"lora-a", "\x00image")), (KEYS, None), (None, KEYS), ([], [])]:
            assert verify(target, [seal(source, extra_keys=there)], extra_keys=here).status == "ok"

    def test_a_key_is_not_in_the_seal(self):
        assert b"secret salt" not in seal(pair()[0], extra_keys=["secret salt"]).to_bytes()

    @pytest.mark.parametrize("keys", ["lora", {"a"}, [1], 7])
    def test_keys_that_are_no_list_of_text_are_refused(self, keys):
        with pytest.raises(ValueError, match="extra_keys must be"):
            seal(pair()[0], extra_keys=keys)

    @pytest.mark.parametrize("scale", [torch.nan, torch.inf, 0.0, -1.0])
    def test_an_impossible_scale_is_corrupt_even_on_both_sides_and_from_the_live_tensor(self, scale):
        (source, target), live = pair(), torch.tensor(1.0)
        scales = {"kv_scales": {"layers.1": (live, 0.5)}}
        sender, receiver = Sender(source.pool, **scales), Receiver(target.pool, **scales)
        live.fill_(scale)
        sealed = sender.seal("r", source.blocks, 40)
        for verdict in (receiver.verify("r", target.blocks, 40, [sealed]), verify(target, [sealed])):
            assert (verdict.blame, verdict.differs, verdict.layer) == ("config", "kv_scales", "layers.1")
        assert sealed.status == receiver.verify("r", target.blocks, 40).status == "corrupt"


class TestKeptDigests:
    @pytest.fixture
    def cache(self):
        cache = Paged(request(tokens=48), [1, 2, 3])
        cache.scale = torch.tensor(1.0)
        cache.watch = Watch(cache.pool, policy="recompute", kv_scales={"layers.0": cache.scale})
        cache.watch.keep(cache.blocks, token_ids=IDS, extra_keys=KEYS)
        return cache

    @pytest.mark.parametrize("check", ["prefix_hit", "reloaded"])
    @pytest.mark.parametrize(
        ("ids", "keys", "differs", "bad"),
        [
            (IDS, KEYS, None, []),
            (None, None, None, []),
            ([*IDS, 99], KEYS, None, []),
            ([*IDS[:20], 99, *IDS[21:]], KEYS, "token_ids", [2, 3]),
            (IDS, ["lora-b", KEYS[1]], "extra_keys", [1, 2, 3]),
            (IDS, [], "extra_keys", [1, 2, 3]),
        ],
    )
    def test_a_block_is_bound_to_its_keys_and_to_all_tokens_up_to_its_end(
        self, cache, check, ids, keys, differs, bad
    ):
        digests = [cache.watch.digests(cache.blocks)] if check == "reloaded" else []
        verdict = getattr(cache.watch, check)(cache.blocks, *digests, token_ids=ids, extra_keys=keys)
        assert (verdict.differs, verdict.bad_blocks) == (differs, bad)
        assert (verdict.blame, verdict.action) == (("config", "recompute") if bad else (None, "continue"))

    def test_a_request_that_wrongly_hits_a_block_does_not_spoil_it_for_its_owner(self, cache):
        assert cache.watch.prefix_hit([1], token_ids=IDS[::-1]).status == "corrupt"
        assert cache.watch.prefix_hit([1], token_ids=IDS).status == "ok"

    def test_a_block_that_is_stored_under_another_key_is_found_when_it_is_reloaded(self, cache):
        other = {"token_ids": IDS[::-1]}
        assert cache.watch.reloaded([1], cache.watch.digests([1], **other), **other).differs == "token_ids"

    def test_blocks_may_begin_in_the_middle_of_a_request(self, cache):
        verdicts = [cache.watch.prefix_hit([2], token_ids=IDS, start_token=start) for start in (16, 0)]
        assert [each.status for each in verdicts] == ["ok", "corrupt"]
        with pytest.raises(ValueError, match="give all from token 0"):
            cache.watch.prefix_hit([2], token_ids=IDS[16:32], start_token=16)

    def test_a_scale_that_changed_since_is_found(self, cache):
        cache.scale.fill_(2)
        assert cache.watch.prefix_hit([1]).differs == "kv_scales"


@pytest.mark.parametrize(("written", "read"), [("bf16", torch.float16), ("fp8_e4m3", torch.float8_e5m2)])
def test_the_same_bytes_reloaded_as_another_format_are_not_ok(written, read):
    cache = Paged(request(tokens=16, format=written), [1])
    (watch := Watch(cache.pool)).keep([1])
    other = KVPool.from_tensors({name: tensor.view(read) for name, tensor in cache.tensors.items()}, DIMS)
    verdict = Watch(other).reloaded([1], watch.digests([1]))
    assert (verdict.blame, verdict.differs) == ("config", "format")


def test_to_record_a_digest_is_no_passed_comparison(counts):
    watch, opaque = (Watch(Paged(request(tokens=16), [1], format=own).pool) for own in (None, "opaque"))
    watch.keep([1])
    assert (opaque.keep([1]).reason, counts.by("checks", "kept_digest")) == ("opaque", {})
    assert [each.prefix_hit([1]).status for each in (watch, opaque)] == ["ok", "ok"]
    assert counts.by("checks", "kept_digest") == {"ok": 2}


@pytest.mark.parametrize(("policy", "action"), [("observe", "continue"), ("fail", "fail")])
def test_a_bad_reload_has_the_policys_action_and_its_next_hit_is_bad_too(monkeypatch, policy, action):
    monkeypatch.setenv("KVGUARD_POLICY", policy)
    cache = Paged(request(tokens=16), [1])
    (watch := Watch(cache.pool)).keep([1])
    digests = watch.digests([1])
    cache.flip(layer=0, token=0)
    verdicts = watch.reloaded([1], digests), watch.prefix_hit([1])
    assert [(each.status, each.action) for each in verdicts] == [("corrupt", action)] * 2
