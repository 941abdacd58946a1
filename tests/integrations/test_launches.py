"""The checks that begin together in one of SGLang's steps share a launch."""

from functools import partialmethod

import pytest
import torch

from kvguard import KVPool
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.request import Request
from kvguard.kernels.cpu import CpuBackend
from kvguard.kernels.gpu import TritonBackend
from tests.integrations.pair import Pair
from tests.integrations.test_radix_cache import Cache


@pytest.fixture
def launches(monkeypatch):
    """Every pool is taken for a GPU's."""
    launched = []

    def counted(backend, start, jobs, in_background):
        launched.append(len(jobs))
        return start(backend, jobs, in_background)

    for kind in (CpuBackend, TritonBackend):
        monkeypatch.setattr(kind, "start", partialmethod(counted, kind.start))
    monkeypatch.setattr(KVPool, "is_async", True)
    return launched


def test_the_pages_that_a_step_has_filled_are_digested_with_one_launch(launches):
    cache, tables = Cache(), [[1, 2], [3], [4, 5]]
    cache.fill([9])  # the self-test comes first
    launches.clear()
    for pages in tables:
        cache.guard.cached(cache.prefix(pages), 0)
    cache.guard.computed(0)
    cache.worker.drain()
    assert len(launches) == 1
    cache.kv[0, 3] += 1
    assert [cache.hit(pages) for pages in tables] == [[], [("fail", 0)], []]


def test_the_requests_that_have_arrived_are_verified_with_one_launch(counts, launches):
    pair, requests = Pair("fail", seal_timeout=60), []
    for number, name in enumerate("abc"):
        handoff = pair.prefilled(name, prompt := list(range(100 * number + 1, 100 * number + 21)))
        pair.decode.cache[:, handoff.table] = pair.prefill.cache[:, handoff.table]
        envelope = Envelope.parse(handoff.envelope, "the envelope")
        requests.append(Request(name, [handoff.table], len(prompt), prompt, starts=[0], envelope=envelope))
    pair.decode.cache[0, requests[1].tables[0][0], 0] = torch.nan
    launches.clear()
    pair.decode.guard.verify_now(requests)
    assert [(each.request_id, each.action) for each in pair.decode.guard.decisions()] == [("b", "fail")]
    assert (len(launches), counts.by("checks", "verify")) == (1, {"ok": 2, "corrupt": 1})
