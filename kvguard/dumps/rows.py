"""Reads one part of one layer from a file, as rows of [token, head, element], whatever order they lie in."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvguard.dumps.tensor import Array, SavedTensor
from kvguard.layout import Field
from kvguard.layout.model import Role

WINDOW_BYTES = 8 << 20
MAX_ROW_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Rows:
    tensor: SavedTensor
    field: Field  # its offsets count from the tensor's start
    num_blocks: int
    layer: str
    sequence: str = ""
    is_placed: bool = True  # If not, the axes are unknown, and a row is no token.
    tokens_per_block: int | None = None  # of a paged cache. A state's is 0.
    slots: Array | None = None  # those of a block table, if not all are read
    places: Array | None = None  # of each row in its request, as in a window
    blocks: Array | None = None  # of each row of evidence, which has some blocks end to end
    has_heads: bool = True  # If not, a row has all heads of its token.
    is_layer_guessed: bool = False
    scale: float = 1
    tokens_per_row: int = 1
    group: int = 0

    def __len__(self) -> int:
        return self.num_blocks * self.block_size if self.slots is None else len(self.slots)

    @property
    def is_paged(self) -> bool:
        return self.tokens_per_block is not None

    @property
    def block_size(self) -> int:
        return self.field.count("row")

    @property
    def token_bytes(self) -> int:
        return len(self.field.heads) * self.field.row_bytes

    @property
    def window(self) -> int:
        return max(1, WINDOW_BYTES // max(self.token_bytes, 32))  # each row's numbers take memory too

    def windows(self) -> Iterator[range]:
        return (range(at, min(at + self.window, len(self))) for at in range(0, len(self), self.window))

    def read(self, rows: range | Array) -> Array:
        """Returns the elements as unsigned integers. Mapping the file anew keeps none of it resident."""
        field, width = self.field, self.field.kind.width
        by_row = [(self.num_blocks, field.block_stride), *field.along("row")]
        by_row = [axis for axis in by_row if axis[0] > 1] or [(1, 0)]
        shape, strides = zip(*by_row, *field.along("head"), *field.along("element"), strict=True)
        with self.tensor.file.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        every: Array = np.ndarray(shape, f"<u{width}", memory, self.tensor.start + field.offset, strides)
        if isinstance(rows, range) and len(by_row) == 1 and self.slots is None:
            found = every[rows.start : rows.stop].copy()
        else:
            found = every[np.unravel_index(self._slots(as_array(rows)), shape[: len(by_row)])]
        return np.ascontiguousarray(found).reshape(len(rows), len(field.heads), field.count("element"))

    def tokens(self, rows: Array) -> Array:
        return rows if self.places is None else self.places[rows] * self.tokens_per_row

    def block_ids(self, rows: Array) -> Array | None:
        if self.blocks is not None:
            return self.blocks[rows]
        return self._slots(rows) // self.block_size if self.is_paged else None

    def index(self, row: int, head: int, element: int) -> list[int] | None:
        """Returns an element's index in the tensor that was saved. Nobody indexes evidence."""
        if self.blocks is not None:
            return None
        block, slot = divmod(int(self._slots(np.array(row))), self.block_size)
        offset = self.field.offset + block * self.field.block_stride
        numbers: dict[Role, int] = {"row": slot, "head": head, "element": element}
        for role, number in numbers.items():
            for size, stride in reversed(self.field.along(role)):
                number, digit = divmod(number, size)
                offset += digit * stride
        return self.tensor.index_at(offset)

    def _slots(self, rows: Array) -> Array:
        return rows if self.slots is None else self.slots[rows]


def as_array(rows: range | Array) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
