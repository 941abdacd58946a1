"""The verdict comes first, a report says what was really done, and the worst case is bounded."""

import fcntl
import logging
import os
import threading

import pytest
import torch

from kvguard import KVPool, Receiver, Sender, Watch
from kvguard.agents.work_queue import WorkQueue, drain_all
from kvguard.evidence import Evidence
from tests.agents.test_not_blocking import held_up
from tests.agents.transfers import pair, seal
from tests.caches import DIMS, Paged, request


@pytest.fixture
def damaged():
    source, target = pair()
    target.put(torch.nan, layer=1, token=20)
    return target, (target.blocks, 40, [seal(source, collector="")])


def test_a_locked_evidence_folder_delays_no_verdict_and_gets_the_blocks_as_they_were(damaged, tmp_path):
    target, arguments = damaged
    receiver = Receiver(target.pool, policy="fail", zero=True, evidence=tmp_path)
    fcntl.flock(lock := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    try:
        futures = [receiver.verify_async("r", *arguments), Watch(target.pool).recycled_async([1])]
        assert [each.result(10).action for each in futures] == ["fail", "continue"]
    finally:
        os.close(lock)
    drain_all(60)
    assert target.pool.scan([2]).clean
    (file,) = tmp_path.iterdir()
    assert Evidence.open(file).header.incident.action == "fail"


def test_a_log_handler_that_blocks_delays_no_verdict(damaged):
    (target, arguments), may_end, handler = damaged, threading.Event(), logging.Handler()
    handler.emit = lambda _: may_end.wait(60)
    logging.getLogger("kvguard").addHandler(handler)
    try:
        assert Receiver(target.pool).verify_async("r", *arguments).result(10).status == "corrupt"
    finally:
        may_end.set()
        logging.getLogger("kvguard").removeHandler(handler)


def test_a_process_that_can_start_no_thread_still_gets_its_verdict(damaged, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    target, arguments = damaged
    monkeypatch.setattr(WorkQueue, "submit", refuse)
    receiver = Receiver(target.pool)
    assert (receiver.verify("r", *arguments).status, "is corrupt" in caplog.text) == ("corrupt", True)
    assert receiver.verify_async("r", *arguments).result().reason == "internal_error"


def test_a_request_that_went_on_has_no_incident_that_says_it_failed(damaged, counts):
    target, arguments = damaged
    with held_up():
        assert Receiver(target.pool, policy="fail").verify_async("r", *arguments).withdraw() is None
    assert (counts.incidents(), counts.by("unverified")) == ([], {"verify timeout": 1})


def test_nothing_is_said_to_be_zeroed_when_the_zeroing_failed(monkeypatch, counts):
    cache = pair()[0]
    monkeypatch.setattr(cache.pool._backend, "zero", lambda *_: 1 / 0)
    verdict = Watch(cache.pool, zero=True).recycled([9])
    assert (verdict.status, "zeroed" in verdict.detail) == ("corrupt", False)
    assert [each.detail for each in counts.incidents()] == [verdict.detail]


def test_a_finding_that_lasts_is_one_incident_and_a_new_one_once_it_comes_back(counts):
    cache = Paged(request(), [7, 3, 9], null_block=0)
    watch = Watch(cache.pool)
    assert [watch.null_block().status for _ in range(5)] == ["corrupt"] * 5
    assert (len(counts.incidents()), counts.by("checks", "pool")) == (1, {"corrupt": 5})
    cache.pool.zero([0])
    assert watch.null_block().status == "ok"
    cache.tensors["layers.0"][:, 0] = torch.nan
    assert (watch.null_block().status, len(counts.incidents())) == ("corrupt", 2)


class TestAllNaN:
    """`kvguard bench` has the time and the memory. These hold what is found to a bound, and keep it right."""

    blocks, tokens = list(range(1, 513)), 8192

    @pytest.fixture
    def pool(self):
        layers = torch.full((94, 2, 513, 16, 1, 2), torch.nan, dtype=torch.bfloat16)
        return KVPool.from_tensors({f"layers.{n}": layer for n, layer in enumerate(layers)}, DIMS)

    @pytest.mark.parametrize("start", [0, 1000])
    def test_every_received_block_is_bad_and_only_the_first_are_described(self, pool, start):
        sealed = Sender(pool).seal("r", self.blocks, self.tokens)
        verdict = Receiver(pool).verify("r", self.blocks, self.tokens, [sealed], start_token=start)
        assert (verdict.blame, verdict.layer, verdict.token) == ("sender", "layers.0", start)
        assert (verdict.bad_blocks, len(verdict.findings) < 1200) == (self.blocks[start // 16 :], True)

    @pytest.mark.parametrize("check", ["recycled", "scrub"])
    def test_the_blocks_that_are_not_described_are_zeroed_too(self, pool, check):
        answer = getattr(Watch(pool, zero=True), check)(self.blocks)
        verdict = answer.result() if check == "scrub" else answer
        assert (verdict.bad_blocks, len(verdict.findings) < 1200) == (self.blocks, True)
        assert (pool.scan(self.blocks).clean, pool.scan([0]).clean) == (True, False)
