"""Checks go on through a fork, are reported at exit, and leave nothing behind when their agents are gone."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from kvguard import Identity, Receiver, Watch
from kvguard.agents import execution
from kvguard.agents.health.watched import WatchedBlocks
from tests.agents.test_not_blocking import held_up
from tests.agents.transfers import pair, seal
from tests.servers import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_a_forked_child(work):
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    (child := context.Process(target=lambda: answers.put(work()))).start()
    child.join(30)  # only a bound on a hang
    child.kill()
    assert child.exitcode == 0
    return answers.get()


def test_checks_go_on_in_a_child_that_is_forked_while_a_digest_is_being_kept(monkeypatch):
    watch, keep, parent = Watch(pair()[0].pool), WatchedBlocks.keep, os.getpid()
    began, may_end = threading.Event(), threading.Event()

    def slow_keep(*arguments):
        if os.getpid() == parent:
            began.set(), may_end.wait(60)
        keep(*arguments)

    def child():
        return watch.keep_async([3]).result().status, watch.prefix_hit([3]).status, keeping.result().reason

    monkeypatch.setattr(WatchedBlocks, "keep", slow_keep)
    keeping = watch.keep_async([7])
    began.wait(60)
    try:
        assert in_a_forked_child(child) == ("ok", "ok", "timeout")
    finally:
        may_end.set()
    assert keeping.result().status == "ok"


def test_a_child_neither_runs_nor_reports_its_parents_checks(collector):
    cache = pair()[0]
    watch = Watch(cache.pool, zero=True)
    with held_up():
        waiting = watch.recycled_async([9])
        seen = in_a_forked_child(lambda: (waiting.withdraw(), cache.pool.scan([9]).clean))
    assert (seen, waiting.result().status) == ((None, False), "corrupt")
    eventually(lambda: collector.total("kvguard_checks_total", check="recycle", status="corrupt"))
    assert collector.total("kvguard_checks_total", check="recycle") == 1


def test_a_worker_that_exits_reports_the_checks_that_were_in_flight(collector):
    source, target = pair()
    sealed = seal(source, collector="")
    target.flip(layer=0, token=0)

    def worker():
        receiver = Receiver(target.pool)
        execution.background.submit(lambda: time.sleep(0.5))
        futures = [receiver.verify_async(f"r{n}", target.blocks, 40, [sealed]) for n in range(20)]
        return sum(each.done() for each in futures)

    assert in_a_forked_child(worker) < 20
    eventually(lambda: len(collector.incidents()) == 20, 15)
    eventually(lambda: collector.total("kvguard_findings_total", check="verify") == 20, 15)


def test_checks_go_on_after_the_main_thread_has_returned():
    program = """
import threading
from kvguard import Watch
from tests.agents.transfers import pair

watch = Watch(pair()[0].pool)
watch.recycled_async([7]).result()

def serve():
    threading.main_thread().join()
    print([watch.recycled_async([block]).result().status for block in (7, 9)])

threading.Thread(target=serve).start()
"""
    root = Path(__file__).parents[2]
    flags = ["-S"] if sys.flags.no_site else []
    ended = subprocess.run([sys.executable, *flags, "-c", program], cwd=root, capture_output=True, text=True)
    assert (ended.stdout, "is corrupt" in ended.stderr) == ("['ok', 'corrupt']\n", True)


def test_dropped_agents_give_back_their_threads_and_descriptors(collector):
    def used():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    pool = pair()[0].pool
    Watch(pool, collector="").recycled_async([7]).result()
    threads, descriptors = used()
    for number in range(50):
        Watch(pool, identity=Identity(worker=f"w{number}")).recycled([7])
    gc.collect()
    eventually(lambda: used()[0] <= threads and used()[1] <= descriptors, 30)
    eventually(lambda: collector.total("kvguard_checks_total", check="recycle", status="ok") == 50)
