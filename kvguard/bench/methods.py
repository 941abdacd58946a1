"""Each method takes a request's blocks, does its set-up, and returns the read that is timed."""

import ctypes
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from kvguard.bench.caches import Cache
from kvguard.kernels.dispatch import asked_isa

Method = Callable[[list[int]], Callable[[], object]]


class Runs:
    """Computes the addresses of the contiguous runs that make up blocks."""

    def __init__(self, cache: Cache) -> None:
        planes = [plane for tensor in cache.tensors for plane in tensor]
        self._starts = torch.tensor([plane.data_ptr() for plane in planes])
        self.length = planes[0][0].nbytes

    def addresses(self, blocks: list[int]) -> torch.Tensor:
        return torch.flatten(self._starts[:, None] + torch.tensor(blocks) * self.length)


def plain_reads(cache: Cache) -> dict[str, Method]:
    """Returns several plain reads. The fastest, which depends on the CPU, is the baseline."""
    from kvguard.kernels import _native
    from kvguard.kernels.cpu import chosen_isa

    runs, threads, isa = Runs(cache), cache.case.threads, chosen_isa(asked_isa())
    helpers = ThreadPoolExecutor(threads)

    def prepare(streams: int, prefetch: bool, blocks: list[int]) -> Callable[[], object]:
        def read(share: torch.Tensor) -> int:
            return _native.plain_read(isa, share.data_ptr(), len(share), runs.length, streams, prefetch)

        shares = runs.addresses(blocks).chunk(threads)
        return partial(read, shares[0]) if threads == 1 else lambda: list(helpers.map(read, shares))

    return {
        f"{streams} at a time{', prefetched' * prefetch}": partial(prepare, streams, prefetch)
        for streams in (1, 4, 8)
        for prefetch in (False, True)
    }


def scans(cache: Cache) -> dict[str, Method]:
    return {
        "scan": lambda blocks: partial(cache.pool.scan, blocks),
        "scan_digest": lambda blocks: partial(cache.pool.scan, blocks, digest=True),
    }


def torch_isnan(tensors: list[torch.Tensor], blocks: list[int]) -> Callable[[], object]:
    """Returns the usual check: for each layer it gathers the blocks, tests them and waits for the answer."""
    index = torch.tensor(blocks, device=tensors[0].device)
    return lambda: [bool(torch.isnan(layer.index_select(1, index)).any()) for layer in tensors]


def checksums(cache: Cache) -> dict[str, Method]:
    """Returns checksums that run on one host thread, over the blocks in place. Neither looks for NaN."""
    runs = Runs(cache)

    def prepare(checksum: Callable[[Any], int], blocks: list[int]) -> Callable[[], object]:
        views = list(map((ctypes.c_char * runs.length).from_address, runs.addresses(blocks).tolist()))
        return lambda: list(map(checksum, views))

    methods: dict[str, Method] = {"adler32": partial(prepare, zlib.adler32)}
    if find_spec("xxhash"):
        methods["xxh3"] = partial(prepare, import_module("xxhash").xxh3_64_intdigest)
    return methods
