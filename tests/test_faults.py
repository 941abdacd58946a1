"""Each known fault: the check that catches it, the place and the blame."""

import pytest
import torch

from kvguard import Identity, KVPool, Receiver, Sender, Watch
from kvguard.testing import Faults
from tests.formats.encoders import ENCODED
from tests.formats.ranks import logical, pool_of
from tests.servers import eventually

SENT, RECEIVED, TOKENS = [7, 3, 9], [1, 2, 5], 40
IDS = list(range(TOKENS))


class Link:
    """A healthy transfer that has just landed, and the collector that hears of it."""

    def __init__(self, collector, name="fp8_per_token_head"):
        kv, self._collector = logical(ENCODED[name], 4, 3, TOKENS), collector
        self.source, self.target = (
            pool_of(ENCODED[name], kv, blocks, 16, fill=0, null_block=0) for blocks in (SENT, RECEIVED)
        )
        self.sender = Sender(self.source, identity=Identity(worker="prefill"))
        self.receiver, self.watch = Receiver(self.target), Watch(self.target)
        self.at_source, self.at_target = (
            Faults(self.source, SENT, TOKENS),
            Faults(self.target, RECEIVED, TOKENS),
        )
        self.seal = self.sealed()

    def sealed(self):
        return self.sender.seal("r", SENT, TOKENS, token_ids=IDS)

    def verify(self, ids=IDS):
        return self.receiver.verify("r", RECEIVED, TOKENS, [self.seal], token_ids=ids)

    def incidents(self, count=1):
        found = eventually(lambda: len(listed := self._collector.incidents()) == count and listed)
        return sorted((each["check"], each["kind"], each["blame"]) for each in found)


@pytest.fixture
def link(collector):
    return Link(collector)


