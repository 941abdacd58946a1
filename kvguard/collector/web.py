"""Serves HTTP with uvicorn. Each route's answer is sent as it is made, from a worker thread."""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route


class Answer(NamedTuple):
    content_type: str
    body: Iterable[str]
    status: int = 200


Mistake = Callable[[Request, str], tuple[str, str]]  # gives a content type and a body for a message
Handlers = Mapping[str, Callable[[Request], Answer]]  # by path
Routes = Mapping[str, tuple[str, Callable[[str], Iterable[str]]]]  # path: content type, body for a query

TEXT, HTML, JSON = "text/plain; charset=utf-8", "text/html; charset=utf-8", "application/json"
_CHUNK_BYTES = 1 << 20
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


class Unavailable(Exception):
    """A route raises this to answer with status 503."""


class NotFound(LookupError):
    """A route raises this to answer with status 404."""


def handlers_for(routes: Routes) -> Handlers:
    def handler(content_type: str, body: Callable[[str], Iterable[str]]) -> Callable[[Request], Answer]:
        return lambda request: Answer(content_type, body(request.url.query))

    return {path: handler(*own) for path, own in routes.items()}


class WebServer:
    """Listens from the moment that it is made. The host `*` takes both IPv4 and IPv6."""

    def __init__(self, host: str, port: int, handlers: Handlers, mistake: Mistake) -> None:
        is_dual = host == "*" and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or host.startswith("[") else socket.AF_INET
        self._socket = socket.create_server((host.strip("[]*"), port), family=family, dualstack_ipv6=is_dual)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.port: int = self._socket.getsockname()[1]
        paths = ", ".join(path for path in handlers if "{" not in path)
        application = Starlette(
            routes=[Route(path, _endpoint(handler, mistake)) for path, handler in handlers.items()],
            middleware=[Middleware(GZipMiddleware, compresslevel=1)],
            exception_handlers={
                404: lambda request, _: _refusal(mistake(request, f"not found: try {paths}"), 404)
            },
        )
        # A line for every scrape and probe would bury the ones that matter.
        quiet = {"log_config": None, "log_level": "error", "access_log": False, "server_header": False}
        own = {"loop": "asyncio", "ws": "none", "lifespan": "off", "timeout_graceful_shutdown": 1}
        self._server = uvicorn.Server(uvicorn.Config(application, **quiet, **own))  # type: ignore[arg-type]

    def run(self) -> None:
        self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

    def close(self) -> None:
        self._socket.close()


def _endpoint(handler: Callable[[Request], Answer], mistake: Mistake) -> Callable[[Request], Response]:
    def answer(request: Request) -> Response:
        try:
            content_type, body, status = handler(request)
            first = next(parts := iter(body), "")  # with which a route that is a generator may raise
        except (ValueError, NotFound, Unavailable) as error:
            status = 400 if isinstance(error, ValueError) else 404 if isinstance(error, NotFound) else 503
            return _refusal(mistake(request, str(error)), status)
        return StreamingResponse(
            _chunks(chain([first], parts)), status, {**_HEADERS, "Content-Type": content_type}
        )

    return answer


def _refusal(answer: tuple[str, str], status: int) -> Response:
    return Response(answer[1], status, {**_HEADERS, "Content-Type": answer[0]})


def _chunks(parts: Iterable[str]) -> Iterator[bytes]:
    """Joins small parts, since each chunk passes from one thread to another."""
    chunk = bytearray()
    for part in parts:
        chunk += part.encode()
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
