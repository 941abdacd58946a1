"""Recurrent state in a GPU's order: the step that a check guards also moves the state on."""

from types import SimpleNamespace

import pytest
import torch

from kvguard.agents.work_queue import drain_all
from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Filled, Request, Seed
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.start import create_guard
from kvguard.integrations.common.stores import Store, StorePlan
from kvguard.pool import Part
from tests.integrations.test_overlapped_steps import device, new_runtime  # noqa: F401

BLOCK = 16
REMOTE = Store("remote")

pytestmark = pytest.mark.usefixtures("counts")


class Hybrid:
    def __init__(self, runtime, stores=()):
        self.runtime = runtime
        self.kv = torch.randn(8, BLOCK, 2, 8, device=runtime.device)
        self.states = torch.randn(8, 2, 4096, device=runtime.device)
        layers = [
            CacheLayer("attention", 0, Part(self.kv, "block token head dim")),
            CacheLayer("state", 1, Part(self.states, "block head dim")),
        ]
        pools = WorkerPools(layers, [CacheGroup(BLOCK), CacheGroup(BLOCK, holds="state")])
        settings = GuardSettings()
        self.guard = create_guard(pools, settings, ErrorBoundary(settings, "worker"), StorePlan(stores))

    def step(self, block):
        """Moves a state on at once, and returns the causes of the step's decisions."""
        self.runtime.enqueue(lambda: self.states[block].add_(1))
        return [each.cause for each in self.guard.decisions()]


@pytest.mark.parametrize("has_dummy_step", [False, True])
def test_a_state_that_has_waited_is_rechecked_ahead_of_its_first_step(new_runtime, counts, has_dummy_step):  # noqa: F811
    engine = Hybrid(new_runtime())
    for number in range(20):
        request = Request(name := str(number), [[1, 2], [0, 3]], BLOCK + 5)
        envelope = Envelope.parse({"seals": [engine.guard.prefilled([request])[name]]}, "envelope")
        engine.guard.verify_now([request._replace(envelope=envelope, starts=[0, 0])])
        if has_dummy_step:
            engine.runtime.enqueue(lambda: engine.states[3].mul_(0.5), is_model=True)
        engine.guard.first_use(name, waited=True)
        assert engine.step(3) == ["corrupt"] * has_dummy_step
    assert counts.by("checks", "recheck") == {"corrupt" if has_dummy_step else "ok": 20}


@pytest.mark.parametrize("source", [3, 4])
def test_a_running_state_must_begin_as_the_one_that_was_hit(new_runtime, counts, source):  # noqa: F811
    engine = Hybrid(new_runtime())
    for number in range(20):
        engine.runtime.enqueue(lambda: engine.states[5].copy_(engine.states[source]), is_model=True)
        engine.guard.seeded(Seed(str(number), {1: (3, 5)}))
        assert engine.step(5) == ["engine"] * (source != 3)
    assert counts.by("findings") == ({} if source == 3 else {"ownership other_tokens engine": 20})


@pytest.mark.parametrize("is_computed", [True, False])
def test_a_load_is_doubted_if_no_step_has_computed_its_state(counts, is_computed):
    """A store may publish the null block as a state, or hit deeper in attention than in the state."""
    engine = Hybrid(SimpleNamespace(device="cpu"), [REMOTE])
    fills = [Filled("first", 0, [1], [11]), Filled("first", 1, [3], [11])]
    engine.guard.filled(fills[: 1 + is_computed])
    engine.guard.drain()
    drain_all(60)
    engine.kv[2], engine.states[4] = engine.kv[1], engine.states[3] * is_computed
    load = Request("second", [[2], [4]], BLOCK, starts=[0, 0], store=REMOTE, content_keys=[[11], [11]])
    engine.guard.verify_now([load])
    assert [each.action for each in engine.guard.decisions()] == ([] if is_computed else ["recompute"])
    assert counts.by("findings") == {}
