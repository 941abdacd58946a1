"""How a real server's end shows on the page."""

from contextlib import suppress

import httpx

from tests.servers import eventually, get
from tests.sglang.servers import Plan, generate


def test_a_server_that_dies_of_an_exception_has_crashed(start_fleet):
    with start_fleet(may_end=True, one=Plan()) as fleet:
        with suppress(httpx.TransportError):
            generate(fleet.one.url, [5, 6, 7], "crash")
        eventually(lambda: "crashed with <bdi>ZeroDivisionError" in get(fleet.collector.http))
