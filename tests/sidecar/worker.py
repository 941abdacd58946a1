"""A worker in a process of its own, under load. It prints the outcome of each check, a line each."""

import logging
import sys
import time
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from subprocess import PIPE

import torch

from kvguard import KVPool, SidecarClient
from kvguard.sidecar import client
from tests.servers import running

BLOCKS = 128  # of 128 KiB
TIMEOUT_SECONDS = 3


@contextmanager
def worker(sidecar):
    with running(
        [sys.executable, "-m", __name__, sidecar], cwd=Path(__file__).parents[2], stdout=PIPE
    ) as process:
        yield process


def main(sidecar):
    """Its transfers are copies within one pool, into blocks that are reused. Every other is damaged."""
    logging.disable(logging.WARNING)
    client.TIMEOUT_SECONDS = TIMEOUT_SECONDS
    cache = torch.randn(2, 2 * BLOCKS, 16, 8, 128)
    own = SidecarClient(KVPool.from_tensors(list(cache), "block token head dim", lazy=True), sidecar)
    source, target = range(BLOCKS), range(BLOCKS, 2 * BLOCKS)
    for kind in cycle(("healthy", "damaged")):
        own.recycled(range(2 * BLOCKS))
        cache[:, :BLOCKS] += 1
        ticket = own.offered(kind, source, 16 * BLOCKS)
        cache[:, BLOCKS:] = cache[:, :BLOCKS]
        cache[1, -7, 3, 2, 1] += kind == "damaged"
        verdict = own.received(kind, target, 16 * BLOCKS, [ticket]).result()
        print("outcome", kind, verdict.reason or verdict.status, flush=True)
        time.sleep(0.01)


if __name__ == "__main__":
    main(*sys.argv[1:])
