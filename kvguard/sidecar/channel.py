"""Carries whole messages over the socket between a worker and its sidecar. No sender ever waits for it."""

import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import msgspec

from kvguard.sidecar.notices import MAX_NOTICE_BYTES


class Channel:
    """Any thread may send. One thread receives, and closes it."""

    def __init__(self, connected: socket.socket, patience: int) -> None:
        """A peer that stops for `patience` seconds in the middle of a message is given up."""
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", patience, 0))
        self._socket = connected
        self._connection = Connection(os.dup(connected.fileno()))
        self._poller = select.poll()
        self._poller.register(connected, select.POLLIN)
        self._unsent = SimpleQueue[tuple[object, Callable[[], object] | None] | None]()
        self._sender = threading.Thread(target=self._send_all, name="kvguard-sidecar-send", daemon=True)
        self._sender.start()

    def send(self, message: object, before: Callable[[], object] | None = None) -> None:
        """Bytes go as they are. `before` runs on the sending thread, and may wait."""
        self._unsent.put((message, before))

    def receive(self, seconds: float | None) -> bytes | None:
        """Raises OSError or EOFError once the peer is gone."""
        return self._connection.recv_bytes(MAX_NOTICE_BYTES) if self.has_message(seconds) else None

    def has_message(self, seconds: float | None = 0) -> bool:
        return bool(self._poller.poll(None if seconds is None else 1000 * seconds))

    def hang_up(self) -> None:
        """Any thread may call it. The receiving thread then finds the peer gone."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """What has been sent still leaves, unless the channel was hung up."""
        self._unsent.put(None)

    def _send_all(self) -> None:
        with self._socket, self._connection:
            while unsent := self._unsent.get():
                message, before = unsent
                try:
                    if before:
                        before()
                    data = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
                    self._connection.send_bytes(data)
                except (OSError, RuntimeError):  # the second is a device's
                    self.hang_up()
