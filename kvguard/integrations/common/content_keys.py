"""Names each block of a request by all the tokens up to its end, as docs/formats.md says."""

from collections.abc import Sequence

import numpy as np

from kvguard.agents.health.blocks import Array
from kvguard.integrations.common.weights import short_hash

__all__ = ["Array", "content_keys"]


def content_keys(token_ids: Sequence[int] | Array, namespace: str, block_size: int, start: int = 0) -> Array:
    """A key is a sum over tokens. So if these begin at `start`, add the key of the block that ends there."""
    seed = np.uint64(int(short_hash(namespace), 16))
    positions = _mix(np.arange(start, start + len(token_ids), dtype=np.uint64) + seed)
    terms = _mix(np.asarray(token_ids, np.int64).view(np.uint64) ^ positions)
    return np.cumsum(terms)[block_size - 1 :: block_size]


def _mix(words: Array) -> Array:
    """This is the finaliser of SplitMix64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> np.uint64(31))
