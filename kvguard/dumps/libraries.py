"""Lists the tensors that numpy and safetensors have saved. Each library reads only its headers."""

import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
from safetensors import safe_open

from kvguard.dumps.tensor import BY_HEAD, SavedTensor, dense_strides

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
_MLX_NAME = re.compile(r"(\d+)\.([01])(?:\.([012]))?")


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
    if any(re.fullmatch(r"\d\.\d+", key) and "Cache" in text for key, text in metadata.items()):
        tensors = [_of_mlx(each) for each in tensors]
    return tensors, metadata


def _of_mlx(tensor: SavedTensor) -> SavedTensor:
    """A quantised K or V is three tensors: packed values, their scales and their biases."""
    if not (match := _MLX_NAME.fullmatch(tensor.name)) or len(tensor.shape) != 4:
        return tensor
    part = "KV"[int(match[2])] + ("", "_scale", "_bias")[int(match[3] or 0)]
    return replace(tensor, layer=match[1], part=part, dims=BY_HEAD)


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
