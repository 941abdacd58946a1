"""What operators and clients give the connector."""

import json
from dataclasses import replace

import pytest

import kvguard.integrations.vllm as module
from kvguard.integrations.vllm.envelope import MAX_CHARACTERS, entry_of, envelope_in, seals_of
from kvguard.integrations.vllm.facts import Server
from kvguard.integrations.vllm.settings import settings_of
from tests.agents.transfers import pair, seal
from tests.test_docs import ROOT

SERVER = Server("KVGuardConnector", False, {}, "fail", "decode", "served", 3, False)


def settings(extra, **facts):
    return settings_of(replace(SERVER, extra_config=extra, **facts), {"tp_rank": 1})


def test_the_config_outranks_the_environment_and_vllm_gives_the_labels(monkeypatch):
    for name, value in {
        "POLICY": "recompute",
        "WORKER": "pod-1",
        "SEAL_TIMEOUT": "2",
        "TP_RANK": "7",
    }.items():
        monkeypatch.setenv(f"KVGUARD_{name}", value)
    own = settings(
        {"kv_lease_duration": 60, "kvguard": {"policy": " Fail", "sweep_bytes_per_second": "1MiB"}}
    )
    assert (own.enforces, own.seal_timeout, own.sweep_bytes_per_second) == (True, 2, 1 << 20)
    assert tuple(own.identity.model_dump().values()) == ("served", "decode", "pod-1", 1, 0, 3)


@pytest.mark.parametrize("failure_policy", ["fail", "recompute"])
def test_observe_is_the_default_and_suits_either_of_vllms_policies(failure_policy):
    assert not settings({}, load_failure_policy=failure_policy).enforces


@pytest.mark.parametrize(
    ("extra", "facts", "problem"),
    [
        ({"kvguard": {"policy": "recompute"}}, {}, 'set "kv_load_failure_policy": "recompute"'),
        (
            {"kvguard": {"policy": "fail"}},
            {"load_failure_policy": "recompute"},
            '"kv_load_failure_policy": "fail"',
        ),
        ({"kvguard": {"policy": "drop"}}, {}, "unknown policy 'drop'"),
        ({"kvguard": {"polcy": "fail"}}, {}, "no setting 'polcy'"),
        ({"kvguard": {"seal_timeout": -1}}, {}, "kvguard.seal_timeout: .*greater"),
        ({"kvguard": {"collector": "http://x"}}, {}, "kvguard.collector: .*tcp://"),
        ({"kvguard": "fail"}, {}, "go in one object"),
        ({"policy": "fail"}, {}, "check 'policy'"),
        ({"KVGuard": {"policy": "fail"}}, {}, "check 'KVGuard'"),
        ({"kvguard_policy": "fail"}, {}, "check 'kvguard_policy'"),
        ({}, {"context_parallel": True}, '"kv_connector": "NixlConnector"'),
    ],
)
def test_a_setting_that_would_not_do_what_it_says_is_refused(extra, facts, problem):
    with pytest.raises(ValueError, match=problem):
        settings(extra, **facts)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("KVGUARD_CHECK_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="KVGUARD_CHECK_TIMEOUT"):
        settings({})


def test_a_wrong_connector_name_is_told_the_right_ones():
    with pytest.raises(AttributeError, match="it has KVGuardConnector"):
        module.KvGuardConnector  # noqa: B018


def test_the_first_envelope_still_opens_and_later_keys_are_ignored():
    params = json.loads((ROOT / "tests/golden/kv-transfer-params-v1.json").read_text())
    params["kvguard"]["added later"] = 1
    envelope = envelope_in(params)
    assert ([each.status for each in seals_of(envelope, range(1))], envelope.lease_ends) == (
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
    reason = envelope_in({"kvguard": given})
    assert problem in reason
    assert len(reason) < 200


def opened(entries, heads=range(4)):
    return seals_of(envelope_in({"kvguard": {"seals": entries}}), heads)


def test_a_rank_opens_only_the_seals_of_its_heads():
    sealed = [seal(pair()[0]) for _ in range(3)]
    entries = [entry_of(each, range(4 * rank, 4 * rank + 4)) for rank, each in enumerate(sealed)]
    assert [each.id for each in opened(entries, range(4, 10))] == [each.id for each in sealed[1:]]
    # Routers that speak protobuf turn every number into a float.
    assert len(opened([{**entries[0], "heads": [0.0, 4.0]}])) == 1


def test_seals_that_no_honest_sender_makes_are_refused():
    with pytest.raises(ValueError, match="different requests"):
        opened([entry_of(seal(pair(tokens=tokens)[0]), range(4)) for tokens in (40, 41)])
    with pytest.raises(ValueError, match="more than 8192 layers"):
        opened([entry_of(seal(pair(layers=33)[0]), range(4))] * 256)
