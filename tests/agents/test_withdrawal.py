"""Once an engine has taken its slots back, no check touches them, in whatever order the threads run."""

import random
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from kvguard import Receiver, Sender, Watch
from kvguard.agents import execution
from kvguard.agents.health.watched import WatchedBlocks
from kvguard.agents.reporter import Reporter
from kvguard.agents.work_queue import drain_all
from tests.agents.schedules import Schedule
from tests.agents.test_not_blocking import held_up
from tests.agents.transfers import outcome, pair, seal
from tests.caches import Paged, request

BLOCKS, TOKENS = [7, 3, 9], 40


def record_touches(pool, touch):
    """Calls `touch` with the name of each read or write of the pool's memory, as it begins."""
    backend = pool._backend

    def recorded(name, method):
        return lambda *arguments: (touch(name), method(*arguments))[1]

    plan = {name: recorded("read", getattr(backend._plan, name)) for name in ("scan", "locate")}
    backend._plan, backend.zero = SimpleNamespace(**plan), recorded("write", backend.zero)


class Race:
    """One thread finishes a check of a dirty block, while the engine takes that block and writes a token."""

    def __init__(self, monkeypatch, check, how):
        self.schedule, self._check, self._how, self._work = Schedule(), check, how, []
        for module in ("kvguard.kernels.backend", "concurrent.futures._base"):
            monkeypatch.setattr(f"{module}.threading", self.schedule.threading, raising=False)
        monkeypatch.setattr(WatchedBlocks, "lock", self.schedule.threading.Condition())
        monkeypatch.setattr(execution.background, "submit", self._work.append)
        monkeypatch.setattr(Reporter, "snapshot", lambda *_: self._touches.append("read"), raising=False)
        self._cache = cache = Paged(request(layers=1), BLOCKS)
        self._seal, self._touches = seal(cache), []
        self._receiver = Receiver(cache.pool, policy="fail", zero=True) if check == "verify" else None
        record_touches(cache.pool, self._touches.append)

    def run(self, should_stop):
        """Returns the check's status, once it has asserted that the engine's token is unharmed."""
        cache, watch, answers = self._cache, Watch(self._cache.pool, zero=True), []
        cache.tensors["layers.0"][:, 9] = torch.nan
        pending = {
            "tail": lambda: watch.tail_async(BLOCKS, TOKENS),
            "recycled": lambda: watch.recycled_async([9]),
            "verify": lambda: self._receiver.verify_async("r", BLOCKS, TOKENS, [self._seal]),
        }[self._check]()

        def engine():
            answers.append(pending.withdraw() if self._how == "withdraw" else watch.forget([9]))
            self.was_zeroed = not cache.row(layer=0, token=47).isnan().any()
            self._touches.clear()
            cache.row(layer=0, token=TOKENS).fill_(1)

        self.schedule.run(should_stop, self._work.pop(), engine)
        verdict = pending.result(0)
        assert cache.row(layer=0, token=TOKENS).eq(1).all()
        assert set(self._touches) <= ({"read"} if self._how == "forget" else set())
        assert verdict.detail.endswith("now zeroed") == self.was_zeroed
        if self._how == "withdraw":
            assert (answers, verdict.reason) in (([None], "timeout"), ([verdict], None))
            assert self.was_zeroed == (verdict.status == "corrupt")
        return verdict.status


RACES = [("tail", "withdraw"), ("recycled", "withdraw"), ("verify", "withdraw"), ("tail", "forget")]


@pytest.mark.parametrize(("check", "how"), RACES)
def test_the_engine_may_take_its_slots_back_at_every_line_of_a_check(monkeypatch, counts, check, how):
    race = Race(monkeypatch, check, how)
    statuses = Counter([race.run(lambda *_: False)])
    for stop in range(1, race.schedule.lines[0] + 1):
        statuses[race.run(lambda *place, stop=stop: place == (0, stop))] += 1
    assert statuses.keys() == {"corrupt", "unverified"}
    monkeypatch.undo()
    counted = counts.by("checks", {"tail": "pool", "recycled": "recycle"}.get(check, check))
    assert counted == statuses, "each check is counted once, as what the engine was told"
    assert sum(counts.by("findings").values()) == statuses["corrupt"]


@pytest.mark.parametrize(("check", "how"), RACES)
def test_seeded_schedules_stop_both_threads_anywhere(monkeypatch, check, how):
    race, statuses = Race(monkeypatch, check, how), set()
    race.run(lambda *_: False)
    length = race.schedule.lines[0]
    for seed in range(150):
        rng = random.Random(seed)
        start, chance = rng.randrange(length), rng.choice([0.05, 0.2, 0.5])

        def should_stop(thread, line, rng=rng, start=start, chance=chance):
            return (thread == 1 or line > start) and rng.random() < chance

        statuses.add(race.run(should_stop))
    assert statuses == {"corrupt", "unverified"}


def test_withdrawn_checks_read_nothing_so_their_memory_may_be_freed():
    source, touches = pair()[0], []
    sender = Sender(source.pool)
    record_touches(source.pool, touches.append)
    with held_up():
        futures = [sender.seal_async("r", BLOCKS, TOKENS) for _ in range(50)]
        assert [each.withdraw() for each in futures] == [None] * 50
        for tensor in source.tensors.values():
            tensor.untyped_storage().resize_(0)
    drain_all(60)
    assert ({each.result().reason for each in futures}, touches) == ({"timeout"}, [])


def test_memory_that_moves_under_a_waiting_check_is_not_read():
    source, target = pair()
    sealed, receiver = seal(source), Receiver(target.pool)
    with held_up():
        waiting = receiver.verify_async("r", target.blocks, TOKENS, [sealed])
        for tensor in target.tensors.values():
            tensor.share_memory_()
    assert outcome(waiting.result()) == ("unverified", "cache_changed", [])
    assert receiver.verify_async("r", target.blocks, TOKENS, [sealed]).result().status == "ok"


def test_a_slow_repair_holds_up_no_call_about_other_blocks():
    cache, began, may_end, statuses = pair()[0], threading.Event(), threading.Event(), []
    watch = Watch(cache.pool, zero=True)
    record_touches(cache.pool, lambda touch: touch == "write" and (began.set(), may_end.wait(60)))
    repairing = watch.tail_async(BLOCKS, TOKENS)
    began.wait(60)
    engine = threading.Thread(target=lambda: (watch.forget([3]), statuses.append(watch.keep([3]).status)))
    engine.start()
    engine.join(10)  # only a bound on a hang
    meanwhile = list(statuses)
    may_end.set()
    assert (meanwhile, repairing.result().status) == (["ok"], "corrupt")
