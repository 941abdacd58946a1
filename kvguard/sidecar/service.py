"""Serves the sidecar's sockets. For its metrics it holds a collector, to which its agents also publish."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

import zmq

from kvguard.collector import Collector, State
from kvguard.collector.web import TEXT, Unavailable
from kvguard.events.keys import read_keys
from kvguard.events.rate import LogThrottle, Refused
from kvguard.events.settings import collector_endpoints, host_and_port, zmq_endpoint
from kvguard.events.sockets import Listener
from kvguard.sidecar.dispatcher import Dispatcher
from kvguard.sidecar.notices import MAX_NOTICE_BYTES
from kvguard.sidecar.options import Options
from kvguard.sidecar.seal_exchange import SealFetcher
from kvguard.sidecar.staging import Staging

NOTICES_PER_SECOND = 20_000  # of one worker
PEER_REQUESTS_PER_SECOND = 5_000  # of one other sidecar
_INCIDENTS_KEPT = 1000


class Sidecar:
    """Listens from the moment that it is made. Port 0 takes a free port."""

    def __init__(self, options: Options) -> None:
        notices, seals = zmq_endpoint(options.notices), zmq_endpoint(options.seals)
        if not notices.startswith("ipc:") and not _address_in(notices, "--notices").is_loopback:
            raise ValueError("--notices has no keys and names memory to read: keep it on loopback or ipc://")
        if _address_in(seals, "--seals").is_unspecified:
            raise ValueError(
                "--seals goes into tickets: give the address at which other sidecars reach this one"
            )
        keys, central = read_keys(options.key_file, "agent"), collector_endpoints(options.collector)
        networks, sizes = (
            options.networks(),
            (options.size("staging", 4096), options.size("bytes_per_second", 1)),
        )
        state, self._stopping = State(keep=_INCIDENTS_KEPT), False
        self._refusals = refusals = state.refusals
        self._failures = LogThrottle()
        with ExitStack() as stack:
            limits = {"max_bytes": MAX_NOTICE_BYTES, "per_second": NOTICES_PER_SECOND, "queue": 256}
            self._notices = stack.enter_context(
                closing(Listener(zmq.ROUTER, notices, "notices", refusals, keys=None, **limits))
            )
            limits = {"max_bytes": 512, "per_second": PEER_REQUESTS_PER_SECOND, "queue": 64}
            listener = Listener(zmq.ROUTER, seals, "other sidecars", refusals, keys=keys, **limits)
            self._seals = stack.enter_context(closing(listener))
            self._fetcher = stack.enter_context(closing(SealFetcher(networks, options.seal_timeout, keys)))
            # Over TCP the worker's UCX serves each read, and aborts the worker if the reader dies meanwhile.
            os.environ["UCX_PROTO_EMULATION_ENABLE"] = "y" if options.allow_tcp else "n"
            staging = Staging(*sizes, options.read_timeout)
            own = f"ipc://@kvguard-{os.urandom(12).hex()}"
            self._collector = Collector(own, options.http, state, more={"/readyz": (TEXT, self._ready)})
            collectors = ",".join([own, *central])
            self._dispatcher = Dispatcher(
                staging, self._fetcher, refusals, listener.endpoint, collectors, options.scan_released
            )
            self._parts = stack.pop_all()
        self.notices, self.seals, self.http = self._notices.endpoint, listener.endpoint, self._collector.http

    def run(self) -> None:
        """Serves until `stop` is called."""
        collecting = threading.Thread(target=self._collector.run, daemon=True)
        with self._parts:
            collecting.start()
            self._dispatcher.checks.thread.start()
            while not self._stopping:
                if not collecting.is_alive():
                    raise RuntimeError("the sidecar's metrics have failed")
                sockets = [*self._notices.sockets, *self._seals.sockets, *self._fetcher.sockets]
                ready = zmq.select(sockets, [], [], 0.02 if self._fetcher.waits else 0.1)[0]
                self._serve(self._notices, self._dispatcher.on_notice)
                self._serve(self._seals, self._dispatcher.on_peer_request)
                self._fetcher.poll(set(ready))
                self._dispatcher.tidy()
            self._dispatcher.close()

    def stop(self) -> None:
        """A signal handler or another thread may call this."""
        self._stopping = True

    def _serve(self, listener: Listener, take: Callable[[bytes, bytes], bytes | None]) -> None:
        for sender, data in listener.messages():
            try:
                answer = take(sender, data)
            except Refused as error:
                self._refusals.add(error)
                continue
            except Exception as error:
                self._failures.log(logging.ERROR, "the sidecar failed on a message, and goes on", error=error)
                continue
            if answer:
                with suppress(zmq.Again):
                    listener.socket.send_multipart([sender, answer], zmq.NOBLOCK)

    def _ready(self, _: str) -> list[str]:
        if why := self._dispatcher.unready():
            raise Unavailable(why)
        return ["ok\n"]


def _address_in(endpoint: str, flag: str) -> IPv4Address | IPv6Address:
    try:
        host, _ = host_and_port(endpoint.removeprefix("tcp://"))
        return ip_address({"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(host, host.strip("[]")))
    except ValueError:
        raise ValueError(f"{flag} needs tcp://IP:PORT, not {endpoint!r}") from None
