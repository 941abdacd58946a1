"""Keeps a sender's seals, and fetches them for a receiver: for sidecars and for the side channel."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_address
from math import inf
from time import monotonic
from typing import Generic, TypeVar

import zmq

from kvguard.events.keys import Keys
from kvguard.events.rate import TokenBucket
from kvguard.events.sockets import Socket, connect

# A message is one of these bytes and a key. An answer is the key, a line end and the seal.
FETCH, RECHECK = b"?", b"!"
KEEP_SECONDS = 600
MAX_BYTES = 64 << 20  # of the seals that are kept
_BYTES_OF_AN_ENTRY = 1024
MAX_PEERS = 512
MAX_WAITING = 1024
MAX_TICKETS = 64  # for one rank's transfer
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2
_SILENT_PEER_SECONDS = 0.1  # that a peer gets if it has let an earlier wait run out
_REPLACE_SECONDS = 5  # after which a socket that takes nothing is dropped. Its handshake may have been bad.
_TICKET = re.compile(
    r"(?:tcp://(?P<host>[0-9.]+|\[[0-9a-fA-F:.]+\]):(?P<port>[0-9]{1,5}))?/(?P<key>[\w-]+)", re.A
)

Entry = TypeVar("Entry")
Networks = Sequence[IPv4Network | IPv6Network]
Ticket = tuple[str, bytes]  # an endpoint and a key


class SealCache(Generic[Entry]):
    """Keeps the seals that a sender has made, until a receiver asks for them."""

    def __init__(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        self._entries: OrderedDict[str, tuple[float, Entry, int]] = OrderedDict()

    def add(self, key: str, entry: Entry, size: int) -> None:
        size += _BYTES_OF_AN_ENTRY
        with self._lock:
            if earlier := self._entries.pop(key, None):
                self._size -= earlier[2]
            self._entries[key], self._size = (now := monotonic(), entry, size), self._size + size
            while self._size > MAX_BYTES or now - next(iter(self._entries.values()))[0] > KEEP_SECONDS:
                self._size -= self._entries.popitem(last=False)[1][2]

    def get(self, key: str) -> Entry | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[1] if entry and monotonic() - entry[0] <= KEEP_SECONDS else None


@dataclass
class _Wait:
    tickets: list[Ticket]
    then: Callable[[list[bytes]], None]
    began: float
    deadline: float
    seals: dict[Ticket, bytes] = field(default_factory=dict)
    due: float = 0
    pause: float = _FIRST_PAUSE


class SealFetcher:
    """Repeats each request until it is answered, so either end may restart. The sockets' thread runs it."""

    def __init__(self, allowed: Networks, timeout: float, keys: Keys | None) -> None:
        self._allowed, self._timeout, self._keys = allowed, timeout, keys
        self._context = zmq.Context()
        self._context.linger = 0
        self._sockets: dict[str, Socket] = {}  # the one that was used last comes last
        self._worked: dict[str, float] = {}  # when each was opened, or last took a message
        self._heard: dict[str, float] = {}  # when each last answered
        self._silent = set[str]()
        self._openings = TokenBucket(100, MAX_PEERS // 2)
        self.waits: list[_Wait] = []

    @property
    def sockets(self) -> list[Socket]:
        return list(self._sockets.values())

    def parse_tickets(self, texts: Iterable[str]) -> list[Ticket]:
        """A client can make a ticket up, so it cannot send us to a name, or outside the allowed networks."""
        tickets = []
        for text in dict.fromkeys(texts):
            if not (match := _TICKET.fullmatch(text)) or not 0 < int(match["port"] or 1) < 65536:
                raise ValueError(f"{text!r} is not a ticket")
            if match["host"]:  # or the sender has not met its sidecar
                address = ip_address(match["host"].strip("[]"))
                if not any(address in network for network in self._allowed):
                    raise ValueError(f"a ticket names {address}, which is outside --peers")
                tickets.append((text.rpartition("/")[0], match["key"].encode()))
        if len(tickets) > MAX_TICKETS:
            raise ValueError(f"it has {len(tickets)} tickets, past the limit of {MAX_TICKETS}")
        return tickets

    def fetch(self, tickets: list[Ticket], then: Callable[[list[bytes]], None], seconds: float = inf) -> None:
        """Starts to fetch seals. `then` gets those that came in time."""
        self.waits.append(_Wait(tickets, then, now := monotonic(), now + min(seconds, self._timeout)))
        if len(self.waits) > MAX_WAITING:
            (oldest := self.waits.pop(0)).then(list(oldest.seals.values()))

    def request_recheck(self, tickets: Iterable[Ticket]) -> None:
        """Asks the senders' sidecars to check whether their own copies have changed."""
        for endpoint, key in tickets:
            self._send(endpoint, RECHECK + key)

    def poll(self, ready: Container[object]) -> None:
        answers: dict[Ticket, bytes] = {}
        for endpoint, socket in self._sockets.items():
            for _ in range(64) if socket in ready else ():
                with suppress(zmq.Again):
                    key, _line_end, seal = socket.recv(zmq.NOBLOCK).partition(b"\n")
                    self._heard[endpoint] = monotonic()
                    self._silent.discard(endpoint)
                    if seal:
                        answers[endpoint, key] = seal
                    continue
                break
        now, waits, self.waits = monotonic(), self.waits, []
        for wait in waits:
            if answers:
                wait.seals.update((ticket, answers[ticket]) for ticket in wait.tickets if ticket in answers)
            if len(wait.seals) == len(wait.tickets) or self._has_run_out(wait, now):
                wait.then(list(wait.seals.values()))
                continue
            if now >= wait.due:
                wait.due, wait.pause = now + wait.pause, min(2 * wait.pause, _LONGEST_PAUSE)
                for endpoint, key in (ticket for ticket in wait.tickets if ticket not in wait.seals):
                    self._send(endpoint, FETCH + key)
            self.waits.append(wait)
        self._drop_gone_peers(now)

    def close(self) -> None:
        self._context.destroy()

    def _has_run_out(self, wait: _Wait, now: float) -> bool:
        """A peer that is frozen, or cannot be reached, delays only the first of its transfers."""
        awaited = {endpoint for endpoint, key in wait.tickets if (endpoint, key) not in wait.seals}
        if now <= wait.deadline:
            return now > wait.began + _SILENT_PEER_SECONDS and awaited <= self._silent
        if len(self._silent) > 8 * MAX_PEERS:
            self._silent.clear()
        self._silent.update(each for each in awaited if self._heard.get(each, -inf) < wait.began)
        return True

    def _send(self, endpoint: str, message: bytes) -> None:
        """Sends a message if that is possible now. A request that is not sent is repeated later."""
        with suppress(zmq.ZMQError):
            if endpoint not in self._sockets:
                # ZeroMQ frees a socket some time after it is closed, so they must not be replaced too fast.
                if not self._openings.take():
                    return
                if len(self._sockets) >= MAX_PEERS:
                    self._drop(next(iter(self._sockets)))
                self._sockets[endpoint] = socket = self._context.socket(zmq.DEALER)
                self._worked[endpoint] = monotonic()
                socket.immediate, socket.rcvhwm, socket.reconnect_ivl_max = True, 16, 2000
                connect(socket, endpoint, self._keys, "agent")
            self._sockets[endpoint] = self._sockets.pop(endpoint)
            self._sockets[endpoint].send(message, zmq.NOBLOCK)
            self._worked[endpoint] = monotonic()

    def _drop_gone_peers(self, now: float) -> None:
        """A socket takes messages only while it is connected."""
        for endpoint in [name for name, at in self._worked.items() if now > at + _REPLACE_SECONDS]:
            if self._sockets[endpoint].poll(0, zmq.POLLOUT):
                self._worked[endpoint] = now
            else:
                self._drop(endpoint)

    def _drop(self, endpoint: str) -> None:
        self._sockets.pop(endpoint).close()
        del self._worked[endpoint]
        self._heard.pop(endpoint, None)
