"""`make bench-sidecar`: what a notice costs a worker, and the sidecar's speed and memory."""

import json
import multiprocessing
import os
import random
import re
import time
from array import array
from contextlib import closing
from pathlib import Path
from statistics import median, quantiles

import torch
import zmq

from kvguard import KVPool, SidecarClient
from kvguard.events.sockets import connect
from kvguard.transport import Transport
from tests.servers import ONE_SIDED, eventually, frozen, sidecar_with

BLOCKS, BLOCK, ROUNDS = 1024, 16, 9
UNLIMITED = "--bytes-per-second", "1TiB", "--read-timeout", 60


def cache(blocks):
    """That of a model with 32 layers and 8 heads of 128, in bf16: 2 MiB a block."""
    layers = {
        f"layers.{n}": torch.full((blocks, 2, BLOCK, 8, 128), 0.5, dtype=torch.bfloat16) for n in range(32)
    }
    return KVPool.from_tensors(layers, "block kv token head dim", lazy=True)


def bare_reader(pipe, metadata):
    peer = (transport := Transport(cache(256))).connect(json.loads(metadata))
    while blocks := pipe.recv():
        began = time.perf_counter()
        transport.read(peer, blocks, range(len(blocks))).wait()
        pipe.send(time.perf_counter() - began)


def sealed(client, sidecar, blocks):
    """Seconds from the notice until another sidecar could have the seal."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        connect(socket, sidecar.seals)
        began = time.perf_counter()
        key = client.offered("r", blocks, BLOCK * len(blocks)).rpartition("/")[2]
        while socket.send(b"?" + key.encode()) or not socket.poll(5):
            pass
        assert b"failure" not in socket.recv()
        return time.perf_counter() - began


def speed(pool, client, sidecar):
    ours, theirs = multiprocessing.Pipe()
    arguments = theirs, json.dumps((transport := Transport(pool)).metadata())
    (reader := multiprocessing.get_context("spawn").Process(target=bare_reader, args=arguments)).start()
    turns, worker_seconds = [], []
    for _ in range(1 + ROUNDS):
        ours.send(blocks := random.sample(range(BLOCKS), 256))
        bare, before = ours.recv(), time.process_time() - time.thread_time()
        turns.append((bare, sealed(client, sidecar, blocks)))
        worker_seconds.append(time.process_time() - time.thread_time() - before)
    ours.send(None)
    reader.join()
    del transport
    size = 256 * pool.layout.block_bytes / 1e9
    bare, own = (size / median(each) for each in zip(*turns[1:], strict=True))
    print("| bare NIXL read, GB/s | sidecar, GB/s | ratio | worker's processor, s a GB |\n|---|---|---|---|")
    ratio = median(a / b for a, b in turns[1:])
    print(f"| {bare:.2f} | {own:.2f} | {ratio:.2f} | {median(worker_seconds[1:]) / size:.2f} |\n")


def memory(pool):
    print("| tokens | MiB read | the sidecar's peak resident memory, MiB |\n|---|---|---|")
    for count in (BLOCKS // 10, BLOCKS // 10 * 10):
        with sidecar_with(*UNLIMITED) as sidecar, closing(SidecarClient(pool, sidecar.notices)) as client:
            eventually(lambda: client.has_met_sidecar)
            for _ in range(3):
                sealed(client, sidecar, random.sample(range(BLOCKS), count))
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{sidecar.process.pid}/status").read_text())[1]
        print(f"| {count * BLOCK:,} | {count * pool.layout.block_bytes >> 20:,} | {int(peak) / 1024:.1f} |")


def microseconds(call, pause):
    """The call's median and 99th percentile, and what it adds to the processor time of all threads."""

    def run(own):
        times, before = [], time.process_time()
        for _ in range(500):
            if pause:
                time.sleep(pause)
            began = time.perf_counter()
            own()
            times.append(1e6 * (time.perf_counter() - began))
        time.sleep(0.2)
        return times, 1e6 * (time.process_time() - before) / len(times)

    (times, busy), (_, idle) = run(call), run(int)
    return f"{median(times):.1f} | {quantiles(times, n=100)[-1]:.0f} | {busy - idle:.0f}"


def notices(pool):
    name, ids, blocks = "cmpl-" + "a" * 32, array("q", range(4096)), random.sample(range(BLOCKS), 256)
    # With no budget the sidecar reads nothing, so it takes every notice and leaves the worker its core.
    with (
        sidecar_with("--bytes-per-second", "1") as sidecar,
        closing(SidecarClient(pool, sidecar.notices)) as client,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as bare,
    ):
        eventually(lambda: client.has_met_sidecar)
        sealed(client, sidecar, blocks[:1])
        bare.linger, bare.sndhwm = 0, 0
        connect(bare, sidecar.seals)
        calls = {
            "a bare ZeroMQ send": lambda: bare.send(b"?a"),
            "recycled, 8 blocks": lambda: client.recycled(blocks[:8]),
            "released": lambda: client.released(name, blocks),
            "offered": lambda: client.offered(name, blocks, 4096),
            "received": lambda: client.received(name, blocks, 4096, ["/a"]),
            "offered, with token ids": lambda: client.offered(name, blocks, 4096, token_ids=ids),
        }
        rows = [
            f"| {name} | {microseconds(call, 0)} | {microseconds(call, 0.002)} |"
            for name, call in calls.items()
        ]
        with frozen(sidecar.process):
            for _ in range(5000):
                (call := calls["offered, with token ids"])()
            rows.append(
                f"| the same, sidecar frozen | {microseconds(call, 0)} | {microseconds(call, 0.002)} |"
            )
    titles = "median | 99% | all threads"
    print(f"| µs | back to back: {titles} | 2 ms apart: {titles} |", "|---" * 7 + "|", *rows, "", sep="\n")


if __name__ == "__main__":
    os.environ.update(ONE_SIDED)
    pool = cache(BLOCKS)
    notices(pool)
    with sidecar_with(*UNLIMITED) as sidecar, closing(SidecarClient(pool, sidecar.notices)) as client:
        eventually(lambda: client.has_met_sidecar)
        speed(pool, client, sidecar)
    memory(pool)
