"""Follows which request has each of vLLM's blocks, and checks a step's block tables before it runs.

A block's content is worked out as late as it can be: when its request gives it back, or when another request
hits it. So a decode step only notes who has its new blocks.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from kvguard.check_types import FindingKind, Reason
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.content_keys import Array
from kvguard.integrations.common.ownership import UNKNOWN, UNWRITTEN, BlockContents, Violation
from kvguard.integrations.common.request import Tables
from kvguard.integrations.vllm.introspect import BlockManager, Checkpoint
from kvguard.integrations.vllm.specs import ServerSpec
from kvguard.integrations.vllm.tracked import TrackedRequest


class Broken(NamedTuple):
    state: TrackedRequest
    violation: Violation
    others: Sequence[TrackedRequest] = ()  # whose KV it is about to overwrite


class _Owner:
    """Stands for a request from when it gets blocks until it gives them back."""

    def __init__(self, state: TrackedRequest, number: int, hits: list[list[int]]) -> None:
        self.state = state
        self.number = number
        self.tables = hits  # they grow, and keep what a window has given back
        self.keyed = list(map(len, hits))  # the places up to which its blocks' content is known
        self.uncounted = list(map(len, hits))  # the first places, until it counts as a user of those too
        self.loaded = 0  # tokens
        self.is_checked = False


class BlockOwners:
    """Has 8 bytes for each block, beside its `BlockContents`. `scheduled` are a step's tokens by request."""

    def __init__(
        self, manager: BlockManager, groups: Sequence[CacheGroup], server: ServerSpec, contents: BlockContents
    ) -> None:
        self._manager = manager
        self._groups = groups
        self.contents = contents
        # Only full attention keeps its blocks until the request ends, so only its users can be counted.
        self._is_counted = [
            own.holds == "tokens" and not (own.window or own.chunk or own.not_covered) for own in groups
        ]
        # A drafter's window is hit only as far as the drafter reads it.
        left_out = [
            (server.has_drafts and own.window)
            or (server.shifts_states and own.holds == "state")
            or own.not_covered
            for own in groups
        ]
        self._leaves_out_a_group = any(left_out)
        self._is_read = [
            manager.has_prefix_cache and own.holds != "ring" and not is_left_out
            for own, is_left_out in zip(groups, left_out, strict=True)
        ]
        self._users = np.full(manager.num_blocks, 0, np.int32)
        self._places = np.full(manager.num_blocks, 0, np.uint32)  # in its writer's tables: see `_take`
        # One element of these is several times as quick to reach as one of an array.
        self._cells = [own.data for own in (self._users, self._places, contents.writers, contents.states)]
        self._by_id: dict[str, _Owner] = {}
        self._by_number: dict[int, _Owner] = {}
        self._new: list[_Owner] = []
        self._broken: list[Broken] = []

    def begin(self, state: TrackedRequest, tables: Tables, hits: Sequence[int], loaded: int) -> None:
        """A request has these blocks, and shares so many of each group. After a load, call it again."""
        if not (owner := self._by_id.get(state.request_id)):
            shared = [list(table[:hit]) for table, hit in zip(tables, hits, strict=True)]
            owner = _Owner(state, self.contents.new_writer(state.request_id), shared)
            self._by_id[state.request_id] = self._by_number[owner.number] = owner
            self._new.append(owner)
        owner.loaded = loaded
        for group, table in enumerate(tables):
            self._take(owner, group, table[len(owner.tables[group]) :])

    def grown(self, new_blocks: Iterable[tuple[str, Tables]]) -> None:
        for request_id, tables in new_blocks:
            if owner := self._by_id.get(request_id):
                for group, blocks in enumerate(tables):
                    self._take(owner, group, blocks)
            else:
                self.copied_to(block for blocks in tables for block in blocks)

    def copied_to(self, blocks: Iterable[int]) -> None:
        """vLLM fills these blocks itself, and may cache them at once."""
        ids = list(blocks)
        self.contents.states[ids] = UNKNOWN
        self.contents.writers[ids] = 0

    def checkpointed(self, checkpoint: Checkpoint) -> None:
        """Call it after `copied_to`. A block has a key only for its end."""
        request_id, group, offset, block = checkpoint
        if (owner := self._by_id.get(request_id)) and self._is_read[group]:
            stop = owner.state.request.num_computed_tokens + offset
            num_blocks, rest = divmod(stop, self._groups[group].block_size)
            if not rest:
                self.contents.written(np.array([block]), self._keys(owner, group, num_blocks)[-1:])

    def end(self, state: TrackedRequest) -> None:
        """The request is about to give its blocks back, and still counts its tokens as computed."""
        if owner := self._by_id.pop(state.request_id, None):
            del self._by_number[owner.number]
            for group, table in enumerate(owner.tables):
                self._count(group, table[owner.uncounted[group] :], -1)
            self._key_blocks(owner, {})

    def check(
        self, admitted: Sequence[TrackedRequest], scheduled: Mapping[str, int], is_on: bool
    ) -> list[Broken]:
        """Returns the rules that this step breaks. Call it once all of its blocks are noted."""
        if self.contents.has_missed_events():  # so the requests that have blocks are no longer followed
            self._by_id.clear()
            self._by_number.clear()
            self._users[:] = 0
            self._broken = []
        # Only now, since a request may hit what another is to write in the same step.
        while self._new:
            if (owner := self._new.pop()).number in self._by_number:
                for group, table in enumerate(owner.tables):
                    self._count(group, table[: owner.uncounted[group]], 1)
                    owner.uncounted[group] = 0
        for state in admitted:
            if state.started_at and is_on and state.request_id in self._by_id:
                self._check_hit(self._by_id[state.request_id], scheduled)
            elif state.hit:
                self.contents.count_as_unverified(Reason.NOT_KEPT if is_on else Reason.TURNED_OFF)
            if state.request_id in self._by_id:
                self._by_id[state.request_id].is_checked = True
        broken, self._broken = self._broken, []
        return broken if is_on else []

    def _take(self, owner: _Owner, group: int, blocks: Sequence[int]) -> None:
        """The owner is to write these next blocks of its table."""
        if self._groups[group].not_covered:  # whose blocks may be shared, or may be of another pool
            return
        users, places, writers, states = self._cells
        table, count, num_groups = owner.tables[group], self._is_counted[group], len(owner.tables)
        for place, block in enumerate(blocks, len(table)):
            if block == NULL_BLOCK:
                continue
            if users[block] or writers[block] in self._by_number:
                self._look_for_users(owner, group, place, block)
            users[block] += count
            places[block] = place * num_groups + group
            writers[block] = owner.number
            states[block] = UNWRITTEN
        table += blocks

    def _look_for_users(self, owner: _Owner, group: int, place: int, block: int) -> None:
        """Another request has had the block, but a window or a state may rightly have given it back."""
        writer = self._by_number.get(int(self.contents.writers[block]))
        if writer and self._users[block] <= 1:
            their_place, their_group = divmod(int(self._places[block]), len(self._groups))
            is_held = [block] == self._manager.blocks(
                writer.state.request_id, their_group, their_place, their_place + 1
            )
            is_read = self._is_read_in_flight(writer, their_group, their_place)
            users = [writer] if is_held or (is_read and not owner.state.is_admitted) else []
        else:
            users = [own for own in self._by_id.values() if self._still_has(own, block)]
        if others := [own.state for own in users if own is not owner]:
            token = place * self._groups[group].block_size
            violation = Violation(FindingKind.BLOCK_IN_USE, group, block, token, others[0].request_id)
            self._broken.append(Broken(owner.state, violation, others))

    def _is_read_in_flight(self, owner: _Owner, group: int, place: int) -> bool:
        """A later step may have a block that a window has left, but a load does not wait for any step."""
        spec, request = self._groups[group], owner.state.request
        if not (request.num_in_flight_tokens and (spec.window or spec.chunk)):
            return False
        first = spec.first_read(request.num_computed_tokens - request.num_in_flight_tokens)
        return (place + 1) * spec.block_size > first

    def _still_has(self, owner: _Owner, block: int) -> bool:
        counted = (table[first:] for table, first in zip(owner.tables, owner.uncounted, strict=True))
        return any(block in table for table in counted) and owner.state.holds({block})

    def _check_hit(self, owner: _Owner, scheduled: Mapping[str, int]) -> None:
        if owner.is_checked:  # it has more streamed input, and has kept its blocks
            return
        outcomes = []
        for group, table in enumerate(owner.state.tables):
            if self._is_read[group]:
                found = self._missing_block(owner, group, table) or self._read(owner, group, table, scheduled)
                if isinstance(found, Violation):
                    self._broken.append(Broken(owner.state, found))
                    return
                outcomes.append(found)
        if any(owner.state.hit % own.block_size for own in compress(self._groups, self._is_read)):
            self.contents.count_as_unverified(Reason.PARTIAL_PAGE)  # a block has a key only for its end
        elif owner.state.hit and self._leaves_out_a_group:
            self.contents.count_as_unverified(Reason.NOT_COVERED)
        elif False in outcomes:
            self.contents.count_as_unverified(Reason.NOT_KEPT)
        elif True in outcomes:
            self.contents.count_as_ok()

    def _missing_block(self, owner: _Owner, group: int, table: Sequence[int]) -> Violation | None:
        """A load may leave out a window's blocks that the rest of the prompt will pass."""
        spec, stop = self._groups[group], owner.state.started_at
        if (spec.chunk and not stop % spec.chunk) or (owner.loaded and (spec.window or spec.chunk)):
            return None
        place = (stop - 1) // spec.block_size
        if place < len(table) and table[place] != NULL_BLOCK:
            return None
        return Violation(FindingKind.MISSING_BLOCK, group, NULL_BLOCK, stop - 1)

    def _read(
        self, owner: _Owner, group: int, table: Sequence[int], scheduled: Mapping[str, int]
    ) -> Violation | bool | None:
        """Checks the whole blocks before a request's first token, if any was not loaded for it."""
        spec, state = self._groups[group], owner.state
        stop = state.started_at // spec.block_size
        blocks = np.array(table[:stop], np.int64)
        is_read = blocks != NULL_BLOCK
        if spec.holds == "state":
            is_read[: spec.place_of_state(state.started_at)] = False
        writers = self.contents.writers[blocks]
        if owner.loaded:
            is_read &= writers != owner.number
        if not len(places := np.flatnonzero(is_read)):
            return None
        unkeyed = writers[is_read & (self.contents.states[blocks] == UNWRITTEN)]
        for number in set(unkeyed.tolist()) & self._by_number.keys():
            self._key_blocks(self._by_number[number], scheduled)
        keys = self._keys(owner, group, stop)[places]
        return self.contents.read(group, blocks[places], keys, places * spec.block_size)

    def _key_blocks(self, owner: _Owner, scheduled: Mapping[str, int]) -> None:
        """Notes the content of the owner's blocks that are full once this step has run."""
        state, request = owner.state, owner.state.request
        computed = request.num_computed_tokens + scheduled.get(state.request_id, 0)
        num_tokens = min(max(computed, owner.loaded), request.num_tokens)
        for group, table in enumerate(owner.tables):
            first, stop = owner.keyed[group], min(num_tokens // self._groups[group].block_size, len(table))
            if self._is_read[group] and first < stop:
                blocks = np.array(table[first:stop], np.int64)
                # A block that its window has given back may have come to it again, at another place.
                is_own = self._places[blocks] == np.arange(first, stop) * len(owner.tables) + group
                is_own &= self.contents.writers[blocks] == owner.number
                self.contents.written(blocks[is_own], self._keys(owner, group, stop)[first:][is_own])
                owner.keyed[group] = stop

    def _keys(self, owner: _Owner, group: int, num_blocks: int) -> Array:
        return owner.state.own_keys(self._groups[group].block_size, num_blocks) ^ np.uint64(group)

    def _count(self, group: int, blocks: Sequence[int], change: int) -> None:
        if blocks and self._is_counted[group]:
            self._users[np.array(blocks)] += change


def why_no_ownership(groups: Sequence[CacheGroup]) -> str | None:
    """Where a full block is written again, we cannot tell which of a table's blocks are a request's own."""
    reasons = [group.rewrites for group in groups]
    if all(group.not_covered for group in groups):
        reasons += (group.not_covered for group in groups)
    return next((f"the cache has {reason}" for reason in reasons if reason), None)
