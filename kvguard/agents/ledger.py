"""One digest for each full block, in 9 bytes, and which blocks the checks in flight may still speak of."""

import threading
from array import array
from collections.abc import Iterable, Sequence

from kvguard.pool import KVPool

_REPORTED = 0x80
MAX_POOLS = _REPORTED - 1
# So that a sweep of a large and nearly empty pool does not hold the engine's thread.
_MAX_STEPS = 4096


class Claim:
    """Entries that a check is reading. Those that the engine takes back meanwhile drop out."""

    def __init__(self, entries: Iterable[int]) -> None:
        self.entries = set(entries)


class Ledger:
    """An owner is a pool's place in the list. Pools over the same memory share their blocks' entries."""

    def __init__(self, pools: Sequence[KVPool]) -> None:
        memory = [{buffer.data_ptr() for buffer in pool.buffers} for pool in pools]
        self._starts, size = list[int](), 0
        for owner, pool in enumerate(pools):
            alike = (
                other for other in range(owner) if pools[other].layout.num_blocks == pool.layout.num_blocks
            )
            twin = next((other for other in alike if memory[other] & memory[owner]), None)
            self._starts.append(size if twin is None else self._starts[twin])
            size += pool.layout.num_blocks * (twin is None)
        self._digests = array("Q", [0]) * size
        self._owners = bytearray(size)  # 1 more than the owner, or 0
        self._claims: set[Claim] = set()
        self._cursor = 0
        self.lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return len(self._owners) * (1 + self._digests.itemsize)

    def claim(self, blocks: Iterable[tuple[int, int]]) -> Claim:
        """Takes pairs of owner and block."""
        with self.lock:
            self._claims.add(claim := Claim(self._starts[owner] + block for owner, block in blocks))
        return claim

    def holds(self, claim: Claim, owner: int, block: int) -> bool:
        return self._starts[owner] + block in claim.entries

    def release(self, claim: Claim) -> None:
        with self.lock:
            self._claims.discard(claim)

    def forget(self, owner: int, blocks: Iterable[int]) -> None:
        gone = {self._starts[owner] + block for block in blocks}
        with self.lock:
            for entry in gone:
                self._owners[entry] = 0
            for claim in self._claims:
                claim.entries -= claim.entries & gone

    def keep(self, owner: int, block: int, digest: int) -> None:
        entry = self._starts[owner] + block
        self._owners[entry], self._digests[entry] = owner + 1, digest

    def mark_reported(self, owner: int, block: int) -> None:
        """The sweep passes over it from now on, so that one fault is one finding."""
        if self._owners[entry := self._starts[owner] + block]:
            self._owners[entry] |= _REPORTED

    def kept(self, owner: int, block: int) -> int | None:
        entry = self._starts[owner] + block
        return self._digests[entry] if self._owners[entry] & ~_REPORTED == owner + 1 else None

    def next_to_sweep(self, costs: list[int], budget: int) -> list[tuple[int, int]]:
        """Owners and blocks, from where the last sweep stopped."""
        chosen, count = [], len(self._owners)
        for _ in range(min(count, _MAX_STEPS)):
            if 0 <= (owner := self._owners[self._cursor] - 1) < MAX_POOLS:
                if (budget := budget - costs[owner]) < 0:
                    break
                chosen.append((owner, self._cursor - self._starts[owner]))
            self._cursor = (self._cursor + 1) % count
        return chosen
