import logging

import torch

from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import create_guard
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.settings import GuardSettings
from kvguard.pool import Part


def test_the_line_claims_no_coverage_when_the_backend_has_failed(monkeypatch, caplog):
    monkeypatch.setattr("kvguard.kernels.dispatch.self_test_failure", lambda *_: "the backend failed")
    layer = CacheLayer("layers.0", 0, Part(torch.zeros(4, 16, 8), "block token dim"))
    with caplog.at_level(logging.INFO, "kvguard"):
        settings = GuardSettings()
        create_guard(WorkerPools([layer], [CacheGroup(16)]), settings, ErrorBoundary(settings, "worker"))
    assert caplog.messages == ["kvguard: nothing is checked, because the backend failed"]
