"""Lists the tensors that numpy and safetensors have saved. Each library reads only its headers."""

import json
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp
from tokenize import TokenError

import torch
from numpy.lib import format as npy
from safetensors import safe_open

from kvguard.dumps import mlx_caches
from kvguard.dumps.tensor import SavedTensor, dense_strides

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
    return mlx_caches.described(tensors, metadata), metadata


def npy_tensors(file: Path, name: str) -> Iterator[SavedTensor]:
    """numpy's own manual saves several arrays to one open file."""
    start, size = 0, file.stat().st_size
    with file.open("rb") as raw:
        while raw.seek(start) < size:
            try:
                is_first_version = npy.read_magic(raw) == (1, 0)
                header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
                shape, is_fortran, dtype = header(raw)
            except (ValueError, TokenError) as error:
                raise ValueError(f"it is cut short or damaged at byte {start:,} ({error})") from None
            if dtype.hasobject:
                raise ValueError(f"{name!r} is a pickle: save its arrays by name, with numpy.savez")
            if not dtype.isnative:
                raise ValueError(f"{name!r} is big-endian: save it little-endian")
            if min(shape, default=0) < 0:
                raise ValueError(f"it is damaged at byte {start:,} (its shape is {shape})")
            # This is how numpy saves the bf16 and fp8 of ml_dtypes.
            own = f"uint{8 * dtype.itemsize}" if dtype.kind == "V" and dtype.itemsize <= 2 else dtype.name
            strides = dense_strides(shape[::-1])[::-1] if is_fortran else dense_strides(shape)
            yield (tensor := SavedTensor(name, file, raw.tell(), shape, strides, own, dtype.itemsize))
            start = tensor.start + tensor.num_bytes


def npz_tensors(archive: zipfile.ZipFile, scratch: Path) -> Iterator[SavedTensor]:
    """Unpacks the arrays into `scratch`, since a compressed one cannot be read from its middle."""
    needed, free = sum(each.file_size for each in archive.infolist()), shutil.disk_usage(scratch).free
    if needed > free:
        raise ValueError(f"unpacking it takes {needed:,} bytes, and {free:,} are free: set TMPDIR elsewhere")
    folder = mkdtemp(dir=scratch)
    for member in archive.infolist():
        yield from npy_tensors(Path(archive.extract(member, folder)), member.filename.removesuffix(".npy"))
