"""Tests the promises that need a real GPU."""

import threading

import pytest
import torch

from kvguard.check_types import CheckSkipped
from kvguard.engine import LogitsGuard, TokenFlags, nvfp4_quant, rms_norm
from kvguard.kernels import DeviceIds, Job
from tests.caches import Paged, bits, request

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def cache():
    return Paged(request(), [7, 3, 9], device="cuda")


def start(cache, tokens=40):
    return cache.pool.start([Job(cache.blocks, (0, tokens), cache.pool.all_layers, True)], background=True)


def keep_busy():
    torch.cuda._sleep(2_000_000_000)


def test_a_check_does_not_wait_and_sees_the_writes_before_it(cache):
    row, stream = cache.row(layer=2, token=17), torch.cuda.Stream()
    row.fill_(0)  # CUDA loads a kernel at its first use, and waits for the device to do so
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        keep_busy()
        row.fill_(torch.nan)
        wait = start(cache)
        assert not stream.query()
    assert [(found.layer, found.token) for found in wait()[0].findings] == [("layers.2", 17)]


def test_zeroing_comes_between_the_writes_around_it(cache):
    before, after = cache.row(layer=0, token=0), cache.row(layer=0, token=1)
    keep_busy()
    before.fill_(1)
    cache.pool.zero([7])
    after.fill_(2)
    assert (before.sum(), after.mean()) == (0, 2)


@pytest.mark.parametrize("has_ids_on_device", [False, True])
def test_a_scrub_comes_between_the_writes_around_it_and_does_not_wait(cache, has_ids_on_device):
    stale, new = cache.row(layer=0, token=0), cache.row(layer=0, token=1)
    cache.row(layer=1, token=0).fill_(0)
    ids = torch.tensor([3], device="cuda").fill_(9)
    torch.cuda.synchronize()
    keep_busy()
    stale.fill_(torch.nan)
    job = Job(DeviceIds(ids.fill_(7)) if has_ids_on_device else [7], (0, 16), cache.pool.all_layers, False)
    wait = cache.pool.scrub([job], zero=True)
    new.fill_(2)
    assert not torch.cuda.current_stream().query()
    (report,) = cache.pool.reports([job], wait())
    assert [(found.block, found.nan) for found in report.findings] == [(7, len(stale))]
    assert (stale.sum(), new.mean()) == (0, 2)


def test_once_warm_no_length_syncs_allocates_or_compiles(cache, monkeypatch):
    cache.put(torch.nan, layer=0, token=0)
    start(cache)()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    monkeypatch.setattr("triton.compile", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert not any(start(cache, tokens)()[0].clean for tokens in range(1, 41))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_a_capture_is_neither_joined_nor_broken(cache):
    cache.put(torch.nan, layer=0, token=0)
    wait, reports = start(cache), []
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
        with pytest.raises(CheckSkipped, match="being captured"):
            start(cache)
        finisher = threading.Thread(target=lambda: reports.extend(wait()))
        finisher.start()
        finisher.join()
    graph.replay()
    assert (counter.item(), [report.clean for report in reports]) == (1, [False])


def test_flags_and_the_guard_work_in_a_graph_and_nothing_waits_for_the_device():
    model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 64)).cuda().requires_grad_(False)
    flags, guard, x = TokenFlags(8), LogitsGuard(8, device="cuda"), torch.ones(4, 64, device="cuda")
    flags.attach(model)

    def step():
        logits = rms_norm(model(x), model[0].weight, 1e-6, checkpoint=flags.checkpoint("last"))
        nvfp4_quant(logits, x[0, :1], checkpoint=flags.checkpoint("nvfp4"))
        guard.audit(logits)
        guard.audit_ids(logits.argmax(1))

    def replayed(value):
        x[2, 5].fill_(value)
        flags.clear()
        guard.reset()
        graph.replay()
        return flags.collect_async(4), guard.reasons_async()

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    [reading.result() for reading in (*replayed(1), *replayed(1))]  # loads torch's own kernels
    keep_busy()
    bad, healthy = replayed(torch.nan), replayed(1)
    assert not bad[0].done()
    assert [reading.result() for reading in healthy] == [[], {}]
    assert [hit[:2] for hit in bad[0].result()] == [(name, [2]) for name in ("0", "last", "nvfp4")]
    assert bad[1].result() == {2: "non_finite"}


def test_flags_work_in_torchs_own_cuda_graphs():
    from torch._dynamo.utils import counters

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)).cuda().requires_grad_(False)
    (flags := TokenFlags(8)).attach(model)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for token in range(4):
        x = torch.ones(4, 64, device="cuda")
        x[token, 0] = torch.inf
        flags.clear()
        compiled(x)
        assert flags.collect(4) == [("1", [token], [])]
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_request_past_the_limit_is_refused_when_the_flags_are_read():
    guard = LogitsGuard(2)
    guard.audit(torch.full((1, 4), torch.nan, device="cuda"), torch.tensor([7], device="cuda"))
    with pytest.raises(ValueError, match="past max_requests, 2"):
        guard.flagged()


def test_live_scales_and_the_fp8_sample_are_read_in_order_and_without_a_wait():
    agents = pytest.importorskip("kvguard.agents", reason="the agents need kvguard's requirements")
    cache = Paged(request(format="fp8_e4m3"), [7, 3, 9], device="cuda")
    scale, zeros = torch.ones(1, device="cuda"), bits(cache.tensors["layers.0"])[:, 3]
    sender, watch = agents.Sender(cache.pool, kv_scales={"layers.0": scale}), agents.Watch(cache.pool)

    def checks():
        return sender.seal_async("r", cache.blocks, 40), watch.fp8_range_async([3])

    assert [each.result().status for each in checks()] == ["ok", "ok"]
    torch.empty_like(zeros).fill_(0)
    torch.cuda.synchronize()
    keep_busy()
    scale.fill_(0), zeros.fill_(0)
    futures = checks()
    assert not torch.cuda.current_stream().query()
    assert [each.result().status for each in futures] == ["corrupt", "corrupt"]
