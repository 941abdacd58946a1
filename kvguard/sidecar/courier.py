"""A client's thread. It sends notices in batches, since waking ZeroMQ takes longer than writing one."""

import ctypes
import logging
import os
import threading
from collections import Counter, deque
from time import monotonic
from typing import Any

import zmq
from pydantic import ValidationError
from pydantic_core import to_json

from kvguard.events.sockets import Socket, connect
from kvguard.sidecar.notices import VERSION, Welcome

MAX_QUEUED_NOTICES = 1024
_SOCKET_QUEUE = 256
_ROUND_SECONDS, _HERE_SECONDS = 0.01, 0.25


class Courier:
    def __init__(self, endpoint: str, hello: bytes, counter: int) -> None:
        self.boot, self.address = os.urandom(12).hex(), ""
        self._hello, self._counter, self._problem = hello, ctypes.c_int64.from_address(counter), ""
        self._waiting: list[tuple[str, bytes, Any]] = []
        self._unsent: deque[tuple[str, bytes, Any]] = deque()
        self._gone = Counter[str]()  # sent or dropped, since the last `here`
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._socket: Socket = zmq.Context().socket(zmq.DEALER)
        self._socket.routing_id, self._socket.sndhwm = self.boot.encode(), _SOCKET_QUEUE
        self._socket.linger, self._socket.immediate = 100, True
        connect(self._socket, endpoint)
        self._thread = threading.Thread(target=self._run, name="kvguard-sidecar", daemon=True)
        self._thread.start()

    def post(self, notice: dict[str, Any], ids: Any = b"") -> None:
        with self._lock:
            self._counter.value = notice["sequence"] = self._counter.value + 1
            notice["version"] = VERSION
            if not self._closed.is_set():
                self._waiting.append((notice["type"], to_json(notice, fallback=_listed), ids))

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        here = 0.0
        while not self._closed.wait(_ROUND_SECONDS):
            sequence = self._deliver()
            if not self._unsent and monotonic() - here > _HERE_SECONDS:
                self._keep_in_touch(sequence)
                here = monotonic()
        self._deliver()
        self._socket.context.destroy()

    def _deliver(self) -> int:
        with self._lock:
            waiting, self._waiting, sequence = self._waiting, [], self._counter.value
        self._unsent += waiting
        while self._unsent and (
            self._sent(b"\n".join(self._unsent[0][1:])) or len(self._unsent) > MAX_QUEUED_NOTICES
        ):
            self._gone[self._unsent.popleft()[0]] += 1
        return sequence

    def _sent(self, data: bytes) -> bool:
        try:
            self._socket.send(data, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def _keep_in_touch(self, sequence: int) -> None:
        """This is how a sidecar that has just started finds an idle worker."""
        latest = None
        while self._socket.poll(0):
            latest = self._socket.recv()
        if latest:
            self._greet(latest)
        gone = {kind: self._gone[kind] for kind in ("offered", "received")}
        if self._sent(to_json({"type": "here", "version": VERSION, "sequence": sequence, **gone})):
            self._gone.clear()

    def _greet(self, data: bytes) -> None:
        try:
            welcome = Welcome.model_validate_json(data)
        except ValidationError:
            welcome = Welcome(address="", wants_hello=False, problem="what answers there is no sidecar")
        if welcome.problem and welcome.problem != self._problem:
            logging.getLogger("kvguard").error(
                "kvguard: the sidecar cannot check this worker: %r", welcome.problem
            )
        self.address, self._problem = welcome.address, welcome.problem
        if welcome.wants_hello:
            self._sent(self._hello)


def _listed(value: Any) -> Any:
    """Tensors, arrays, ranges and numpy's numbers."""
    return value.tolist() if hasattr(value, "tolist") else list(value)
