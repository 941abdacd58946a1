"""What operators give the connector."""

from dataclasses import replace

import pytest

import kvguard.integrations.vllm as module
from kvguard.integrations.vllm.settings import read_settings
from kvguard.integrations.vllm.specs import ServerSpec

SERVER = ServerSpec("KVGuardConnector", False, {}, True, "decode", "served", 3, False)


def settings(extra, **facts):
    return read_settings(replace(SERVER, extra_config=extra, **facts), {"tp_rank": 1})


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
    assert (own.controls.enforces, own.seal_timeout, own.sweep_bytes_per_second) == (True, 2, 1 << 20)
    assert tuple(own.identity.model_dump().values()) == ("served", "decode", "pod-1", 1, 0, 3)


def test_observe_is_the_default():
    assert not settings({}).controls.enforces


def test_another_connector_may_have_settings_of_the_same_names_as_ours():
    assert settings({"policy": "lru", "share": 7}, names_our_module=False).controls == settings({}).controls


@pytest.mark.parametrize(
    ("extra", "facts", "problem"),
    [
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
