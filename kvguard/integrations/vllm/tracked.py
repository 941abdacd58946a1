"""Holds what the scheduler's guard knows of one request, and reads its block tables."""

import random
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.request import ByGroup, Decision, Tables
from kvguard.integrations.common.stores import Store
from kvguard.integrations.vllm.introspect import BlockManager
from kvguard.integrations.vllm.seals import RequestSeals

_random = random.Random()  # vLLM seeds the module's own, alike in every server


@dataclass(slots=True)
class Load:
    """A transfer or a load brings a request's tokens from its prefix hit up to `stop`."""

    stop: int
    is_async: bool
    is_from_peer: bool
    store: Store | None
    ended_in: int | None = None  # the step
    was_zeroed: bool = False  # vLLM has since queued a zeroing of its blocks

    def has_waited(self, step: int) -> bool:
        """A request that is ready runs in the very next step, unless the engine is full."""
        return self.was_zeroed or self.ended_in is None or step > self.ended_in + 1


@dataclass(slots=True, eq=False)
class TrackedRequest:
    request_id: str
    request: Any  # vLLM's own object
    manager: BlockManager
    groups: Sequence[CacheGroup]
    draw: float = field(default_factory=_random.random)
    skips_stores: bool = False
    is_audit: bool = False  # it is our own, and has no client
    scanned_at: float = 0  # when its recurrent state last was
    # Since it last began from nothing.
    hit: int = 0  # tokens of its local prefix hit
    is_async: bool = False  # what the connector said of its match
    load: Load | None = None
    is_admitted: bool = False
    started_at: int = 0  # the first token that it computed
    digested: int = 0  # tokens whose full blocks the workers have been told of
    next_full: int = 0  # the tokens that it has when its next block is full
    due_at: int = 0  # of `DueRequests`
    spoiled_from: int | None = None  # the first token of a corrupt block
    restart: Decision | None = None  # for as soon as it runs
    seals: RequestSeals | None = None

    @property
    def block_sizes(self) -> list[int]:
        return [group.block_size for group in self.groups]

    @property
    def tables(self) -> Tables:
        return self.manager.tables(self.request_id)  # type: ignore[no-any-return]

    def holds(self, blocks: set[int]) -> bool:
        return not all(map(blocks.isdisjoint, self.tables))

    def first_token_in(self, blocks: Container[int]) -> int:
        """Returns where the first of these blocks begins or, if it has none of them, where its hit ends."""
        by_group = zip(self.tables, self.block_sizes, strict=True)
        starts = (
            place * size for own, size in by_group for place, block in enumerate(own) if block in blocks
        )
        return min(starts, default=self.hit)

    def blocks_from(self, token: int) -> set[int]:
        by_group = zip(self.tables, self.block_sizes, strict=True)
        return {block for own, size in by_group for block in own[token // size :]}

    def full_blocks(self, start: int, stop: int) -> ByGroup:
        """Returns the blocks that end after token `start`, and no later than `stop`. A ring is never full."""
        return {
            number: own
            for number, group in enumerate(self.groups)
            if group.holds != "ring"
            and (
                own := self.manager.blocks(
                    self.request_id, number, start // group.block_size, stop // group.block_size
                )
            )
        }

    def states(self, num_tokens: int) -> dict[int, int]:
        """Returns for each group of recurrent state the block that has it after so many tokens."""
        return {
            number: block
            for number, group in enumerate(self.groups)
            if group.holds == "state"
            for place in [group.place_of_state(num_tokens)]
            for block in self.manager.blocks(self.request_id, number, place, place + 1)
            if block != NULL_BLOCK
        }

    def content_keys(self, block_size: int, start: int, stop: int) -> list[int]:
        """Returns 64 bits of vLLM's hash of each block that ends within these tokens, if it has one."""
        step = block_size // self.manager.hash_size
        first, last = (start // block_size + 1) * step - 1, stop // block_size * step
        return [int.from_bytes(each[:8], "little") for each in self.request.block_hashes[first:last:step]]
