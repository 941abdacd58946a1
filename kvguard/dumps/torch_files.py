"""Lists the tensors that torch.save has written, without their values and without running its pickle.

torch could map the values too. But its mapping is writable, so Linux refuses one that is larger than memory,
and every page that has been read stays resident.
"""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import torch

from kvguard.dumps.rows import Array
from kvguard.dumps.tensor import BY_HEAD, SavedTensor, dense_strides

MAX_DEPTH = 32
MAX_OBJECTS = 1_000_000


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

    def array(self) -> Array | None:
        match self.state:
            case (_OfNumpy() as dtype, bytes(data)):
                shape, is_fortran = (), False
            case (_, shape, _OfNumpy() as dtype, is_fortran, bytes(data)):
                pass
            case _:
                return None
        if not re.fullmatch("[biuf][1248]", code := str(dtype.arguments[0])):
            return None
        return np.frombuffer(data, f"{dtype.state[1]}{code}").reshape(shape, order="F" if is_fortran else "C")


def torch_tensors(file: Path, scratch: Path) -> Iterator[SavedTensor]:
    """Numbers that lie in the pickle itself, such as a scale or a list of ids, are copied into `scratch`."""
    with NamedTemporaryFile(dir=scratch, delete=False) as copies:
        for name, part, value, dims in _walk(_load_without_values(file)):
            own, shape = name or file.stem, tuple(value.shape)
            if isinstance(value, torch.Tensor):
                dtype, size = str(value.dtype).removeprefix("torch."), value.element_size()
                saved = SavedTensor(own, file, _start(own, value), shape, value.stride(), dtype, size)
            else:
                place = Path(copies.name), copies.tell()
                saved = SavedTensor(
                    own, *place, shape, dense_strides(shape), value.dtype.name, value.itemsize
                )
                copies.write(value.astype(value.dtype.name).tobytes())
            layer = (name.rpartition(".")[0] or file.stem) if part else ""
            yield replace(saved, layer=layer, part=part, dims=dims)


def _start(name: str, tensor: torch.Tensor) -> int:
    is_dense = tensor.layout == torch.strided
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if is_dense else None
    if start is None:
        raise ValueError(f"torch gives no place for the values of {name!r}: is it dense, with data?")
    return int(start + tensor.storage_offset() * tensor.element_size())


def _load_without_values(file: Path) -> object:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        # Each name needs a class of its own, which tells `_walk` what was saved.
        classes = [type(name, (_OfNumpy if name.startswith("numpy.") else _Inert,), {}) for name in names]
        with torch.serialization.safe_globals([*zip(classes, names, strict=True)]):
            return torch.load(file, map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, TypeError, ValueError) as error:
        cause = re.search(r"(?:Unsupported|Trying to|Can only) [^\n]*|^.*$", str(error))
        advice = "save only the tensors, with torch.save's default pickle_protocol"
        raise ValueError(f"its pickle cannot be loaded safely ({cause and cause[0]}): {advice}") from None


def _walk(saved: object) -> Iterator[tuple[str, str, torch.Tensor | Array, str | None]]:
    """Yields each tensor's name, its part if it is one of a pair, and its axes if its class says them."""
    stack: list[tuple[tuple[str, ...], object, str, bool]] = [((), saved, "", False)]
    for _ in range(MAX_OBJECTS):
        if not stack:
            return
        path, value, part, is_cache = stack.pop()
        if len(path) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(value, torch.Tensor):
            yield ".".join(path), part, value, BY_HEAD if is_cache and value.dim() == 4 else None
        elif (numbers := _numbers(value)) is not None:
            yield from () if is_cache else [(".".join(path), part, numbers, None)]  # a cache's own settings
        else:
            is_cache |= str(getattr(value, "saved_class", "")).startswith("transformers.cache_utils.")
            parts = "KV" if _is_pair(value, path) else ""
            stack += [
                ((*path, str(key)), each, parts[place : place + 1], is_cache)
                for place, (key, each) in enumerate(_contents(value).items())
                if not isinstance(each, str | int | None)
            ][::-1]
    raise ValueError(f"it holds more than {MAX_OBJECTS} tensors and containers")


def _numbers(value: object) -> Array | None:
    if isinstance(value, _OfNumpy):
        return value.array()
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
    if not all(isinstance(each, torch.Tensor) and each.dim() == value[0].dim() > 1 for each in value):
        return False
    return isinstance(value, tuple) or bool(path and re.search(r"\d", path[-1]))
