"""Finds the contiguous runs of bytes that make up a block, for whoever moves or reads blocks whole."""

from itertools import product
from typing import NamedTuple

from kvguard.layout.model import Field, Layer


class Extent(NamedTuple):
    buffer: int
    block_stride: int
    offset: int
    length: int


def find_extents(layer: Layer) -> list[Extent]:
    """Returns the runs in memory order, with neighbours joined and without padding or other layers' bytes."""
    joined: list[Extent] = []
    for run in sorted(run for field in layer.fields for run in _runs(field)):
        last = joined[-1] if joined else None
        if last and last[:2] == run[:2] and run.offset <= last.offset + last.length:
            joined[-1] = last._replace(length=max(last.length, run.offset + run.length - last.offset))
        else:
            joined.append(run)
    return joined


def _runs(field: Field) -> list[Extent]:
    length = field.kind.width
    outer = []
    for axis in sorted(field.axes, key=lambda axis: axis.stride):
        if axis.stride == length:
            length *= axis.size
        else:
            outer.append([index * axis.stride for index in range(axis.size)])
    offsets = (field.offset + sum(steps) for steps in product(*outer))
    return [Extent(field.buffer, field.block_stride, offset, length) for offset in offsets]
