"""Sends heartbeats and findings from a thread of its own, so that no agent call waits for the network."""

import logging
import os
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection
from functools import cache
from importlib.metadata import version
from itertools import count
from multiprocessing.util import Finalize
from typing import Any
from weakref import WeakSet

import zmq
from zmq.utils.monitor import recv_monitor_message

from kvguard.check_types import CheckType
from kvguard.events.counters import Counters
from kvguard.events.identity import Identity
from kvguard.events.keys import Keys
from kvguard.events.messages import (
    MAX_ACCUSED,
    MAX_RECEIPT_BYTES,
    SCHEMA_VERSION,
    About,
    FindingEvent,
    Heartbeat,
    Incident,
)
from kvguard.events.metrics import DROPPED_EVENTS, WAITING_EVENTS, Metric
from kvguard.events.rate import TokenBucket
from kvguard.events.recent import WEIGHED_CHECKS, RecentCounts
from kvguard.events.record import to_label
from kvguard.events.settings import Settings
from kvguard.events.sockets import BAD_HANDSHAKE, NO_ANSWER_FIX, Socket, connect
from kvguard.events.waiting import FailedRequests, WaitingFindings

MAX_QUEUED_RECEIPTS = 8192
FLUSH_SECONDS = 0.5
# In a storm of findings, these keep the thread from competing for the GIL, and the collector from drowning.
FINDINGS_PER_SECOND, FAILED_PER_SECOND, FINDINGS_AT_ONCE = 5, 80, 128
_PAUSE_SECONDS, _LOOK_SECONDS = 0.1, 1.0
_FULL_OF_RECEIPTS = MAX_RECEIPT_BYTES - 4096  # none is longer
UNREACHABLE_SECONDS = 5.0  # after which that is logged. A collector's restart takes less.
# A publisher ends this long after its last user has gone. With findings still to send, it waits longer.
_UNUSED_SECONDS, _UNUSED_WITH_FINDINGS_SECONDS = 1.0, 60.0
# Messages inside ZeroMQ are lost uncounted if the collector dies, so few are let in.
_SOCKET_QUEUE = 16

_log = logging.getLogger("kvguard")


