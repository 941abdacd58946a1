"""Describes a tensor that lies in a file, without reading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from operator import mul
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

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


Array = NDArray[Any]
# What its writer says that it is. `other` has no tokens, and `packed` has only integers. A `setting` is a
# number that another dump may lack. Nothing tells the type of what is `unread`, and its note says why.
Role = Literal["any", "other", "packed", "setting", "unread"]


@dataclass(frozen=True, eq=False)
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
    is_order_judged: bool = False  # from its values
    role: Role = "any"
    layer_names: Sequence[str] = ()  # along its axis of layers, if those are not numbered from 0
    tokens: Array | None = None  # of each row, if that is not the row's number
    scale: float = 1  # by which its values are to be multiplied
    views: Sequence["SavedTensor"] = ()  # of a storage, whose other elements this stands for

    @property
    def num_bytes(self) -> int:
        return prod(self.shape) * self.item_size

    @property
    def end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1) * self.item_size

    def holds(self, places: Array) -> Array:
        """Says which of these places in its file are those of its elements."""
        rest = (places - self.start) // self.item_size
        is_inside = rest >= 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True), reverse=True):
            if stride:
                rest = rest - stride * np.minimum(rest // stride, size - 1)
        return np.asarray(is_inside & (rest == 0))

    def value(self, index: int = 0) -> float:
        """Reads one element of a dense tensor."""
        data = np.fromfile(self.file, np.uint8, self.item_size, offset=self.start + index * self.item_size)
        return torch.from_numpy(data).view(getattr(torch, self.dtype)).item()

    def index_at(self, offset: int) -> list[int]:
        """Returns the index of the element that holds a byte, which is counted from `start`."""
        rest, index = offset // self.item_size, [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -self.strides[axis]):
            if self.strides[axis] and self.shape[axis] > 1:
                index[axis], rest = divmod(rest, self.strides[axis])
        return index


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate(reversed(shape), mul, initial=1))[-2::-1]


def dense(name: str, file: Path, start: int, shape: tuple[int, ...], dtype: str, **more: Any) -> SavedTensor:
    return SavedTensor(
        name, file, start, shape, dense_strides(shape), dtype, getattr(torch, dtype).itemsize, **more
    )


def unread(file: Path, why: str, start: int = 0, name: str = "") -> SavedTensor:
    """Stands for a file's bytes from `start` on."""
    return dense(
        name or file.name, file, start, (file.stat().st_size - start,), "uint8", role="unread", note=why
    )
