"""Describes where a pool's blocks lie, as plain data. NIXL's own serialised descriptors are pickles."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from kvguard.layout import Layer, Layout
from kvguard.layout.extents import Extent, find_extents

Memory = Literal["DRAM", "VRAM"]
Number = Annotated[int, Field(ge=0, lt=2**63)]


class LayerMap(BaseModel):
    arrangement: str
    runs: list[tuple[Number, Number, Number]]  # address in block 0, block stride, length


class Peer(BaseModel):
    """As a dict, this is what `Transport.metadata` gives."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    version: Literal[1] = 1
    name: str
    agent: Annotated[bytes, Field(repr=False)]
    memory: Memory
    device: Number
    num_blocks: Number
    layers: Annotated[dict[str, LayerMap], Field(repr=False)]

    def descriptors(self, layers: Sequence[str], blocks: Sequence[int]) -> list[tuple[int, int, int]]:
        runs = [run for layer in layers for run in self.layers[layer].runs]
        return [(at + block * stride, length, self.device) for at, stride, length in runs for block in blocks]


def layer_maps(layout: Layout, addresses: Sequence[int]) -> dict[str, LayerMap]:
    maps = {}
    for layer in layout.layers:
        extents = find_extents(layer)
        runs = [(addresses[each.buffer] + each.offset, each.block_stride, each.length) for each in extents]
        maps[layer.name] = LayerMap(arrangement=_arrangement(layer, extents), runs=runs)
    return maps


def _arrangement(layer: Layer, extents: list[Extent]) -> str:
    """Returns a hash that two layers share exactly when copying run to run puts every element in place."""
    facts: list[object] = [extent.length for extent in extents]
    for field in sorted(layer.fields, key=lambda field: field.part):
        index, run = next(
            (index, run)
            for index, run in enumerate(extents)
            if run.buffer == field.buffer and run.offset <= field.offset < run.offset + run.length
        )
        # How far apart the runs lie depends on the pool's size, and does not matter.
        axes = sorted((axis for axis in field.axes if axis.size > 1), key=lambda axis: axis.stride)
        order = [(role, size, min(stride, run.length)) for role, size, stride in axes]
        offset = field.offset - run.offset
        facts.append((field.part, field.kind.width, field.head_offset, index, offset, order))
    return blake2b(repr(facts).encode(), digest_size=8).hexdigest()
