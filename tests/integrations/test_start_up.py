"""A server whose checks cannot run says so, or does not start."""

import logging
import sys
from importlib import import_module

import pytest
import torch

from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.plugin import UnguardedError
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.start import create_guard
from kvguard.kernels import dispatch
from kvguard.pool import Part
from kvguard.variables import BadSetting


def start(**settings):
    layer = CacheLayer("layers.0", 0, Part(torch.zeros(4, 16, 8), "block token dim"))
    given = GuardSettings(**settings)
    return create_guard(WorkerPools([layer], [CacheGroup(16)]), given, ErrorBoundary(given, "worker"))


def test_a_server_whose_backend_fails_its_self_test_is_unguarded(monkeypatch, caplog, counts):
    monkeypatch.setattr(dispatch, "self_test_failure", lambda *_: "the backend failed")
    with caplog.at_level(logging.INFO, "kvguard"):
        start().received("request", failed=False)
    assert caplog.messages == ["kvguard: this server is not guarded: the backend failed"]
    assert [value for _, value in counts._counters.series()["kvguard_unguarded"]] == [1]
    assert counts.by("unverified", "verify") == {"self_test_failed": 1}
    with pytest.raises(UnguardedError, match=r"KVGUARD_REQUIRED .* the backend failed"):
        start(required=True)


def test_a_gpu_is_never_advised_the_reference_backend(monkeypatch):
    monkeypatch.setattr(dispatch, "self_test", lambda *_: "a wrong digest")
    failure = dispatch.self_test_failure.__wrapped__("triton", torch.device("cpu"), "", False)
    assert ("a wrong digest" in failure, "reference" in failure) == (True, False)


def test_a_variable_that_does_not_suit_the_device_stops_the_server():
    with pytest.raises(UnguardedError, match="KVGUARD_BACKEND"):
        ErrorBoundary(GuardSettings(), "worker").failed_to_start(BadSetting("KVGUARD_BACKEND is 'cpu'"))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("name", "value", "form"),
    [
        ("ATTACH", "ture", "true or false"),
        ("REQUIRED", "maybe", "true or false"),
        ("POLICY", "recompte", "'observe', 'recompute' or 'fail'"),
        ("ON_UNVERIFIED", "observe", "'continue', 'recompute' or 'fail'"),
        ("HEARTBEAT_SECONDS", "5", "less than or equal to 4"),
        ("SHARE", "50%", "a valid number"),
        ("SIDECAR", "flase", "true, false, the path of a sidecar's socket"),
        ("COLLECTOR", "http://kvguard", "tcp://HOST:PORT"),
        ("KEY_FILE", "/no/such/key", "cannot read the key"),
        ("SWEEP_BYTES_PER_SECOND", "lots", "500Mi"),
        ("BACKEND", "cuda", "reference, cpu, triton"),
        ("CPU_ISA", "mmx", "avx512, avx2"),
    ],
)
def test_a_wrong_value_ends_the_process_and_says_the_right_form(monkeypatch, engine, name, value, form):
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "")
    monkeypatch.setenv("KVGUARD_ATTACH", "true")
    monkeypatch.setenv(f"KVGUARD_{name}", value)
    with pytest.raises(SystemExit, match=f"KVGUARD_{name} is '{value}': .*{form}"):
        import_module(f"kvguard.integrations.{engine}.plugin").register()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_broken_installation_stops_only_a_server_that_must_be_guarded(monkeypatch, caplog, engine):
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "")
    monkeypatch.setenv("KVGUARD_ATTACH", "true")
    monkeypatch.setitem(sys.modules, f"kvguard.integrations.{engine}.attach", None)
    (register := import_module(f"kvguard.integrations.{engine}.plugin").register)()
    assert "this server is not guarded" in caplog.text
    monkeypatch.setenv("KVGUARD_REQUIRED", "true")
    with pytest.raises(SystemExit, match="KVGUARD_REQUIRED is set"):
        register()
