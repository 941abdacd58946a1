"""The methods for a cache on a GPU. Each is timed by the host's clock, until the device is idle."""

from collections.abc import Callable
from functools import partial
from math import gcd

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kvguard.bench.caches import Cache
from kvguard.bench.methods import Method, Runs
from kvguard.kernels import Job
from kvguard.layout.arguments import checked_request
from kvguard.pool import Report

# Requests in flight at once, as in an engine. With one, the launch and the wait would be timed, not the read.
IN_FLIGHT = 32


@triton.jit
def _plain_read(addresses: tensor, sink: tensor, SHARES: constexpr, WORDS: constexpr) -> None:
    run, share = tl.program_id(0) // SHARES, tl.program_id(0) % SHARES
    start = tl.multiple_of(tl.load(addresses + run).to(tl.pointer_type(tl.int32)), 16)
    tl.store(sink + tl.program_id(0), tl.xor_sum(tl.load(start + share * WORDS + tl.arange(0, WORDS)), 0))


def plain_reads(cache: Cache) -> dict[str, Method]:
    runs, device = Runs(cache), cache.case.device

    def prepare(words: int, warps: int, blocks: list[int]) -> Callable[[], object]:
        addresses, shares = runs.addresses(blocks).to(device), runs.length // 4 // words
        sink = torch.empty(len(addresses) * shares, dtype=torch.int32, device=device)

        def read() -> None:
            for _ in range(IN_FLIGHT):
                _plain_read[len(sink),](addresses, sink, shares, words, num_warps=warps)
            torch.cuda.synchronize()

        return read

    shapes = ((gcd(runs.length // 4, words), warps) for words, warps in ((1024, 2), (2048, 4), (4096, 8)))
    return {f"{4 * words} bytes on {warps} warps": partial(prepare, words, warps) for words, warps in shapes}


def enqueue(cache: Cache, digest: bool, blocks: list[int]) -> Callable[[], list[Report]]:
    table, tokens = checked_request(cache.pool.layout, blocks, None)
    return cache.pool.start([Job(table, (0, tokens), cache.pool.all_layers, digest)], background=True)


def scans(cache: Cache) -> dict[str, Method]:
    waits: list[Callable[[], object]] = []

    def prepare(digest: bool, blocks: list[int]) -> Callable[[], object]:
        while waits:  # in an engine another thread collects the results
            waits.pop()()

        def run() -> None:
            waits.extend(enqueue(cache, digest, blocks) for _ in range(IN_FLIGHT))
            torch.cuda.synchronize()

        return run

    return {"scan": partial(prepare, False), "scan_digest": partial(prepare, True)}
