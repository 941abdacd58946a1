"""Holds what kvguard knows of one request. It hangs on SGLang's own object, and so ends with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from kvguard.integrations.common.envelope import EntryJson
from kvguard.integrations.common.radix_cache import Array
from kvguard.integrations.common.request import Decision

# Routers send a room to the data-parallel rank that it leaves as a remainder. All usual sizes divide this.
ROOM_STRIDE = 720_720 * 64


@dataclass(eq=False)
class TrackedRequest:
    admitted_after: int = -1  # so many retractions
    hit: int = 0  # tokens that the radix cache gave it then
    decision: Decision | None = None  # that all ranks have agreed on, and that is still to be carried out
    recomputations: int = 0
    skipped_cache: bool | None = None  # `skip_radix_cache_insert` as it was before we set it
    # On a prefill server.
    seal: Callable[[], dict[str, EntryJson]] | None = None
    sealed_tables: Sequence[Array] = ()
    is_rechecking: bool = False
    # On a decode server.
    frames: list[bytes] = field(default_factory=list)  # that came from the prefill ranks
    prefill_dp_rank: int | None = None
    received: int = 0  # tokens that it had once its transfer was over
    has_arrived: bool = False  # and is not yet verified
    needs_first_token: bool = False


def tracked(req: Any) -> TrackedRequest:
    if (own := vars(req).get("kvguard")) is None:
        own = req.kvguard = TrackedRequest()
    return own  # type: ignore[no-any-return]


def draw(req: Any) -> float:
    """Gives a request the same number for `Controls.skips` on every rank, and on both sides of a transfer."""
    name = req.rid if req.bootstrap_room is None else str(req.bootstrap_room % ROOM_STRIDE)
    return crc32(name.encode(errors="surrogatepass")) / 2**32
