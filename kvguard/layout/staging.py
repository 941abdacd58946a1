"""Lays out a staging buffer for copies of a few blocks, for whoever scans another process's pool."""

from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple

from kvguard.layout.model import Axis, Field, Layout

MAX_RUNS = 1 << 16  # per block
_ALIGNMENT = 64


class _Region(NamedTuple):
    """A region is copied as it lies, padding and all, at each index of the axes outside the blocks."""

    buffer: int
    block_stride: int
    outer: tuple[tuple[int, int], ...]  # size and stride, the outermost first
    offset: int
    length: int

    @property
    def runs(self) -> int:
        return prod(size for size, _ in self.outer)


class CopyRun(NamedTuple):
    """Describes one run of a block by its offsets in block 0. In the copy, blocks are `length` apart."""

    buffer: int
    source: int
    block_stride: int
    target: int
    length: int
    layers: frozenset[int]  # that have bytes in it


class StagingPlan(NamedTuple):
    layout: Layout
    runs: list[CopyRun]
    size: int


class StagingPlanner:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._regions = layout, list[_Region]()
        self._place: dict[_Region, int] = {}
        owners = [
            (_enclosing_region(f), index) for index, layer in enumerate(layout.layers) for f in layer.fields
        ]
        for own in sorted({region for region, _ in owners}):
            last = self._regions[-1] if self._regions else None
            if last and last[:3] == own[:3] and own.offset <= last.offset + last.length:
                length = max(last.length, own.offset + own.length - last.offset)
                self._regions[-1] = last._replace(length=length)
            else:
                self._regions.append(own)
            self._place[own] = len(self._regions) - 1
        self._layers = [set[int]() for _ in self._regions]
        for region, index in owners:
            self._layers[self._place[region]].add(index)
        if (runs := sum(region.runs for region in self._regions)) > MAX_RUNS:
            raise ValueError(f"a block lies in {runs} runs of bytes, past the limit of {MAX_RUNS}")
        self.block_bytes = sum(region.runs * region.length for region in self._regions)

    def plan(self, count: int) -> StagingPlan:
        """Lays out so many blocks. The runs are in the same order for any number."""
        starts, copies, at = [], [], 0
        for region, owners in zip(self._regions, map(frozenset, self._layers), strict=True):
            starts.append(at := at + -at % _ALIGNMENT)
            for steps in product(*([index * stride for index in range(n)] for n, stride in region.outer)):
                source = region.offset + sum(steps)
                copies.append(CopyRun(region.buffer, source, region.block_stride, at, region.length, owners))
                at += count * region.length

        def moved(field: Field) -> Field:
            region = self._regions[place := self._place[_enclosing_region(field)]]
            axes, stride = list(field.axes), count * region.length
            for index in reversed(_outer_axes(field)):
                axes[index], stride = axes[index]._replace(stride=stride), stride * axes[index].size
            offset = starts[place] + field.offset - region.offset
            return replace(field, buffer=0, offset=offset, block_stride=region.length, axes=tuple(axes))

        layers = [replace(layer, fields=tuple(map(moved, layer.fields))) for layer in self._layout.layers]
        return StagingPlan(
            replace(self._layout, layers=tuple(layers), num_blocks=count, null_block=None), copies, at
        )


def _is_outer(axis: Axis, field: Field) -> bool:
    return axis.size > 1 and axis.stride >= field.block_stride > 0


def _outer_axes(field: Field) -> list[int]:
    outer = (index for index, axis in enumerate(field.axes) if _is_outer(axis, field))
    return sorted(outer, key=lambda index: -field.axes[index].stride)


def _enclosing_region(field: Field) -> _Region:
    outer = tuple((field.axes[index].size, field.axes[index].stride) for index in _outer_axes(field))
    span = sum((axis.size - 1) * axis.stride for axis in field.axes if not _is_outer(axis, field))
    return _Region(field.buffer, field.block_stride, outer, field.offset, span + field.kind.width)
