"""A worker in a process of its own. It answers calls, a line of JSON each."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from kvguard import Identity, SidecarClient
from kvguard.transport import TransferError, Transport
from tests.caches import Paged, request
from tests.servers import running

TOKENS = 40


class Worker:
    def __init__(self, role, sidecar):
        self._cache = Paged(request(seed=int(role == "decode")), [7, 3, 9], lazy=True)
        self._client = SidecarClient(self._cache.pool, sidecar, identity=Identity(role=role, worker=role))
        self._transport = Transport(self._cache.pool)

    def has_met_sidecar(self):
        return self._client.has_met_sidecar

    def flush(self):
        """Notices are sent on other threads, which cannot say when they have."""
        time.sleep(0.5)

    def offer(self):
        return self._transport.metadata(), self._client.offered("r", self._cache.blocks, TOKENS)

    def pull(self, metadata, flip):
        self._client.recycled(blocks := self._cache.blocks)
        try:
            self._transport.read(self._transport.connect(metadata), blocks, blocks, 60).wait()
        except TransferError as error:
            return error.reason
        if flip:
            self._cache.flip(layer=1, token=20)

    def keep_sidecar_busy(self):
        for _ in range(500):
            self._client.offered("r", self._cache.blocks * 1000, 48_000)

    def received(self, ticket):
        self._client.received("r", self._cache.blocks, TOKENS, [ticket])


@contextmanager
def worker(role, sidecar):
    command = [sys.executable, "-m", __name__, role, sidecar]
    with running(
        command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:

        def call(method, *arguments):
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
            return json.loads(next(line for line in process.stdout if line.startswith('{"')))["result"]

        process.call = call
        yield process


if __name__ == "__main__":
    own = Worker(*sys.argv[1:])
    for line in sys.stdin:
        method, arguments = json.loads(line)
        os.write(1, json.dumps({"result": getattr(own, method)(*arguments)}).encode() + b"\n")