class Publisher:
    def __init__(self, endpoint: str, identity: Identity, keys: Keys | None, origin: str = "") -> None:
        """Publishers that are given the same counts share an `origin`, so a collector takes only one."""
        self._endpoint, self._keys, self._identity, self._origin = endpoint, keys, identity, origin
        self.settings = Settings.from_environment()
        self._checks: set[CheckType] = set()
        self.users: WeakSet[object] = WeakSet()
        self._reset()

    def _reset(self) -> None:
        """Starts from zero. A forked child has no thread, and must not repeat its parent's counts."""
        self._boot, self._sequence = uuid.uuid4().hex, count()
        self._lock, self._wake, self._closing = threading.Lock(), threading.Event(), threading.Event()
        self._findings = WaitingFindings()
        self._failed = FailedRequests()
        self._queues: list[tuple[WaitingFindings | FailedRequests, TokenBucket]] = [
            (self._failed, TokenBucket(FAILED_PER_SECOND, FINDINGS_AT_ONCE)),
            (self._findings, TokenBucket(FINDINGS_PER_SECOND, FINDINGS_AT_ONCE)),
        ]
        self._found_at = 0.0
        self._receipts: deque[bytes] = deque(maxlen=MAX_QUEUED_RECEIPTS)
        self._thread: threading.Thread | None = None
        self._beat_due = 0.0
        self._counters, self._recent, self._used = Counters(), RecentCounts(), time.monotonic()
        self._stuck_since: float | None = None
        self._is_unreachable = False
        self._crash = ""
        for check in self._checks:
            self._counters.declare(check)

    def declare(self, check: CheckType) -> None:
        with self._lock:
            self._checks.add(check)
            self._counters.declare(check)
            self._start()

    def record(
        self,
        check: str,
        status: str,
        reason: str | None = None,
        cost: tuple[int, int, float] | None = (0, 0, 0),
        incident: Incident | None = None,
        count: int = 1,
        is_repeat: bool = False,
        senders: Collection[str] = (),
        sealed: str = "",
    ) -> None:
        """Counts checks that have ended. `cost` is the scanned bytes, the unscanned bytes and the seconds.

        A verify gives the `senders` that its seals name, and a seal gives its hash as `sealed`.
        """
        with self._lock:
            self._counters.count_checks(check, status, reason, count)
            if check in WEIGHED_CHECKS and (incident or (cost and (cost[0] or cost[1]))):
                self._recent.count(check, senders, incident, cost[0] + cost[1] if cost else 0)
            if sealed:
                self._recent.sealed(sealed)
            if cost:
                self._counters.count_cost(check, *cost)
            if incident:
                self._counters.count_finding(incident, now := time.time(), is_repeat)
            if incident and not is_repeat:
                queue = self._failed if incident.has_failed_a_request else self._findings
                self._counters.add(DROPPED_EVENTS, (), queue.add(now, incident))
                if now > self._found_at + self.settings.heartbeat_seconds:
                    self._beat_due = 0  # so that its alert waits for no heartbeat
                self._found_at = now
                self._wake.set()
            self._start()

    def passed(self, check: str, scanned_bytes: int, unscanned_bytes: int, seconds: float) -> None:
        """Counts a check that is ok, and says nothing of a peer. Every step has some, so it must be quick."""
        with self._lock:
            self._counters.count_cost(check, scanned_bytes, unscanned_bytes, seconds, passed=1)
            if self._thread is None:
                self._start()

    def count(self, metric: Metric, labels: tuple[str, ...], amount: float) -> None:
        with self._lock:
            self._counters.add(metric, labels, amount)

    def add_receipt(self, line: bytes) -> None:
        self._receipts.append(line)

    def count_audit(self, peer: str, status: str, difference: float) -> None:
        with self._lock:
            self._counters.count_audit(peer, status, difference)

    def set(self, metric: Metric, labels: tuple[str, ...], value: float) -> None:
        with self._lock:
            self._counters.set(metric, labels, value)
            self._start()

    def close(self, crash: BaseException | None = None) -> None:
        """Sends what is left, and a last heartbeat. That names the exception of which the process dies."""
        if isinstance(crash, Exception):
            self._crash = to_label(type(crash).__name__)
        with _registry_lock:
            self._unregister()
        if self._thread:
            self._thread.join(3 * FLUSH_SECONDS)

    def _unregister(self) -> None:
        if _publishers.get((self._endpoint, self._identity)) is self:
            del _publishers[self._endpoint, self._identity]
        self._closing.set()
        self._wake.set()

    def _close_if_unused(self) -> None:
        """Only a publisher that `publisher_for` shares has users to count."""
        with _registry_lock:
            if self.users or _publishers.get((self._endpoint, self._identity)) is not self:
                self._used = time.monotonic()
            elif time.monotonic() - self._used > (
                _UNUSED_WITH_FINDINGS_SECONDS if self._num_waiting() else _UNUSED_SECONDS
            ):
                self._unregister()

    def _num_waiting(self) -> int:
        return len(self._findings) + len(self._failed)

    def _start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="kvguard-events", daemon=True)
            # Unlike atexit, this also runs in multiprocessing's children, which is what engines' workers are.
            self._at_exit = Finalize(None, lambda: self.close(_uncaught()), exitpriority=0)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        try:
            while not self._send_until_closed():
                self._closing.wait(_LOOK_SECONDS)
                self._close_if_unused()
        except Exception:
            _log.exception("events to %s have stopped", self._endpoint)
        self._at_exit.cancel()

    def _send_until_closed(self) -> bool:
        """Returns False after a bad handshake, which a collector restarted with other keys may put right."""
        with (
            zmq.Context() as context,
            context.socket(zmq.PUSH) as socket,
            socket.get_monitor_socket(BAD_HANDSHAKE | zmq.EVENT_HANDSHAKE_SUCCEEDED) as handshakes,
        ):
            # IMMEDIATE: with no collector there is nowhere to queue, so findings wait here, counted.
            socket.immediate, socket.sndhwm, socket.sndbuf = True, _SOCKET_QUEUE, 32 << 10
            socket.linger = round(FLUSH_SECONDS * 1000)
            try:
                connect(socket, self._endpoint, self._keys)
                while not self._closing.is_set():
                    self._wake.clear()
                    while handshakes.poll(0):
                        if recv_monitor_message(handshakes)["event"] & BAD_HANDSHAKE:
                            self._note_reach(False)
                            return False
                        self._beat_due = 0  # a collector that has just started waits for all totals
                    if self._note_reach(self._send(socket, time.monotonic() + _PAUSE_SECONDS)):
                        self._closing.wait(_PAUSE_SECONDS)
                        if not self._closing.is_set() and not self._num_waiting():
                            self._wake.wait(min(self._beat_due - time.monotonic(), _LOOK_SECONDS))
                    self._close_if_unused()
                self._flush(socket)
                return True
            finally:
                socket.disable_monitor()

    def _note_reach(self, is_reached: bool) -> bool:
        """Logs once for each outage. What was checked during it is then too old to name a suspect by."""
        if is_reached:
            if self._is_unreachable:
                _log.info("kvguard: the collector at %s is reached", self._endpoint)
            self._stuck_since, self._is_unreachable = None, False
        elif self._stuck_since is None:
            self._stuck_since = time.monotonic()
        elif time.monotonic() - self._stuck_since > UNREACHABLE_SECONDS:
            if not self._is_unreachable:
                line = "kvguard: the collector at %s cannot be reached, so findings page nobody: %s"
                _log.warning(line, self._endpoint, NO_ANSWER_FIX)
            with self._lock:
                self._recent, self._is_unreachable = RecentCounts(), True
        return is_reached

    def _send(self, socket: Socket, deadline: float) -> bool:
        """Sends the counts, which matter most, and then findings. Returns False if it is stuck."""
        if not _is_ready(socket, deadline):
            return False
        if time.monotonic() >= self._beat_due and not self._send_heartbeat(socket):
            return False
        for queue, bucket in self._queues:
            while queue and bucket.take() and _is_ready(socket, deadline):
                self._send_finding(socket, queue)
        return True

    def _flush(self, socket: Socket) -> None:
        """The last heartbeat follows the findings, and counts those for which there was no time."""
        deadline = time.monotonic() + FLUSH_SECONDS
        if self._num_waiting() and _is_ready(socket, deadline):
            self._send_heartbeat(socket)
        while self._num_waiting() and time.monotonic() < deadline:
            for queue, _ in self._queues:
                if queue and _is_ready(socket, deadline):
                    self._send_finding(socket, queue)
        with self._lock:
            self._counters.add(DROPPED_EVENTS, (), unsent := self._num_waiting())
            self._findings, self._failed = WaitingFindings(), FailedRequests()
        is_told = _is_ready(socket, time.monotonic() + FLUSH_SECONDS) and self._send_heartbeat(socket, True)
        if unsent and not is_told:
            _log.warning("kvguard: %d findings never reached the collector at %s", unsent, self._endpoint)

    def _send_heartbeat(self, socket: Socket, closing: bool = False) -> bool:
        when = time.time()  # so the totals have all that was counted before this time
        with self._lock:
            self._counters.set(WAITING_EVENTS, (), self._num_waiting())
            series, recent = self._counters.series(), self._recent.take()
            self._beat_due = time.monotonic() + self.settings.heartbeat_seconds
        release = self.settings.release or _engine_release()
        heartbeat = Heartbeat(
            **self._header(when),
            series=series,
            closing=closing and not self._crash,
            crash=self._crash,
            about=About(version=_own_version(), release=release, node=self.settings.node),
            recent=recent,
            receipts=self._take_receipts(),
            origin=self._origin and f"{self._origin}-{os.getpid()}",  # a forked child has counts of its own
        )
        is_full = len(recent.accused) == MAX_ACCUSED or len(heartbeat.receipts) >= _FULL_OF_RECEIPTS
        if not (is_sent := _is_sent(socket, heartbeat)) or is_full:
            self._beat_due = 0
        return is_sent

    def _take_receipts(self) -> str:
        lines = bytearray()
        while self._receipts and len(lines) < _FULL_OF_RECEIPTS:
            lines += self._receipts.popleft() + b"\n"
        return lines.decode()

    def _send_finding(self, socket: Socket, queue: WaitingFindings | FailedRequests) -> None:
        with self._lock:
            when, incident = queue.pop()
        if not _is_sent(socket, FindingEvent(**self._header(when), incident=incident)):
            with self._lock:
                self._counters.add(DROPPED_EVENTS, ())

    def _header(self, when: float) -> dict[str, Any]:
        own = {"boot": self._boot, "sequence": next(self._sequence), "agent": self._identity}
        return {"version": SCHEMA_VERSION, "time": when, **own}


