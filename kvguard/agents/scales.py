"""Reads a cache's per-tensor KV scales, and compares them with a sender's."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from itertools import chain, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from kvguard.agents.seal import MAX_SCALES, SealedGroup, are_possible
from kvguard.agents.shards import Mismatch
from kvguard.check_types import CheckSkipped, Reason

Scales = Mapping[str, float | Tensor | Sequence[float | Tensor]]
PackedScales = Mapping[str, str]  # each layer's, as float32 in hexadecimal


class FrozenScales(dict[str, Sequence[float | Tensor]]):
    """Only the values inside its tensors change, so a reader need not look at each layer again."""


class ScaleReader:
    """Reads the live scales for every check, since an engine may calibrate them late."""

    def __init__(
        self, scales: Scales | Callable[[], Scales] | None, layers: Set[str], device: torch.device | None
    ) -> None:
        self._scales, self._layers, self._device = scales, layers, device
        self._plan: _Plan | None = None
        self._frozen: Scales | None = None

    def read(self, wait: bool = False) -> Callable[[], PackedScales]:
        """Those on a device are copied on its stream. So call the result only once a later job is done."""
        scales = self._scales() if callable(self._scales) else self._scales
        if scales is None or (type(scales) is FrozenScales and not scales):
            return dict
        if wait or not (plan := self._plan) or not (scales is self._frozen or plan.is_for(scales)):
            if not isinstance(scales, Mapping):
                raise ValueError("kv_scales must map a layer's name to its scales")
            if unknown := scales.keys() - self._layers:
                raise ValueError(f"kv_scales names {min(unknown, key=str)!r}, which is no layer of the pool")
            plan = _Plan(scales, None if wait else self._device)
            self._plan = None if wait else plan
        self._frozen = scales if type(scales) is FrozenScales else None
        return plan.read()


class _Plan:
    """Lasts while the scales are the same objects. It gathers those on the device with one operation."""

    def __init__(self, scales: Scales, device: torch.device | None) -> None:
        self._names, (self._counts, self._values) = list(scales), _flattened(scales)
        self._fixed, self._mutable = dict[str, str](), dict[str, Sequence[Any]]()
        self._tensors, self._sizes = list[Tensor](), dict[str, int]()
        for layer, values in scales.items():
            own: Any = values if isinstance(values, list | tuple) else (values,)
            if own and all(isinstance(each, Tensor) and each.device == device for each in own):
                self._tensors += own
                self._sizes[layer] = sum(each.numel() for each in own)
            elif all(isinstance(each, float | int) for each in own):
                self._fixed[layer] = _packed(layer, own)
            else:
                self._mutable[layer] = tuple(own)
        # A tensor that cannot be viewed as a row is copied, and the next read must copy it again.
        self._rows = [each.detach().reshape(-1) for each in self._tensors]
        self._addresses = list(map(Tensor.data_ptr, self._rows))
        self._latest: tuple[bytes, PackedScales] = b"", {}

    def is_for(self, scales: Any) -> bool:
        if not isinstance(scales, Mapping):
            return False
        counts, values = _flattened(scales)
        return (
            counts == self._counts
            and list(scales) == self._names
            and all(map(is_, values, self._values))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def read(self) -> Callable[[], PackedScales]:
        on_host = self._fixed
        if self._mutable:
            on_host = on_host | {layer: _packed(layer, own) for layer, own in self._mutable.items()}
        if not self._rows:
            return lambda: on_host
        if self._rows[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise CheckSkipped(Reason.GRAPH_CAPTURE, "a CUDA graph is being captured")
        copy = torch.cat(self._rows).to("cpu", torch.float32, non_blocking=True)
        return partial(self._result, on_host, copy)

    def _result(self, on_host: dict[str, str], copy: Tensor) -> PackedScales:
        data, (before, packed) = copy.numpy().tobytes(), self._latest
        if data != before:
            text, at = data.hex(), 0
            packed = {layer: text[at : (at := at + 8 * size)] for layer, size in self._sizes.items()}
            self._latest = data, packed
        return {**on_host, **packed} if on_host else packed


def _flattened(scales: Scales) -> tuple[list[int], list[Any]]:
    """Returns how many objects each layer has, and all of those."""
    by_layer: list[Any] = list(scales.values())
    if not set(map(type, by_layer)) <= {list, tuple}:
        by_layer = [each if isinstance(each, list | tuple) else (each,) for each in by_layer]
    return list(map(len, by_layer)), list(chain.from_iterable(by_layer))


def by_layer(scales: PackedScales, layers: Iterable[str]) -> tuple[str, ...]:
    """A layer with no scales gets an empty text."""
    return tuple(map(scales.get, layers, repeat("")))


def impossible_scales(scales: PackedScales, where: str = "here") -> Mismatch | None:
    if are_possible("".join(scales.values())):
        return None
    layer = next(layer for layer, own in scales.items() if not are_possible(own))
    detail = f"the KV scales of layer {layer!r} are {_readable(scales[layer])} {where}"
    return Mismatch("kv_scales", f"{detail}, and a scale must be finite and above zero", layer)


def scales_mismatch(group: SealedGroup, own: PackedScales) -> Mismatch | None:
    """Call it once `own` is known to be possible."""
    if group.scales == by_layer(own, group.layers):
        return None
    sent = dict(zip(group.layers, group.scales, strict=False))
    for layer, theirs in sent.items():
        if theirs and own.get(layer, theirs) != theirs:
            there, here = _readable(theirs), _readable(own[layer])
            detail = f"the KV scales of layer {layer!r} are {there} on the sender and {here} here"
            return Mismatch("kv_scales", detail, layer)
    return impossible_scales(sent, "on the sender") if sent else None


def unpacked(packed: str) -> list[float]:
    return array("f", bytes.fromhex(packed)).tolist()


def _packed(layer: str, values: Sequence[Any]) -> str:
    flat = [x for v in values for x in (v.reshape(-1).tolist() if hasattr(v, "reshape") else (v,))]
    try:
        floats = array("f", flat)
    except TypeError as error:
        raise ValueError(f"the KV scales of layer {layer!r} must be numbers: {error}") from None
    if not 1 <= len(floats) <= MAX_SCALES:
        raise ValueError(f"layer {layer!r} needs 1 to {MAX_SCALES} KV scales, not {len(floats)}")
    return floats.tobytes().hex()


def _readable(packed: str) -> str:
    return ", ".join(f"{scale:.9g}" for scale in unpacked(packed))
