"""Runs the collector's two sockets, one for events and one for HTTP."""

import threading
import time
from contextlib import ExitStack, closing

import zmq

from kvguard.collector.exposition import CONTENT_TYPE
from kvguard.collector.state import State
from kvguard.collector.web import TEXT, Routes, WebServer
from kvguard.events.keys import Keys
from kvguard.events.messages import MAX_MESSAGE_BYTES
from kvguard.events.settings import host_and_port, zmq_endpoint
from kvguard.events.sockets import Listener

MESSAGES_PER_SECOND = 100  # per connection
_PRUNE_EVERY_SECONDS = 0.5


class Collector:
    """Listens from the moment that it is made. Port 0 takes a free port: see `events` and `http`."""

    def __init__(
        self, events: str, http: str, state: State, keys: Keys | None = None, more: Routes | None = None
    ) -> None:
        endpoint, (host, port) = zmq_endpoint(events), host_and_port(http.removeprefix("http://"))
        self._state, self._stopping = state, False
        routes: Routes = {
            "/": ("text/html; charset=utf-8", state.page),
            "/metrics": (CONTENT_TYPE, state.metrics),
            "/incidents": ("application/json", state.incidents),
            "/healthz": (TEXT, lambda _: ["ok\n"]),
            **(more or {}),
        }
        with ExitStack() as stack:
            stack.callback(state.close)
            limits = {"max_bytes": MAX_MESSAGE_BYTES, "per_second": MESSAGES_PER_SECOND, "queue": 4}
            listener = Listener(zmq.PULL, endpoint, "events", state.refusals, keys=keys, **limits)
            self._listener = stack.enter_context(closing(listener))
            try:
                self._web = stack.enter_context(WebServer(host, port, routes))
            except OSError as error:
                raise OSError(f"cannot serve HTTP on {host}:{port}: {error.strerror}") from None
            self._parts = stack.pop_all()
        self.events, self.http = listener.endpoint, f"http://{host}:{self._web.server_address[1]}"

    def run(self) -> None:
        """Serves until `stop`. HTTP ends with the event loop, so /healthz answers for both."""
        with self._parts:
            threading.Thread(target=self._web.serve_forever, args=(0.1,), daemon=True).start()
            self._parts.callback(self._web.shutdown)
            pruned_at = time.monotonic()
            while not self._stopping:
                zmq.select(self._listener.sockets, [], [], 0.1)
                for _, data in self._listener.messages():
                    self._state.ingest(data)
                if time.monotonic() - pruned_at > _PRUNE_EVERY_SECONDS:
                    self._state.prune_and_commit()
                    pruned_at = time.monotonic()

    def stop(self) -> None:
        """Makes `run` return. A signal handler or another thread may call it."""
        self._stopping = True
