"""Keeps requests away from bad pages in a radix cache that cannot be told to drop them.

A request that begins with a bad prefix gets another namespace. So it misses those pages on the device, on the
host and in storage alike, and the cache evicts them in its own time.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

MAX_PREFIXES = 4096


class BadPrefixes:
    """Every rank makes the same calls, and so gives each request the same namespace."""

    def __init__(self) -> None:
        self._known: dict[str, dict[int, set[str]]] = {}  # hashes, by namespace and by length
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._count)

    def add(self, namespace: str, token_ids: Sequence[int]) -> None:
        """Past the limit it forgets them all, and every request gets a new namespace instead."""
        tags = self._known.setdefault(namespace, {}).setdefault(len(token_ids), set())
        if (tag := blake2b(array("q", token_ids), digest_size=8).hexdigest()) not in tags:
            tags.add(tag)
            self._count += 1
            if not self._count % MAX_PREFIXES:
                self._known.clear()

    def add_all(self) -> None:
        """Gives every later request a new namespace."""
        self._count += MAX_PREFIXES - self._count % MAX_PREFIXES
        self._known.clear()

    def suffix(self, namespace: str, token_ids: Sequence[int]) -> str:
        """Returns what a request must add to the end of its namespace, which may be nothing."""
        latest = f"|kvguard:{self._count // MAX_PREFIXES}:"
        suffix = latest if self._count >= MAX_PREFIXES and latest not in namespace else ""
        while tag := self._find(namespace + suffix, token_ids):
            suffix += f"|kvguard:{tag}"
        return suffix

    def _find(self, namespace: str, token_ids: Sequence[int]) -> str | None:
        running, done = blake2b(digest_size=8), 0
        for length, tags in sorted(self._known.get(namespace, {}).items()):
            if length > len(token_ids):
                break
            running.update(array("q", token_ids[done:length]))
            if (tag := running.hexdigest()) in tags:
                return tag
            done = length
        return None
