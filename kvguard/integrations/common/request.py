"""Describes a request as an engine hands it to its `WorkerGuard`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvguard.integrations.common.envelope import Envelope

Tables = Sequence[Sequence[int]]  # a block table for each cache group, from token 0
ByGroup = dict[int, list[int]]  # blocks by cache group


class Request(NamedTuple):
    request_id: str
    tables: Tables
    num_tokens: int  # that are in the cache once it is prefilled, or once its transfer is over
    token_ids: Sequence[int] | None = None
    # What else decides its KV, such as its adapter. Only the names that both sides have are compared.
    keys: Mapping[str, str] = {}
    # Only a decode worker has these.
    starts: Sequence[int] = ()  # for each cache group, the first token that is transferred
    envelope: Envelope = Envelope()
    sender_tokens: int = 0  # how many the sender holds, if that is more than it sealed
