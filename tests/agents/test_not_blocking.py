"""The forms that do not block, and what becomes of a check when kvguard itself fails."""

import threading
from contextlib import contextmanager

import torch

from kvguard import Receiver, Sender, Watch
from kvguard.agents import agent, execution
from kvguard.agents.work_queue import drain_all
from tests.agents.transfers import outcome, pair, seal, verify
from tests.caches import Paged, request


@contextmanager
def held_up():
    """No background check can finish inside this."""
    started, release = threading.Event(), threading.Event()
    execution.background.submit(lambda: (started.set(), release.wait()))
    started.wait()
    try:
        yield
    finally:
        release.set()


def test_a_call_returns_before_its_work_and_keeps_its_own_block_table():
    source, target = pair()
    target.flip(layer=0, token=39)
    blocks, sealed = list(target.blocks), seal(source)
    with held_up():
        sealing = Sender(source.pool).seal_async("r", source.blocks, 40)
        verifying = Receiver(target.pool).verify_async("r", blocks, 40, [sealed])
        blocks.reverse()
        assert not sealing.done()
        assert not verifying.done()
    assert (
        outcome(verifying.result())
        == outcome(verify(target, [sealing.result()]))
        == ("corrupt", "transit", [5])
    )


def test_past_the_queues_limit_a_check_is_unverified_at_once(monkeypatch):
    monkeypatch.setattr(agent, "MAX_WAITING", 2)
    watch = Watch(pair()[0].pool)
    with held_up():
        futures = [watch.recycled_async([block]) for block in (7, 3, 9)]
        assert futures[2].result(timeout=0).reason == "overloaded"
    assert [future.result().status for future in futures[:2]] == ["ok", "ok"]
    assert watch.recycled_async([7]).result().status == "ok"


def test_a_failure_inside_is_logged_and_unverified_on_both_sides(caplog):
    source, target = pair()
    sender, receiver = Sender(source.pool), Receiver(source.pool)
    source.tensors["layers.1"].untyped_storage().resize_(0)
    for sealed in (sender.seal("r", [7], 16), sender.seal_async("r", [7], 16).result()):
        assert (sealed.status, sealed.reason) == ("unverified", "internal_error")
        assert outcome(verify(target, [sealed], 16)) == ("unverified", "sender_unverified", [])
    assert receiver.verify("r", [7], 16).reason == "internal_error"
    drain_all(60)
    assert "its memory holds 0" in caplog.text


def test_checks_in_a_batch_start_together_and_keep_their_own_answers():
    source, target = pair()
    sealed, receiver = seal(source), Receiver(target.pool)
    with target.pool.batch():
        futures = [
            receiver.verify_async("a", target.blocks, 40, [sealed]),
            Watch(target.pool).recycled_async([0]),
            receiver.verify_async("b", [2, 1, 5], 40, [sealed], start_token=16),
        ]
        assert receiver.verify("blocking", target.blocks, 40, [sealed]).status == "ok"
        assert not any(future.done() for future in futures)
    assert [future.result().bad_blocks for future in futures] == [[], [0], [1]]


def test_checks_are_unverified_where_the_self_test_failed(monkeypatch):
    monkeypatch.setattr("kvguard.kernels.dispatch.self_test_failure", lambda *_: "it missed a NaN")
    source, target = pair()
    with source.pool.batch():
        sealing = Sender(source.pool).seal_async("r", source.blocks, 40)
    assert sealing.result().reason == verify(target, []).reason == "self_test_failed"


def test_triton_seals_and_the_cpu_verifies(monkeypatch):
    kv = request(layers=2)
    target = Paged(kv, [1, 2, 5])
    monkeypatch.setenv("KVGUARD_BACKEND", "triton")
    source = Paged(kv, [7, 3, 9], device="cuda" if torch.cuda.is_available() else "cpu")
    sealed = Sender(source.pool).seal_async("r", source.blocks, 40).result()
    assert (source.pool.backend, target.pool.backend, verify(target, [sealed]).status) == (
        "triton",
        "cpu",
        "ok",
    )
    watch = Watch(source.pool, zero=True)
    assert [watch.recycled_async([0]).result().status for _ in range(2)] == ["corrupt", "ok"]


def test_a_withdrawn_check_says_nothing_of_blocks_that_were_reused():
    source, target = pair()
    sealed, receiver = seal(source), Receiver(target.pool)
    finished = receiver.verify_async("r", target.blocks, 40, [sealed])
    finished.result()
    with held_up():
        late = receiver.verify_async("r", target.blocks, 40, [sealed])
        assert (finished.withdraw().status, late.withdraw()) == ("ok", None)
        target.put(torch.nan, layer=0, token=0)
    assert outcome(late.result()) == ("unverified", "timeout", [])


def test_a_check_with_nothing_to_read_does_not_wait_for_its_batch():
    source, target = pair()
    with target.pool.batch():
        verifying = Receiver(target.pool).verify_async("r", target.blocks, 40, [seal(source)], start_token=40)
        assert verifying.result(10).reason == "empty"  # only a bound on a hang
