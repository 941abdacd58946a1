"""A transfer is `ok` only if all of it was compared, and `corrupt` only on proof."""

import pickle

import pytest
import torch

from kvguard import Identity, KVPool, Receiver, Sender, Watch
from tests.agents.test_not_blocking import held_up
from tests.agents.transfers import outcome, pair, seal, shard, verify
from tests.caches import DIMS, Paged, request

OK = ("ok", None, [])


def test_what_only_the_sender_does_not_cover_is_not_ok():
    source, target = pair()
    verdict = verify(target, [seal(source, not_covered="a draft")])
    assert (verdict.reason, "a draft" in verdict.detail) == ("not_covered", True)


@pytest.mark.parametrize("problem", ["sender_unverified", "bad_seal"])
def test_a_replica_with_no_usable_seal_may_be_the_one_that_was_read(problem):
    kv = request()
    read, other, target = shard(kv), shard(kv), shard(kv)
    other.flip(layer=0, token=0)
    seals, sender = [seal(other)], Sender(read.pool)
    if problem == "sender_unverified":
        read.tensors["layers.1"].untyped_storage().resize_(0)
        seals.append(sender.seal("r", read.blocks, 40))
    own = {"bad_seal": "it is cut short"} if problem == "bad_seal" else {}
    receiver = Receiver(target.pool)
    assert outcome(receiver.verify("r", target.blocks, 40, seals, **own)) == ("unverified", problem, [])
    target.put(torch.nan, layer=0, token=30)
    assert outcome(receiver.verify("r", target.blocks, 40, seals, **own))[:2] == ("corrupt", "unknown")


def test_a_rank_that_could_not_seal_excuses_no_fault_in_other_heads():
    kv = request()
    failing, target = shard(kv, slice(2, 4)), shard(kv)
    sender = Sender(failing.pool)
    failing.tensors["layers.1"].untyped_storage().resize_(0)
    target.flip(layer=0, token=0, head=1)
    seals = [seal(shard(kv, slice(0, 2))), sender.seal("r", failing.blocks, 40)]
    assert verify(target, seals).blame == "transit"


@pytest.mark.parametrize("sealed", [1, 58])
def test_more_tokens_than_the_sender_computed_are_corrupt(sealed):
    kv = request(tokens=59)
    seals = [seal(shard({name: values[:, :sealed] for name, values in kv.items()}))]
    verdict = verify(target := shard(kv), seals, policy="fail")
    assert (verdict.action, verdict.blame, verdict.differs) == ("fail", "config", "num_tokens")
    held = Receiver(target.pool).verify("r", target.blocks, 59, seals, sender_tokens=59)
    assert outcome(held) == ("unverified", "tokens_not_sealed", [])


def test_a_late_write_is_caught_with_no_seal():
    target = pair()[1]
    receiver = Receiver(target.pool)
    verdict = receiver.verify("r", target.blocks, 40)
    assert receiver.recheck("r", verdict).reason == "no_seal"
    target.flip(layer=2, token=20)
    late = receiver.recheck("r", verdict)
    assert (*outcome(late), late.kind, late.layer) == ("corrupt", "receiver", [2], "late_write", "layers.2")


def test_a_tensor_that_was_given_other_memory_is_not_ok():
    source, target = pair()
    sealed, receiver, tensor = seal(source), Receiver(target.pool), target.tensors["layers.0"]
    tensor.data = torch.full_like(tensor, torch.nan)
    assert receiver.verify("r", target.blocks, 40, [sealed]).reason == "cache_changed"


def test_stale_bytes_that_match_a_replaced_seal_are_not_ok():
    source, target = pair()
    old = seal(source, identity=Identity(worker="p"))
    source.flip(layer=0, token=0)
    new = seal(source, identity=Identity(worker="p"))
    assert [verify(target, seals).status for seals in ([old, new], [new, old])] == ["unverified"] * 2
    target.flip(layer=0, token=0)
    assert outcome(verify(target, [old, new])) == OK


def test_heads_in_one_row_cannot_be_compared_with_heads_on_two_ranks():
    kv = request()
    target = shard(kv)
    flat = {name: tensor.flatten(3) for name, tensor in target.tensors.items()}
    receiver = Receiver(KVPool.from_tensors(flat, "kv block token dim"))
    seals = [seal(shard(kv, heads)) for heads in (slice(0, 2), slice(2, 4))]
    assert outcome(receiver.verify("r", target.blocks, 40, seals)) == ("unverified", "incomparable", [])


class TestOnUnverified:
    @pytest.mark.parametrize("action", ["continue", "recompute", "fail"])
    def test_it_acts_on_unverified_transfers_alone(self, action, monkeypatch):
        monkeypatch.setenv("KVGUARD_ON_UNVERIFIED", action.title())
        source, target = pair()
        verdict = verify(target, [])
        assert (verdict.action, verdict.bad_blocks) == (action, [] if action == "continue" else [1, 2, 5])
        assert verify(target, [seal(source)]).action == "continue"
        assert verify(target, [], start_token=40).action == "continue", "nothing was received"

    def test_a_check_that_is_withdrawn_has_it_too(self):
        source, target = pair()
        receiver = Receiver(target.pool, on_unverified="fail")
        with held_up():
            (late := receiver.verify_async("r", target.blocks, 40, [seal(source)])).withdraw()
        assert (late.result().reason, late.result().action) == ("timeout", "fail")

    def test_a_recheck_with_nothing_to_compare_with_has_it_too(self):
        source, target = pair()
        receiver = Receiver(target.pool, on_unverified="fail")
        sent = pickle.loads(pickle.dumps(receiver.verify("r", target.blocks, 40, [seal(source)])))
        assert (receiver.recheck("r", sent).reason, receiver.recheck("r", sent).action) == (
            "not_kept",
            "fail",
        )

    def test_a_watch_has_it_for_blocks_that_are_about_to_be_served(self):
        watch = Watch(pair()[0].pool, on_unverified="recompute")
        assert [watch.prefix_hit([7]).action, watch.reloaded([7], [None]).action] == ["recompute"] * 2

    def test_an_unknown_name_is_refused(self):
        with pytest.raises(ValueError, match="unknown on_unverified 'observe': use one of continue"):
            Receiver(pair()[0].pool, on_unverified="observe")


class TestArguments:
    def test_a_set_is_no_block_table(self):
        with pytest.raises(ValueError, match="set"):
            Sender(pair()[0].pool).seal("r", {7, 3, 9}, 40)

    def test_text_is_no_switch(self):
        with pytest.raises(ValueError, match="zero"):
            Watch(pair()[0].pool, zero="false")

    def test_a_table_may_be_padded_past_its_last_token_and_not_before(self):
        source, target = pair()
        receiver, seals = Receiver(target.pool), [seal(source)]
        assert receiver.verify("r", torch.tensor([1, 2, 5, -1, -1]), 40, seals).status == "ok"
        with pytest.raises(ValueError, match=r"-1|do not fit"):
            receiver.verify("r", [1, 2, -1], 40, seals)

    @pytest.mark.parametrize("pairs", [False, True])
    def test_layers_may_be_a_list_of_tensors_or_of_pairs(self, pairs):
        tensors = list(Paged(request(), [7, 3, 9]).tensors.values())
        whole = KVPool.from_tensors({f"layers.{n}": each for n, each in enumerate(tensors)}, DIMS)
        listed = [tuple(each) for each in tensors] if pairs else tensors
        pool = KVPool.from_tensors(listed, DIMS.removeprefix("kv ") if pairs else DIMS)
        assert pool.scan([7, 3, 9], 40, digest=True) == whole.scan([7, 3, 9], 40, digest=True)
