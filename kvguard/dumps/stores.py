"""Describes the files of LMCache and HiCache, which are bare values whose name says the type and the model.

Neither has a reader that runs without its engine. The shape follows from the model's configuration.
"""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
import torch

from kvguard.dumps.model_shape import ModelShape
from kvguard.dumps.tensor import SavedTensor, dense_strides

FindModel = Callable[[str], ModelShape | None]

_LMCACHE = re.compile(
    r"(?P<model>[^@]*)@(?P<ranks>\d+)@\d+@-?[0-9a-f]+@(?P<dtype>\w+)(?:@(?P<layer>\d+))?(?:@.*)?\.(?:pt|data)"
)
# The files of `lmcache server` record no type. The first byte of the rank is the number of ranks.
_LMCACHE_SERVER = re.compile(r"(?P<model>[^@]*)@0x(?P<ranks>[0-9a-f]{2})[0-9a-f]{6}@[0-9a-f]+@.*\.data")
_HICACHE = re.compile(
    r"[0-9a-f]+(?P<pool>\.[a-z_]+?)?_(?P<model>.*)-dtype_(?P<dtype>b?float\d+(?:_e\dm\d[a-z]*)?|u?int8)"
    r"(?:_\d+_(?P<ranks>\d+))?(?P<shard>_.*)?\.bin"
)
_LMCACHE_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
# What `fs://` puts first: the length, the memory format, the type, and four sizes.
_HEADER = struct.Struct("<7i")
_MAX_JUDGED_BYTES = 32 << 20  # of a page whose order is judged from its values
_BY_LAYER, _BY_TOKEN = "kv layer token head dim", "kv token layer head dim"


def is_store_file(file: Path) -> bool:
    return any(each.fullmatch(file.name) for each in (_LMCACHE, _LMCACHE_SERVER, _HICACHE))


def bare_tensor(file: Path, dtype: str) -> SavedTensor:
    size = getattr(torch, dtype).itemsize
    count, rest = divmod(file.stat().st_size, size)
    if rest:
        raise ValueError(f"it is cut short, since its size is no multiple of the {size} bytes of {dtype}")
    return SavedTensor(file.name, file, 0, (count,), (1,), dtype, size, dims="")


def store_tensor(file: Path, find_model: FindModel, bare_dtype: str | None) -> SavedTensor:
    """`bare_dtype` is that of the format that the user has named."""
    if match := _LMCACHE.fullmatch(file.name):
        dtype = _LMCACHE_DTYPES.get(match["dtype"], match["dtype"].replace("fp8", "float8"))
        if not isinstance(getattr(torch, dtype, None), torch.dtype):
            raise ValueError(f"its name has the type {dtype!r}, which is no cache format")
        if file.suffix == ".data" and (described := _with_header(file, dtype)):
            return described
        if match["layer"]:
            note = "LMCache's layer-wise files record no order of axes"
            return replace(bare_tensor(file, dtype), layer=match["layer"], note=note)
        return _shaped(bare_tensor(file, dtype), find_model(match["model"]), int(match["ranks"]))
    if match := _LMCACHE_SERVER.fullmatch(file.name):
        tensor = bare_tensor(file, bare_dtype or "uint8")
        return _shaped(tensor, find_model(match["model"]) if bare_dtype else None, int(match["ranks"], 16))
    match = _HICACHE.fullmatch(file.name)
    assert match
    tensor = bare_tensor(file, match["dtype"])
    if match["pool"]:  # a state or an indexer's rows, whose type need not be the one in the name
        return bare_tensor(file, "uint8")
    if match["shard"]:
        return replace(tensor, note="it holds only one stage's layers, or one rank's tokens")
    tensor = _shaped(tensor, find_model(match["model"]), int(match["ranks"] or 1))
    return _in_hicaches_order(tensor) if tensor.dims else tensor


def in_order(tensor: SavedTensor, dims: str) -> SavedTensor:
    """Takes a store's values to lie in another order of their axes."""
    names = dims.split()
    needed = {name for name, size in tensor.sizes.items() if size > 1}
    if not needed <= set(names) <= set(tensor.sizes):
        raise ValueError(f'--dims must put the axes "{_BY_LAYER}" of {tensor.name!r} in their order')
    shape = tuple(tensor.sizes[name] for name in names)
    return replace(tensor, shape=shape, strides=dense_strides(shape), dims=dims)


def _with_header(file: Path, dtype: str) -> SavedTensor | None:
    with file.open("rb") as raw:
        length, memory_format, _, *shape = _HEADER.unpack(raw.read(_HEADER.size).ljust(_HEADER.size))
    size = getattr(torch, dtype).itemsize
    if not 0 < length == prod(each or 1 for each in shape) * size:
        return None
    if file.stat().st_size != _HEADER.size + length:
        raise ValueError(f"it is cut short, or too long: its header gives {length:,} bytes of values")
    own = tuple(filter(None, shape))
    dims = "kv layer token dim" if memory_format in (1, 6) and len(own) == 4 else None
    return SavedTensor(file.name, file, _HEADER.size, own, dense_strides(own), dtype, size, dims=dims)


def _shaped(tensor: SavedTensor, model: ModelShape | None, ranks: int) -> SavedTensor:
    if model is None:
        return replace(tensor, note="the file records no shape, and --model NAME_OR_FOLDER supplies it")
    heads = max(1, model.heads // max(1, ranks))
    sizes = {"kv": model.parts, "layer": model.layers, "head": heads, "dim": model.head_size}
    tokens, rest = divmod(tensor.shape[0], prod(sizes.values()))
    if rest and model.is_plain and tensor.item_size > 1:
        raise ValueError(
            f"it is cut short, or is another model's: it has no whole number of {model.name!r}'s tokens. "
            "To scan it by index, copy it to another name and give --format"
        )
    if rest or not model.is_plain:
        return replace(tensor, note=f"its shape does not follow from the configuration of {model.name!r}")
    note = f"the sizes are those of {model.name!r}"
    return in_order(replace(tensor, sizes=sizes | {"token": tokens}, note=note), _BY_LAYER)


def _in_hicaches_order(tensor: SavedTensor) -> SavedTensor:
    """The name leaves --hicache-mem-layout out. But the values of one layer and channel are alike."""
    note = (
        f"{tensor.note}, and the order is only SGLang's default: for layer_first, give --dims {_BY_LAYER!r}"
    )
    default = replace(in_order(tensor, _BY_TOKEN), note=note)
    if tensor.file.stat().st_size > _MAX_JUDGED_BYTES or not tensor.dtype.startswith(("float", "bfloat")):
        return default
    values = torch.from_numpy(np.fromfile(tensor.file, np.uint8))
    numbers = values.view(getattr(torch, tensor.dtype)).float().nan_to_num(0, 0, 0).tanh()

    def spreads() -> Iterator[float]:
        for dims in (_BY_LAYER, _BY_TOKEN):
            own = numbers.view(in_order(tensor, dims).shape)
            yield float(own.var(dims.split().index("token"), correction=0).mean())

    by_layer, by_token = spreads()
    if min(by_layer, by_token) >= 0.95 * max(by_layer, by_token):
        return default
    order = _BY_LAYER if by_layer < by_token else _BY_TOKEN
    return replace(in_order(tensor, order), note=f"{tensor.note}, and the order is judged from the values")
