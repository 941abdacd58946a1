"""Hands its workers' seals to other sidecars, and fetches theirs. One thread runs all these sockets."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import zmq

from kvguard.events.rate import Refusals, Refused
from kvguard.events.sockets import Listener
from kvguard.sidecar.notices import Fetch, Mismatched, Publish, Recheck, Seals
from kvguard.sidecar.seal_exchange import FETCH, RECHECK, SealCache, SealFetcher

Send = Callable[[object], object]  # to a worker


@dataclass(slots=True)
class _Published:
    seal: bytes
    send: Send | None  # until a receiver has disputed it


class SealDesk:
    """Any thread may call `publish` and `ask`."""

    def __init__(self, listener: Listener, fetcher: SealFetcher, refusals: Refusals) -> None:
        self.address = listener.endpoint
        self._listener = listener
        self._fetcher = fetcher
        self._refusals = refusals
        self._published = SealCache[_Published]()
        self._asked = SimpleQueue[tuple[Fetch | Mismatched, Send]]()
        self._woken, self._wake = os.pipe()

    def publish(self, notice: Publish, send: Send) -> None:
        self._published.add(notice.key, _Published(notice.seal, send), len(notice.seal))

    def ask(self, notice: Fetch | Mismatched, send: Send) -> None:
        self._asked.put((notice, send))
        os.write(self._wake, b".")

    def serve(self, others: list[int]) -> list[object]:
        """Waits a little for a message, or for one of the other descriptors. Returns those that are ready."""
        sockets = [*self._listener.sockets, *self._fetcher.sockets, self._woken, *others]
        ready: list[object] = zmq.select(sockets, [], [], 0.01 if self._fetcher.waits else 0.25)[0]
        if self._woken in ready:
            os.read(self._woken, 4096)
        while not self._asked.empty():
            self._ask_peers(*self._asked.get())
        for peer, data in self._listener.messages():
            if (answer := self._answer(data[:1], data[1:])) is not None:
                with suppress(zmq.Again):
                    self._listener.socket.send_multipart([peer, answer], zmq.NOBLOCK)
        self._fetcher.poll(set(ready))
        return ready

    def _answer(self, kind: bytes, key: bytes) -> bytes | None:
        """An answer with no seal says that this sidecar is there, and that the seal may yet come."""
        published = self._published.get(name := key.decode(errors="replace"))
        if kind == FETCH:
            return key + b"\n" + (published.seal if published else b"")
        if kind != RECHECK:
            self._refusals.add(Refused("malformed", "it is no question for a seal"))
        elif published and published.send:
            published.send(Recheck(name))
            published.send = None
        return None

    def _ask_peers(self, notice: Fetch | Mismatched, send: Send) -> None:
        try:
            tickets, problem = self._fetcher.parse_tickets(notice.tickets), None
        except ValueError as error:
            tickets, problem = [], str(error)
        if isinstance(notice, Mismatched):
            self._fetcher.request_recheck(tickets)
        else:
            self._fetcher.fetch(
                tickets, partial(_fetched, notice, len(tickets), problem, send), notice.seconds
            )


def _fetched(notice: Fetch, wanted: int, problem: str | None, send: Send, seals: list[bytes]) -> None:
    """A replica whose seal is missing may be the one that was read."""
    missing = "a sending rank's seal did not arrive" if 0 < len(seals) < wanted else None
    send(Seals(notice.number, seals, problem or missing))
