"""Records where a dump is bad or differs, for the map of layers by tokens."""

from dataclasses import dataclass, field

import numpy as np

from kvguard.dumps.rows import Rows
from kvguard.dumps.tensor import Array

DIFFERS, NON_FINITE = 1, 2  # An unmarked cell is 0.
MAX_CELLS = 1 << 26


@dataclass
class LayerMap:
    """The columns are tokens, or the blocks of a paged cache. Sequences lie over each other."""

    is_paged: bool | None = None
    columns: Array = field(default_factory=lambda: np.empty(0, np.int64))  # each one's token or block
    layers: dict[str, Array] = field(default_factory=dict)

    @property
    def has_marks(self) -> bool:
        return any(marks.any() for marks in self.layers.values())

    def add(self, rows: Rows, marked: Array, mark: int) -> None:
        """Gives the layer its row of the map, and marks some of `rows` in it."""
        if not rows.is_placed or not len(rows):
            return
        if self.is_paged is None:
            self.is_paged = rows.is_paged
        if rows.blocks is not None:
            self._extend(rows.blocks)
        elif rows.is_paged:
            self._extend(self._columns_of(rows, np.arange(0, len(rows), rows.block_size)))
        elif (end := int(rows.tokens(np.array(len(rows) - 1))) + 1) > len(self.columns) and not self.is_paged:
            self.columns = np.arange(min(end, MAX_CELLS))
        if rows.layer not in self.layers and (len(self.layers) + 1) * len(self.columns) > MAX_CELLS:
            return
        own = self.layers.get(rows.layer, np.empty(0, np.uint8))
        if len(own) < len(self.columns):
            self.layers[rows.layer] = own = np.pad(own, (0, len(self.columns) - len(own)))
        if len(marked) and self.is_paged == rows.is_paged:
            places = np.isin(self.columns, self._columns_of(rows, marked))
            own[places] = np.maximum(own[places], mark)

    def cells(self, most_rows: int, most_columns: int) -> tuple[Array, int, int]:
        """Returns the highest mark of each cell, and the layers and the columns that a cell stands for."""
        tall, wide = -(-len(self.layers) // most_rows), -(-len(self.columns) // most_columns)
        starts = np.arange(0, len(self.columns), wide)
        padded = (np.pad(own, (0, len(self.columns) - len(own))) for own in self.layers.values())
        folded = np.stack([np.maximum.reduceat(own, starts) for own in padded])
        return np.maximum.reduceat(folded, np.arange(0, len(folded), tall)), tall, wide

    def _columns_of(self, rows: Rows, some: Array) -> Array:
        blocks = rows.block_ids(some)
        return rows.tokens(some) if blocks is None else blocks

    def _extend(self, blocks: Array) -> None:
        if not np.array_equal(blocks, self.columns):
            in_order = blocks[np.sort(np.unique(blocks, return_index=True)[1])]
            self.columns = np.concatenate([self.columns, in_order[~np.isin(in_order, self.columns)]])
