"""The collector's two sockets."""

import os
import threading
import time
from contextlib import ExitStack

import zmq

from kvguard.collector.exposition import CONTENT_TYPE
from kvguard.collector.state import State
from kvguard.collector.web import WebServer
from kvguard.events.messages import MAX_MESSAGE_BYTES
from kvguard.events.settings import host_and_port, zmq_endpoint

_FORGET_EVERY_SECONDS = 10


class Collector:
    """Listens from the moment that it is made. Port 0 takes a free port: see `events` and `http`."""

    def __init__(self, events: str, http: str) -> None:
        endpoint, (host, port) = zmq_endpoint(events), host_and_port(http.removeprefix("http://"))
        self._state = state = State()
        self._stopping = False
        routes = {
            "/metrics": (CONTENT_TYPE, state.metrics),
            "/incidents": ("application/json", state.incidents),
            "/healthz": ("text/plain", lambda: b"ok\n"),
        }
        with ExitStack() as stack:
            self._socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.PULL))
            self._socket.maxmsgsize, self._socket.ipv6, self._socket.linger = (
                MAX_MESSAGE_BYTES,
                "[" in endpoint,
                0,
            )
            self._socket.rcvhwm = 64  # for each agent
            try:
                # ZeroMQ resolves no names when it binds.
                self._socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
            except zmq.ZMQError as error:
                raise OSError(
                    f"cannot listen for events on {endpoint}: {os.strerror(error.errno or 0)}"
                ) from None
            try:
                self._web = stack.enter_context(WebServer(host, port, routes))
            except OSError as error:
                raise OSError(f"cannot serve HTTP on {host}:{port}: {error.strerror}") from None
            self._sockets = stack.pop_all()
        self.events = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.http = f"http://{host}:{self._web.server_address[1]}"

    def run(self) -> None:
        """Until `stop`. HTTP ends with the event loop, so /healthz answers for both."""
        with self._sockets:
            threading.Thread(target=self._web.serve_forever, args=(0.1,), daemon=True).start()
            self._sockets.callback(self._web.shutdown)
            forgot = time.monotonic()
            while not self._stopping:
                if self._socket.poll(100):
                    self._state.take(self._socket.recv())
                if time.monotonic() - forgot > _FORGET_EVERY_SECONDS:
                    self._state.forget()
                    forgot = time.monotonic()

    def stop(self) -> None:
        """Safe from a signal handler or another thread."""
        self._stopping = True
