"""Lists the tensors that torch.save has written, without their values and without running its pickle.

torch could map the values too. But its mapping is writable, so Linux refuses one that is larger than memory,
and every page that has been read stays resident.
"""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch

from kvguard.dumps.archives import FilePart, storages
from kvguard.dumps.axes import is_index
from kvguard.dumps.tensor import BY_HEAD, FLOATS, Array, SavedTensor, dense

MAX_DEPTH = 32
MAX_OBJECTS = 1_000_000
_QUANTISED = {"_quantized_keys": "K", "_quantized_values": "V"}


class _Inert:
    """Stands for each class and function that a pickle names and torch does not trust. It runs nothing.

    A call gives an OrderedDict, which is the one type on which torch sets both items and attributes.
    """

    def __new__(cls, *arguments: object) -> Any:
        own: OrderedDict[object, object] = OrderedDict()
        vars(own).update(saved_class=cls.__name__, saved_arguments=arguments)
        return own


class _OfNumpy:
    """Stands for numpy's dtype, scalar and array, and keeps what each was saved with."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = self.state = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> Array | str | None:
        match self.state:
            case (_OfNumpy() as dtype, bytes(data)):
                shape, is_fortran = (), False
            case (_, shape, _OfNumpy() as dtype, is_fortran, bytes(data)):
                pass
            case (_, _, _OfNumpy(), _, _):
                return "a numpy array of objects"
            case _:  # a type, and no values
                return None
        if not re.fullmatch("[biuf][1248]", code := str(dtype.arguments[0])):
            return None if code.startswith("U") else f"a numpy array of the type {code!r}"
        return np.frombuffer(data, f"{dtype.state[1]}{code}").reshape(shape, order="F" if is_fortran else "C")


class _Found(NamedTuple):
    path: tuple[str, ...]
    value: torch.Tensor | Array | str  # the last says what cannot be read
    part: str = ""  # if it is one of a pair
    cache: Any = None  # the innermost object of a Transformers cache that holds it


def torch_tensors(part: FilePart, archive: zipfile.ZipFile, scratch: Path) -> Iterator[SavedTensor]:
    """Numbers that lie in the pickle itself, such as a scale or a list of ids, are copied into `scratch`."""
    sizes, file = dict(storages(part, archive)), part.file
    views: dict[int, list[SavedTensor]] = {start: [] for start, size in sizes.items() if size}
    with NamedTemporaryFile(dir=scratch, delete=False) as copies:
        for found in _walk(_load_without_values(part)):
            name, value = ".".join(found.path) or file.stem, found.value
            if isinstance(value, str):
                yield dense(name, file, 0, (1,), "uint8", role="unread", note=f"it is {value}")
            elif isinstance(value, torch.Tensor):
                saved = _saved(name, part, value)
                views.get(part.start + _storage_start(name, value), []).append(saved)
                yield _placed(saved, found, part)
            else:
                own = Path(copies.name), copies.tell(), value.shape, value.dtype.name
                is_setting = found.cache is not None or (value.ndim == 0 and value.dtype.kind in "iub")
                yield dense(name, *own, role="setting" if is_setting else "any")
                copies.write(value.astype(value.dtype.name).tobytes())
    for start, own_views in views.items():
        yield from _rest_of_storage(file, start, sizes[start], own_views)


def _saved(name: str, part: FilePart, tensor: torch.Tensor) -> SavedTensor:
    dtype, size = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
    start = part.start + _storage_start(name, tensor) + int(tensor.storage_offset()) * size
    return SavedTensor(name, part.file, start, tuple(tensor.shape), tensor.stride(), dtype, size)


def _storage_start(name: str, tensor: torch.Tensor) -> int:
    is_dense = tensor.layout == torch.strided
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if is_dense else None
    if start is None:
        raise ValueError(f"torch gives no place for the values of {name!r}: is it dense, with data?")
    return int(start)


def _placed(tensor: SavedTensor, found: _Found, part: FilePart) -> SavedTensor:
    """In a Transformers cache, the name of an attribute says what it holds."""
    if found.cache is None:
        layer = (".".join(found.path[:-1]) or part.file.stem) if found.part else ""
        return replace(tensor, layer=layer, part=found.part)
    settings, (*owner, name) = vars(found.cache), found.path
    match settings.get(owner[-1] if owner else ""), name:
        case (torch.Tensor(), torch.Tensor() as scale), "0" if owner[-1] in _QUANTISED and not scale.dim():
            layer, factor = ".".join(owner[:-1]), _saved(name, part, scale).value()
            return replace(tensor, layer=layer, part=_QUANTISED[owner[-1]], dims=BY_HEAD, scale=factor)
    is_list = bool(owner) and owner[-1] in ("key_cache", "value_cache")  # as before Transformers 4.54
    seen = settings.get("cumulative_length_int", settings.get("cumulative_length"))
    has_lost_tokens = bool(re.search("Sliding|Hybrid|Sink|Quant", settings["saved_class"]))
    if len(tensor.shape) != 4 or not (is_list or name in ("keys", "values")):
        return replace(tensor, role="other" if tensor.shape else "setting")
    if not has_lost_tokens:
        return replace(tensor, dims=BY_HEAD)
    if not isinstance(seen, int):
        return replace(tensor, role="other")
    return replace(tensor, dims=BY_HEAD, tokens=np.arange(tensor.shape[2]) + max(seen - tensor.shape[2], 0))


def _rest_of_storage(file: Path, start: int, size: int, views: list[SavedTensor]) -> Iterator[SavedTensor]:
    """torch saves all of a storage, however little of it its tensors hold."""
    if not views:
        yield dense(
            f"{size:,} bytes", file, start, (size,), "uint8", role="unread", note="they are in no tensor"
        )
        return
    distinct = {(each.start, each.shape, each.strides): each for each in views}.values()
    held = [
        each.item_size * prod(n for n, step in zip(each.shape, each.strides, strict=True) if step)
        for each in distinct
    ]
    ends = min(each.start for each in distinct), max(each.end for each in distinct)
    if size in held or (sum(held) == size and ends == (start, start + size)):
        return
    first, name = views[0], f"what is stored around {views[0].name}"
    if first.dtype in FLOATS:
        yield dense(
            name, file, start, (size // first.item_size,), first.dtype, role="other", views=list(distinct)
        )
    elif not is_index(first.name, len(first.shape), first.item_size):
        yield dense(name, file, start, (size,), "uint8", role="unread", note="save a clone of that view")


def _load_without_values(part: FilePart) -> object:
    file = cast(IO[bytes], part)
    try:
        file.seek(0)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        file.seek(0)
        # Each name needs a class of its own, which tells `_walk` what was saved.
        classes = [type(name, (_OfNumpy if name.startswith("numpy.") else _Inert,), {}) for name in names]
        with torch.serialization.safe_globals([*zip(classes, names, strict=True)]):
            return torch.load(file, map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, TypeError, ValueError) as error:
        cause = re.search(r"(?:Unsupported|Trying to|Can only) [^\n]*|^.*$", str(error))
        advice = "save only the tensors, with torch.save's default pickle_protocol"
        raise ValueError(f"its pickle cannot be loaded safely ({cause and cause[0]}): {advice}") from None


def _walk(saved: object) -> Iterator[_Found]:
    stack: list[tuple[tuple[str, ...], object, str, object]] = [((), saved, "", None)]
    for _ in range(MAX_OBJECTS):
        if not stack:
            return
        path, value, part, cache = stack.pop()
        if len(path) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if (leaf := value if isinstance(value, torch.Tensor) else _numbers(value)) is not None:
            yield _Found(path, leaf, part, cache)
            continue
        if isinstance(value, dict) and str(getattr(value, "saved_class", "")).startswith(
            "transformers.cache_utils."
        ):
            cache = value
        parts = "KV" if _is_pair(value, path) else ""
        stack += [
            ((*path, str(key)), each, parts[place : place + 1], cache)
            for place, (key, each) in enumerate(_contents(value).items())
            if not isinstance(each, str | None)
        ][::-1]
    raise ValueError(f"it holds more than {MAX_OBJECTS} tensors and containers")


def _numbers(value: object) -> Array | str | None:
    if isinstance(value, _OfNumpy):
        return value.array()
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, int):
        return np.array((value + 2**63) % 2**64 - 2**63)
    is_flat = isinstance(value, list | tuple) and all(type(each) in (int, float) for each in value)
    numbers = np.array(value) if is_flat or isinstance(value, float) else None
    return numbers if numbers is not None and numbers.dtype.kind in "iuf" else None


def _contents(value: object) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple | set):
        return dict(enumerate(value))
    if not isinstance(value, dict):
        return {}
    attributes = dict(getattr(value, "__dict__", {}))
    arguments = attributes.pop("saved_arguments", ())  # A model's output has its items as these too.
    # A layer's attributes `keys` and `values` hide a dict's methods.
    return attributes | dict(dict.items(value) or enumerate(arguments))


def _is_pair(value: object, path: tuple[str, ...]) -> bool:
    """A list of two is K and V only under a layer's number. Anywhere else, it is taken for two layers."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    if not all(isinstance(each, torch.Tensor) and each.dim() > 1 for each in value):
        return False
    if value[0].shape[:-1] != value[1].shape[:-1]:
        return False
    return isinstance(value, tuple) or bool(path and re.search(r"\d", path[-1]))
