"""The caches that the benchmark reads."""

from dataclasses import dataclass

import torch

from kvguard.pool import KVPool

_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}

# The order of the axes in memory.
LAYOUTS = {
    "token-major": "kv block token head dim",
    "head-major": "block head token kv dim",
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

    @property
    def bytes(self) -> int:
        return self.tokens * self.layers * 2 * self.heads * self.head_size * _DTYPES[self.format].itemsize


class Cache:
    """Random, healthy values, in a pool twice as large as the request."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._random = torch.Generator().manual_seed(0)
        self._request_blocks = -(-case.tokens // case.block_size)
        dims = LAYOUTS[case.layout].split()
        size = {"kv": 2, "token": case.block_size, "head": case.heads, "dim": case.head_size}
        size["block"] = 2 * self._request_blocks
        values = torch.randn([size[dim] for dim in dims], generator=self._random).to(_DTYPES[case.format])
        self.block_axis = dims.index("block")
        self.tensors = {f"layers.{layer}": values.clone() for layer in range(case.layers)}
        self.pool = KVPool.from_tensors(self.tensors, dims, threads=case.threads)

    def scattered_blocks(self) -> list[int]:
        """A new draw each time, so that no method finds the last one's blocks in the CPU's cache."""
        return torch.randperm(self.pool.layout.num_blocks, generator=self._random)[
            : self._request_blocks
        ].tolist()
