"""Says what can be proved about each of an engine's stores, and keeps bad entries from being loaded again."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from kvguard.agents.health.block_identity import model_tag
from kvguard.agents.health.loads import Store
from kvguard.pool import KVPool
from kvguard.state_folder import state_folder

__all__ = ["BadEntries", "Store", "StorePlan", "stored_model_tag"]

MAX_BAD_ENTRIES = 1 << 16
RETRY_SECONDS = 3600  # by then the store may have replaced the entry
_LEAST_DIGESTS, _MOST_DIGESTS, _VERSIONS_OF_A_BLOCK = 1 << 20, 1 << 25, 4
_BESIDE_THE_DATA = "kvguard-digests"
_MODEL_KEYS = "model", "weights/", "attention/", "lora/"


class StorePlan(NamedTuple):
    stores: Sequence[Store] = ()
    digest_dir: str = ""  # the operator's, which all workers that write to the stores share
    is_replica: bool = False  # another rank holds the same heads, and a store may keep only that one's

    @property
    def folder(self) -> str:
        """Where a store has no folder, the servers of one host share that of their user."""
        beside = (str(Path(each.folder, _BESIDE_THE_DATA)) for each in self.stores if each.folder)
        of_host = str(state_folder("digests")) if any(each.is_shared for each in self.stores) else ""
        return self.digest_dir or next(beside, of_host)

    @property
    def may_be_lossy(self) -> bool:
        """A service does not say whether it compresses."""
        return any(each.is_shared and not each.folder for each in self.stores)

    def capacity(self, pools: Sequence[KVPool]) -> int:
        """Returns how many digests a rank keeps: a few for each block of its pools and of the stores."""
        stored = sum(each.size for each in self.stores) // min(pool.layout.block_bytes for pool in pools)
        wanted = _VERSIONS_OF_A_BLOCK * (stored + sum(pool.layout.num_blocks for pool in pools))
        return min(max(wanted, _LEAST_DIGESTS), _MOST_DIGESTS)

    def knows_every_writer(self, store: Store) -> bool:
        return not (store.is_shared or self.is_replica)

    def summary(self) -> list[str]:
        return [f"loads from {store.name}: {self._coverage(store)}" for store in self.stores]

    def _coverage(self, store: Store) -> str:
        if store.lossy:
            return f"only scanned for NaN, because it changes bytes on purpose ({store.lossy})"
        return f"compared with the digests in {self.folder or 'memory'}"


class BadEntries:
    """Runs in an engine's scheduler. No store can be told to drop an entry, so we take it for a miss."""

    def __init__(self) -> None:
        self._until: OrderedDict[int, float] = OrderedDict()  # by content key

    def __bool__(self) -> bool:
        now = monotonic()
        while self._until and next(iter(self._until.values())) < now:
            self._until.popitem(last=False)
        return bool(self._until)

    def add(self, keys: Iterable[int]) -> None:
        until = monotonic() + RETRY_SECONDS
        for key in keys:
            self._until.pop(key, None)
            self._until[key] = until
        while len(self._until) > MAX_BAD_ENTRIES:
            self._until.popitem(last=False)

    def has_any(self, keys: Iterable[int]) -> bool:
        return any(map(self._until.__contains__, keys))


def stored_model_tag(weights: str, keys: Mapping[str, str]) -> int:
    """Takes the setting `weights`, and a request's keys."""
    return _model_tag((*([("model", weights)] if weights else ()), *keys.items()))


@lru_cache(maxsize=256)
def _model_tag(keys: tuple[tuple[str, str], ...]) -> int:
    """Leaves out what is particular to a request, which its blocks' content keys cover."""
    return model_tag({name: value for name, value in keys if name.startswith(_MODEL_KEYS)})
