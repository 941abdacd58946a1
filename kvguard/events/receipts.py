"""Defines what a server tells the collector about each request that has ended."""

from typing import Literal

import msgspec

Source = Literal["computed", "prefix_cache", "store", "transfer"]  # of a prompt token's KV
SOURCES: tuple[Source, ...] = "computed", "prefix_cache", "store", "transfer"
STATUSES = "ok", "unverified", "corrupt"


class Receipt(msgspec.Struct, array_like=True):
    """A heartbeat has each as one line of JSON."""

    request_id: str
    state: str  # intact, unchecked or hurt
    detail: str  # why it is unchecked, or the action that was taken when it was hurt
    tokens: dict[str, int]  # of its prompt, by source
    trace_id: str = ""
    is_drill: bool = False  # a block of it was damaged on purpose
