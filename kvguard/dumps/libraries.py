"""Lists the tensors that torch, numpy and safetensors have saved. Each library reads only its headers.

They could map the values too. But torch's mapping is writable, so Linux refuses one that is larger than
memory, and every page that has been read stays resident.
"""

import json
import pickle
import re
import shutil
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from kvguard.dumps.tensor import SavedTensor, dense_strides

MAX_DEPTH = 32
MAX_OBJECTS = 1_000_000

_SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    **{f"{sign[0].upper()}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_BY_HEAD = "batch head token dim"  # the order of Transformers and of mlx-lm
_MLX_NAME = re.compile(r"(\d+)\.([01])(?:\.([012]))?")


class _Inert:
    """Stands for each class and function that a pickle names and torch does not trust. It runs nothing.

    A call gives an OrderedDict, which is the one type on which torch sets both items and attributes.
    """

    def __new__(cls, *arguments: object) -> Any:
        own = OrderedDict[object, object]()
        vars(own).update(saved_class=cls.__name__, arguments=arguments)
        return own


def torch_tensors(file: Path) -> Iterator[SavedTensor]:
    for name, part, tensor, dims in _walk(_load_without_values(file)):
        is_dense = tensor.layout == torch.strided
        start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if is_dense else None
        if start is None:
            raise ValueError(f"torch gives no place for the values of {name!r}: is it dense, with data?")
        size, dtype = tensor.element_size(), str(tensor.dtype).removeprefix("torch.")
        start += int(tensor.storage_offset()) * size
        own = SavedTensor(name or file.stem, file, start, tuple(tensor.shape), tensor.stride(), dtype, size)
        layer = (name.rpartition(".")[0] or file.stem) if part else ""
        yield replace(own, layer=layer, part=part, dims=dims)


def _load_without_values(file: Path) -> object:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        if any(name.startswith("numpy") and name.endswith("_reconstruct") for name in names):
            raise ValueError("it has numpy arrays in a pickle: save them as tensors, or with numpy.savez")
        # Each name needs a class of its own, which tells `_walk` what was saved.
        with torch.serialization.safe_globals([(type(name, (_Inert,), {}), name) for name in names]):
            return torch.load(file, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = re.search(r"(?:Unsupported|Trying to|Can only) [^\n]*", str(error))
        advice = "save only the tensors, with torch.save's default pickle_protocol"
        raise ValueError(f"its pickle is not safe to load ({cause and cause[0]}): {advice}") from None


def _walk(saved: object) -> Iterator[tuple[str, str, torch.Tensor, str | None]]:
    """Yields each tensor's name, its part if it is one of a pair, and its axes if its class says them."""
    stack: list[tuple[tuple[str, ...], object, str, bool]] = [((), saved, "", False)]
    for _ in range(MAX_OBJECTS):
        if not stack:
            return
        path, value, part, is_cache = stack.pop()
        if len(path) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(value, torch.Tensor):
            yield ".".join(path), part, value, _BY_HEAD if is_cache and value.dim() == 4 else None
            continue
        is_cache |= str(getattr(value, "saved_class", "")).startswith("transformers.cache_utils.")
        items = list(value.items()) if isinstance(value, Mapping) else []
        if isinstance(value, OrderedDict) and not items:
            items = list(vars(value).items())
        elif isinstance(value, list | tuple):
            items = list(enumerate(value))
        parts = "KV" if _is_pair(value, path) else ""
        stack += [
            ((*path, str(key)), each, parts[place : place + 1], is_cache)
            for place, (key, each) in enumerate(items)
            if isinstance(each, torch.Tensor | Mapping | list | tuple)
        ][::-1]
    raise ValueError(f"it holds more than {MAX_OBJECTS} tensors and containers")


def _is_pair(value: object, path: tuple[str, ...]) -> bool:
    """A list of two is K and V only under a layer's number. Anywhere else, it is taken for two layers."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    if not all(isinstance(each, torch.Tensor) and each.dim() == value[0].dim() > 1 for each in value):
        return False
    return isinstance(value, tuple) or bool(path and re.search(r"\d", path[-1]))


def safetensors_tensors(file: Path) -> tuple[list[SavedTensor], dict[str, str]]:
    """Returns the tensors and the metadata."""
    with safe_open(file, framework="numpy") as opened, file.open("rb") as raw:
        metadata, header = (
            opened.metadata() or {},
            json.loads(raw.read(int.from_bytes(raw.read(8), "little"))),
        )
        start = raw.tell()
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        if (dtype := _SAFETENSORS_DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{name!r} is of the type {entry['dtype']}, which is no cache format")
        shape, size = tuple(entry["shape"]), getattr(torch, dtype).itemsize
        at = start + entry["data_offsets"][0]
        tensors.append(SavedTensor(name, file, at, shape, dense_strides(shape), dtype, size))
    # mlx-lm lists each layer's class in the metadata, under a number that depends on its release.
    if is_mlx := any(re.fullmatch(r"\d\.\d+", key) and "Cache" in text for key, text in metadata.items()):
        tensors = [_of_mlx(each) for each in tensors]
    return tensors, {} if is_mlx else metadata


def _of_mlx(tensor: SavedTensor) -> SavedTensor:
    """A quantised K or V is three tensors: packed values, their scales and their biases."""
    if not (match := _MLX_NAME.fullmatch(tensor.name)) or len(tensor.shape) != 4:
        return tensor
    part = "KV"[int(match[2])] + ("", "_scale", "_bias")[int(match[3] or 0)]
    return replace(tensor, layer=match[1], part=part, dims=_BY_HEAD)


def npy_tensor(file: Path, name: str) -> SavedTensor:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        if "Python objects" in str(error):
            raise ValueError(f"{name!r} is a pickle: save its arrays by name, with numpy.savez") from None
        raise ValueError(f"it is cut short or damaged ({error})") from None
    if not array.dtype.isnative:
        raise ValueError(f"{name!r} is big-endian: save it little-endian")
    size, dtype = array.itemsize, array.dtype.name
    if array.dtype.kind == "V" and size <= 2:  # how numpy saves the bf16 and fp8 of ml_dtypes
        dtype = f"uint{8 * size}"
    strides = tuple(stride // max(size, 1) for stride in array.strides)
    return SavedTensor(name, file, array.offset, array.shape, strides, dtype, size)


def npz_tensors(archive: zipfile.ZipFile, scratch: Path) -> Iterator[SavedTensor]:
    """Unpacks the arrays into `scratch`, since a compressed one cannot be read from its middle."""
    needed, free = sum(each.file_size for each in archive.infolist()), shutil.disk_usage(scratch).free
    if needed > free:
        raise ValueError(f"unpacking it takes {needed:,} bytes, and {free:,} are free: set TMPDIR elsewhere")
    folder = mkdtemp(dir=scratch)
    for member in archive.infolist():
        yield npy_tensor(Path(archive.extract(member, folder)), member.filename.removesuffix(".npy"))
