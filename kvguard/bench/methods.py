"""The ways to read a request's blocks. Each takes the blocks, does its set-up, and returns what is timed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from kvguard.bench.caches import Cache
from kvguard.kernels import _native
from kvguard.kernels.cpu import chosen_isa
from kvguard.layout.extents import extents_of

Method = Callable[[list[int]], Callable[[], object]]


def plain_reads(cache: Cache) -> dict[str, Method]:
    """The fastest of these is the baseline. Which one that is depends on the processor."""
    pool, threads, isa = cache.pool, cache.case.threads, chosen_isa()
    extents = [extent for layer in pool.layout.layers for extent in extents_of(layer)]
    starts = torch.tensor([pool.buffers[extent.buffer].data_ptr() + extent.offset for extent in extents])
    helpers = ThreadPoolExecutor(threads)

    def prepare(streams: int, prefetch: bool, blocks: list[int]) -> Callable[[], object]:
        addresses = (starts[:, None] + torch.tensor(blocks) * extents[0].block_stride).flatten()

        def read(share: torch.Tensor) -> int:
            return _native.plain_read(isa, share.data_ptr(), len(share), extents[0].length, streams, prefetch)

        shares = addresses.chunk(threads)
        return partial(read, addresses) if threads == 1 else lambda: list(helpers.map(read, shares))

    return {
        f"{streams} at a time{', prefetched' * prefetch}": partial(prepare, streams, prefetch)
        for streams in (1, 4, 8)
        for prefetch in (False, True)
    }


def scans(cache: Cache) -> dict[str, Method]:
    def usual(blocks: list[int]) -> Callable[[], object]:
        index = torch.tensor(blocks)
        layers = cache.tensors.values()
        return lambda: [
            bool(torch.isnan(layer.index_select(cache.block_axis, index)).any()) for layer in layers
        ]

    return {
        "scan": lambda blocks: partial(cache.pool.scan, blocks),
        "scan_digest": lambda blocks: partial(cache.pool.scan, blocks, digest=True),
        "isnan": usual,
    }
