"""The methods for a cache on a GPU. Each is timed by the host's clock, until its results have arrived."""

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
from kvguard.pool import Report
from kvguard.pool.arguments import checked_request

# Requests in flight at once, as in an engine. With one, the launch and the wait would be timed, not the read.
IN_FLIGHT = 8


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

        def read() -> object:
            for _ in range(IN_FLIGHT):
                _plain_read[len(sink),](addresses, sink, shares, words, num_warps=warps)
            return sink[0].item()

        return read

    shapes = ((gcd(runs.length // 4, words), warps) for words, warps in ((1024, 2), (2048, 4), (4096, 8)))
    return {f"{4 * words} bytes on {warps} warps": partial(prepare, words, warps) for words, warps in shapes}


def enqueue(cache: Cache, digest: bool, blocks: list[int]) -> Callable[[], list[Report]]:
    table, tokens = checked_request(cache.pool.layout, blocks, None)
    return cache.pool.start([Job(table, (0, tokens), cache.pool.all_layers, digest)], background=True)


def scans(cache: Cache) -> dict[str, Method]:
    def run(digest: bool, blocks: list[int]) -> object:
        return [wait() for wait in [enqueue(cache, digest, blocks) for _ in range(IN_FLIGHT)]]

    return {
        "scan": lambda blocks: partial(run, False, blocks),
        "scan_digest": lambda blocks: partial(run, True, blocks),
    }
