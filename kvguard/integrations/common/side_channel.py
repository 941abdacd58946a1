"""Carries envelopes where a router asks both sides at once, so that no response can.

The sender publishes an envelope before its blocks leave, and each receiving rank asks once they have arrived.
So the answer is the latest for that transfer, even if a client uses an id twice. Only who knows the
prompt as well as the id gets its seals.
"""

import json
import os
import threading
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from time import monotonic

import zmq

from kvguard.agents.reporter import log
from kvguard.events.keys import read_keys
from kvguard.events.rate import Refusals
from kvguard.events.sockets import REASONS, Listener
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.request import SealAddress
from kvguard.integrations.common.weights import short_hash
from kvguard.sidecar.seal_exchange import FETCH, MAX_PEERS, SealCache, SealFetcher, Ticket

ANSWER_SECONDS = 2.0
REQUESTS_PER_SECOND = 4000  # of one connection
_MAX_REQUEST_BYTES = 64
_OF_OTHER_PROMPT = b'{"of_other_prompt": true}'


def _key(transfer_id: str, *prompts: Sequence[int] | None) -> str:
    """Two requests may have one id at once, and then their prompts tell them apart."""
    return ".".join(
        [short_hash(transfer_id), *(short_hash(array("q", ids or ()).tobytes()) for ids in prompts)]
    )


class SealServer:
    """Runs in a sender's scheduler."""

    def __init__(self, endpoint: str, key_file: str) -> None:
        limits = {"max_bytes": _MAX_REQUEST_BYTES, "per_second": REQUESTS_PER_SECOND, "queue": 256}
        keys = read_keys(key_file, "agent")
        listener = Listener(zmq.ROUTER, endpoint, "seals", Refusals(REASONS), keys=keys, **limits)
        self.endpoint, self._envelopes, self._closing = (
            listener.endpoint,
            SealCache[bytes](),
            threading.Event(),
        )
        self._thread = threading.Thread(
            target=self._serve, args=(listener,), name="kvguard-seals", daemon=True
        )
        self._thread.start()

    def publish(self, transfer_id: str, token_ids: Sequence[int] | None, envelope: object) -> None:
        key, text = _key(transfer_id, token_ids), json.dumps(envelope).encode()
        self._envelopes.add(key, text, len(text))
        self._envelopes.add(key.partition(".")[0], _OF_OTHER_PROMPT, 0)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _serve(self, listener: Listener) -> None:
        poller = zmq.Poller()
        for socket in listener.sockets:
            poller.register(socket, zmq.POLLIN)
        with closing(listener):
            while not self._closing.is_set():
                poller.poll(500)
                for peer, message in listener.messages():
                    asked = message.removeprefix(FETCH)
                    transfer, *prompts = asked.decode(errors="replace").split(".")
                    keys = [*(f"{transfer}.{prompt}" for prompt in prompts), transfer]
                    text = next(filter(None, map(self._envelopes.get, keys)), b"{}")
                    with suppress(zmq.Again):
                        listener.socket.send_multipart([peer, asked + b"\n" + text], zmq.NOBLOCK)


def open_seal_server(endpoint: str, key_file: str) -> SealServer | None:
    try:
        server = SealServer(endpoint, key_file)
    except OSError as error:
        log.error(
            "kvguard: receivers get no seal from here: %s. Change seal_port_offset on both sides.", error
        )
        return None
    log.info("kvguard: receivers fetch their seals from %s", server.endpoint)
    return server


class SealClient:
    """Runs in each rank of a receiver. A sender that does not answer delays only its first requests."""

    def __init__(self, key_file: str) -> None:
        self._fetcher = SealFetcher((), ANSWER_SECONDS, read_keys(key_file, "agent"))
        self._asked: SimpleQueue[tuple[Ticket, Future[Envelope]]] = SimpleQueue()
        self._wait_until: dict[str, float] = {}  # for each sender. It is infinite while that one answers.
        self._woken, self._wake = os.pipe()
        threading.Thread(target=self._run, name="kvguard-seal-requests", daemon=True).start()

    def connect(self, endpoint: str) -> None:
        """Meets a new sender while its blocks are still on their way."""
        if endpoint not in self._wait_until:
            if len(self._wait_until) > 8 * MAX_PEERS:
                self._wait_until.clear()
            self._wait_until[endpoint] = monotonic() + ANSWER_SECONDS
            self._ask((endpoint, b"-"))

    def fetch(self, address: SealAddress, token_ids: Sequence[int] | None) -> tuple[Future[Envelope], float]:
        """Returns the envelope's future, and the monotonic time until which it is worth waiting for."""
        deadline = min(self._wait_until.get(address.endpoint, 0), monotonic() + ANSWER_SECONDS)
        # A sender with recurrent state leaves the prompt's last token out.
        key = _key(address.transfer_id, token_ids, token_ids and token_ids[:-1])
        return self._ask((address.endpoint, key.encode())), deadline

    def _ask(self, ticket: Ticket) -> Future[Envelope]:
        self._asked.put((ticket, future := Future[Envelope]()))
        os.write(self._wake, b".")
        return future

    def _run(self) -> None:
        while True:
            poller = zmq.Poller()
            for socket in (self._woken, *self._fetcher.sockets):
                poller.register(socket, zmq.POLLIN)
            ready = dict(poller.poll(10 if self._fetcher.waits else None))
            if self._woken in ready:
                os.read(self._woken, 4096)
            while not self._asked.empty():
                ticket, future = self._asked.get()
                self._fetcher.fetch([ticket], partial(self._answered, ticket[0], future))
            self._fetcher.poll(ready)

    def _answered(self, endpoint: str, future: Future[Envelope], texts: list[bytes]) -> None:
        self._wait_until[endpoint] = float("inf") if texts else 0
        try:
            future.set_result(
                Envelope.parse(json.loads(texts[0]) if texts else None, "the side channel's envelope")
            )
        except (ValueError, RecursionError):
            future.set_result(Envelope.malformed("the side channel's answer is not JSON"))
