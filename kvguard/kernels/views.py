"""A field as a torch view of bytes."""

from collections.abc import Sequence

import torch

from kvguard.layout import Field, Layout

_ORDER = {"row": 0, "head": 1, "element": 2}


def bytes_of(field: Field, storage: torch.UntypedStorage, num_blocks: int) -> torch.Tensor:
    """Its axes are the block, the row digits, the head digits, the element digits and the byte."""
    axes = sorted(field.axes, key=lambda axis: _ORDER[axis.role])
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(
        storage,
        field.offset,
        (num_blocks, *(axis.size for axis in axes), field.kind.width),
        (field.block_stride, *(axis.stride for axis in axes), 1),
    )


def zero_blocks(layout: Layout, buffers: Sequence[torch.UntypedStorage], blocks: Sequence[int]) -> None:
    places = torch.tensor(list(blocks), dtype=torch.int64, device=buffers[0].device)
    for layer in layout.layers:
        for field in layer.fields:
            bytes_of(field, buffers[field.buffer], layout.num_blocks).index_fill_(0, places, 0)
