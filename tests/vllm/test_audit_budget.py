from types import SimpleNamespace

import pytest

from kvguard.integrations.common.audit_plan import Origin
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm.audits import create_audits
from kvguard.integrations.vllm.introspect import server_spec
from kvguard.integrations.vllm.protocols import Protocols
from tests.integrations.test_audit_plan import PLAIN, cached


@pytest.mark.parametrize("dp_size", [1, 16])
def test_all_data_parallel_ranks_together_break_no_more_steps_than_the_budget(template, monkeypatch, dp_size):
    monkeypatch.setattr(template.vllm_config.parallel_config, "data_parallel_size", dp_size)
    server, steps = server_spec(template.vllm_config), 200_000
    own = create_audits(
        SimpleNamespace(hash_size=16), [PLAIN], Protocols(None), server, GuardSettings()
    )._planner
    audits = sum(bool(own.step(64) and own.plan(Origin("cache", 0, 1000), cached)) for _ in range(steps))
    assert 0.003 < dp_size * audits / steps <= 0.005
