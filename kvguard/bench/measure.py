"""Takes the benchmark's measurements. Each is a ratio to a baseline that is timed beside it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

from kvguard.bench import methods
from kvguard.bench.caches import Cache
from kvguard.bench.methods import Method
from kvguard.bench.timing import Prepare, median_ratio, ratio_quartiles, time_interleaved

Row = dict[str, Any]


def throughput(cache: Cache, tokens: int, rounds: int, rivals: bool = False) -> Row:
    case, repeats = cache.case, 1
    if cache.pool.backend == "triton":
        from kvguard.bench import gpu

        reads, ours, repeats = gpu.plain_reads(cache), gpu.scans(cache), gpu.IN_FLIGHT
    else:
        reads, ours = methods.plain_reads(cache), methods.scans(cache)
    trial = time_interleaved(_on_fresh_blocks(cache, tokens, reads), min(rounds, 7))
    best = min(trial, key=lambda name: median(trial[name]))
    others: dict[str, Method] = {"isnan": partial(methods.torch_isnan, cache.tensors)} if rivals else {}
    if rivals and case.device == "cpu":
        others |= methods.checksums(cache)
    times = time_interleaved(_on_fresh_blocks(cache, tokens, {"read": reads[best], **ours, **others}), rounds)
    for name in ("read", *ours):
        times[name] = [seconds / repeats for seconds in times[name]]
    size = -(-tokens // case.block_size) * case.block_size * case.token_bytes
    return {
        **asdict(case),
        "tokens": tokens,
        "backend": cache.pool.backend,
        "bytes": size,
        "fastest_read": best,
        "gb_per_s": {name: size / median(each) / 1e9 for name, each in times.items()},
        "of_read": {name: median_ratio(times["read"], times[name]) for name in ours},
        "of_read_quartiles": {name: ratio_quartiles(times["read"], times[name]) for name in ours},
        "times_faster_than": {name: median_ratio(times[name], times["scan_digest"]) for name in others},
    }


def scaling(cache: Cache, counts: Sequence[int], rounds: int) -> list[Row]:
    """Compares the time to scan and digest each count of tokens with that of the count before."""

    def prepare(tokens: int) -> Callable[[], object]:
        return partial(cache.pool.scan, cache.scattered_blocks(tokens), tokens, digest=True)

    times = time_interleaved({str(tokens): partial(prepare, tokens) for tokens in counts}, rounds)
    pairs = pairwise(counts)
    return [
        {"tokens": [few, many], "times_as_long": median_ratio(times[str(many)], times[str(few)])}
        for few, many in pairs
    ]


def fixed_cost(cache: Cache, rounds: int, calls: int = 100) -> Row:
    """Compares a scan of one block in every layer with torch.isnan on that block in one layer."""

    def repeated(run: Callable[[], object]) -> Prepare:
        return lambda: lambda: [run() for _ in range(calls)]

    scan, torch_isnan = partial(cache.pool.scan, [0]), methods.torch_isnan(cache.tensors[:1], [0])
    times = time_interleaved({"scan": repeated(scan), "usual": repeated(torch_isnan)}, rounds)
    return {
        **asdict(cache.case),
        "microseconds": {name: median(each) / calls * 1e6 for name, each in times.items()},
        "of_usual": median_ratio(times["scan"], times["usual"]),
    }


def enqueue_microseconds(cache: Cache, rounds: int) -> float:
    from kvguard.bench.gpu import enqueue

    times = []
    for blocks in [cache.scattered_blocks(cache.case.tokens)] * 10 * rounds:
        start = perf_counter()
        wait = enqueue(cache, True, blocks)
        times.append(perf_counter() - start)
        wait()
    return median(times) * 1e6


def extra_memory(cache: Cache, tokens: int) -> Row:
    """Measures how far the process's peak resident memory rises during a call."""
    blocks = cache.scattered_blocks(tokens)
    runs = {
        "scan_digest": methods.scans(cache)["scan_digest"](blocks),
        "isnan": methods.torch_isnan(cache.tensors, blocks),
    }
    return {
        "tokens": tokens,
        "bytes": tokens * cache.case.token_bytes,
        "extra_bytes": {name: peak_rss_increase(run) for name, run in runs.items()},
    }


def peak_rss_increase(run: Callable[[], object]) -> int:
    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    run()
    return max(0, peak() - before)


def _on_fresh_blocks(cache: Cache, tokens: int, each: Mapping[str, Method]) -> dict[str, Prepare]:
    def prepare(method: Method) -> Callable[[], object]:
        run = method(cache.scattered_blocks(tokens))
        if cache.case.device != "cpu":
            torch.cuda.synchronize()
        return run

    return {name: partial(prepare, method) for name, method in each.items()}
