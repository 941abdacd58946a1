"""Opens every ZeroMQ socket. With keys, those on TCP use CURVE."""

import os
from collections.abc import Iterator
from socket import AF_INET, getaddrinfo
from typing import TYPE_CHECKING

import zmq

from kvguard.events.keys import Holder, Keys
from kvguard.events.rate import Refusals, Refused, TokenBucket

if TYPE_CHECKING:
    Socket = zmq.Socket[bytes]
else:
    Socket = zmq.Socket

# ZeroMQ holds a whole message before we see it. Past this size it drops the connection instead.
MAX_FRAME_BYTES = 16 << 20
_BYTES_OF_A_MESSAGE = 16 << 10  # a longer one counts as several against a rate
BAD_HANDSHAKE = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
NO_ANSWER_FIX = (
    "start `kvguard collector`, give its --events address, not its --http one, and a key if it has one"
)
REASONS = ("malformed", "newer_schema", "too_large", "too_fast", "bad_handshake")


def connect(socket: Socket, endpoint: str, keys: Keys | None = None, server: Holder = "collector") -> None:
    """Connects a socket. ZeroMQ reconnects it by itself, but after a bad handshake a new one is needed."""
    socket.maxmsgsize = MAX_FRAME_BYTES
    if endpoint.startswith("tcp:"):
        socket.ipv6 = _needs_ipv6(endpoint)
        # A peer whose machine vanished closes no connection.
        socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 10, 2
        socket.tcp_maxrt = 20_000
        if keys:
            socket.curve_secretkey, socket.curve_publickey = bytes.fromhex(keys.secret), keys.public("agent")
            socket.curve_serverkey = keys.public(server)
    socket.connect(endpoint)


def _needs_ipv6(endpoint: str) -> bool:
    """With IPv6 on, ZeroMQ tries only a name's IPv6 address. So it is on only where there is no other."""
    try:
        getaddrinfo(endpoint.removeprefix("tcp://").rpartition(":")[0], None, AF_INET)
    except (OSError, UnicodeError):
        return True
    return False


def answers(endpoint: str, keys: Keys | None) -> bool:
    """Says whether a collector is there. It waits for a handshake, and sends nothing."""
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.immediate, socket.linger = True, 0
        connect(socket, endpoint, keys)
        return bool(socket.poll(2000, zmq.POLLOUT))


class Listener:
    """A listener takes only messages that are within its limits, and only from agents that have the key."""

    def __init__(
        self,
        kind: int,
        endpoint: str,
        purpose: str,
        refusals: Refusals,
        *,
        max_bytes: int,
        per_second: int,
        queue: int,
        keys: Keys | None = None,
    ) -> None:
        self._refusals, self._max_bytes, self._per_second = refusals, max_bytes, per_second
        self._buckets: dict[int, TokenBucket] = {}  # by the connection's descriptor
        self._context = zmq.Context()  # its own, because a context has one authenticator
        self._context.linger, self._keys = 0, keys
        self.socket = socket = self._context.socket(kind)
        socket.maxmsgsize, socket.backlog = MAX_FRAME_BYTES, 1024
        socket.ipv6 = "[" in endpoint or "//*:" in endpoint  # `*` takes both families
        socket.rcvhwm, socket.sndhwm = queue, queue  # for each connection
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60
        if kind == zmq.ROUTER:
            socket.router_handover = True
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._monitor = socket.get_monitor_socket(BAD_HANDSHAKE)
        self.sockets = [socket, self._authenticator, self._monitor]
        if endpoint.startswith("tcp:"):
            socket.rcvbuf = 64 << 10  # what waits there only makes counts late
            if keys:
                socket.curve_secretkey, socket.curve_server = bytes.fromhex(keys.secret), True
        try:
            # ZeroMQ resolves no names when it binds.
            socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            self.close()
            cause = os.strerror(error.errno or 0)
            raise OSError(f"cannot listen for {purpose} on {endpoint}: {cause}") from None
        self.endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def messages(self, most: int = 256) -> Iterator[tuple[bytes, bytes]]:
        """Yields the waiting messages, each after the name of its sender where the socket gives one."""
        self._answer_handshakes(most)
        for _ in range(most):
            try:
                *route, body = self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
            except zmq.Again:
                return
            if len(body) > self._max_bytes:
                self._refuse("too_large", f"it has {len(body)} bytes, past the limit of {self._max_bytes}")
            elif not self._bucket(body).take(1 + len(body) // _BYTES_OF_A_MESSAGE):
                self._refuse("too_fast", f"its connection is past {self._per_second} messages a second")
            else:
                yield route[0].bytes if route else b"", body.bytes

    def close(self) -> None:
        self.socket.disable_monitor()
        self._context.destroy()

    def _bucket(self, frame: zmq.Frame) -> TokenBucket:
        connection = int(frame.get(zmq.SRCFD))
        if connection not in self._buckets:
            self._buckets[connection] = TokenBucket(self._per_second, 20 * self._per_second)
        return self._buckets[connection]

    def _answer_handshakes(self, most: int) -> None:
        for _ in range(most):
            if not self._authenticator.poll(0):
                break
            version, number, *_rest, key = self._authenticator.recv_multipart()
            status = b"200" if self._keys and key == self._keys.public("agent") else b"400"
            self._authenticator.send_multipart([version, number, status, b"", b"", b""])
        for _ in range(most):
            if not self._monitor.poll(0):
                break
            self._monitor.recv_multipart()
            self._refuse("bad_handshake", "one side has no key, or the two are from different `kvguard keys`")

    def _refuse(self, reason: str, detail: str) -> None:
        self._refusals.add(Refused(reason, detail))
