"""From a tensor's shape, strides and named axes to fields."""

from collections.abc import Sequence
from typing import NamedTuple

from kvguard.layout.kinds import Kind
from kvguard.layout.model import Axis, Field, Layer

_REQUIRED = ("block", "token", "dim")
_NAMES = ("block", "token", "head", "kv", "dim")


class View(NamedTuple):
    """A strided view of a buffer. The offset and strides count items, as torch's do."""

    buffer: int
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    item_size: int


def parse_dims(dims: str | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(dims, Sequence):
        raise ValueError(f'dims must name the axes, as in "kv block token head dim", not {dims!r}')
    names = tuple(
        (dims if isinstance(dims, str) else " ".join(map(str, dims))).lower().replace(",", " ").split()
    )
    for name in names:
        if name not in _NAMES:
            raise ValueError(f"dims has an unknown axis {name!r}: the axes are {', '.join(_NAMES)}")
        if names.count(name) > 1:
            raise ValueError(f"dims names the axis {name!r} twice")
    for name in _REQUIRED:
        if name not in names:
            raise ValueError(f"dims has no {name!r} axis: only head and kv are optional")
    return names


def layer_of(name: str, view: View, dims: tuple[str, ...], kind: Kind, head_offset: int) -> tuple[Layer, int]:
    """The layer, and its number of blocks."""
    if len(view.shape) != len(dims):
        raise ValueError(
            f"layer {name!r} has {len(view.shape)} axes, {tuple(view.shape)}, "
            f"but dims names {len(dims)}: {' '.join(dims)!r}"
        )
    size = dict(zip(dims, view.shape, strict=True))
    stride = {dim: items * view.item_size for dim, items in zip(dims, view.strides, strict=True)}
    if size.get("kv", 1) not in (1, 2):
        raise ValueError(
            f"layer {name!r} has shape {tuple(view.shape)}, so dims {' '.join(dims)!r} "
            f"gives its kv axis size {size['kv']}, not 2: check the order of dims"
        )

    element = Axis("element", size["dim"], stride["dim"])
    if kind.width != view.item_size:
        row_bytes = size["dim"] * view.item_size
        if stride["dim"] != view.item_size or row_bytes % kind.width:
            raise ValueError(
                f"layer {name!r} cannot hold {kind.name}: its dim axis must be contiguous and a multiple of "
                f"{kind.width} bytes wide, and is {size['dim']} items {stride['dim']} bytes apart"
            )
        element = Axis("element", row_bytes // kind.width, kind.width)

    axes = (
        Axis("head", size.get("head", 1), stride.get("head", 0)),
        Axis("row", size["token"], stride["token"]),
        element,
    )
    start = view.offset * view.item_size
    parts = {"K": start, "V": start + stride["kv"]} if size.get("kv") == 2 else {"KV": start}
    fields = (
        Field(part, kind, view.buffer, at, stride["block"], axes, head_offset) for part, at in parts.items()
    )
    return Layer(name, tuple(fields)), size["block"]
