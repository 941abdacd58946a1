"""Builds the caches that the benchmark reads."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch

from kvguard.layout import KINDS
from kvguard.pool import KVPool
from kvguard.pool.tensors import DTYPES

# Each layout is the order of the axes in memory, and the named format that reorders them further.
LAYOUTS = {
    "token-major": ("kv block token head dim", None),  # FlashAttention, SGLang
    "head-major": ("block head token dim", "kv_rows"),  # vLLM with NIXL
    "transposed-k": ("block head token dim", "cpu_vec"),  # vLLM on a CPU
    "rocm": ("block kv token head dim", "rocm"),
}


@dataclass(frozen=True)
class Case:
    format: str = "bf16"
    layout: str = "token-major"
    tokens: int = 4096
    threads: int = 1
    layers: int = 32
    heads: int = 8
    head_size: int = 128
    block_size: int = 16
    device: str = "cpu"
    least_pool_bytes: int = 1 << 30  # far more than any CPU's caches hold

    @property
    def token_bytes(self) -> int:
        if self.format in PACKED:
            return self.layers * prod(PACKED[self.format](self))
        return self.layers * 2 * self.heads * self.head_size * KINDS[self.format].width


# Each function returns the sizes of a vLLM tensor's head and dim axes.
PACKED: dict[str, Callable[[Case], tuple[int, int]]] = {
    "fp8_ds_mla": lambda _: (1, 656),
    "fp8_ds_mla_v4": lambda _: (1, 584),
    "nvfp4": lambda case: (2 * case.heads, case.head_size * 9 // 16),
    "nvfp4_sm100": lambda case: (2 * case.heads, case.head_size * 9 // 16),
}


class Cache:
    """Holds random, healthy values. `tensors` are for torch, and have the block as their second axis."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._random = torch.Generator().manual_seed(0)
        blocks = -(-max(case.tokens, case.least_pool_bytes // case.token_bytes) // case.block_size)
        size = {"kv": 2, "block": blocks, "token": case.block_size}
        dims, format = LAYOUTS[case.layout]
        if case.format in PACKED:
            dims, format = "block head token dim", case.format
            size["head"], size["dim"] = PACKED[case.format](case)
            values = torch.randint(
                0x70, [size[dim] for dim in dims.split()], dtype=torch.uint8, generator=self._random
            )
        else:
            size["head"], size["dim"] = case.heads, case.head_size * (1 if "kv" in dims else 2)
            values = torch.randn([size[dim] for dim in dims.split()], generator=self._random).to(
                DTYPES[case.format]
            )
        values = values.to(case.device)
        layers = {f"layers.{index}": values.clone() for index in range(case.layers)}
        self.pool = KVPool.from_tensors(layers, dims, format, threads=case.threads)
        planes = 2 if dims.startswith("kv") else 1
        self.tensors = [layer.view(planes, blocks, -1) for layer in layers.values()]

    def scattered_blocks(self, tokens: int) -> list[int]:
        """Draws new blocks each time, so that no method finds the last one's blocks in the CPU's cache."""
        shuffled = torch.randperm(self.pool.layout.num_blocks, generator=self._random)
        return shuffled[: -(-tokens // self.case.block_size)].tolist()
