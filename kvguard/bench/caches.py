"""The caches that the benchmark reads."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch

from kvguard.layout import KINDS, Axis, Field, Layer, Layout
from kvguard.layout.model import Role
from kvguard.pool import KVPool
from kvguard.pool.tensors import DTYPES

# K's and V's axes within a block, outermost first, as (role, what its size is).
_PLAIN = "head:H row:N element:D"
LAYOUTS = {
    "token-major": ("row:N head:H element:D",) * 2,  # K's blocks, then V's: FlashAttention, SGLang
    "head-major": (_PLAIN,) * 2,  # each row is K, then V: vLLM with NIXL
    "transposed-k": ("head:H element:D row:N", _PLAIN),  # each head is K, then V: vLLM on a CPU
    "rocm": ("head:H element:D/x row:N element:x", "head:H element:D row:N"),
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
    least_pool_bytes: int = 1 << 30  # far more than any processor caches

    @property
    def token_bytes(self) -> int:
        if self.format in PACKED:
            return self.layers * prod(PACKED[self.format](self))
        return self.layers * 2 * self.heads * self.head_size * KINDS[self.format].width


# The sizes of a vLLM tensor's head and dim axes.
PACKED: dict[str, Callable[[Case], tuple[int, int]]] = {
    "fp8_ds_mla": lambda _: (1, 656),
    "fp8_ds_mla_v4": lambda _: (1, 584),
    "nvfp4": lambda case: (2 * case.heads, case.head_size * 9 // 16),
    "nvfp4_sm100": lambda case: (2 * case.heads, case.head_size * 9 // 16),
}


class Cache:
    """Random, healthy values. `tensors` are for torch, and have the block as their second axis."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._random = torch.Generator().manual_seed(0)
        blocks = -(-max(case.tokens, case.least_pool_bytes // case.token_bytes) // case.block_size)
        if case.format in PACKED:
            heads, width = PACKED[case.format](case)
            shape = (1, blocks, heads, case.block_size, width)
            values = torch.randint(0x70, shape, dtype=torch.uint8, generator=self._random).to(case.device)
            self.tensors = [values.clone() for _ in range(case.layers)]
            named = {f"layers.{i}": tensor[0] for i, tensor in enumerate(self.tensors)}
            self.pool = KVPool.from_tensors(named, "block head token dim", case.format, threads=case.threads)
            return
        page = 2 * case.block_size * case.heads * case.head_size
        planes = 2 if case.layout == "token-major" else 1
        values = torch.randn(planes, blocks, page // planes, generator=self._random)
        values = values.to(DTYPES[case.format]).to(case.device)
        self.tensors = [values.clone() for _ in range(case.layers)]
        layers = (Layer(f"layers.{i}", _fields(case, i, blocks)) for i in range(case.layers))
        buffers = [tensor.untyped_storage() for tensor in self.tensors]
        self.pool = KVPool(Layout(tuple(layers), blocks), buffers, case.threads)

    def scattered_blocks(self, tokens: int) -> list[int]:
        """A new draw each time, so that no method finds the last one's blocks in the processor's cache."""
        shuffled = torch.randperm(self.pool.layout.num_blocks, generator=self._random)
        return shuffled[: -(-tokens // self.case.block_size)].tolist()


def _fields(case: Case, buffer: int, blocks: int) -> tuple[Field, ...]:
    kind = KINDS[case.format]
    x = 16 // kind.width
    sizes = {"H": case.heads, "N": case.block_size, "D": case.head_size, "x": x, "D/x": case.head_size // x}
    row = case.head_size * kind.width
    half = case.heads * case.block_size * row
    # V lies this far after K, and every stride of at least as much skips over the other one.
    apart = {
        "token-major": blocks * half,
        "head-major": row,
        "transposed-k": half // case.heads,
        "rocm": half,
    }
    fields = []
    for side, axes in enumerate(LAYOUTS[case.layout]):
        stride, built = kind.width, list[Axis]()
        for role, size in (axis.split(":") for axis in reversed(axes.split())):
            built.insert(0, Axis(_ROLES[role], sizes[size], stride * (1 + (stride >= apart[case.layout]))))
            stride *= sizes[size]
        block_stride = half if case.layout == "token-major" else 2 * half
        fields.append(Field("KV"[side], kind, buffer, side * apart[case.layout], block_stride, tuple(built)))
    return tuple(fields)


_ROLES: dict[str, Role] = {"head": "head", "row": "row", "element": "element"}
