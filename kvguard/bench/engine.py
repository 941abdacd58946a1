"""Times the engine-side ops. Each method is compared with the first of its row, which does not check."""

from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvguard import engine
from kvguard.bench.measure import Row
from kvguard.bench.timing import median_ratio, time_interleaved


class Sizes(NamedTuple):
    tokens: tuple[int, ...]  # of a decode step and of a prefill step
    rows: tuple[int, ...]  # of logits
    width: int = 4096
    vocabulary: int = 128_256
    elements: int = 1 << 21  # of one timing


SIZES = {"cpu": Sizes((32, 1024), (1, 64)), "cuda": Sizes((64, 8192), (1, 256), elements=1 << 28)}
_EPS, _FP8 = 1e-6, torch.float8_e4m3fn


def run(device: str, quick: bool, rounds: int) -> dict[str, list[Row]]:
    sizes = SIZES[device]

    def row(name: str, shape: tuple[int, ...], methods: Callable[[Tensor], Mapping[str, Any]]) -> Row:
        dtype = {"f16": torch.float16, "f32": torch.float32}.get(name.split()[-1], torch.bfloat16)
        x = torch.randn(shape, dtype=dtype, device=device)
        calls = min(200, max(1, sizes.elements // x.numel()))
        timed = {title: _repeated(method, calls, device) for title, method in methods(x).items()}
        base, ours, *others = timed
        # The closest two are timed on their own, as a slow method leaves the allocator and the caches cold.
        close = time_interleaved({title: timed[title] for title in (base, ours)}, rounds)
        wide = time_interleaved({title: timed[title] for title in (base, *others)}, min(rounds, 7))
        times = {base: close, ours: close} | dict.fromkeys(others, wide)
        return {
            "name": name,
            "shape": [shape[0], x[0].numel()],
            "microseconds": {title: median(own[title]) / calls * 1e6 for title, own in times.items()},
            "times_as_long": {
                title: median_ratio(times[title][title], times[title][base]) for title in (ours, *others)
            },
        }

    kinds = ["plain"] if quick else ["plain", "static fp8", "token fp8", "token int8", "block fp8"]
    shapes = [(tokens, sizes.width) for tokens in sizes.tokens]
    norms = [(f"add, {kind}" if add else kind, kind, add) for kind in kinds for add in (False, True)]
    norms += [] if quick else [("plain, f16", "plain", False), ("plain, f32", "plain", False)]
    heads = [(tokens, sizes.width // 128, 128) for tokens in sizes.tokens]
    with torch.inference_mode():
        return {
            "RMSNorm": [
                *(
                    row(name, shape, partial(_norms, kind, add))
                    for name, kind, add in norms
                    for shape in shapes
                ),
                *(row("heads of 128", shape, partial(_norms, "plain", False)) for shape in heads),
            ],
            "NVFP4": [row("bf16", shape, _quantisers) for shape in shapes],
            "logits": [
                row(dtype, (rows, sizes.vocabulary), _guards)
                for dtype in ("bf16", "f32")
                for rows in sizes.rows
            ],
        }


def _norms(kind: str, add: bool, x: Tensor) -> dict[str, Callable[[], object]]:
    weight, residual, scale = torch.rand_like(x.flatten(0, -2)[0]), x.clone() if add else None, _one(x) / 50
    flags = engine.TokenFlags(len(x), device=x.device)
    op: Any = {
        "plain": engine.rms_norm,
        "static fp8": partial(engine.rms_norm_static_fp8, scale=scale),
        "token fp8": engine.rms_norm_dynamic,
        "token int8": partial(engine.rms_norm_dynamic, dtype=torch.int8),
        "block fp8": partial(engine.rms_norm_dynamic, block=128),
    }[kind]
    ours = partial(op, x, weight, _EPS, residual=residual)

    def with_separate_flag() -> object:
        flags.check("apart", x)
        return ours()

    def with_torch() -> Tensor:
        y = torch.nn.functional.rms_norm(
            x if residual is None else residual.add_(x), weight.shape, weight, _EPS
        )
        if kind == "plain":
            return y
        y, is_int8 = y.view(-1, 128) if kind == "block fp8" else y, kind == "token int8"
        y = y / (
            scale if kind == "static fp8" else y.abs().amax(-1, keepdim=True) / (127 if is_int8 else 448)
        )
        return y.round_().to(torch.int8) if is_int8 else y.clamp_(-448, 448).to(_FP8)

    return {
        "no flag": ours,
        "flag in the kernel": partial(ours, checkpoint=flags.checkpoint("fused")),
        "flag as our own op": with_separate_flag,
        "flag by isfinite": lambda: (x.isfinite().flatten(1).all(1), ours()),
        "torch's, no flag": with_torch,
    }


def _quantisers(x: Tensor) -> dict[str, Callable[[], object]]:
    scale, checkpoint = _one(x) * 500, engine.TokenFlags(len(x), device=x.device).checkpoint("nvfp4")
    return {
        "no mask": partial(engine.nvfp4_quant, x, scale, mask=False),
        "mask and flag in the kernel": partial(engine.nvfp4_quant, x, scale, checkpoint=checkpoint),
        "nan_to_num first": lambda: engine.nvfp4_quant(x.nan_to_num(0, 0, 0), scale, mask=False),
    }


def _guards(logits: Tensor) -> dict[str, Callable[[], object]]:
    guard = engine.LogitsGuard(device=logits.device)
    requests = torch.arange(len(logits), device=logits.device)
    return {
        "amax + nan_to_num_": lambda: (logits.amax(1), logits.nan_to_num_()),
        "the guard": partial(guard.audit, logits, requests),
    }


def _one(like: Tensor) -> Tensor:
    return torch.ones(1, device=like.device)


def _repeated(method: Callable[[], object], calls: int, device: str) -> Callable[[], Callable[[], object]]:
    """Repeats a method `calls` times. On a GPU it does so in a CUDA graph, as an engine would."""

    def run() -> None:
        for _ in range(calls):
            method()

    if device == "cpu":
        return lambda: (method(), run)[1]  # the extra call warms the CPU's caches
    method()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return lambda: replay
