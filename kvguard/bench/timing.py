"""Times methods in alternation, so that other load on the machine slows them alike and their ratios hold."""

from collections.abc import Callable, Mapping
from statistics import median, quantiles
from time import perf_counter

# A Prepare does its set-up, and returns what is timed.
Prepare = Callable[[], Callable[[], object]]

# A method this many times slower than the fastest is timed in the first rounds only.
_SLOW, _SLOW_ROUNDS = 30, 3


def time_interleaved(methods: Mapping[str, Prepare], rounds: int) -> dict[str, list[float]]:
    def seconds(name: str) -> float:
        run = methods[name]()
        start = perf_counter()
        run()
        return perf_counter() - start

    warm_up = {name: seconds(name) for name in methods}
    times: dict[str, list[float]] = {name: [] for name in methods}
    for round_index in range(rounds):
        for name in methods:
            if round_index < _SLOW_ROUNDS or warm_up[name] < max(0.5, _SLOW * min(warm_up.values())):
                times[name].append(seconds(name))
    return times


def median_ratio(over: list[float], under: list[float]) -> float:
    """Returns the median of the rounds' ratios."""
    return median(a / b for a, b in zip(over, under, strict=False))


def ratio_quartiles(over: list[float], under: list[float]) -> list[float]:
    """Returns the lower and upper quartiles of the rounds' ratios."""
    return quantiles((a / b for a, b in zip(over, under, strict=False)), n=4)[::2]
