"""Shares recent counts between collectors, so that each names the same suspects wherever workers publish.

Each collector reads `/peer` of the others. docs/formats.md has the message.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Literal
from urllib.request import ProxyHandler, build_opener

import msgspec

from kvguard.check_types import CheckType
from kvguard.collector.suspects import Link, Place
from kvguard.events.messages import HASH_PATTERN
from kvguard.events.rate import LogThrottle
from kvguard.events.settings import http_host_and_port

POLL_SECONDS, STALE_SECONDS = 2.0, 60
MAX_ANSWER_BYTES = 128 << 20

_Seal = tuple[str, Annotated[str, msgspec.Meta(pattern=f"^{HASH_PATTERN}$")]]  # a sender, and the seal's hash


class Summary(msgspec.Struct):
    version: Literal[1, 2]
    places: dict[str, Place]
    has_findings: bool
    asked: list[_Seal]  # the seals that it waits to have confirmed
    sealed: list[_Seal]  # those that others asked for, and that its workers sealed
    windows: dict[int, list[Link]]  # empty unless the reader asked for `links`


def http_addresses(text: str) -> list[str]:
    """Parses a comma-separated list of collectors' --http addresses."""
    listed = filter(str.strip, text.split(","))
    return list(dict.fromkeys("http://{}:{}".format(*http_host_and_port(each)) for each in listed))


def http_get(url: str) -> bytes:
    with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
        return bytes(response.read(MAX_ANSWER_BYTES))


def poll(
    address: str, query: Callable[[], str], take: Callable[[str, Summary], None], stop: threading.Event
) -> None:
    """Reads one peer until `stop`. A long answer is asked for less often."""
    throttle, pause = LogThrottle(), 0.0
    while not stop.wait(pause):
        began = time.thread_time()
        try:
            take(address, msgspec.json.decode(http_get(f"{address}/peer?{query()}"), type=Summary))
        except Exception as error:
            throttle.log(logging.WARNING, "the collector at %s cannot be read: %r", address, str(error))
        pause = POLL_SECONDS + 20 * (time.thread_time() - began)


def merged(
    windows: Iterable[Mapping[int, Sequence[Link]]], places: Mapping[str, Place]
) -> dict[int, list[Link]]:
    """Joins collectors' links. A worker that publishes to several counts once, where it has most checks.

    Transfers from a sender that no collector knows are left out, since they could only look healthy.
    """
    by_worker = defaultdict[tuple[int, str, str, str], list[list[Link]]](list)  # a list from each collector
    for each in windows:
        own = defaultdict[tuple[int, str, str, str], list[Link]](list)
        for seconds, links in each.items():
            for link in links:
                if link.check != CheckType.VERIFY or link.sender in places:
                    own[seconds, link.check, link.model_name, link.receiver or link.sender].append(link)
        for key, links in own.items():
            by_worker[key].append(links)
    joined = defaultdict[int, list[Link]](list)
    for (seconds, *_), lists in by_worker.items():
        joined[seconds] += max(lists, key=lambda links: sum(link.checks for link in links))
    return joined
