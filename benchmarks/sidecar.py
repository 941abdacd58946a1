"""`make bench-sidecar`: the sidecar's speed and memory. `host.sidecar_steps` has what it costs the worker."""

import json
import multiprocessing
import os
import random
import re
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import torch

from kvguard import KVPool, SidecarClient
from kvguard.transport import Transport
from tests.servers import ONE_SIDED, sidecar_with

BYTES, LAYERS, ROUNDS = 2 << 30, 32, 15


def cache(size, block_size):
    """That of a model with 32 layers and 8 heads of 128, in bf16: 128 KiB a token."""
    shape = size // (block_size << 17), block_size, 8, 128
    layers = [[torch.full(shape, 0.5, dtype=torch.bfloat16) for _ in "KV"] for _ in range(LAYERS)]
    return KVPool.from_tensors(layers, "block token head dim", lazy=True)


def bare_reader(pipe, metadata, block_size):
    peer = (transport := Transport(cache(BYTES // 4, block_size))).connect(json.loads(metadata))
    while blocks := pipe.recv():
        began = time.perf_counter()
        transport.read(peer, blocks, range(len(blocks))).wait()
        pipe.send(time.perf_counter() - began)


def checked(client, pool, blocks):
    """Seconds from the call until the verdict. With no seal, the sidecar still scans and digests it all."""
    began = time.perf_counter()
    verdict = client.received("r", blocks, pool.layout.block_size * len(blocks)).result()
    assert (verdict.reason, verdict.scanned_bytes) == ("no_seal", len(blocks) * pool.layout.block_bytes)
    return time.perf_counter() - began


def speed(pool):
    size, num_blocks = pool.layout.block_size, pool.layout.num_blocks
    ours, theirs = multiprocessing.Pipe()
    arguments = theirs, json.dumps((transport := Transport(pool)).metadata()), size
    (reader := multiprocessing.get_context("spawn").Process(target=bare_reader, args=arguments)).start()
    turns = []
    with sidecar_with() as sidecar, closing(SidecarClient(pool, sidecar.notices)) as client:
        for _ in range(1 + ROUNDS):
            ours.send(blocks := random.sample(range(num_blocks), num_blocks // 4))
            turns.append((ours.recv(), checked(client, pool, blocks)))
    ours.send(None)
    reader.join()
    del transport
    bare, own = (BYTES / 4e9 / median(each) for each in zip(*turns[1:], strict=True))
    print(f"| {size} | {bare:.2f} | {own:.2f} | {median(a / b for a, b in turns[1:]):.2f} |", flush=True)


def memory(pool):
    print("\n| tokens | MiB read | the sidecar's peak resident memory, MiB |\n|---|---|---|")
    layout = pool.layout
    for count in (layout.num_blocks // 10, layout.num_blocks // 10 * 10):
        with sidecar_with() as sidecar, closing(SidecarClient(pool, sidecar.notices)) as client:
            for _ in range(3):
                checked(client, pool, random.sample(range(layout.num_blocks), count))
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{sidecar.process.pid}/status").read_text())[1]
        tokens, mib = count * layout.block_size, count * layout.block_bytes >> 20
        print(f"| {tokens:,} | {mib:,} | {int(peak) / 1024:.1f} |")


if __name__ == "__main__":
    os.environ.update(ONE_SIDED)
    print("| tokens a block | bare NIXL read, GB/s | sidecar, GB/s | ratio |\n|---|---|---|---|")
    speed(cache(BYTES, 1))
    speed(pool := cache(BYTES, 16))
    memory(pool)
