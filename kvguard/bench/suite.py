"""Lists the cases that the benchmark measures, and runs them."""

import os
import platform
import re
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from kvguard.bench import decoder, engine, measure
from kvguard.bench.caches import Cache, Case
from kvguard.kernels.dispatch import asked_isa

_BF16, _FP8 = Case("bf16"), Case("fp8_e4m3")
HEADLINE = [
    replace(case, layout=layout) for case in (_BF16, _FP8) for layout in ("token-major", "head-major")
]
OTHERS = [
    *(Case(format) for format in ("f32", "f16", "fp8_e4m3fnuz", "fp8_e5m2")),
    *(replace(case, layout="transposed-k", block_size=32) for case in (_BF16, _FP8)),
    *(replace(case, layout="rocm") for case in (_BF16, _FP8)),
    *(replace(_FP8, layout="head-major", head_size=size) for size in (64, 32)),
    replace(_BF16, block_size=1),
    *(
        Case(format, "head-major", heads=1, head_size=size, block_size=64)
        for format, size in (("fp8_ds_mla", 576), ("fp8_ds_mla_v4", 512))
    ),
    *(Case(format, "head-major") for format in ("nvfp4", "nvfp4_sm100")),
]
# This has one head a rank, as at a tensor-parallel size of 8, so the longest request takes 2 GiB and not 16.
LONG = Case(heads=1, tokens=131_072)
LENGTHS = (16, 128, 1024, 8192, 131_072)
TENFOLD = (128, 1280, 12_800, 128_000)
# Rows this short make a healthy check quick, and so the ratio to it hard to keep.
ALL_NAN = Case(layers=94, heads=1, head_size=8, tokens=131_072, least_pool_bytes=0)
SMALL_BLOCKS = [
    Case(heads=heads, head_size=size, least_pool_bytes=0) for heads, size in ((1, 64), (2, 64), (8, 128))
]


def devices() -> list[str]:
    return ["cpu"] * bool(find_spec("kvguard.kernels._native")) + ["cuda"] * torch.cuda.is_available()


def run(
    device: str, only: str | None, quick: bool, rounds: int, progress: Callable[[str], None]
) -> dict[str, Any]:
    results: dict[str, Any] = {"device": device, "machine": _machine(device)}
    if only != "engine":
        results |= _scans(device, quick, rounds, progress)
    if only != "scan":
        progress(f"{device}: the engine-side ops")
        torch.set_num_threads(1)
        results["engine"] = engine.run(device, quick, 3 * rounds)
        if device == "cuda":
            progress(f"{device}: a small decoder's step")
            results["engine"]["a decode step"] = decoder.run(device, rounds)
    return results


def _scans(device: str, quick: bool, rounds: int, progress: Callable[[str], None]) -> dict[str, Any]:
    def make_cache(case: Case) -> Cache:
        shape = f"{case.heads} x {case.head_size}, {case.threads} thread{'s' * (case.threads > 1)}"
        progress(f"{device}: {case.format}, {case.layout}, {shape}")
        torch.set_num_threads(case.threads)
        return Cache(replace(case, device=device))

    results: dict[str, Any] = {}
    results["headline"] = [
        measure.throughput(make_cache(case), case.tokens, rounds, rivals=True) for case in HEADLINE
    ]
    if device != "cpu":
        results["enqueue_microseconds"] = measure.enqueue_microseconds(make_cache(_BF16), rounds)
    else:
        from kvguard.bench.checks import all_nan

        results["all_nan"] = all_nan(make_cache(ALL_NAN), make_cache(ALL_NAN), min(rounds, 7))
    if quick:
        return results
    cores = min(8, len(os.sched_getaffinity(0))) if device == "cpu" else 1
    threaded = [replace(case, threads=cores) for case in (_BF16, _FP8) if cores > 1]
    results["others"] = [
        measure.throughput(make_cache(case), case.tokens, rounds) for case in OTHERS + threaded
    ]
    results["fixed_cost"] = [measure.fixed_cost(make_cache(case), rounds) for case in SMALL_BLOCKS]
    long = make_cache(LONG)
    results["lengths"] = [measure.throughput(long, tokens, rounds) for tokens in LENGTHS]
    results["scaling"] = measure.scaling(long, TENFOLD, rounds)
    if device == "cpu":
        results["memory"] = [measure.extra_memory(long, tokens) for tokens in TENFOLD[-2:]]
    return results


def _machine(device: str) -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    from kvguard.kernels.cpu import chosen_isa

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {chosen_isa(asked_isa())}, torch {torch.__version__}"
    )
