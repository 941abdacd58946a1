import pytest

from tests.campaign import campaign
from tests.formats.encoders import ENCODED


@pytest.mark.parametrize("faulty", [False, True], ids=["no false alarm", "no miss"])
def test_a_short_campaign(faulty):
    failures, formats = campaign(400, faulty)
    assert failures == []
    assert formats.keys() == ENCODED.keys()


def test_the_campaign_notices_a_digest_that_is_switched_off(monkeypatch):
    monkeypatch.setattr("kvguard.kernels.cpu.head_weights", lambda _, field: [0] * len(field.heads))
    monkeypatch.setattr("kvguard.kernels.dispatch.self_test_failure", lambda *_: None)
    assert len(campaign(30, faulty=True)[0]) > 10
