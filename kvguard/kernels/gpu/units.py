"""A layout as the table that the kernels read."""

from array import array
from collections.abc import Sequence
from math import gcd

from kvguard.kernels.gpu import words as at
from kvguard.kernels.keys import as_int64, weights_of
from kvguard.layout import Field, Layout

# With these, a 4,096-token request of a usual model is several waves of programs that read 32 KiB each.
_UNIT_HEADS = at.UNIT_HEADS.value
_UNIT_ROW_BYTES = 2048


def pool_table(layout: Layout, addresses: Sequence[int]) -> tuple["array[int]", int]:
    """The table, and its number of units."""
    shares = [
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
    count = sum(len(heads) * len(columns) for *_, heads, columns in shares)
    units, lists = array("q"), _Lists(count * at.UNIT_WORDS.value)
    for index, number, field, heads, columns in shares:
        address = addresses[field.buffer] + field.offset
        outer, run = _runs(field)
        strides = (stride for size, stride in (*field.along("head"), *field.along("row"), *outer) if size > 1)
        aligned = gcd(16, run, address, field.block_stride, *strides)
        run_bytes = gcd(16, run)
        weights = map(as_int64, weights_of(layout.layers[index], field))
        heads_at = lists.add(
            [word for pair in zip(_offsets(field.along("head")), weights, strict=True) for word in pair]
        )
        common = {
            at.ADDRESS: address,
            at.BLOCK_STRIDE: field.block_stride,
            at.ROWS_AT: lists.offsets(field.along("row")),
            at.RUNS_AT: lists.offsets([*outer, (run // run_bytes, run_bytes)]) if outer else 0,
            at.RUN_SHIFT: run_bytes.bit_length() - 1,
            at.LOADS: _load_shape(aligned, field.row_bytes, plain=not outer and not field.allow_neg_inf),
            at.LAYER: index,
            at.FIELD: number,
            **_tests(field),
        }
        for head in heads:
            for begin in columns:
                unit = {
                    at.HEADS_AT: heads_at + 2 * head,
                    at.NUM_HEADS: min(_UNIT_HEADS, len(field.heads) - head),
                    at.POOL_HEAD: field.head_offset + head - layout.heads.start,
                    at.FIELD_HEAD: head,
                    at.BEGIN: begin,
                    at.END: min(begin + _UNIT_ROW_BYTES, field.row_bytes),
                    **common,
                }
                units.extend(unit[word] for word in sorted(unit, key=lambda word: word.value))
    return units + lists.words, count


class _Lists:
    """What follows the units."""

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


def _runs(field: Field) -> tuple[list[tuple[int, int]], int]:
    """The axes over a row's contiguous runs, and a run's bytes."""
    outer, run = field.along("element"), field.kind.width
    while outer and (outer[-1][0] == 1 or outer[-1][1] == run):
        run *= outer.pop()[0]
    return outer, run


def _load_shape(aligned: int, row_bytes: int, plain: bool) -> int:
    def suits(load: int, step: int) -> bool:
        return aligned % load == 0 and (step < at.PLAIN_STEP.value or (plain and row_bytes > step // 2))

    return next(index for index, shape in enumerate(at.LOAD_SHAPES) if suits(*shape))


def _tests(field: Field) -> dict[object, int]:
    kind = field.kind
    top, each = 1 << 8 * kind.width - 1, 0xFFFFFFFF // (256**kind.width - 1)
    signed, first_bad = kind.mask < top, kind.inf or kind.nan_first
    flip = 0 if signed else first_bad ^ 2 * top - 1
    return {
        at.FLIP: flip * each,
        at.MAGNITUDE: (top - 1) * each,
        at.CARRY: (top - first_bad if signed else 1) * each,
        at.TOP: top * each * kind.scanned,
        at.ANY_SIGN: top * each * signed,
        at.LENIENT: top * each * bool(field.allow_neg_inf and kind.inf),
        at.BITS: 8 * kind.width,
        at.MASK: kind.mask,
        at.NAN_FIRST: kind.nan_first,
        at.NAN_LAST: kind.nan_last,
        at.INF: kind.inf or -1,
        at.INF_MASK: 2 * top - 1 if field.allow_neg_inf else kind.mask,
    }
