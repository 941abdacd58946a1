import pytest

from benchmarks.campaigns.transfer_models import KINDS, ModelTransfer
from benchmarks.campaigns.transfers import campaign
from kvguard import KVPool, Receiver, Sender
from tests.formats.encoders import ENCODED

FEATURES = {"a prefix", "replicas that differ", "heterogeneous TP", "heterogeneous PP", "withdrawn"}


@pytest.mark.parametrize("is_faulty", [False, True], ids=["no false alarm", "no miss"])
def test_a_short_campaign(is_faulty):
    failures, features = campaign(range(500), is_faulty)
    assert failures == []
    assert features.keys() >= ENCODED.keys() | FEATURES | set(KINDS)


def test_the_campaign_notices_a_digest_that_is_switched_off(monkeypatch):
    monkeypatch.setattr("kvguard.kernels.cpu.head_weights", lambda _, field: [0] * len(field.heads))
    monkeypatch.setattr("kvguard.kernels.dispatch.self_test_failure", lambda *_: None)
    assert len(campaign(range(30), True)[0]) > 10


def test_the_campaign_notices_a_repair_that_zeroes_too_much(monkeypatch):
    monkeypatch.setattr(KVPool, "zero_from", lambda pool, blocks, *_: pool._backend.zero(blocks, 0, False))
    assert any("a live byte changed" in failure for failure in campaign(range(60), True)[0])


def test_unlike_context_parallel_sizes_are_scanned_and_never_ok():
    transfer = next(
        each
        for seed in range(999)
        if (each := ModelTransfer(seed, False)).name == "context parallelism" and each.tokens > 50
    )
    seals = [
        Sender(cache.pools).seal("r", tables, transfer.tokens) for cache, tables, _ in [transfer.rank(0, 1)]
    ]
    cache, tables, live = transfer.rank(1, 2)
    receiver = Receiver(cache.pools)
    assert receiver.verify("r", tables, transfer.tokens, seals).reason == "part_not_sealed"
    live[5][0, 0] = float("nan")
    found = receiver.verify("r", tables, transfer.tokens, seals)
    assert (found.kind, found.token) == ("non_finite", 13)
