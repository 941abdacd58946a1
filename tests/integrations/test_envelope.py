"""What clients can send as an envelope."""

import json

import pytest

from kvguard.integrations.common.envelope import MAX_CHARACTERS, Envelope, seal_entry
from tests.agents.transfers import pair, seal
from tests.test_docs import ROOT


def test_the_first_envelope_still_opens_and_later_keys_are_ignored():
    params = json.loads((ROOT / "tests/golden/kv-transfer-params-v1.json").read_text())
    params["kvguard"]["added later"] = 1
    envelope = Envelope.parse(params["kvguard"], "it")
    assert ([each.status for each in envelope.open(range(1))[0]], envelope.lease_ends) == (
        ["ok"],
        1798219126.5,
    )


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ([], "malformed"),
        ({"seals": "KVGS"}, "seals"),
        ({"seals": [["nested"]] * 10**6}, "seals"),
        ({"seals": [{"heads": [0, 1], "seal": "A"}] * 257}, "at most 256"),
        ({"seals": [{"heads": [0, 1], "seal": "A" * (MAX_CHARACTERS + 1)}]}, "past the limit"),
        ({"lease_ends": float("nan")}, "lease_ends"),
    ],
)
def test_a_malformed_envelope_gives_a_short_reason(given, problem):
    _, reason = Envelope.parse(given, "it").open(range(1))
    assert problem in reason
    assert len(reason) < 200


def opened(entries, heads=range(4)):
    return Envelope.parse({"seals": entries}, "it").open(heads)


def test_a_rank_opens_only_the_seals_of_its_heads():
    sealed = [seal(pair()[0]) for _ in range(3)]
    entries = [seal_entry(each, range(4 * rank, 4 * rank + 4)) for rank, each in enumerate(sealed)]
    assert [each.id for each in opened(entries, range(4, 10))[0]] == [each.id for each in sealed[1:]]
    # Routers that speak protobuf turn every number into a float.
    assert len(opened([{**entries[0], "heads": [0.0, 4.0]}])[0]) == 1


def test_seals_that_no_honest_sender_makes_are_refused():
    mixed = opened([seal_entry(seal(pair(tokens=tokens)[0]), range(4)) for tokens in (40, 41)])
    assert mixed == ([], "the seals are of different requests")
    assert opened([seal_entry(seal(pair(layers=33)[0]), range(4))] * 256) == (
        [],
        "the seals name more than 8192 layers",
    )
