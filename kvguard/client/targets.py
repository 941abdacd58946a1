"""Turns the probe's arguments into servers, each with the name by which the collector knows it."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from kvguard.client.probe import Probed
from kvguard.client.server import Server, base_url

_EVERY_ADDRESS = "dns+"


def targets(arguments: Sequence[str], server_at: Callable[[str], Server]) -> list[Probed]:
    """Takes `URL`, `NAME=URL`, or `dns+URL` for each address of the URL's host."""
    found: dict[str, Probed] = {}
    for argument in arguments:
        name, has_name, address = argument.partition("=")
        if not has_name or "/" in name:
            name, address = "", argument
        for url in _urls(address.strip()):
            found[url] = Probed(name.strip(), server_at(url))
    servers = list(found.values())
    with ThreadPoolExecutor(16) as threads:
        names = list(threads.map(lambda each: each.name or _own_name(each.server), servers))
    counts = Counter(names)
    for probed, name in zip(servers, names, strict=True):
        probed.name = name if name and counts[name] == 1 else probed.server.url.partition("://")[2]
    return servers


def _urls(address: str) -> Iterator[str]:
    url = base_url(address.removeprefix(_EVERY_ADDRESS))
    if not address.startswith(_EVERY_ADDRESS):
        yield url
        return
    parts = urlsplit(url)
    try:
        hosts = {str(each[4][0]) for each in socket.getaddrinfo(parts.hostname, None)}
    except OSError as error:
        raise OSError(f"{parts.hostname!r} has no addresses: {error}") from None
    port = f":{parts.port}" if parts.port else ""
    for host in sorted(hosts):
        yield parts._replace(netloc=(f"[{host}]" if ":" in host else host) + port).geturl()


def _own_name(server: Server) -> str:
    """A guarded server knows its name."""
    return next((process.worker for process in server.schedulers()), "")
