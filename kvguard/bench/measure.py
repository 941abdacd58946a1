"""Timing. Methods take turns, so that a busy neighbour slows them alike and their ratios hold."""

import platform
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

from kvguard.bench.caches import Cache, Case
from kvguard.bench.methods import Method, plain_reads, scans
from kvguard.kernels.cpu import chosen_isa

HEADLINE = [Case(format, layout) for format in ("bf16", "fp8") for layout in ("token-major", "head-major")]

# A method this many times slower than the fastest is timed in the first rounds only.
_SLOW, _SLOW_ROUNDS = 5, 3


def machine() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {"cpu": model[1] if model else platform.machine(), "isa": chosen_isa(), "torch": torch.__version__}


def measure(case: Case, rounds: int) -> dict[str, Any]:
    torch.set_num_threads(case.threads)
    cache = Cache(case)
    reads = plain_reads(cache)
    trial = _take_turns(cache, reads, min(rounds, 5))
    best = min(trial, key=lambda name: median(trial[name]))
    times = _take_turns(cache, {"read": reads[best], **scans(cache)}, rounds)

    def speedup(name: str, over: str) -> float:
        return median(theirs / ours for ours, theirs in zip(times[name], times[over], strict=False))

    return {
        **asdict(case),
        "backend": cache.pool.backend,
        "bytes": case.bytes,
        "fastest_read": best,
        "gb_per_s": {name: case.bytes / median(each) / 1e9 for name, each in times.items()},
        "of_read": {name: speedup(name, "read") for name in ("scan", "scan_digest")},
        "times_isnan": speedup("scan_digest", "isnan"),
    }


def _take_turns(cache: Cache, methods: Mapping[str, Method], rounds: int) -> dict[str, list[float]]:
    def seconds(name: str) -> float:
        run = methods[name](cache.scattered_blocks())
        start = perf_counter()
        run()
        return perf_counter() - start

    warm_up = {name: seconds(name) for name in methods}
    times: dict[str, list[float]] = {name: [] for name in methods}
    for turn in range(rounds):
        for name in methods:
            if turn < _SLOW_ROUNDS or warm_up[name] < _SLOW * min(warm_up.values()):
                times[name].append(seconds(name))
    return times
