"""Serves HTTP. Each route's answer is sent as it is made."""

import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain
from socketserver import ThreadingTCPServer
from typing import Any

Routes = Mapping[str, tuple[str, Callable[[str], Iterable[str]]]]  # path: content type, body for a query

TEXT = "text/plain; charset=utf-8"
MAX_CONNECTIONS = 64
_CHUNK_BYTES = 1 << 20
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'"


class Unavailable(Exception):
    """A route raises this to answer with status 503."""


class WebServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, routes: Routes) -> None:
        self.routes, self._connections = routes, set[socket.socket]()
        self.address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        super().__init__((host.strip("[]*"), port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.add(request)
        return len(self._connections) <= MAX_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 10
    protocol_version = "HTTP/1.1"  # for chunks, which show a reader when an answer was cut short

    def handle(self) -> None:
        with suppress(ConnectionError):
            self.handle_one_request()

    def do_GET(self) -> None:
        status, content_type, parts = self._answer()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Connection", "close")
        if chunked := self.request_version == "HTTP/1.1":
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in _chunks(parts) if self.command != "HEAD" else ():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since a line for every scrape and probe would bury the ones that matter."""

    def _answer(self) -> tuple[HTTPStatus, str, Iterable[str]]:
        path, _, query = self.path.partition("?")
        if path not in self.server.routes:
            return HTTPStatus.NOT_FOUND, TEXT, [f"not found: try {', '.join(self.server.routes)}\n"]
        content_type, body = self.server.routes[path]
        try:
            parts = iter(body(query))
            return HTTPStatus.OK, content_type, chain([next(parts)], parts)
        except ValueError as error:
            return HTTPStatus.BAD_REQUEST, TEXT, [f"{error}\n"]
        except Unavailable as error:
            return HTTPStatus.SERVICE_UNAVAILABLE, TEXT, [f"{error}\n"]


def _chunks(parts: Iterable[str]) -> Iterable[bytes]:
    """Yields chunks and then an empty one. They are large because each write must wait to regain the GIL."""
    chunk = bytearray()
    for part in parts:
        chunk += part.encode()
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield from (bytes(chunk), b"") if chunk else (b"",)
