"""The seals that this sidecar has made, until another asks for them."""

import threading
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic

KEEP_SECONDS = 600
MAX_BYTES = 64 << 20
_BYTES_OF_AN_ENTRY = 1024


@dataclass(slots=True)
class Offer:
    boot: bytes
    sequence: int
    request_id: str
    tables: "list[array[int]]"
    seal: bytes
    is_doubted: bool = False

    @property
    def size(self) -> int:
        return _BYTES_OF_AN_ENTRY + len(self.seal) + 8 * sum(map(len, self.tables))


class Offers:
    def __init__(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        self._offers: OrderedDict[str, tuple[float, Offer]] = OrderedDict()

    def add(self, key: str, offer: Offer) -> None:
        with self._lock:
            if earlier := self._offers.pop(key, None):
                self._size -= earlier[1].size
            self._offers[key], self._size = (now := monotonic(), offer), self._size + offer.size
            while self._size > MAX_BYTES or now - next(iter(self._offers.values()))[0] > KEEP_SECONDS:
                self._size -= self._offers.popitem(last=False)[1][1].size

    def get(self, key: str) -> Offer | None:
        with self._lock:
            return self._offers[key][1] if key in self._offers else None
