"""What operators give the connector."""

import pytest

from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.vllm.settings import read_settings, with_identity
from kvguard.integrations.vllm.specs import ServerSpec
from tests.servers import eventually


def settings(extra):
    given = read_settings({"kv_connector_extra_config": extra})
    return with_identity(given, ServerSpec("NixlConnector", "decode", "served", 3), {"tp_rank": 1})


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
    assert (own.policy, own.seal_timeout, own.sweep_bytes_per_second) == ("fail", 2, 1 << 20)
    assert tuple(own.identity.model_dump().values()) == ("served", "decode", "pod-1", 1, 0, 3)


def test_recompute_is_the_default_and_a_sidecar_takes_it_too():
    assert {settings(each).policy for each in ({}, {"kvguard": {"sidecar": True}})} == {"recompute"}


def test_a_connector_inside_another_may_have_the_settings():
    inner = {"kv_connector_extra_config": {"kvguard": {"policy": "fail"}}}
    assert settings({"connectors": [{"kv_connector": "Other"}, inner]}).policy == "fail"


def test_a_connector_may_have_settings_of_the_same_names_as_ours():
    assert settings({"policy": "lru", "share": 7}).controls == settings({}).controls


def test_what_the_config_says_of_the_process_reaches_the_collector(collector):
    given = settings({"kvguard": {"node": "gpu-7", "release": "canary", "heartbeat_seconds": 2}})
    (publisher,) = (boundary := ErrorBoundary(given, "worker")).reporter.publishers
    eventually(lambda: collector.total("kvguard_agent_info", node="gpu-7", release="canary"))
    assert (publisher.settings.heartbeat_seconds, boundary.reporter.identity.role) == (2, "decode")


@pytest.mark.parametrize(
    ("extra", "problem"),
    [
        ({"kvguard": {"policy": "drop"}}, "kvguard.policy is 'drop': it must be 'observe', "),
        ({"kvguard": {"polcy": "fail"}}, "no setting 'polcy'"),
        ({"kvguard": {"seal_timeout": -1}}, "kvguard.seal_timeout is -1: .*greater"),
        ({"kvguard": {"collector": "http://x"}}, "kvguard.collector is 'http://x': .*tcp://"),
        ({"kvguard": "fail"}, "go in one object"),
        ({"KVGuard": {"policy": "fail"}}, "check 'KVGuard'"),
        ({"kvguard_policy": "fail"}, "check 'kvguard_policy'"),
    ],
)
def test_a_setting_that_would_not_do_what_it_says_is_refused(extra, problem):
    with pytest.raises(ValueError, match=problem):
        settings(extra)
