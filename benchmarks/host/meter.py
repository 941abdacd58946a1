"""Measures the CPU time and the calls of an engine's thread, and of all of kvguard's own threads."""

import builtins
import gc
import sys
import threading
import time
from contextlib import contextmanager
from itertools import count
from operator import itemgetter
from statistics import median
from types import FunctionType, MethodType
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.host.no_device import launched
from kvguard.agents import work_queue

_map = map


class Cost(NamedTuple):
    engine: float = 0  # µs, or calls
    ours: float = 0
    launches: float = 0
    mapped: float = 0  # calls that `map` made of built-in functions, which a profiler does not see

    @property
    def total(self):
        return self.engine + self.ours

    def __add__(self, other):
        return Cost(*map(sum, zip(self, other, strict=True)))

    def __sub__(self, other):
        return self + other / -1

    def __truediv__(self, number):
        return Cost(*(each / number for each in self))

    @classmethod
    def median(cls, costs):
        return cls(*map(median, zip(*costs, strict=True)))


def our_microseconds(but=""):
    """Returns the CPU time that kvguard's threads have taken so far."""
    threads = [each for each in threading.enumerate() if each.name.startswith("kvguard") and each.name != but]
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]
    return sum(time.clock_gettime_ns(clock) for clock in clocks) / 1000


def profile_our_threads(profiler):
    for queue in work_queue._queues:
        queue.submit(lambda: sys.setprofile(profiler))
    work_queue.drain_all(60)


def is_call(frame, event):
    """Counts as cProfile does, so a call of a built-in is one too."""
    return event in ("call", "c_call") and frame.f_code is not MappedCalls.counting_map.__code__


class MappedCalls:
    """Counts the calls of built-in functions that kvguard's code leaves to `map`."""

    def __init__(self):
        self._counter = count()
        self._readings = 0

    @contextmanager
    def counting(self):
        with patch.object(builtins, "map", self.counting_map):
            yield

    def counting_map(self, function, *iterables):
        results = _map(function, *iterables)
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("kvguard.")
        if not is_ours or isinstance(function, FunctionType | MethodType):
            return results
        return _map(itemgetter(0), zip(results, self._counter, strict=False))

    def so_far(self):
        self._readings += 1
        return next(self._counter) + 1 - self._readings


class _Calls:
    count = 0

    def __call__(self, frame, event, argument):
        self.count += is_call(frame, event)


def _timed(work):
    work_queue.drain_all(60)
    launches = launched.checks
    ours = our_microseconds()
    began = time.thread_time_ns()
    work()
    engine = time.thread_time_ns() - began
    work_queue.drain_all(60)
    return Cost(engine / 1000, our_microseconds() - ours, launched.checks - launches)


def _counted(work):
    engine, ours, mapped = _Calls(), _Calls(), MappedCalls()
    gc.collect()  # which could run the finalisers of earlier work
    profile_our_threads(ours)
    launches = launched.checks
    with mapped.counting():
        sys.setprofile(engine)
        work()
        sys.setprofile(None)
        work_queue.drain_all(60)
    profile_our_threads(None)
    return Cost(engine.count, ours.count, launched.checks - launches, mapped.so_far())


def timed(work):
    """Returns µs. Like `counted`, it waits for the checks that `work` starts, and leaves its own cost out."""
    return _timed(work) - _timed(_nothing)


def counted(work):
    return _counted(work) - _counted(_nothing)


def _nothing():
    pass


def print_head(title, *more_columns):
    columns = title, "engine's thread, µs", "our threads, µs", "calls", "in `map`", "launches", *more_columns
    print(f"\n| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")


def print_row(name, times, calls, *more_cells):
    figures = times.engine, max(times.ours, 0), calls.total, calls.mapped, calls.launches
    print(f"| {' | '.join([name, *(f'{figure:,.0f}' for figure in figures), *more_cells])} |", flush=True)
