"""Tests the HTTP server's limit on connections."""

import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from kvguard.collector import web
from tests.servers import eventually, get


@pytest.fixture
def server():
    with web.WebServer("127.0.0.1", 0, {"/": (web.TEXT, lambda _: ["ok"])}) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def answers(server):
    with suppress(OSError):
        return get(f"http://127.0.0.1:{server.server_address[1]}/") == "ok"


def test_connections_past_the_limit_are_refused_until_others_close(server):
    with ExitStack() as idle:
        for _ in range(web.MAX_CONNECTIONS):
            idle.enter_context(socket.create_connection(server.server_address))
        assert not answers(server)
        assert not answers(server)
    eventually(lambda: answers(server))


@pytest.mark.parametrize(("owner", "step"), [(threading.Thread, "start"), (web._Handler, "setup")])
def test_a_connection_that_could_not_be_served_does_not_count_against_the_limit(
    server, monkeypatch, owner, step
):
    with monkeypatch.context() as broken:
        broken.setattr(owner, step, lambda _: 1 / 0)
        assert not any(answers(server) for _ in range(web.MAX_CONNECTIONS))
    assert answers(server)
