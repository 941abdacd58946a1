"""The layout of plain tensors, one a layer."""

from collections.abc import Mapping, Sequence

import torch

from kvguard.layout import KINDS, Kind, Layout, kind_named
from kvguard.layout.dims import View, layer_of, parse_dims

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e4m3fnuz": torch.float8_e4m3fnuz,
    "fp8_e5m2": torch.float8_e5m2,
}
_KINDS = {dtype: KINDS[name] for name, dtype in DTYPES.items()}
_BYTES = (torch.uint8, torch.int8)


def describe(
    tensors: Mapping[str, torch.Tensor], dims: str | Sequence[str], format: str | None, head_offset: int
) -> tuple[Layout, list[torch.UntypedStorage]]:
    if not isinstance(tensors, Mapping) or not tensors:
        raise ValueError("tensors must map each layer's name to its tensor, and hold at least one")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(f"layer {name!r} is not a dense tensor with data")
    axes = parse_dims(dims)
    named = None if format is None else kind_named(format)
    # An engine may leave some layers of a quantised cache unquantised. The format is then for the others.
    mixed = any(tensor.dtype in _BYTES for tensor in tensors.values())

    buffers: list[torch.UntypedStorage] = []
    numbers: dict[tuple[int, int], int] = {}
    layers, blocks = [], {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        buffer = numbers.setdefault((storage.data_ptr(), storage.nbytes()), len(buffers))
        if buffer == len(buffers):
            buffers.append(storage)
        view = View(
            buffer, int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.element_size()
        )
        kind = _kind_of(name, tensor.dtype, None if mixed and tensor.dtype in _KINDS else named)
        layer, count = layer_of(name, view, axes, kind, head_offset)
        layers.append(layer)
        blocks[count] = name
    if len(blocks) > 1:
        counts = ", ".join(f"{name!r} has {count}" for count, name in blocks.items())
        raise ValueError(f"the layers differ in their number of blocks ({counts}): check dims")
    return Layout(tuple(layers), count), buffers


def _kind_of(name: str, dtype: torch.dtype, named: Kind | None) -> Kind:
    what = f"layer {name!r} is {str(dtype).removeprefix('torch.')}"
    if named is not None and (dtype in _BYTES or not named.scanned):
        return named
    if dtype in _BYTES:
        raise ValueError(f"{what}, which can hold several formats: pass format= (one of {', '.join(KINDS)})")
    if dtype not in _KINDS:
        raise ValueError(f"{what}, which is no cache format: view it as uint8 and pass format=")
    if named is not None and named != _KINDS[dtype]:
        raise ValueError(f"{what}, which is not the format {named.name!r}: leave format out")
    return _KINDS[dtype]
