"""Tests a real collector's HTTP, and its addresses."""

import gzip
import json
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import quote, urlsplit

import pytest

from kvguard.events import Identity, Publisher, sockets
from kvguard.events.settings import zmq_endpoint
from tests.collector.messages import finding
from tests.collector.test_limits import agent
from tests.servers import collector_at, eventually, get


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def ask(collector, path, **headers):
    with closing(HTTPConnection(urlsplit(collector.http).netloc, timeout=30)) as connection:
        connection.request("GET", path, headers={name.replace("_", "-"): v for name, v in headers.items()})
        answer = connection.getresponse()
        return answer.status, answer.headers, answer.read()


def test_idle_and_half_sent_requests_hold_up_no_other(collector):
    with ExitStack() as idle:
        for number in range(300):
            own = idle.enter_context(socket.create_connection(("127.0.0.1", urlsplit(collector.http).port)))
            own.sendall(b"GET /metrics HTTP/1.1\r\n" * (number % 2))
        assert get(f"{collector.http}/healthz") == "ok\n"


def test_metrics_come_in_the_format_and_the_encoding_that_are_asked_for(collector):
    _, headers, plain = ask(collector, "/metrics")
    assert headers["Content-Type"].startswith("text/plain; version=0.0.4")
    _, headers, packed = ask(collector, "/metrics", Accept_Encoding="gzip")
    assert (headers["Content-Encoding"], gzip.decompress(packed)) == ("gzip", plain)
    _, headers, body = ask(collector, "/metrics", Accept="application/openmetrics-text; version=1.0.0")
    assert headers["Content-Type"].startswith("application/openmetrics-text")
    assert (body.count(b"# EOF"), body.endswith(b"# EOF\n")) == (1, True)


def test_an_incident_has_its_own_address_for_people_and_as_json(collector):
    with agent(collector) as own:
        own.send(json.dumps(json.loads(finding("r", reference="kvg-12ab")) | {"boot": "a/b ?#"}).encode())
        (listed,) = eventually(collector.incidents)
    path = f"/incidents/{quote(listed['id'], safe='')}"
    for each in (path, "/incidents/kvg-12ab"):
        assert json.loads(ask(collector, each)[2]) == listed
    _, headers, body = ask(collector, path, Accept="text/html,*/*")
    assert (headers["Content-Type"], b"What to do" in body) == ("text/html; charset=utf-8", True)
    assert json.loads(ask(collector, f"{path}?format=json", Accept="text/html")[2]) == listed
    assert [ask(collector, each)[0] for each in ("/incidents/kvg-12", "/?since=x")] == [404, 400]


def test_an_ipv6_address_may_lack_its_brackets():
    assert zmq_endpoint("tcp://fd00::1:9744") == zmq_endpoint("[fd00::1]:9744") == "tcp://[fd00::1]:9744"
    with pytest.raises(ValueError, match="not HOST:PORT"):
        zmq_endpoint("fd00::1")


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 on loopback")
def test_a_name_that_has_only_an_ipv6_address_is_reached():
    """An address without brackets stands for the name: it too has no IPv4 address, and ZeroMQ resolves it."""
    assert (sockets._needs_ipv6("tcp://localhost:1"), sockets._needs_ipv6("tcp://::1:1")) == (False, True)
    with collector_at("tcp://::1:0", "--http", "::1:0") as collector:
        name = collector.events.replace("[::1]", "::1")
        with closing(Publisher(name, Identity(), None)) as own:
            own.record("verify", "ok")
            eventually(lambda: collector.total("kvguard_checks_total"))