def _uncaught() -> BaseException | None:
    """A child of multiprocessing ends while its exception is still being raised."""
    return sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


@cache
def _own_version() -> str:
    return version("kvguard")


def _engine_release() -> str:
    loaded = ((name, getattr(sys.modules.get(name), "__version__", "")) for name in ("vllm", "sglang"))
    return to_label(", ".join(f"{name} {release}" for name, release in loaded if release))


def _is_ready(socket: Socket, deadline: float) -> bool:
    left = deadline - time.monotonic()
    return left > 0 and bool(socket.poll(round(left * 1000), zmq.POLLOUT))


def _is_sent(socket: Socket, message: Heartbeat | FindingEvent) -> bool:
    try:
        socket.send(message.model_dump_json().encode(), zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True


_publishers: dict[tuple[str, Identity], Publisher] = {}
_registry_lock = threading.Lock()


def publisher_for(
    endpoint: str, identity: Identity, keys: Keys | None = None, user: object = None, origin: str = ""
) -> Publisher:
    """Returns the one publisher, with its socket and thread, that a process's agents share.

    It ends by itself once every `user` has been dropped. A caller that names none must close it.
    """
    with _registry_lock:
        if (endpoint, identity) not in _publishers:
            _publishers[endpoint, identity] = Publisher(endpoint, identity, keys, origin)
        (publisher := _publishers[endpoint, identity]).users.add(user or publisher)
        publisher._used = time.monotonic()
        return publisher


def report_crash(error: BaseException | None) -> None:
    """An engine catches the exception of which it dies, and then exits as if it had been stopped."""
    for publisher in list(_publishers.values()):
        publisher.close(error)


def _reset_in_child() -> None:
    global _registry_lock
    _registry_lock = threading.Lock()
    for publisher in _publishers.values():
        publisher._reset()


os.register_at_fork(after_in_child=_reset_in_child)
