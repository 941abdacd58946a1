"""A layout of a few blocks that holds copies of another's, for whoever must scan a pool from afar."""

from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple

from kvguard.layout.model import Axis, Field, Layout

MAX_RUNS = 1 << 16  # of one block
_ALIGNMENT = 64


class Strip(NamedTuple):
    """Bytes that are copied as they lie, padding and all, at each index of the axes outside the blocks."""

    buffer: int
    block_stride: int
    outer: tuple[tuple[int, int], ...]  # size and stride, the outermost first
    offset: int
    length: int

    @property
    def runs(self) -> int:
        return prod(size for size, _ in self.outer)


class Copy(NamedTuple):
    """One run of a block, by its offsets in block 0. In the copy, blocks are `length` apart."""

    buffer: int
    source: int
    block_stride: int
    target: int
    length: int


class Strips:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._strips = layout, list[Strip]()
        self._place: dict[Strip, int] = {}
        for own in sorted({_strip_of(field) for layer in layout.layers for field in layer.fields}):
            last = self._strips[-1] if self._strips else None
            if last and last[:3] == own[:3] and own.offset <= last.offset + last.length:
                self._strips[-1] = last._replace(
                    length=max(last.length, own.offset + own.length - last.offset)
                )
            else:
                self._strips.append(own)
            self._place[own] = len(self._strips) - 1
        if (runs := sum(strip.runs for strip in self._strips)) > MAX_RUNS:
            raise ValueError(f"a block lies in {runs} runs of bytes, past the limit of {MAX_RUNS}")
        self.block_bytes = sum(strip.runs * strip.length for strip in self._strips)

    def fitted(self, size: int) -> tuple[Layout, list[Copy]]:
        """As many blocks as fit in one buffer of that size."""
        count = min((size - _ALIGNMENT * len(self._strips)) // self.block_bytes, self._layout.num_blocks)
        if count < 1:
            raise ValueError(
                f"one block of {self.block_bytes} bytes does not fit in a slot of {size}: raise --staging"
            )
        starts, copies, at = [], [], 0
        for strip in self._strips:
            starts.append(at := at + -at % _ALIGNMENT)
            for steps in product(*([index * stride for index in range(n)] for n, stride in strip.outer)):
                copies.append(
                    Copy(strip.buffer, strip.offset + sum(steps), strip.block_stride, at, strip.length)
                )
                at += count * strip.length

        def moved(field: Field) -> Field:
            strip = self._strips[place := self._place[_strip_of(field)]]
            axes, stride = list(field.axes), count * strip.length
            for index in reversed(_outer_axes(field)):
                axes[index], stride = axes[index]._replace(stride=stride), stride * axes[index].size
            offset = starts[place] + field.offset - strip.offset
            return replace(field, buffer=0, offset=offset, block_stride=strip.length, axes=tuple(axes))

        layers = tuple(
            replace(layer, fields=tuple(map(moved, layer.fields))) for layer in self._layout.layers
        )
        return replace(self._layout, layers=layers, num_blocks=count, null_block=None), copies


def _is_outer(axis: Axis, field: Field) -> bool:
    return axis.size > 1 and axis.stride >= field.block_stride > 0


def _outer_axes(field: Field) -> list[int]:
    outer = (index for index, axis in enumerate(field.axes) if _is_outer(axis, field))
    return sorted(outer, key=lambda index: -field.axes[index].stride)


def _strip_of(field: Field) -> Strip:
    outer = tuple((field.axes[index].size, field.axes[index].stride) for index in _outer_axes(field))
    span = sum((axis.size - 1) * axis.stride for axis in field.axes if not _is_outer(axis, field))
    return Strip(field.buffer, field.block_stride, outer, field.offset, span + field.kind.width)
