"""Tests what is particular to the Triton backend, as far as that can be done without a GPU."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from kvguard.check_types import CheckSkipped
from kvguard.kernels import Job
from kvguard.kernels.gpu import backend, queue
from kvguard.kernels.gpu.streams import Interpreter
from tests.caches import Paged, request

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it runs in the interpreter")


class SlowDevice(Interpreter):
    """Runs nothing until it is told to."""

    def __init__(self):
        super().__init__()
        self.launches, self.allocations, self.holding = [], 0, False

    def launch(self, *launch):
        self.launches.append(launch)
        if not self.holding:
            super().launch(*launch)

    def device_words(self, count):
        self.allocations += 1
        return super().device_words(count)

    host_words = device_words

    @contextmanager
    def held(self):
        self.launches, self.holding = [], True
        yield
        self.holding = False
        for launch in self.launches:
            super().launch(*launch)


@pytest.fixture
def slow(triton_device, monkeypatch):
    Paged(request(1, 1, 1, 1), [0])  # the self-test runs on the usual queue
    own = queue.LaunchQueue(SlowDevice())
    monkeypatch.setattr(backend, "get_queue", lambda device, use: own)
    return own.stream


def small_cache():
    cache = Paged(request(layers=2, heads=1), [7, 3, 9])
    cache.put(torch.nan, layer=1, token=20)
    return cache, [Job([block], (0, 8), (0, 1), True) for block in (7, 3, 9)]


@without_gpu
def test_a_batch_is_one_launch_and_nobody_waits_for_it(slow):
    cache, jobs = small_cache()
    with slow.held():
        with cache.pool.batch():
            parts = [cache.pool.join([job], background=True) for job in jobs]
            assert not slow.launches
        assert [kernel.function.fn.__name__ for kernel, *_ in slow.launches] == [
            "copy_in",
            "pass_one",
            "copy_out",
        ]
    reports = [cache.pool.reports(batch.jobs[place], batch.collect()[place]) for batch, place in parts]
    assert reports == [[cache.pool.scan(job.blocks, 8, digest=True)] for job in jobs]


@without_gpu
def test_a_late_result_is_a_timeout_and_lands_in_nobody_elses_memory(slow, monkeypatch):
    cache, jobs = small_cache()
    expected = cache.pool.start(jobs[:1])()
    monkeypatch.setattr(queue, "DEADLINE_SECONDS", 0.01)
    with slow.held():
        with pytest.raises(CheckSkipped, match="no result in") as late:
            cache.pool.start(jobs[1:2])()
        wait = cache.pool.start(jobs[:1])
    assert (late.value.reason, wait()) == ("device_timeout", expected)


@without_gpu
def test_nothing_is_allocated_once_warm(slow):
    cache, _ = small_cache()
    cache.scan()
    warm = slow.allocations
    for tokens in (1, 17, 33):
        cache.pool.scan(cache.blocks, tokens, digest=True)
        cache.pool.zero([0])
    assert slow.allocations == warm


@without_gpu
def test_work_larger_than_the_scratch_gives_the_same_answers(slow, monkeypatch):
    cache = Paged(request(tokens=24, layers=3, heads=1, dim=4), range(12), block_size=2)
    for layer, token in [(0, 0), (2, 7), (1, 23)]:
        cache.put(torch.inf, layer, token, kv=1)
    expected = cache.scan()
    monkeypatch.setattr(backend, "SCRATCH_WORDS", 32)
    cache.pool._backend._queue._grow(8)
    assert cache.scan() == expected


@without_gpu
def test_a_cache_in_host_memory_needs_the_interpreter():
    code = (
        "import torch, kvguard; kvguard.KVPool.from_tensors({'a': torch.zeros(1, 1, 1)}, 'block token dim')"
    )
    environment = {**os.environ, "KVGUARD_BACKEND": "triton", "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "set TRITON_INTERPRET=1" in done.stderr.splitlines()[-1]
