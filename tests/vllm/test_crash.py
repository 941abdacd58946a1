"""How a real server's end shows on the page."""

import os
import signal
from contextlib import suppress

import httpx

from tests.servers import eventually, get
from tests.vllm.servers import Plan, attached, story


def test_a_server_that_dies_of_an_exception_has_crashed_and_one_that_is_stopped_has_not(start_fleet):
    plan = Plan(None, variables=attached(KVGUARD_HEARTBEAT_SECONDS=""))
    with start_fleet(crashes=plan, stops=plan) as fleet:
        eventually(lambda: fleet.collector.total("kvguard_agent_up") == 2)
        os.kill(fleet.stops.process.pid, signal.SIGTERM)
        with suppress(httpx.TransportError):
            fleet.crashes.complete(story(0), "crash")
        eventually(lambda: None not in (fleet.stops.process.poll(), fleet.crashes.process.poll()))
        page = get(fleet.collector.http)
        assert ("crashes</bdi></a> crashed with <bdi>ZeroDivisionError" in page, page.count(">crashed<")) == (
            True,
            1,
        )
