"""Describes the files of LMCache and HiCache, which are bare values whose name says the type and the model.

Neither has a reader that runs without its engine. The shape follows from the model's configuration.
"""

import re
import struct
from dataclasses import replace
from itertools import product
from math import prod
from pathlib import Path

import torch

from kvguard.dumps import vllm_files
from kvguard.dumps.model_shape import FindModel, ModelShape
from kvguard.dumps.pages import BY_LAYER, NO_MODEL, bare_tensor, in_evident_order, with_sizes
from kvguard.dumps.tensor import SavedTensor, dense, dense_strides, unread

_LMCACHE = re.compile(
    r"(?P<model>[^@]*)@(?P<ranks>\d+)@\d+@-?[0-9a-f]+@(?P<dtype>\w+)(?:@(?P<layer>\d+))?(?:@.*)?\.(?:pt|data)"
)
# The files of `lmcache server` record no type. The first byte of the rank is the number of ranks.
_LMCACHE_SERVER = re.compile(r"(?P<model>[^@]*)@0x(?P<ranks>[0-9a-f]{2})[0-9a-f]{6}@[0-9a-f]+@.*\.data")
_HICACHE = re.compile(
    r"[0-9a-f]+(?:\.(?P<pool>mamba|swa|[a-z0-9_]+?))?_(?P<model>.*)-dtype_(?P<dtype>b?float\d+(?:_e\dm\d[a-z]*)?|u?int8)"
    r"(?:_\d+_(?P<ranks>\d+))?(?P<shard>_.*)?\.bin"
)
_LMCACHE_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
# What `fs://` puts first: the length, the memory format, the type, and four sizes.
_HEADER = struct.Struct("<7i")
# The name leaves --hicache-mem-layout out: layer_first or page_first_direct, page_first, or page_head.
_HICACHE_ORDERS = BY_LAYER, "kv token layer head dim", "kv head token layer dim"
_NO_TYPE = "nothing says what type its values have"


def is_store_file(file: Path) -> bool:
    is_named = any(each.fullmatch(file.name) for each in (_LMCACHE, _LMCACHE_SERVER, _HICACHE))
    return is_named or vllm_files.is_block(file)


def store_tensors(file: Path, find_model: FindModel, bare_dtype: str | None) -> list[SavedTensor]:
    """`bare_dtype` is that of the format that the user has named."""
    if match := _LMCACHE.fullmatch(file.name):
        return [_of_lmcache(file, match, find_model)]
    if match := _LMCACHE_SERVER.fullmatch(file.name):
        model = find_model(match["model"]) if bare_dtype else None
        tensor = with_sizes(bare_tensor(file, bare_dtype or "uint8"), model, int(match["ranks"], 16))
        return [in_evident_order(tensor, [BY_LAYER])]
    if match := _HICACHE.fullmatch(file.name):
        return _of_hicache(file, match, find_model(match["model"]), bare_dtype)
    return [vllm_files.block_tensor(file, find_model, bare_dtype)]


def _of_lmcache(file: Path, match: re.Match[str], find_model: FindModel) -> SavedTensor:
    dtype = _LMCACHE_DTYPES.get(match["dtype"], match["dtype"].replace("fp8", "float8"))
    if not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise ValueError(f"its name has the type {dtype!r}, which is no cache format")
    if file.suffix == ".data" and (described := _with_header(file, dtype)):
        return described
    if match["layer"]:
        note = "LMCache's layer-wise files record no order of axes"
        return replace(bare_tensor(file, dtype), layer=match["layer"], note=note)
    tensor = with_sizes(bare_tensor(file, dtype), find_model(match["model"]), int(match["ranks"]))
    return in_evident_order(tensor, [BY_LAYER])


def _of_hicache(
    file: Path, match: re.Match[str], model: ModelShape | None, bare_dtype: str | None
) -> list[SavedTensor]:
    ranks = int(match["ranks"] or 1)
    if match["pool"] == "mamba":
        return _hicache_state(file, model, ranks)
    if match["pool"] not in (None, "swa"):  # its type need not be the one in the name
        return [bare_tensor(file, bare_dtype) if bare_dtype else unread(file, _NO_TYPE)]
    tensor = bare_tensor(file, match["dtype"])
    if match["pool"] or match["shard"]:
        tensor = replace(tensor, note="it holds only some layers, or one rank's tokens")
    else:
        tensor = in_evident_order(with_sizes(tensor, model, ranks), _HICACHE_ORDERS)
    if tensor.dtype.startswith("float8") and not tensor.sizes and not bare_dtype:
        return [unread(file, f"it may have scales among its fp8 values, and {tensor.note}")]
    return [tensor]


def _hicache_state(file: Path, model: ModelShape | None, ranks: int) -> list[SavedTensor]:
    """It has all layers' matrices, and then their convolutions' inputs, which have a type of their own."""
    if not model:
        return [unread(file, f"it has a state of two types: {NO_MODEL}")]
    if state := model.state:
        heads, conv_size = state.heads // max(ranks, 1), state.conv_size // max(ranks, 1)
        for conv_dtype in ("bfloat16", "float32"):
            parts = ("ssm", (heads, state.head_size), state.dtype), ("conv", (conv_size,), conv_dtype)
            tensors, start = [], 0
            for (part, shape, dtype), layer in product(parts, state.layers):
                tensors.append(dense(f"layers.{layer}.{part}", file, start, shape, dtype, role="other"))
                start += tensors[-1].num_bytes
            if start == file.stat().st_size:
                return tensors
    return [unread(file, f"it has a state of two types, whose sizes do not follow from {model.name!r}")]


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
