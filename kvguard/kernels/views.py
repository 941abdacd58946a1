"""Reads and writes a field's bytes with torch's own indexing, which is slow but right for any layout."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor

from kvguard.layout import Field, Layout

_ORDER = {"row": 0, "head": 1, "element": 2}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FieldBytes:
    """`rows` count from the start of the table `blocks`. Their bytes are [row, head, byte], on the CPU."""

    def __init__(self, layout: Layout, buffers: Sequence[torch.UntypedStorage], field: Field) -> None:
        self._field, self._block_size = field, layout.block_size
        axes, storage = sorted(field.axes, key=lambda axis: _ORDER[axis.role]), buffers[field.buffer]
        self._view = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(
            storage,
            field.offset,
            (layout.num_blocks, *(axis.size for axis in axes), field.kind.width),
            (field.block_stride, *(axis.stride for axis in axes), 1),
        )

    def read(self, blocks: Sequence[int], rows: Tensor) -> Tensor:
        found = self._view[self._index(blocks, rows)].cpu()
        return found.reshape(len(rows), len(self._field.heads), self._field.row_bytes)

    def write(self, blocks: Sequence[int], rows: Tensor, values: Tensor) -> None:
        index = self._index(blocks, rows)
        self._view[index] = values.reshape(len(rows), *self._view.shape[len(index) :]).to(self._view.device)

    def zero(self, blocks: Sequence[int], first_row: int) -> None:
        if first_row:
            self._view[self._index(blocks, torch.arange(first_row, self._block_size, device="cpu"))] = 0
        whole = list(blocks[1:] if first_row else blocks)
        self._words().index_fill_(0, torch.tensor(whole, dtype=torch.int64, device=self._view.device), 0)

    def block(self, block: int) -> Tensor:
        """Returns a view of one block's bytes, on their own device."""
        return self._view[block]

    def _words(self) -> Tensor:
        """Returns the blocks in memory order and in the widest words that fit, which torch fills faster."""
        field, run, outer = self._field, self._field.kind.width, list[tuple[int, int]]()
        for _, size, stride in sorted(field.axes, key=lambda axis: axis.stride):
            if stride == run:
                run *= size
            elif size > 1:
                outer.insert(0, (size, stride))
        sizes, strides = zip((len(self._view), field.block_stride), *outer, strict=True)
        word = gcd(8, run, self._view.data_ptr(), field.offset, *strides)
        return torch.empty(0, dtype=_WORDS[word], device=self._view.device).set_(
            self._view.untyped_storage(),
            field.offset // word,
            (*sizes, run // word),
            (*(stride // word for stride in strides), 1),
        )

    def _index(self, blocks: Sequence[int], rows: Tensor) -> tuple[Tensor, ...]:
        index, within = list[Tensor](), rows
        for size, _ in reversed(self._field.along("row")):
            index.insert(0, within % size)
            within = within // size
        return torch.tensor(list(blocks), dtype=torch.int64, device="cpu")[within], *index


def zero_blocks(
    layout: Layout, buffers: Sequence[torch.UntypedStorage], blocks: Sequence[int], first_row: int
) -> None:
    for layer in layout.layers:
        for field in layer.fields:
            FieldBytes(layout, buffers, field).zero(blocks, first_row)
