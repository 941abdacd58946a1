"""The collector's HTTP routes."""

import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

Routes = Mapping[str, tuple[str, Callable[[], bytes]]]  # path: content type, body


class WebServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, routes: Routes) -> None:
        self.routes = routes
        self.address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        super().__init__((host.strip("[]*"), port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        route = self.server.routes.get(self.path.partition("?")[0])
        paths = f"not found: try {', '.join(self.server.routes)}\n"
        content_type, body = (route[0], route[1]()) if route else ("text/plain", paths.encode())
        self.send_response(HTTPStatus.OK if route else HTTPStatus.NOT_FOUND)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """A line for every scrape and probe would bury the ones that matter."""
