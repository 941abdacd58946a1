"""Shapes a store's file of bare values, which records neither its sizes nor their order."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
import torch

from kvguard.dumps.model_shape import ModelShape
from kvguard.dumps.tensor import SavedTensor, dense, dense_strides

BY_LAYER = "kv layer token head dim"
NO_MODEL = "the file records no shape, and --model NAME_OR_FOLDER supplies it"
_MAX_JUDGED_BYTES = 32 << 20
# The right order leaves less than this share of any other's variance, and halves that are so alike.
_CLEARLY_LESS, _ALIKE = 0.9, 0.5
_MIN_JUDGED_TOKENS = 4


def bare_tensor(file: Path, dtype: str) -> SavedTensor:
    size = getattr(torch, dtype).itemsize
    count, rest = divmod(file.stat().st_size, size)
    if rest:
        raise ValueError(f"it is cut short, since its size is no multiple of the {size} bytes of {dtype}")
    return dense(file.name, file, 0, (count,), dtype, dims="")


def with_sizes(tensor: SavedTensor, model: ModelShape | None, ranks: int) -> SavedTensor:
    """Gives it the sizes of its axes, where they follow from the model."""
    if model is None:
        return replace(tensor, note=NO_MODEL)
    heads = max(1, model.heads // max(1, ranks))
    sizes = {"kv": model.parts, "layer": len(model.layers), "head": heads, "dim": model.head_size}
    tokens, rest = divmod(tensor.shape[0], prod(sizes.values()) or 1)
    if rest and model.is_plain and tensor.item_size > 1 and not model.state:
        raise ValueError(
            f"it is cut short, or is another model's: it has no whole number of {model.name!r}'s tokens. "
            f"To scan it by index, copy it to another name and give its type with --format"
        )
    if rest or not model.is_plain:
        return replace(tensor, note=f"its shape does not follow from the configuration of {model.name!r}")
    names = [f"layers.{number}" for number in model.layers]
    note = f"the sizes are those of {model.name!r}"
    return replace(tensor, sizes=sizes | {"token": tokens}, layer_names=names, note=note)


def in_order(tensor: SavedTensor, dims: str) -> SavedTensor:
    names = dims.split()
    needed = {name for name, size in tensor.sizes.items() if size > 1}
    if not needed <= set(names) <= set(tensor.sizes):
        raise ValueError(f'--dims must put the axes "{BY_LAYER}" of {tensor.name!r} in their order')
    shape = tuple(tensor.sizes[name] for name in names)
    return replace(tensor, shape=shape, strides=dense_strides(shape), dims=dims)


def in_evident_order(tensor: SavedTensor, orders: Sequence[str]) -> SavedTensor:
    """A channel of a layer has like values in all its tokens. Unless that shows the order, none is given."""
    if not tensor.sizes:
        return tensor
    distinct = {tuple(name for name in dims.split() if tensor.sizes[name] > 1): dims for dims in orders}
    if len(distinct) == 1:
        return in_order(tensor, orders[0])
    choices = " or ".join(f'"{each}"' for each in distinct.values())
    unknown = replace(tensor, note=f"its values do not show its order, so give --dims {choices}")
    is_float = tensor.dtype.startswith(("float", "bfloat"))
    if tensor.num_bytes > _MAX_JUDGED_BYTES or tensor.sizes["token"] < _MIN_JUDGED_TOKENS or not is_float:
        return unknown
    values = torch.from_numpy(np.fromfile(tensor.file, np.uint8, tensor.num_bytes))
    numbers = values.view(getattr(torch, tensor.dtype)).float().nan_to_num(0, 0, 0).tanh()
    by_token = {
        dims: numbers.view(in_order(tensor, dims).shape).movedim(dims.split().index("token"), 0)
        for dims in distinct.values()
    }
    (least, best), (next_least, _), *_ = sorted(
        (float(own.var(0).mean()), dims) for dims, own in by_token.items()
    )
    halves = torch.stack([half.mean(0).flatten() for half in by_token[best].chunk(2)])
    if least < _CLEARLY_LESS * next_least and torch.corrcoef(halves)[0, 1] > _ALIKE:
        note = f"{tensor.note}, and the order is judged from the values"
        return replace(in_order(tensor, best), note=note, is_order_judged=True)
    return unknown
