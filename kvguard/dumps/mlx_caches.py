"""Says what each tensor of mlx-lm's prompt cache is, from the classes that the file lists."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from kvguard.dumps.tensor import BY_HEAD, Array, SavedTensor

_FROM_TOKEN_0 = "KVCache", "ConcatenateKVCache", "QuantizedKVCache"
_MAX_NAME = 64


def described(tensors: list[SavedTensor], metadata: Mapping[str, str]) -> list[SavedTensor]:
    """The classes lie under a number that depends on the release. Any other file stays as it is."""
    classes = {
        key[2:]: text for key, text in metadata.items() if re.fullmatch(r"\d\.\d+", key) and "Cache" in text
    }
    if not classes:
        return tensors
    by_name = {each.name: each for each in tensors}
    found = {name: replace(each, role="other") for name, each in by_name.items()}
    for layer, kind in classes.items():
        found |= {each.name: each for each in _of_cache(layer, layer, kind, by_name, metadata)}
    return list(found.values())


def _of_cache(
    layer: str, path: str, kind: str, tensors: Mapping[str, SavedTensor], metadata: Mapping[str, str]
) -> Iterator[SavedTensor]:
    if kind == "CacheList":
        number = 0
        while name := tensors.get(f"{path}.{number}.1"):
            own = "".join(chr(int(name.value(at)) % 128) for at in range(min(name.num_bytes // 4, _MAX_NAME)))
            yield from _of_cache(f"layers.{layer}.{number}", f"{path}.{number}.0", own, tensors, metadata)
            number += 1
        return
    # A quantised K or V is three tensors: packed values, their scales and their biases.
    for suffix, part in {"": "", ".0": "", ".1": "_scale", ".2": "_bias"}.items():
        for side, letter in enumerate("KV"):
            if (tensor := tensors.get(f"{path}.{side}{suffix}")) and len(tensor.shape) == 4:
                tokens = _tokens(path, kind, tensor.shape[2], tensors, metadata)
                if tokens is not None:
                    placed = replace(tensor, layer=layer, part=letter + part, dims=BY_HEAD, tokens=tokens)
                    yield replace(placed, role="packed") if tensor.dtype == "uint32" else placed


def _tokens(
    path: str, kind: str, rows: int, tensors: Mapping[str, SavedTensor], metadata: Mapping[str, str]
) -> Array | None:
    def setting(in_state: int, in_metadata: int) -> int:
        """Earlier releases keep these in the metadata."""
        saved = tensors.get(f"{path}.{in_state}")
        return int(saved.value() if saved else metadata[f"0.{path}.{in_metadata}"])

    slots = np.arange(rows)
    try:
        if kind == "ChunkedKVCache":
            return slots + setting(4, 1)
        if kind == "RotatingKVCache":
            seen, keep, next_slot = setting(2, 2), setting(3, 0), setting(5, 3)
            age = (next_slot - 1 - slots) % max(rows - keep, 1)
            return slots if seen <= rows else np.where(slots < keep, slots, seen - 1 - age)
    except KeyError:
        return None
    return slots if kind in _FROM_TOKEN_0 else None
