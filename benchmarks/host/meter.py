"""Measures the CPU time and the calls of an engine's thread, and of kvguard's thread for checks."""

import gc
import sys
import time
from statistics import median
from typing import NamedTuple

from benchmarks.host.no_device import launched
from kvguard.agents.execution import background


class Cost(NamedTuple):
    engine: float = 0  # µs, or calls
    ours: float = 0
    launches: float = 0

    def __add__(self, other):
        return Cost(*map(sum, zip(self, other, strict=True)))

    def __sub__(self, other):
        return self + other / -1

    def __truediv__(self, number):
        return Cost(*(each / number for each in self))

    @classmethod
    def median(cls, costs):
        return cls(*map(median, zip(*costs, strict=True)))


class _Calls:
    """Counts as cProfile does, so a call of a built-in is one too."""

    count = 0

    def __call__(self, frame, event, argument):
        self.count += event in ("call", "c_call")


def _on_our_thread(work):
    answer = []
    background.submit(lambda: answer.append(work()))
    background.drain(60)
    return answer[0]


def _timed(work):
    launches, ours = launched.checks, _on_our_thread(time.thread_time_ns)
    began = time.thread_time_ns()
    work()
    engine = time.thread_time_ns() - began
    ours = _on_our_thread(time.thread_time_ns) - ours
    return Cost(engine / 1000, ours / 1000, launched.checks - launches)


def _counted(work):
    engine, ours, launches = _Calls(), _Calls(), launched.checks
    gc.collect()  # which could run the finalisers of earlier work
    _on_our_thread(lambda: sys.setprofile(ours))
    sys.setprofile(engine)
    work()
    sys.setprofile(None)
    _on_our_thread(lambda: sys.setprofile(None))
    return Cost(engine.count, ours.count, launched.checks - launches)


def timed(work):
    """Returns µs. Like `counted`, it waits for the checks that `work` starts, and leaves its own cost out."""
    return _timed(work) - _timed(_nothing)


def counted(work):
    return _counted(work) - _counted(_nothing)


def _nothing():
    pass


def print_head(title):
    columns = (
        "engine's thread, µs",
        "of a 10 ms step",
        "our thread, µs",
        "calls there",
        "calls here",
        "launches",
    )
    print(f"\n| {' | '.join((title, *columns))} |\n" + "|---" * (1 + len(columns)) + "|")


def print_row(name, times, calls):
    cells = f"{times.engine:,.0f} | {times.engine / 10_000:.2%} | {max(times.ours, 0):,.0f}"
    print(
        f"| {name} | {cells} | {calls.engine:,.0f} | {calls.ours:,.0f} | {calls.launches:.3g} |", flush=True
    )
