"""One digest for each full block of a pool, in 9 bytes."""

import threading
from array import array
from collections.abc import Iterable

_REPORTED = 0x80
MAX_GROUPS = _REPORTED - 1


class Claim:
    """Blocks that a check is reading. Those that the engine takes back meanwhile drop out of `blocks`."""

    def __init__(self, blocks: Iterable[int]) -> None:
        self.blocks = set(blocks)


class Ledger:
    def __init__(self, num_blocks: int) -> None:
        self._digests = array("Q", [0]) * num_blocks
        self._owners = bytearray(num_blocks)  # 0, or 1 more than the place of its pool among the watch's
        self._claims: set[Claim] = set()
        self._cursor = 0
        self.lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return len(self._owners) * (1 + self._digests.itemsize)

    def claim(self, blocks: Iterable[int]) -> Claim:
        with self.lock:
            self._claims.add(claim := Claim(blocks))
        return claim

    def release(self, claim: Claim) -> None:
        with self.lock:
            self._claims.discard(claim)

    def forget(self, blocks: Iterable[int]) -> None:
        with self.lock:
            gone = set(blocks)
            for block in gone:
                self._owners[block] = 0
            for claim in self._claims:
                claim.blocks.difference_update(gone if len(gone) < len(claim.blocks) else claim.blocks & gone)

    def keep(self, block: int, owner: int, digest: int) -> None:
        self._owners[block], self._digests[block] = owner + 1, digest

    def mark_reported(self, block: int) -> None:
        """The sweep passes over it from now on, so that one fault is one finding."""
        if self._owners[block]:
            self._owners[block] |= _REPORTED

    def kept(self, block: int, owner: int) -> int | None:
        return self._digests[block] if self._owners[block] & ~_REPORTED == owner + 1 else None

    def next_to_sweep(self, costs: list[int], budget: int) -> list[tuple[int, int]]:
        """Blocks and their owners, from where the last sweep stopped."""
        chosen, count = [], len(self._owners)
        for _ in range(min(count, _MAX_STEPS)):
            if 0 < (owner := self._owners[self._cursor]) < _REPORTED:
                if (budget := budget - costs[owner - 1]) < 0:
                    break
                chosen.append((self._cursor, owner - 1))
            self._cursor = (self._cursor + 1) % count
        return chosen


# So that a sweep of a large and nearly empty pool does not hold the engine's thread.
_MAX_STEPS = 4096
