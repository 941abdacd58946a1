"""Encodes a layout as the table that the kernels read."""

from array import array
from collections.abc import Sequence
from math import gcd

import torch

from kvguard.kernels.gpu import abi
from kvguard.kernels.gpu.load_shapes import load_shape, row_runs
from kvguard.kernels.keys import as_int64, head_weights
from kvguard.layout import Field, Layout

# With these, a 4,096-token request of a usual model is several waves of programs that read 32 KiB each.
_UNIT_HEADS = abi.UNIT_HEADS.value
_UNIT_ROW_BYTES = 2048


def build_pool_table(
    layout: Layout, buffers: Sequence[torch.UntypedStorage], all_shapes: bool
) -> tuple["array[int]", int]:
    """Returns the table and its number of units."""
    splits = [
        (
            index,
            number,
            field,
            range(0, len(field.heads), _UNIT_HEADS),
            range(0, field.row_bytes, _UNIT_ROW_BYTES),
        )
        for index, layer in enumerate(layout.layers)
        for number, field in enumerate(layer.fields)
    ]
    count = sum(len(heads) * len(columns) for *_, heads, columns in splits)
    units, lists = array("q"), _Lists(count * abi.UNIT_WORDS.value)
    for index, number, field, heads, columns in splits:
        address = buffers[field.buffer].data_ptr() + field.offset
        outer, run = row_runs(field)
        run_bytes = gcd(16, run)
        weights = map(as_int64, head_weights(layout.layers[index], field))
        heads_at = lists.add(
            [word for pair in zip(_offsets(field.along("head")), weights, strict=True) for word in pair]
        )
        common = {
            abi.ADDRESS: address,
            abi.BLOCK_STRIDE: field.block_stride,
            abi.ROWS_AT: lists.offsets(field.along("row")),
            abi.RUNS_AT: lists.offsets([*outer, (run // run_bytes, run_bytes)]) if outer else 0,
            abi.RUN_SHIFT: run_bytes.bit_length() - 1,
            abi.RUN_STRIDE: outer[-1][1] if outer else 16,
            abi.HEAD_STRIDE: max(stride * (size > 1) for size, stride in [(1, 0), *field.along("head")]),
            abi.LOADS: abi.LOAD_SHAPES.index(load_shape(field, address, all_shapes)),
            abi.LAYER: index,
            abi.FIELD: number,
            **_bit_tests(field),
        }
        for head in heads:
            for begin in columns:
                unit = {
                    abi.HEADS_AT: heads_at + 2 * head,
                    abi.NUM_HEADS: min(_UNIT_HEADS, len(field.heads) - head),
                    abi.POOL_HEAD: field.head_offset + head - layout.heads.start,
                    abi.FIELD_HEAD: head,
                    abi.BEGIN: begin,
                    abi.END: min(begin + _UNIT_ROW_BYTES, field.row_bytes),
                    **common,
                }
                units.extend(unit[word] for word in sorted(unit, key=lambda word: word.value))
    return units + lists.words, count


class _Lists:
    """Collects the lists of offsets and weights that follow the units in the table."""

    def __init__(self, start: int) -> None:
        self.words, self._start = array("q"), start
        self._known: dict[tuple[tuple[int, int], ...], int] = {}

    def add(self, words: list[int]) -> int:
        self.words.extend(words)
        return self._start + len(self.words) - len(words)

    def offsets(self, axes: list[tuple[int, int]]) -> int:
        if tuple(axes) not in self._known:
            self._known[tuple(axes)] = self.add(_offsets(axes))
        return self._known[tuple(axes)]


def _offsets(axes: list[tuple[int, int]]) -> list[int]:
    offsets = [0]
    for size, stride in axes:
        offsets = [offset + index * stride for offset in offsets for index in range(size)]
    return offsets


def _bit_tests(field: Field) -> dict[object, int]:
    kind = field.kind
    top, each = 1 << 8 * kind.width - 1, 0xFFFFFFFF // (256**kind.width - 1)
    signed, first_bad = kind.mask < top, kind.inf or kind.nan_first
    flip = 0 if signed else first_bad ^ 2 * top - 1
    return {
        abi.FLIP: flip * each,
        abi.MAGNITUDE: (top - 1) * each,
        abi.CARRY: (top - first_bad if signed else 1) * each,
        abi.TOP: top * each * kind.scanned,
        abi.ANY_SIGN: top * each * signed,
        abi.ALLOW_NEG_INF: top * each * bool(field.allow_neg_inf and kind.inf),
        abi.BITS: 8 * kind.width,
        abi.MASK: kind.mask,
        abi.NAN_FIRST: kind.nan_first,
        abi.NAN_LAST: kind.nan_last,
        abi.INF: kind.inf or -1,
        abi.INF_MASK: 2 * top - 1 if field.allow_neg_inf else kind.mask,
    }
