"""Runs the collector's two sockets, one for events and one for HTTP."""

import json
import re
import socket
import threading
import time
from contextlib import ExitStack, closing

import zmq
from starlette.requests import Request

from kvguard.collector import page, peers, views
from kvguard.collector.exposition import exposition
from kvguard.collector.query import Query
from kvguard.collector.state import State
from kvguard.collector.web import HTML, JSON, TEXT, Answer, Handlers, Routes, WebServer, handlers_for
from kvguard.events.keys import Keys
from kvguard.events.messages import MAX_MESSAGE_BYTES
from kvguard.events.settings import http_host_and_port, zmq_endpoint
from kvguard.events.sockets import Listener

MESSAGES_PER_SECOND = 100  # per connection
_COMMIT_EVERY_SECONDS = 0.5
# A wait for the sockets costs as much as several messages, so those of a large fleet are left to gather.
_GATHER_SECONDS, _AT_ONCE = 0.02, 256


class Collector:
    """Listens from the moment that it is made. Port 0 takes a free port: see `events` and `http`."""

    def __init__(
        self,
        events: str,
        http: str,
        state: State,
        keys: Keys | None = None,
        more: Routes | None = None,
        advertised: str = "",
    ) -> None:
        endpoint, (host, port) = zmq_endpoint(events), http_host_and_port(http)
        self._state, self._stopping = state, False
        with ExitStack() as stack:
            stack.callback(state.close)
            limits = {"max_bytes": MAX_MESSAGE_BYTES, "per_second": MESSAGES_PER_SECOND, "queue": 4}
            listener = Listener(zmq.PULL, endpoint, "events", state.refusals, keys=keys, **limits)
            self._listener = stack.enter_context(closing(listener))
            try:
                self._web = stack.enter_context(
                    closing(WebServer(host, port, _handlers(state, listener, advertised, more), _mistake))
                )
            except OSError as error:
                cause = str(error.strerror).partition(" (while")[0]
                raise OSError(f"cannot serve HTTP on {host}:{port}: {cause}") from None
            self._parts = stack.pop_all()
        self.events, self.http = listener.endpoint, f"http://{host}:{self._web.port}"

    def run(self) -> None:
        """Serves until `stop`. HTTP ends with the event loop, so /healthz answers for both."""
        suspects = self._state.suspects
        with self._parts:
            (serving := threading.Thread(target=self._web.run, daemon=True)).start()
            self._parts.callback(serving.join)
            self._parts.callback(self._web.stop)
            self._parts.callback((stop := threading.Event()).set)
            threading.Thread(target=suspects.keep_fresh, args=(stop,), daemon=True).start()
            for address in suspects.peers:
                arguments = address, suspects.query_for_peers, suspects.take, stop
                threading.Thread(target=peers.poll, args=arguments, daemon=True).start()
            committed_at = time.monotonic()
            while not self._stopping:
                self._take_messages()
                if time.monotonic() - committed_at > _COMMIT_EVERY_SECONDS:
                    self._state.prune_and_commit(is_periodic=True)
                    committed_at = time.monotonic()

    def stop(self) -> None:
        """Makes `run` return. A signal handler or another thread may call it."""
        self._stopping = True

    def _take_messages(self) -> None:
        zmq.select(self._listener.sockets, [], [], 0.1)
        taken = 0
        for _, data in self._listener.messages(_AT_ONCE):
            self._state.ingest(data)
            taken += 1
        if taken < _AT_ONCE and self._state.is_large:
            time.sleep(_GATHER_SECONDS)


def _reachable(endpoint: str) -> str:
    """A socket that listens on every address is reached by this machine's name."""
    return re.sub(r"//(0\.0\.0\.0|\[::\]):", f"//{socket.gethostname()}:", endpoint)


def _handlers(state: State, listener: Listener, advertised: str, more: Routes | None) -> Handlers:
    address = advertised or _reachable(listener.endpoint)

    def fleet_page(request: Request) -> Answer:
        query, mistakes = Query.without_mistakes(request.url.query)
        return Answer(HTML, views.fleet_page(state, query, mistakes, address), 400 if mistakes else 200)

    def metrics(request: Request) -> Answer:
        return Answer(*exposition(state.scrape(), request.headers.get("accept", "")))

    def incident(request: Request) -> Answer:
        name = request.path_params["name"]
        if not _is_browser(request) or request.query_params.get("format") == "json":
            return Answer(JSON, [json.dumps(views.incident(state, name))])
        return Answer(HTML, views.incident_page(state, name))

    routes: Routes = {
        "/incidents": (JSON, lambda text: [views.incidents(state, text)]),
        "/receipts": (JSON, lambda text: [views.receipt_list(state, text)]),
        "/suspects": (JSON, lambda _: [views.suspects(state)]),
        "/traffic": (JSON, lambda _: [views.traffic(state)]),
        "/peer": (JSON, lambda text: [views.peer(state, text)]),
        "/healthz": (TEXT, lambda _: [views.health(state)]),
        **(more or {}),
    }
    return {"/": fleet_page, "/metrics": metrics, **handlers_for(routes), "/incidents/{name:path}": incident}


def _is_browser(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def _mistake(request: Request, message: str) -> tuple[str, str]:
    if _is_browser(request):
        return HTML, "".join(page.message_page(message, depth=request.url.path.count("/") - 1))
    return TEXT, f"{message}\n"
