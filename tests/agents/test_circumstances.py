"""What an engine knows of a transfer that the bytes do not show."""

import pytest

from kvguard import Receiver, Sender
from tests.agents.transfers import outcome, pair, seal, verify
from tests.caches import Paged, request


def test_with_something_not_covered_a_transfer_can_be_corrupt_but_never_ok():
    source, target = pair()
    assert outcome(verify(target, [seal(source)], not_covered="a draft")) == ("unverified", "not_covered", [])
    sender = Sender(source.pool, not_covered="a draft")
    sealed = sender.seal("r", source.blocks, 40)
    assert sender.recheck("r", source.blocks, sealed).reason == "not_covered"
    target.flip(layer=1, token=0)
    assert outcome(verify(target, [sealed], not_covered="a draft")) == ("corrupt", "transit", [1])


def test_a_seal_that_could_not_be_read_is_told_from_none():
    verdict = Receiver(pair()[1].pool).verify("r", [1, 2, 5], 40, bad_seal="it is cut short")
    assert (verdict.reason, verdict.detail) == ("bad_seal", "it is cut short")


def test_after_the_lease_a_mismatch_proves_nothing_about_the_network():
    source, target = pair()
    sealed, receiver = [seal(source)], Receiver(target.pool)
    assert receiver.verify("r", target.blocks, 40, sealed, lease_over=True).status == "ok"
    target.flip(layer=1, token=0)
    assert outcome(receiver.verify("r", target.blocks, 40, sealed, lease_over=True)) == (
        "corrupt",
        "unknown",
        [1],
    )


def test_each_group_may_have_a_prefix_of_its_own():
    kv = request(layers=2)
    sources, targets = (
        [Paged({name: kv[name]}, [1, 2, 3], group=i) for i, name in enumerate(kv)] for _ in "st"
    )
    tables = [[1, 2, 3]] * 2
    sealed = [Sender([each.pool for each in sources]).seal("r", tables, 40)]
    receiver = Receiver([each.pool for each in targets])
    targets[0].flip(layer=0, token=20)
    statuses = [
        receiver.verify("r", tables, 40, sealed, start_token=starts).status for starts in ([32, 0], [16, 32])
    ]
    assert statuses == ["ok", "corrupt"]
    with pytest.raises(ValueError, match="one for each pool"):
        receiver.verify("r", tables, 40, sealed, start_token=[0])


@pytest.mark.parametrize(
    ("seed", "expected"), [(0, ("unverified", "tokens_not_sealed")), (1, ("corrupt", "config"))]
)
def test_the_seal_of_a_longer_prompt_is_never_blamed_on_the_network(seed, expected):
    sealed = seal(pair(seed=seed)[0], token_ids=range(seed, seed + 40))
    assert outcome(verify(pair()[1], [sealed], tokens=35, token_ids=range(35)))[:2] == expected
