"""Sends a worker's notices to its sidecar. The client reads no KV, and no call waits for the sidecar."""

import ctypes
import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

import torch
import zmq
from pydantic import ValidationError
from pydantic_core import to_json

from kvguard.agents.agent import Blocks, Pools, Starts, checked_pools
from kvguard.agents.fingerprint import Content, ExtraKeys, Fingerprint
from kvguard.agents.reporter import log
from kvguard.agents.scales import PackedScales, Scales
from kvguard.events import Identity, Settings
from kvguard.events.rate import LogThrottle
from kvguard.events.record import first_problem, to_label
from kvguard.events.settings import collector_endpoints
from kvguard.events.sockets import Socket, connect
from kvguard.layout.arguments import block_table, switch
from kvguard.sidecar.notices import VERSION, Hello, PoolSpec, Welcome
from kvguard.sidecar.options import NOTICES_PORT, Options
from kvguard.transport.agent import NixlAgent, memory_location

MAX_QUEUED_NOTICES = 1024
_SOCKET_QUEUE = 256
_ROUND_SECONDS, _HERE_SECONDS = 0.01, 0.25


class SidecarClient:
    """Registers the pools with NIXL for the sidecar to read. It takes `blocks` as an agent does."""

    def __init__(
        self,
        pool: Pools,
        endpoint: str = Options.notices,
        *,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        not_covered: str | None = None,
        whole_block_prefixes: bool = False,
        identity: Identity | None = None,
    ) -> None:
        pools, self._several = checked_pools(pool), isinstance(pool, list | tuple)
        if any(each.layout.is_state for each in pools):
            raise ValueError("decoding overwrites a state before a sidecar reads it: name it in not_covered")
        if len(endpoints := collector_endpoints(endpoint, NOTICES_PORT)) != 1:
            raise ValueError(f"{endpoint!r} is not the address of one sidecar")
        self._fingerprint = Fingerprint(pools, model, kv_scales)
        # The sidecar reads this after the blocks, to learn which notices it must see before it trusts them.
        counter = torch.zeros(1, dtype=torch.int64, device="cpu").untyped_storage()
        memory = NixlAgent([counter, *(buffer for each in pools for buffer in each.buffers)])
        self._kept = [memory, counter]
        own = {"version": VERSION, "sequence": 0, "agent": identity or Settings.from_environment().identity}
        own |= {"nixl_name": memory.name, "nixl": memory.metadata, "counter": counter.data_ptr()}
        self._has_scales = bool(self._fingerprint.read_scales(wait=True)())
        own["whole_block_prefixes"] = switch(whole_block_prefixes, "whole_block_prefixes")
        own |= {"pools": list(map(_described, pools)), "model": model}
        try:
            hello = Hello.model_validate({**own, "not_covered": not_covered}).model_dump_json().encode()
        except ValidationError as error:
            raise ValueError(f"a sidecar cannot take these pools: {first_problem(error)}") from None
        self._sender, self._serials = _SenderThread(endpoints[0], hello, counter.data_ptr()), count()

    @property
    def has_met_sidecar(self) -> bool:
        """Says whether a sidecar has answered. Until one has, a ticket cannot say where its seal is."""
        return bool(self._sender.address)

    def ticket(self) -> str:
        """Returns a new ticket, for an engine that must answer the router before it can call `offered`."""
        return f"{self._sender.address}/{self._sender.boot}-{next(self._serials)}"

    def offered(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        *,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        ticket: str | None = None,
    ) -> str:
        """Call it once the device has finished writing these tokens. Send the ticket with the request."""
        ticket = ticket or self.ticket()
        own = {"type": "offered", "num_tokens": num_tokens, "key": ticket.rpartition("/")[2]}
        self._post_request(request_id, blocks, own, Content.checked(token_ids, extra_keys, 0))
        return ticket

    def received(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        tickets: Iterable[str] = (),
        *,
        start_token: Starts = 0,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        lease_over: bool = False,
        sender_tokens: int = 0,
    ) -> None:
        """Call it after the transfer. `num_tokens` must leave out any token that this side computes again."""
        if isinstance(tickets, str):
            raise ValueError("tickets must be a list, with one from each sending rank")
        own = {"type": "received", "num_tokens": num_tokens, "tickets": [*map(to_label, tickets)]}
        own |= {"start_token": start_token, "lease_over": lease_over, "sender_tokens": sender_tokens}
        self._post_request(request_id, blocks, own, Content.checked(token_ids, extra_keys, 0))

    def recycled(self, blocks: Iterable[int]) -> None:
        """Call it before the first write to reallocated blocks. The ids count in every pool."""
        self._sender.post({"type": "recycled", "blocks": blocks})

    def released(self, request_id: str, blocks: Blocks) -> None:
        """Call it when a request is over, and its blocks hold what their next request will find."""
        self._post_request(request_id, blocks, {"type": "released"})

    def close(self) -> None:
        self._sender.close()
        del self._kept[:-1]  # which ends the registration. A late call still counts itself.

    def _post_request(
        self, request_id: str, blocks: Any, notice: dict[str, Any], content: Content | None = None
    ) -> None:
        tables = blocks if self._several else (blocks,)
        notice["request_id"] = to_label(request_id)
        notice["blocks"] = [t if type(t) is list and t[-1:] != [-1] else block_table(t) for t in tables]
        if content and content.keys:
            notice["keys"] = content.keys
        scales = self._fingerprint.read_scales() if content and self._has_scales else None
        # An engine may have queued a conversion of the blocks that it has just received.
        wait = _device_wait(self._fingerprint.device) if scales or notice["type"] == "received" else None
        self._sender.post(notice, (content and content.token_ids) or b"", scales, wait)


