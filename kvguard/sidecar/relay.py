"""Passes the workers' events on to central collectors, for servers that know only their sidecar."""

from time import monotonic

import zmq

from kvguard.collector import State
from kvguard.events.keys import Keys
from kvguard.events.sockets import Socket, connect

_INCIDENTS_KEPT = 1000
_REPLACE_SECONDS = 5  # a socket that has taken nothing for this long may have had a bad handshake


class RelayingState(State):
    """This is the state of the sidecar's own collector. What a central one cannot take at once is lost."""

    def __init__(self, endpoints: list[str], keys: Keys | None) -> None:
        super().__init__(keep=_INCIDENTS_KEPT)
        self._keys = keys
        self._context = zmq.Context()
        self._context.linger = 0
        self._sockets = {endpoint: (self._connect(endpoint), monotonic()) for endpoint in endpoints}

    def ingest(self, data: bytes) -> None:
        super().ingest(data)
        for endpoint, (socket, worked) in self._sockets.items():
            try:
                socket.send(data, zmq.NOBLOCK)
                self._sockets[endpoint] = socket, monotonic()
            except zmq.Again:
                if monotonic() > worked + _REPLACE_SECONDS:
                    socket.close()
                    self._sockets[endpoint] = self._connect(endpoint), monotonic()

    def _connect(self, endpoint: str) -> Socket:
        socket: Socket = self._context.socket(zmq.PUSH)
        socket.immediate = True
        connect(socket, endpoint, self._keys)
        return socket
