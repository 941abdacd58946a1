"""Serves one worker, on a thread of its own, until that worker is gone."""

import logging
import socket
from contextlib import closing, suppress

import msgspec
from pydantic import TypeAdapter

from kvguard.agents.reporter import log
from kvguard.check_types import TRANSFER_REASONS, Reason
from kvguard.events.rate import LogThrottle
from kvguard.events.record import parsed
from kvguard.layout import Layout
from kvguard.sidecar import notices
from kvguard.sidecar.channel import Channel
from kvguard.sidecar.options import Options
from kvguard.sidecar.reader import Worker
from kvguard.sidecar.readers import Readers
from kvguard.sidecar.remote_pool import RemotePool
from kvguard.sidecar.seal_desk import SealDesk
from kvguard.transport.read import TransferError

_PATIENCE_SECONDS = 60
_HELLO, _NOTICES = TypeAdapter(notices.Hello), msgspec.msgpack.Decoder(notices.Notice)
_UNREADABLE = (
    "it cannot read this worker's memory. It needs an RDMA device or, for host memory, the worker's process "
    "namespace and user, or else --allow-tcp"
)
_refused = LogThrottle()


class Session:
    def __init__(self, connected: socket.socket, readers: Readers, seals: SealDesk, options: Options) -> None:
        self.is_up = False
        self.problem = ""  # with its hello
        self._channel = Channel(connected, _PATIENCE_SECONDS)
        self._readers = readers
        self._seals = seals
        self._options = options
        self._worker: Worker | None = None

    def run(self) -> None:
        with closing(self._channel), suppress(OSError, EOFError):
            try:
                if (hello := self._channel.receive(_PATIENCE_SECONDS)) and self._welcome(hello):
                    self._serve()
            finally:
                self.is_up = False
                if self._worker:
                    self._readers.forget(self._worker)

    def _welcome(self, data: bytes) -> bool:
        try:
            hello: notices.Hello = parsed(_HELLO, data, notices.VERSION)
            self._worker = Worker(hello, list(map(self._remote_pool, hello.layouts(), hello.pools)))
            self._readers.meet(self._worker)
            log.info("checking %r", hello.agent)
        except (TransferError, ValueError) as error:
            self.problem = _UNREADABLE if isinstance(error, TransferError) else str(error)
            _refused.log(logging.ERROR, "a worker is not checked: %s", self.problem)
        self.is_up = not self.problem
        self._channel.send(notices.Welcome(self._seals.address, self._options.scan_released, self.problem))
        return self.is_up

    def _remote_pool(self, layout: Layout, spec: notices.PoolSpec) -> RemotePool:
        pool = RemotePool(layout, spec, self._options.piece_bytes)
        if (most := self._options.staging_of_a_thread) and pool.block_bytes > most:
            raise ValueError(f"a block has {pool.block_bytes} bytes, and a thread {most}: raise --staging")
        return pool

    def _serve(self) -> None:
        assert self._worker
        while data := self._channel.receive(None):
            match notice := _NOTICES.decode(data):
                case notices.Read():
                    try:
                        self._readers.add(self._worker, notice, self._answer)
                    except (ValueError, IndexError) as error:
                        self._answer(notices.Refusal(notice.number, Reason.INTERNAL_ERROR, str(error)))
                case notices.Publish():
                    self._seals.publish(notice, self._channel.send)
                case _:
                    self._seals.ask(notice, self._channel.send)

    def _answer(self, answer: notices.Answer) -> None:
        """NIXL drops a peer at its first failure. A worker that still lives connects again."""
        self._channel.send(answer)
        if isinstance(answer, notices.Refusal) and answer.reason in TRANSFER_REASONS:
            self._channel.send(b"", self._channel.hang_up)
