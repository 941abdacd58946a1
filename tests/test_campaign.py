import pytest

from kvguard import KVPool
from tests.campaign import campaign
from tests.campaign_models import KINDS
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
