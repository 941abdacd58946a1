"""Holds the calls and the launches of each check, which are the same on any machine."""

import pytest

from benchmarks.host.checks import SHAPES, Checks
from benchmarks.host.meter import counted
from kvguard.agents import work_queue

LLAMA = SHAPES["Llama 70B"]
# The most calls on all threads, with some to spare for other releases of Python, and the launches.
LIMITS = {
    Checks.new_blocks: (300, 2),
    Checks.fill: (180, 1),
    Checks.prefix_hit: (200, 1),
    Checks.seal: (430, 1),
    Checks.verify: (590, 1),
    Checks.public_transfer: (840, 2),
    Checks.public_prefix_hit: (420, 2),
}


def cost(row, checks):
    counted(row(checks))  # the first makes the plans
    own = counted(row(checks))
    return own.total, own.launches


@pytest.mark.parametrize("row", LIMITS, ids=lambda row: row.__name__)
def test_a_check_keeps_within_its_calls_and_launches_at_ten_times_the_layers_and_blocks(row):
    most_calls, launches = LIMITS[row]
    calls, launched = cost(row, Checks(LLAMA))
    assert (calls <= most_calls, launched) == (True, launches), calls
    assert cost(row, Checks(LLAMA._replace(layers=800))) == (pytest.approx(calls, abs=10), launches)
    more_calls, launched = cost(row, Checks(LLAMA, blocks=5120))  # a longer seal has a few more jobs
    assert (more_calls < 2 * calls, launched) == (True, launches), more_calls


def test_the_meter_sees_the_work_on_each_of_our_threads_and_inside_map():
    def work():
        for queue in work_queue._queues:
            queue.submit(lambda: [len("") for _ in range(100)])
        eval("list(map(abs, range(50)))", {"__name__": "kvguard.somewhere"})

    calls = counted(work)
    assert (calls.ours // 100, calls.mapped) == (len(work_queue._queues), 50)
