"""Finds the files of a dump, and tells their formats from their first bytes."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from kvguard.dumps import libraries, llama_cpp, stores, torch_files
from kvguard.dumps.archives import FilePart, archives
from kvguard.dumps.model_shape import FindModel
from kvguard.dumps.pages import bare_tensor
from kvguard.dumps.tensor import SavedTensor

MAX_FILES = 100_000
KNOWN = (
    "torch.save, .npy, .npz and safetensors files, those of vLLM's and SGLang's stores, and llama.cpp's slots"
)

_SUFFIXES = ".pt", ".pth", ".bin", ".npy", ".npz", ".safetensors", ".pkl", ".data"
_SKIPPED_FOLDERS = ".git", "kvguard-digests"  # kvguard keeps the second beside a store's files
_LEGACY_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"


class ForeignFileError(ValueError):
    """The file is of no format that holds tensors. A folder may have such files beside its dumps."""


def files_in(folder: Path) -> list[Path]:
    """Follows links, and enters each folder once. macOS leaves its own notes on the files."""
    files, seen = list[Path](), {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        real = {Path(parent, name).resolve(): name for name in folders if name not in _SKIPPED_FOLDERS}
        folders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        files += (Path(parent, name) for name in names if not name.startswith(("._", ".DS_Store")))
        if len(files) > MAX_FILES:
            raise ValueError(f"{str(folder)!r} has more than {MAX_FILES:,} files: name some of them")
    return sorted(files, key=lambda file: natural_order(str(file)))


def _raise(error: OSError) -> None:
    raise error


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def tensors_in(
    file: Path, scratch: Path, find_model: FindModel, bare_dtype: str | None
) -> tuple[list[SavedTensor], dict[str, str]]:
    """Returns a file's tensors, and its metadata if it is safetensors. The user may give `bare_dtype`."""
    problem = f"cannot read {str(file)!r}"
    if not file.is_file():
        raise ValueError(f"{problem}: {'it is not a file' if file.exists() else 'no such file'}")
    try:
        tensors, metadata = _read_headers(file, scratch, find_model, bare_dtype)
        for each in tensors:
            if all(each.shape) and each.end > each.file.stat().st_size:
                raise ValueError(f"it is cut short, within {each.name!r}")
    except (SafetensorError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{problem}: it is cut short or damaged ({cause})") from None
    except ValueError as error:
        kind = ForeignFileError if isinstance(error, ForeignFileError) else ValueError
        raise kind(f"{problem}: {error}") from None
    return tensors, metadata


def named_in_folder(tensors: list[SavedTensor], folder: Path, file: Path) -> Iterator[SavedTensor]:
    """A subfolder is one request, as vLLM's example connector has it, and a store's file is one chunk."""
    relative, stem = file.relative_to(folder), file.stem
    is_alone = len({each.name for each in tensors if each.role != "setting" and not each.views}) == 1
    for each in tensors:
        sequence = " ".join(filter(None, ["/".join(relative.parts[:-1]), each.sequence]))
        if stores.is_store_file(file):
            yield replace(each, name=str(relative) if is_alone else each.name, sequence=str(relative))
        elif is_alone and each.role != "setting" and not each.views:
            yield replace(each, name=stem, layer=each.part and stem, sequence=sequence)
        else:
            layer = each.layer and (stem if each.layer == stem else f"{stem}.{each.layer}")
            yield replace(each, name=f"{stem}.{each.name}", layer=layer, sequence=sequence)


def _read_headers(
    file: Path, scratch: Path, find_model: FindModel, bare_dtype: str | None
) -> tuple[list[SavedTensor], dict[str, str]]:
    with file.open("rb") as raw:
        first = raw.read(10)
    suffix = file.suffix.lower()
    if not first:
        raise (ValueError if suffix in _SUFFIXES else ForeignFileError)("it is empty, or was cut short")
    if stores.is_store_file(file):
        return stores.store_tensors(file, find_model, bare_dtype), {}
    if first.startswith(llama_cpp.MAGIC):
        return llama_cpp.slot_tensors(file), {}
    if first.startswith(b"PK\x03\x04"):
        return _numbered([_archived(each, scratch) for each in archives(file)]), {}
    if first.startswith(b"\x93NUMPY"):
        return _numbered([[each] for each in libraries.npy_tensors(file, file.stem)]), {}
    if (first[8:9] == b"{" and first[4:8] == bytes(4)) or suffix == ".safetensors":
        tensors, metadata = libraries.safetensors_tensors(file)
        return [_of_example_connector(each) for each in tensors], metadata
    if first.startswith(_LEGACY_TORCH):
        raise ValueError(
            "it is in the format of torch 1.5 and before: load it, and save it with the defaults"
        )
    if first.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
        raise ValueError("it is compressed: unpack it first")
    if suffix in (".pkl", ".pickle") or re.match(rb"\x80[\x04\x05]\x95", first):
        raise ValueError("it is a plain pickle, which can only be read by running it: use torch.save")
    if bare_dtype and suffix not in (".pt", ".pth", ".npy", ".npz"):
        return [bare_tensor(file, bare_dtype)], {}
    kind = ValueError if suffix in _SUFFIXES else ForeignFileError
    bare = "If it has no header, and values of one type only, give --format"
    raise kind(f"it is of no known format. kvguard reads {KNOWN}. {bare}")


def _archived(part: FilePart, scratch: Path) -> list[SavedTensor]:
    with zipfile.ZipFile(part) as archive:
        if any(name.endswith("data.pkl") for name in archive.namelist()):
            return list(torch_files.torch_tensors(part, archive, scratch))
        if all(name.endswith(".npy") for name in archive.namelist()):
            return list(libraries.npz_tensors(archive, scratch))
    raise ValueError("it is a zip archive, and neither torch's nor numpy's: unpack it first")


def _numbered(saves: list[list[SavedTensor]]) -> list[SavedTensor]:
    if len(saves) == 1:
        return saves[0]
    return [replace(each, sequence=f"save {n}") for n, own in enumerate(saves, 1) for each in own]


def _of_example_connector(tensor: SavedTensor) -> SavedTensor:
    """vLLM's example connector saves one layer's [token, head, K and V], or MLA's [token, dim]."""
    if tensor.name != "kv_cache" or not tensor.file.stem.endswith("attn") or len(tensor.shape) != 3:
        return tensor
    is_older = tensor.shape[0] == 2  # it saves whole blocks, so that is no number of tokens
    dims, format = ("kv token dim", None) if is_older else ("token head dim", "kv_rows")
    return replace(tensor, name=tensor.file.stem, dims=dims, format=format)