def assert_placed(verdict, damage, exact=True):
    assert sorted(verdict.bad_blocks) == sorted(damage.blocks)
    assert verdict.layer == damage.layer
    assert (verdict.token, verdict.head) == (damage.token if exact else damage.token // 16 * 16, damage.head)


def test_nan_at_the_source(link):
    link.at_source.nan()
    damage, link.seal = link.at_target.nan(), link.sealed()
    assert_placed(link.verify(), damage)
    assert link.incidents(2) == [("seal", "non_finite", "sender"), ("verify", "non_finite", "sender")]


def test_nan_on_the_way(link):
    damage = link.at_target.nan()
    assert_placed(link.verify(), damage)
    assert link.sender.recheck("r", SENT, link.seal).status == "ok"
    assert link.incidents() == [("verify", "non_finite", "transit")]


@pytest.mark.parametrize(
    "fault",
    [
        Faults.bit_flip,
        Faults.short_transfer,
        Faults.swapped_blocks,
        Faults.shifted,
        Faults.wrong_heads,
        lambda faults: faults.missing_part("V_scale"),
    ],
    ids=["bit flip", "short transfer", "swapped blocks", "shifted", "wrong heads", "missing part"],
)
def test_finite_damage_on_the_way(link, fault):
    damage = fault(link.at_target)
    assert_placed(link.verify(), damage, exact=False)
    assert link.incidents() == [("verify", "digest_mismatch", "transit")]


@pytest.mark.parametrize("sender_first", [False, True])
def test_source_reused(link, collector, sender_first):
    at_source, at_target = link.at_source.overwrite(), link.at_target.overwrite()
    checks = [
        lambda: assert_placed(link.verify(), at_target, exact=False),
        lambda: assert_placed(
            link.sender.recheck_async("r", SENT, link.seal).result(), at_source, exact=False
        ),
    ]
    for number, check in enumerate(checks[::-1] if sender_first else checks):
        check()
        first = link.incidents(number + 1)
    assert first == [("source_recheck", "source_changed", "sender"), ("verify", "digest_mismatch", "sender")]
    assert [each.get("first_blame") for each in collector.incidents() if each["check"] == "verify"] == [
        "transit"
    ]


def test_late_write_before_the_first_use(link):
    verdict = link.verify()
    assert link.receiver.recheck("r", verdict).status == "ok"
    damage = link.at_target.overwrite()
    assert_placed(link.receiver.recheck_async("r", verdict).result(), damage, exact=False)
    assert link.incidents() == [("recheck", "late_write", "receiver")]


def test_late_write_to_a_cached_block(link):
    link.watch.keep(RECEIVED[:2])
    damage = Faults(link.target, RECEIVED[:2], 32).overwrite()
    assert link.watch.sweep(1 << 30).bad_blocks == damage.blocks
    assert link.incidents() == [("kept_digest", "late_write", "worker")]


def test_bad_reload(link):
    elsewhere = Watch(link.source)
    elsewhere.keep(SENT[:2])
    stored = elsewhere.digests(SENT[:2])
    assert link.watch.reloaded(RECEIVED[:2], stored).status == "ok"
    damage = Faults(link.target, RECEIVED[:2], 32).bit_flip()
    assert link.watch.reloaded(RECEIVED[:2], stored).bad_blocks == damage.blocks
    assert link.incidents() == [("kept_digest", "bad_reload", "worker")]


def test_other_meaning(link):
    verdict = Receiver(link.at_target.other_meaning()).verify("r", RECEIVED, TOKENS, [link.seal])
    assert (verdict.differs, verdict.layer, verdict.bad_blocks) == ("format", "layers.0", RECEIVED)
    assert link.incidents() == [("verify", "config_mismatch", "config")]


def test_other_prompt(link):
    verdict = link.verify(link.at_target.other_prompt(IDS))
    assert (verdict.differs, verdict.bad_blocks) == ("token_ids", RECEIVED)
    assert link.incidents() == [("verify", "config_mismatch", "config")]


@pytest.mark.parametrize(
    ("fault", "check", "kind"),
    [
        (Faults.stale_block, lambda watch: watch.recycled(RECEIVED), ("recycle", "stale_block")),
        (Faults.dirty_tail, lambda watch: watch.tail(RECEIVED, TOKENS), ("pool", "dirty_tail")),
        (Faults.poisoned_null_block, Watch.null_block, ("pool", "poisoned_null_block")),
        (Faults.warmup_residue, Watch.warmed_up, ("pool", "warmup_residue")),
    ],
    ids=["stale block", "dirty tail", "null block", "warm-up"],
)
def test_the_workers_own_pool(link, fault, check, kind):
    assert check(link.watch).status == "ok"
    damage = fault(link.at_target)
    verdict = check(link.watch)
    assert (verdict.bad_blocks, verdict.layer, verdict.head) == (damage.blocks, damage.layer, damage.head)
    assert verdict.token % 16 == damage.token % 16
    assert link.incidents() == [(*kind, "worker")]
    assert [check(Watch(link.target, zero=True, collector="")).status for _ in range(2)] == ["corrupt", "ok"]


def test_a_dirty_tail_is_no_fault_of_the_transfer_and_zeroing_it_spares_the_request(link):
    link.at_target.dirty_tail()
    assert link.verify().status == "ok"
    assert Watch(link.target, zero=True).tail_async(RECEIVED, TOKENS).result().detail.endswith("now zeroed")
    assert link.verify().status == "ok"


def test_latched_state(link):
    pool = KVPool.from_tensors({"mamba": torch.randn(4, 2, 50)}, "block head dim", state=True)
    damage, watch = Faults(pool, [3], 1000).nan(), Watch(pool, zero=True)
    for _ in range(2):  # an owned state is never zeroed
        assert_placed(watch.state([1, 3]), damage)
    assert link.incidents(1) == [("pool", "latched_state", "worker")]


def test_a_large_but_finite_value_is_no_alarm():
    largest = {
        str(dtype): torch.full((1, 4, 8), torch.finfo(dtype).min).to(dtype)
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float8_e5m2)
    }
    assert Watch(KVPool.from_tensors(largest, "block token dim")).warmed_up().status == "ok"


def test_a_fault_that_would_change_nothing_is_refused():
    with pytest.raises(ValueError, match="changes no byte"):
        Faults(
            KVPool.from_tensors({"layer": torch.zeros(2, 4, 8)}, "block token dim"), [0, 1], 8
        ).swapped_blocks()
