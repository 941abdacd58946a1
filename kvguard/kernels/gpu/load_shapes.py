"""Chooses how a kernel loads each field. A load that is wider than its alignment would stop the GPU."""

from collections.abc import Sequence
from math import gcd

import torch

from kvguard.kernels.gpu import abi
from kvguard.kernels.gpu.abi import LoadShape
from kvguard.layout import Field, Layout
from kvguard.layout.model import Role

_TOKEN_RUN: int = abi.TOKEN_RUN.value


def needs_all_shapes(layout: Layout, buffers: Sequence[torch.UntypedStorage]) -> bool:
    return any(
        load_shape(field, buffers[field.buffer].data_ptr() + field.offset, True) not in abi.BASIC_SHAPES
        for layer in layout.layers
        for field in layer.fields
    )


def load_shape(field: Field, address: int, all_shapes: bool) -> LoadShape:
    """Returns the shape with the widest loads, then with the fewest steps, and then the simplest."""
    (outer, run), width, heads = row_runs(field), field.row_bytes, field.count("head")
    *rows, (tokens, token_stride) = _axes(field, "row") or [(1, 0)]
    strides = (stride for _, stride in (*_axes(field, "head"), *rows, *outer))
    alignment = gcd(address, field.block_stride, *strides)
    orders = {
        abi.GENERAL.value: True,
        abi.PLAIN.value: not outer,
        abi.STRIDED.value: not outer or (len(outer) == 1 and run == 16),
        abi.TRANSPOSED.value: len(outer) == 1 and run == token_stride and tokens % _TOKEN_RUN == 0,
    }

    def load_bytes(shape: LoadShape) -> int:
        """Returns 0 if the shape cannot read the field."""
        if not orders[shape.order] or (field.allow_neg_inf and shape.order != abi.GENERAL.value):
            return 0
        if shape.order == abi.TRANSPOSED.value:
            return _TOKEN_RUN * run * (run == shape.load and alignment % (_TOKEN_RUN * run) == 0)
        # Loads of several heads are coalesced only if they take whole rows, or half of a narrow one.
        if shape.heads > 1 and (len(_axes(field, "head")) > 1 or width > max(shape.step // shape.heads, 16)):
            return 0
        return shape.load * (gcd(alignment, token_stride, run) % shape.load == 0)

    def cost(shape: LoadShape) -> tuple[int, ...]:
        steps = -(-width // (shape.step // shape.heads)) * -(-heads // shape.heads)
        return -load_bytes(shape), steps, shape.step

    return min(abi.LOAD_SHAPES if all_shapes else abi.BASIC_SHAPES, key=cost)


def row_runs(field: Field) -> tuple[list[tuple[int, int]], int]:
    """Returns the axes over a row's contiguous runs, and the bytes in a run."""
    outer, run = _axes(field, "element"), field.kind.width
    while outer and outer[-1][1] == run:
        run *= outer.pop()[0]
    return outer, run


def _axes(field: Field, role: Role) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in field.along(role) if size > 1]
