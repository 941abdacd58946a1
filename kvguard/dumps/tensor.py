"""Describes a tensor that lies in a file, without reading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from pathlib import Path

import torch

from kvguard.layout import KINDS, Kind
from kvguard.pool.tensors import DTYPES

BY_HEAD = "batch head token dim"  # the order of Transformers and of mlx-lm

# No engine keeps a cache in the last two, but numpy's default is the first of them.
FLOATS = {str(dtype).removeprefix("torch."): KINDS[name] for name, dtype in DTYPES.items()} | {
    "float8_e8m0fnu": KINDS["e8m0"],
    "float64": Kind("f64", 8, 2**63 - 1, 0x7FF0000000000001, 2**63 - 1, 0x7FF0000000000000),
    "float8_e5m2fnuz": Kind("fp8_e5m2fnuz", 1, 0xFF, 0x80, 0x80),
}
TORCH_DTYPES = {kind: getattr(torch, name) for name, kind in FLOATS.items() if hasattr(torch, name)}


@dataclass(frozen=True)
class SavedTensor:
    name: str
    file: Path
    start: int  # of its first element, in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str  # as torch and numpy name it
    item_size: int
    layer: str = ""  # if its name is not the layer's
    part: str = ""  # "K" or "V", if it has only one of them
    sequence: str = ""  # tells apart the requests or chunks of one dump
    dims: str | None = None  # where its writer settles them. An empty text says that they cannot be told.
    format: str | None = None
    note: str = ""  # what was assumed of it
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the axes, for a file that records no shape

    def index_at(self, offset: int) -> list[int]:
        """Returns the index of the element that holds a byte, which is counted from `start`."""
        rest, index = offset // self.item_size, [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -self.strides[axis]):
            if self.strides[axis] and self.shape[axis] > 1:
                index[axis], rest = divmod(rest, self.strides[axis])
        return index


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate(reversed(shape), mul, initial=1))[-2::-1]