def _device_wait(device: torch.device | None) -> Callable[[], None] | None:
    """Returns a call for the sender's thread, which may wait for the device as the engine's may not."""
    if not device or device.type != "cuda":
        return None
    (queued := torch.Event(device)).record()
    return queued.synchronize


def _described(pool: Any) -> Mapping[str, Any]:
    memory, device = memory_location(pool.buffers[0])
    buffers = [(buffer.data_ptr(), buffer.nbytes()) for buffer in pool.buffers]
    return {**PoolSpec.layout_fields(pool.layout), "memory": memory, "device": device, "buffers": buffers}


class _Notice(NamedTuple):
    type: str
    text: bytes
    token_ids: Any
    scales: Callable[[], PackedScales] | None
    wait: Callable[[], None] | None

    def to_bytes(self) -> bytes:
        if self.wait:
            self.wait()
        more = b',"kv_scales":' + to_json(self.scales()) if self.scales else b""
        return b"".join([self.text[:-1], more, b"}\n", self.token_ids])


class _SenderThread:
    """Sends notices in batches, since waking ZeroMQ takes longer than writing one."""

    def __init__(self, endpoint: str, hello: bytes, counter: int) -> None:
        self.boot, self.address = os.urandom(12).hex(), ""
        self._hello, self._counter, self._problem = hello, ctypes.c_int64.from_address(counter), ""
        self._waiting: list[_Notice] = []
        self._unsent: deque[_Notice] = deque()
        self._gone = Counter[str]()  # sent or dropped, since the last `here`
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._socket: Socket = zmq.Context().socket(zmq.DEALER)
        self._socket.routing_id, self._socket.sndhwm = self.boot.encode(), _SOCKET_QUEUE
        self._socket.linger, self._socket.immediate = 100, True
        connect(self._socket, endpoint)
        self._thread = threading.Thread(target=self._run, name="kvguard-sidecar", daemon=True)
        self._thread.start()

    def post(
        self,
        notice: dict[str, Any],
        ids: Any = b"",
        scales: Callable[[], PackedScales] | None = None,
        wait: Callable[[], None] | None = None,
    ) -> None:
        with self._lock:
            self._counter.value = notice["sequence"] = self._counter.value + 1
            notice["version"] = VERSION
            if not self._closed.is_set():
                self._waiting.append(
                    _Notice(notice["type"], to_json(notice, fallback=_listed), ids, scales, wait)
                )

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        here, throttle, is_last = 0.0, LogThrottle(), False
        while not is_last:
            is_last = self._closed.wait(_ROUND_SECONDS)
            try:
                sequence = self._deliver()
                if not (is_last or self._unsent) and monotonic() - here > _HERE_SECONDS:
                    self._heartbeat(sequence)
                    here = monotonic()
            except Exception as error:
                throttle.log(logging.ERROR, "kvguard failed to send a notice, and goes on", error=error)
                while self._unsent:  # the sidecar counts them as lost
                    self._gone[self._unsent.popleft().type] += 1
        self._socket.context.destroy()

    def _deliver(self) -> int:
        with self._lock:
            waiting, self._waiting, sequence = self._waiting, [], self._counter.value
        self._unsent += waiting
        while self._unsent and (
            self._try_send(self._unsent[0].to_bytes()) or len(self._unsent) > MAX_QUEUED_NOTICES
        ):
            self._gone[self._unsent.popleft().type] += 1
        return sequence

    def _try_send(self, data: bytes) -> bool:
        try:
            self._socket.send(data, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def _heartbeat(self, sequence: int) -> None:
        """This is how a sidecar that has just started finds an idle worker."""
        latest = None
        while self._socket.poll(0):
            latest = self._socket.recv()
        if latest:
            self._take_welcome(latest)
        gone = {kind: self._gone[kind] for kind in ("offered", "received")}
        if self._try_send(to_json({"type": "here", "version": VERSION, "sequence": sequence, **gone})):
            self._gone.clear()

    def _take_welcome(self, data: bytes) -> None:
        try:
            welcome = Welcome.model_validate_json(data)
        except ValidationError:
            welcome = Welcome(address="", wants_hello=False, problem="what answers there is no sidecar")
        if welcome.problem and welcome.problem != self._problem:
            log.error("kvguard: the sidecar cannot check this worker: %r", welcome.problem)
        self.address, self._problem = welcome.address, welcome.problem
        if welcome.wants_hello:
            self._try_send(self._hello)


def _listed(value: Any) -> Any:
    """Converts tensors, arrays, ranges and numpy's numbers for JSON."""
    return value.tolist() if hasattr(value, "tolist") else list(value)
