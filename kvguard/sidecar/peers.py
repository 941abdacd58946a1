"""Asks other sidecars for seals. A question is repeated until it is answered, so either end may restart."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_address
from time import monotonic

import zmq

from kvguard.events.keys import Keys
from kvguard.events.rate import Allowance
from kvguard.events.sockets import Socket, connect

# A message is one of these bytes and a key. An answer is the key, a line end and the seal.
ASK, DOUBT = b"?", b"!"
MAX_PEERS = 512
MAX_WAITING = 1024
MAX_TICKETS = 64  # for one rank's transfer
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_REPLACE_SECONDS = 5  # a socket that has taken nothing for this long may have had a bad handshake
_TICKET = re.compile(
    r"(?:tcp://(?P<host>[0-9.]+|\[[0-9a-fA-F:.]+\]):(?P<port>[0-9]{1,5}))?/(?P<key>[\w-]+)", re.A
)

Networks = Sequence[IPv4Network | IPv6Network]
Ticket = tuple[str, bytes]  # an endpoint and a key


@dataclass
class _Wait:
    tickets: list[Ticket]
    then: Callable[[list[bytes]], None]
    deadline: float
    seals: dict[Ticket, bytes] = field(default_factory=dict)
    due: float = 0
    pause: float = _FIRST_PAUSE


class Peers:
    """For the thread of the sockets alone."""

    def __init__(self, allowed: Networks, timeout: float, keys: Keys | None) -> None:
        self._allowed, self._timeout, self._keys = allowed, timeout, keys
        self._context = zmq.Context()
        self._context.linger = 0
        self._sockets: dict[str, Socket] = {}  # the one that was used last comes last
        self._worked: dict[str, float] = {}  # when each was opened, or last took a message
        self._openings = Allowance(100, MAX_PEERS // 2)
        self.waits: list[_Wait] = []

    @property
    def sockets(self) -> list[Socket]:
        return list(self._sockets.values())

    def opened(self, texts: Iterable[str]) -> list[Ticket]:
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

    def fetch(self, tickets: list[Ticket], then: Callable[[list[bytes]], None]) -> None:
        """`then` gets the seals that came in time."""
        self.waits.append(_Wait(tickets, then, monotonic() + self._timeout))
        if len(self.waits) > MAX_WAITING:
            (oldest := self.waits.pop(0)).then(list(oldest.seals.values()))

    def give_up(self) -> None:
        while self.waits:
            self.waits.pop().then([])

    def doubt(self, tickets: Iterable[Ticket]) -> None:
        """Has the senders' sidecars look whether their own copies have changed."""
        for endpoint, key in tickets:
            self._send(endpoint, DOUBT + key)

    def turn(self, ready: Container[object]) -> None:
        answers: dict[Ticket, bytes] = {}
        for endpoint, socket in self._sockets.items():
            for _ in range(64) if socket in ready else ():
                with suppress(zmq.Again):
                    key, _line_end, seal = socket.recv(zmq.NOBLOCK).partition(b"\n")
                    answers[endpoint, key] = seal
                    continue
                break
        now, waits, self.waits = monotonic(), self.waits, []
        for wait in waits:
            if answers:
                wait.seals.update((ticket, answers[ticket]) for ticket in wait.tickets if ticket in answers)
            if len(wait.seals) == len(wait.tickets) or now > wait.deadline:
                wait.then(list(wait.seals.values()))
                continue
            if now >= wait.due:
                wait.due, wait.pause = now + wait.pause, min(2 * wait.pause, _LONGEST_PAUSE)
                for endpoint, key in (ticket for ticket in wait.tickets if ticket not in wait.seals):
                    self._send(endpoint, ASK + key)
            self.waits.append(wait)

    def close(self) -> None:
        self._context.destroy()

    def _send(self, endpoint: str, message: bytes) -> None:
        """Or not: it will be asked again."""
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
        if endpoint in self._worked and monotonic() > self._worked[endpoint] + _REPLACE_SECONDS:
            self._drop(endpoint)

    def _drop(self, endpoint: str) -> None:
        self._sockets.pop(endpoint).close()
        del self._worked[endpoint]
