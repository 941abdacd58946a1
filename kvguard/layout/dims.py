"""Turns a tensor's shape, strides and named axes into a page."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvguard.layout.model import Axis, Role

_NAME = re.compile(r"block|kv|(?:token|head|dim)\d?")
_ROLES: dict[str, Role] = {"head": "head", "token": "row", "dim": "element"}


class View(NamedTuple):
    """Describes a strided view of a buffer. The offset and strides count items, as torch's do."""

    buffer: int
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    item_size: int


class Page(NamedTuple):
    """Describes block 0 of a tensor, in bytes. Each role's axes are digits, the most significant first."""

    buffer: int
    offset: int
    block_stride: int
    num_blocks: int
    heads: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    items: tuple[Axis, ...]
    item_size: int
    to_v: int | None  # from K to V, where there is a kv axis
    head_offset: int


def parse_dims(dims: str | Sequence[str], state: bool = False) -> tuple[str, ...]:
    if not isinstance(dims, Sequence):
        raise ValueError(f'dims must name the axes, as in "kv block token head dim", not {dims!r}')
    text = dims if isinstance(dims, str) else " ".join(map(str, dims))
    names = tuple(text.lower().replace(",", " ").split())
    for name in names:
        if not _NAME.fullmatch(name):
            raise ValueError(f"dims has an unknown axis {name!r}: the axes are block, token, head, kv, dim")
        if names.count(name) > 1 or (name[-1].isdigit() and name[:-1] in names):
            axis = name.rstrip("0123456789")
            raise ValueError(
                f"dims names the axis {axis!r} twice: to split one, number its parts, as in dim0 dim1"
            )
    for name in ("block", "dim") if state else ("block", "token", "dim"):
        if not any(each.startswith(name) for each in names):
            raise ValueError(f"dims has no {name!r} axis: only head and kv are optional")
    return names


def build_page(view: View, dims: tuple[str, ...], head_offset: int) -> Page:
    """Returns the view's page. The caller puts the layer's name before an error's message."""
    shape, named = tuple(view.shape), " ".join(dims)
    if len(shape) != len(dims):
        raise ValueError(f"has {len(shape)} axes, {shape}, but dims names {len(dims)}: {named!r}")
    size = dict(zip(dims, shape, strict=True))
    stride = {dim: items * view.item_size for dim, items in zip(dims, view.strides, strict=True)}
    if size.get("kv", 1) not in (1, 2):
        raise ValueError(
            f"has shape {shape}, so dims {named!r} gives its kv axis size {size['kv']}, not 2: "
            "check the order of dims"
        )
    heads, rows, items = (
        tuple(Axis(role, size[dim], stride[dim]) for dim in sorted(dims) if dim.startswith(name))
        or (Axis(role, 1, 0),)
        for name, role in _ROLES.items()
    )
    start, to_v = view.offset * view.item_size, stride["kv"] if size.get("kv") == 2 else None
    block_stride, count, item_size = stride["block"], size["block"], view.item_size
    return Page(view.buffer, start, block_stride, count, heads, rows, items, item_size, to_v, head_offset)
