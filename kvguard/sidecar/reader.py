"""Reads pieces of the workers' pools over NIXL, into the only memory that a sidecar has for KV."""

from typing import NamedTuple

import numpy as np
import torch

from kvguard.kernels import Backend, bind
from kvguard.sidecar.notices import Hello, Scanned
from kvguard.sidecar.remote_pool import Piece, RemotePool
from kvguard.transport.agent import NixlAgent
from kvguard.transport.read import Read

_ALIGNMENT_BYTES = 64 << 10  # between the runs, for all usual layouts


class Worker(NamedTuple):
    hello: Hello
    pools: list[RemotePool]


class Reader:
    """Each thread has one, with a NIXL agent of its own. NIXL is only ever asked to read."""

    def __init__(self, staging_bytes: int, timeout: float) -> None:
        self._timeout = timeout
        self._late: list[tuple[Read, NixlAgent]] = []
        self._renew(staging_bytes + _ALIGNMENT_BYTES)

    def meet(self, worker: Worker) -> None:
        """Reads a block of each pool, so that a sidecar that cannot read says so before the first request."""
        if (largest := max(pool.staging_bytes for pool in worker.pools)) > len(self._staging):
            self._renew(largest)
        for pool in worker.pools:
            self._read(worker, pool, np.zeros(1, np.int64), (0,), None)

    def forget(self, worker: Worker) -> None:
        """UCX closes the sockets to a peer that still lives only when the whole agent goes."""
        if worker.hello.nixl_name in self._backends:
            self._renew(len(self._staging))

    def scan(self, worker: Worker, piece: Piece) -> tuple[int, Scanned]:
        job, start, stop, copy = piece
        return job.scan(piece, self._read(worker, job.pool, job.blocks[start:stop], job.layers, copy))

    def _renew(self, size: int) -> None:
        self._staging = torch.zeros(size, dtype=torch.uint8)
        self._nixl = NixlAgent([self._staging.untyped_storage()])
        self._backends: dict[str, dict[RemotePool, Backend]] = {}  # by the worker's NIXL name

    def _read(
        self, worker: Worker, pool: RemotePool, blocks: np.ndarray, layers: tuple[int, ...], copy: int | None
    ) -> Backend:
        """Returns the backend that scans what has been read."""
        if self._late:
            self._late = [each for each in self._late if each[0].active()]
        if (name := worker.hello.nixl_name) not in self._backends:
            self._nixl.connect(worker.hello.nixl)
            self._backends[name] = {}
        if pool not in (backends := self._backends[name]):
            backends[pool] = bind(pool.staged, [self._staging.untyped_storage()], 1)
        source, into = pool.descriptors(blocks, layers, copy, self._staging.data_ptr())
        read = self._nixl.read(name, source, (into, "DRAM"), self._timeout)
        try:
            read.wait()
        finally:
            if read.active():  # NIXL cannot cancel it, so its bytes may still land
                self._late.append((read, self._nixl))
                self._renew(len(self._staging))
        return backends[pool]
