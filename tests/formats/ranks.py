"""Builds a request's KV as plain parts, and the pool of a rank that holds some of it."""

import os
from functools import partial
from unittest.mock import patch

import torch

from kvguard import KVPool
from tests.formats.encoders import healthy


def logical(encoded, layers, heads, rows, seed=0):
    """Returns healthy KV by layer and part, as bytes [head, row, byte]."""
    source = torch.Generator().manual_seed(seed)
    return {
        f"layers.{layer}": {
            name: healthy(kind, (heads, rows, size), source) for name, (kind, size) in encoded.parts.items()
        }
        for layer in range(layers)
    }


def copied(kv):
    return {layer: {name: values.clone() for name, values in parts.items()} for layer, parts in kv.items()}


def pool_of(encoded, kv, blocks, block_size, heads=slice(0, None), fill=0xFF, device="cpu", **options):
    """Builds a pool. Every slot that the request does not fill holds `fill`, which is NaN in most formats."""
    tensors = {}
    for layer, parts in kv.items():
        paged = []
        for values in parts.values():
            own = values[heads]
            row = torch.arange(own.shape[1])
            pages = torch.full((max(blocks) + 2, len(own), block_size, own.shape[2]), fill, dtype=torch.uint8)
            pages[torch.tensor(blocks)[row // block_size], :, row % block_size] = own.transpose(0, 1)
            if (null := options.get("null_block")) is not None:
                pages[null] = fill
            paged.append(pages)
        tensors[layer] = encoded.encode(*paged)
    describe = partial(KVPool.from_tensors, tensors, encoded.dims, encoded.format, heads.start, **options)
    if device == "cpu":
        return describe()
    with patch.dict(os.environ, KVGUARD_BACKEND="reference"):
        pool = describe()
    moved = [
        torch.empty(0, dtype=torch.uint8).set_(buffer).to(device).untyped_storage() for buffer in pool.buffers
    ]
    return KVPool(pool.layout, moved)
