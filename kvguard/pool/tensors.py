"""Describes the layers of a cache from its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvguard.layout import KINDS, Field, Format, Kind, Layer
from kvguard.layout.arguments import whole_number
from kvguard.layout.dims import Page, View, build_page, parse_dims
from kvguard.layout.formats import FORMATS, build_fields, parse_format

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e4m3fnuz": torch.float8_e4m3fnuz,
    "fp8_e5m2": torch.float8_e5m2,
}
_KINDS = {str(dtype): KINDS[name] for name, dtype in DTYPES.items()} | {"torch.float8_e8m0fnu": KINDS["e8m0"]}
_BYTES = (torch.uint8, torch.int8)


@dataclass(frozen=True)
class Part:
    """A part is a tensor that differs from the rest of its pool. The pool supplies what it leaves out.

    Parts that are named K, V, K_scale and V_scale can be compared with those of a named format. SGLang's
    MXFP8 has token t's scales at [t % 32, t // 32] of a page of 128, so its layer is:

        {"K": k, "V": v, "K_scale": Part(k_scale, "block head token1 token0 dim", "e8m0"), "V_scale": ...}

    AITER's K is "block head dim0 token dim1", and its V "block head token0 dim token1".
    """

    tensor: torch.Tensor
    dims: str | Sequence[str] | None = None
    format: str | Format | None = None
    head_offset: int | None = None


_Layer = torch.Tensor | Part | Mapping[str, torch.Tensor | Part] | Sequence[torch.Tensor | Part]
Tensors = Mapping[str, _Layer] | Sequence[_Layer]


def describe(
    tensors: Tensors, dims: str | Sequence[str], format: str | Format | None, head_offset: int, state: bool
) -> tuple[tuple[Layer, ...], int, list[torch.UntypedStorage]]:
    """Returns the layers, their number of blocks, and the memory that their fields point into."""
    parts = named_parts(tensors)
    # An engine may leave some layers of a quantised cache unquantised. The format is then for the others.
    mixed = any(part.tensor.dtype in _BYTES and part.format is None for *_, part in parts)
    buffers: dict[tuple[int, int], tuple[int, torch.UntypedStorage]] = {}
    fields: dict[str, list[Field]] = {name: [] for name, *_ in parts}
    blocks = {}
    for name, label, part in parts:
        tensor, storage = part.tensor, part.tensor.untyped_storage()
        buffer, _ = buffers.setdefault((storage.data_ptr(), storage.nbytes()), (len(buffers), storage))
        view = View(
            buffer, int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.element_size()
        )
        axes = parse_dims(dims if part.dims is None else part.dims, state)
        if label in ("K", "V") and len(axes) == tensor.dim() + 1:  # the pair itself is the kv axis
            axes = tuple(axis for axis in axes if axis != "kv")
        first_head = whole_number(
            head_offset if part.head_offset is None else part.head_offset, "head_offset"
        )
        own = format if part.format is None else part.format
        named = own if own is None or isinstance(own, Format) else parse_format(own)
        try:
            page = build_page(view, axes, first_head)
            found = _tensor_fields(page, tensor.dtype, named, mixed and part.format is None)
        except ValueError as error:
            raise ValueError(f"layer {name!r}{f', part {label!r},' * bool(label)} {error}") from None
        for field in found:
            fields[name].append(
                replace(field, part=f"{label}.{field.part}".removesuffix(".KV")) if label else field
            )
        blocks[page.num_blocks] = name
    if len(blocks) > 1:
        counts = ", ".join(f"{name!r} has {count}" for count, name in blocks.items())
        raise ValueError(f"the layers differ in their number of blocks ({counts}): check dims")
    layers = tuple(Layer(name, tuple(own)) for name, own in fields.items())
    return layers, next(iter(blocks), 0), [storage for _, storage in buffers.values()]


def named_parts(tensors: Tensors) -> list[tuple[str, str, Part]]:
    """Returns each tensor with its layer's name and its label. A list's layers are named by their places."""
    if isinstance(tensors, list | tuple):
        tensors = {f"layers.{index}": layer for index, layer in enumerate(tensors)}
    if not isinstance(tensors, Mapping) or not tensors:
        raise ValueError(
            "tensors must list the layers' tensors, or map their names to them, and hold at least one"
        )
    parts = []
    value: Any
    for name, value in tensors.items():
        if isinstance(value, list | tuple):
            if len(value) != 2:
                raise ValueError(f"layer {name!r} is a list of {len(value)}, and not a pair of K and V")
            value = dict(zip("KV", value, strict=True))
        if isinstance(value, Mapping) and not value:
            raise ValueError(f"layer {name!r} has no tensor")
        for label, each in value.items() if isinstance(value, Mapping) else [("", value)]:
            part = each if isinstance(each, Part) else Part(each)
            tensor = part.tensor
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
                raise ValueError(f"layer {name!r} is not a dense tensor with data")
            parts.append((name, label, part))
    return parts


def _tensor_fields(
    page: Page,
    dtype: torch.dtype,
    format: Format | tuple[str | None, Kind | None] | None,
    for_bytes_only: bool,
) -> list[Field]:
    """Returns a tensor's fields. The message of an error is written to follow the layer's name."""
    what, typed = f"is {str(dtype).removeprefix('torch.')}", _KINDS.get(str(dtype))
    if isinstance(format, Format):
        try:
            return format.fields(page)
        except ValueError as error:
            raise ValueError(f"does not fit its format: {error}") from None
    name, kind = format or (None, None)
    packed = bool(name and FORMATS[name].values)
    if typed and for_bytes_only and kind != KINDS["opaque"]:
        name, kind = None if packed else name, None
    if kind is None and dtype in _BYTES:
        fix = f'format="{name}:fp8_e4m3", or' if name else f"format= (one of {', '.join(KINDS)}), or"
        raise ValueError(f"{what}, which can hold several formats: pass {fix} see docs/api.md")
    if (kind := kind or typed) is None or not (typed or dtype in _BYTES or not kind.scanned):
        raise ValueError(f"{what}, which is no cache format: view it as uint8 and pass format=")
    if typed and not packed and kind.scanned and kind != typed:
        raise ValueError(f"{what}, which is not the format {kind.name!r}: leave format out")
    if typed and packed and typed.width == 1 and typed != kind:
        raise ValueError(
            f"{what}, but format {name!r} has {kind.name}: add the values' kind, as in {name}:{typed.name}"
        )
    try:
        return build_fields(page, name, kind)
    except ValueError as error:
        raise ValueError(f"cannot hold {name or kind.name}: {error}") from None
