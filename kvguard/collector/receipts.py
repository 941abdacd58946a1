"""Keeps the latest receipts in memory. They stay the text that arrived until somebody looks for one."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from kvguard.collector.fleet import MAX_PROCESSES
from kvguard.events import Heartbeat, Identity
from kvguard.events.receipts import Receipt

MAX_BYTES = 64 << 20
MAX_FOUND = 20
_BYTES_PER_BATCH = 256  # besides its lines


class Batch(NamedTuple):
    time: float
    agent: Identity
    lines: bytes


class ReceiptLog:
    """It has no lock."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.batches: deque[Batch] = deque()
        self._room = max_bytes

    def add(self, heartbeat: Heartbeat) -> None:
        if heartbeat.receipts:
            self.batches.append(Batch(heartbeat.time, _shared(heartbeat.agent), heartbeat.receipts.encode()))
            self._room -= _size(self.batches[-1])
            while self._room < 0:
                self._room += _size(self.batches.popleft())


def find(batches: Sequence[Batch], text: str) -> list[dict[str, Any]]:
    """Returns the newest receipts whose request id or trace id contains the text."""
    return list(islice(_matches(batches, text), MAX_FOUND)) if text else []


def _matches(batches: Sequence[Batch], text: str) -> Iterator[dict[str, Any]]:
    wanted = msgspec.json.encode(text)[1:-1]
    for batch in reversed(batches):
        if wanted not in batch.lines:
            continue
        for line in reversed(batch.lines.split(b"\n")):
            if wanted in line:
                with suppress(msgspec.DecodeError):
                    receipt = msgspec.json.decode(line, type=Receipt)
                    if text in receipt.request_id or text in receipt.trace_id:
                        yield {
                            "time": batch.time,
                            "agent": dict(batch.agent),
                            **msgspec.structs.asdict(receipt),
                        }


@lru_cache(maxsize=MAX_PROCESSES)
def _shared(agent: Identity) -> Identity:
    """Each heartbeat brings a copy of its own, which is larger than most batches."""
    return agent


def _size(batch: Batch) -> int:
    return len(batch.lines) + _BYTES_PER_BATCH
