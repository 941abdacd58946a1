"""Follows blocks as they fill and are reused, and keeps bad ones out of the prefix cache and stores."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from kvguard.drill_salts import UsedSalts
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.prefix_cache import PrefixCacheGuard, why_no_digests
from kvguard.integrations.common.receipts import CORRUPT
from kvguard.integrations.common.request import (
    Action,
    Decision,
    Filled,
    Request,
    Tables,
    report_lost_media,
    report_victim,
)
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import BadEntries
from kvguard.integrations.vllm.content import adapter_key
from kvguard.integrations.vllm.due_requests import DueRequests
from kvguard.integrations.vllm.introspect import (
    BlockManager,
    ScheduledStep,
    drops_output,
    make_hashes_unique,
    skips_lookup,
)
from kvguard.integrations.vllm.metadata import GuardMetadata
from kvguard.integrations.vllm.specs import ServerSpec
from kvguard.integrations.vllm.tracked import TrackedRequest

Tracked = Mapping[str, TrackedRequest]
_STEPS_IN_FLIGHT = 32  # more than any pipeline has
_NEVER = 1 << 62  # tokens


class CachedBlocks:
    def __init__(
        self,
        manager: BlockManager,
        groups: Sequence[CacheGroup],
        has_stores: bool,
        server: ServerSpec,
        settings: GuardSettings,
        boundary: ErrorBoundary,
    ) -> None:
        groups = [
            each._replace(caches_partial=each.holds == "tokens" and each.block_size > manager.hash_size)
            for each in groups
        ]
        self.prefix_cache = PrefixCacheGuard(manager, groups, settings, boundary.reporter)
        self._hash_size, self._server, self._reporter = manager.hash_size, server, boundary.reporter
        self._controls = settings.controls
        self._on_corrupt = settings.controls.actions.on_corrupt
        self._has_keys = has_stores and not why_no_digests(groups)
        self._has_stores, self._bad_entries = has_stores, BadEntries()
        self._due = DueRequests()
        self._used_salts = UsedSalts()
        self._block_sizes = [group.block_size for group in groups]
        self._checkpoint_keys: dict[int, list[int]] = {}  # by block, of its latest checkpoint
        self._filling = [  # a ring is never full
            (number, each.block_size, each.holds == "state")
            for number, each in enumerate(groups)
            if each.holds != "ring"
        ]
        # A request may lose its blocks before the verdict on its first step comes.
        self._first_steps: deque[tuple[int, str, Tables]] = deque()

    def set_controls(self, controls: Controls) -> None:
        self._controls = controls
        self._on_corrupt = controls.actions.on_corrupt
        self.prefix_cache.set_controls(controls)

    def is_to_be_damaged(self, state: TrackedRequest) -> bool:
        return state.is_drill and self._used_salts.use(state.request.cache_salt)

    def with_keys(self, load: Request, state: TrackedRequest) -> Request:
        """Adds each group's keys, from token 0 to the block that has the load's last token."""
        if not self._has_keys:
            return load._replace(content_keys=[[] for _ in state.groups])
        return load._replace(
            content_keys=_all_keys(state, state.content_keys, load.num_tokens),
            earlier_keys=_all_keys(state, state.engine_keys, load.num_tokens),
        )

    def may_load(self, state: TrackedRequest, num_tokens: int) -> bool:
        """A store's match that has a bad entry is taken for a miss."""
        if state.skips_stores or not (self._controls.enabled and self._bad_entries):
            return not state.skips_stores
        return not self._bad_entries.has_any(
            state.content_keys(self._hash_size, state.hit, state.hit + num_tokens + 1)
        )

    def plan(self, step: ScheduledStep, admitted: Sequence[TrackedRequest], metadata: GuardMetadata) -> None:
        number = self.prefix_cache.step
        while self._first_steps and self._first_steps[0][0] < number - _STEPS_IN_FLIGHT:
            self._first_steps.popleft()
        if not step.scheduled:  # a sleeping engine can take an empty step, and its cache has no memory then
            return
        if admitted:
            self._first_steps += [
                (number, each.request_id, each.tables) for each in admitted if each.started_at
            ]
        if self.prefix_cache.wants_digests:
            for state in admitted:
                self._begin(state, metadata)
            if due := self._due.take(step.most_tokens):
                self._fill_due(due, step.scheduled, metadata)
            for state in admitted:
                self._check_hit(state, metadata)
            if metadata.loaded:
                _doubt_computed_loads(metadata)
        metadata.sweep = self.prefix_cache.next_round(metadata.allocated_for_load)

    def plan_checkpoints(self, step: ScheduledStep, tracked: Tracked, metadata: GuardMetadata) -> None:
        """Has the workers digest the states that this step saves in the middle of its prompts."""
        for request_id, group, offset, block in step.checkpoints if self.prefix_cache.wants_digests else ():
            state = tracked[request_id]
            if state.spoiled_from is not None:
                self.prefix_cache.found_bad({block})
                continue
            size, stop = state.groups[group].block_size, state.request.num_computed_tokens + offset
            keys = state.content_keys(size, stop - size, stop) if self._has_keys and not stop % size else []
            on_nan = metadata.on_nan.get(request_id, None if state.is_audit else self._on_corrupt)
            metadata.filled.append(
                Filled(request_id, group, [block], keys, adapter_key(state.request), on_nan=on_nan)
            )
            self.prefix_cache.filled([block])
            if self._has_keys:
                self._checkpoint_keys[block] = keys
            if self._controls.enforces:
                metadata.checkpoints.setdefault(group, []).append(block)

    def finished(self, state: TrackedRequest) -> None:
        self._due.drop(state)
        self.spoil(state)

    def fill_again(self, state: TrackedRequest, start: int, stop: int, metadata: GuardMetadata) -> None:
        """The full blocks within these tokens are about to be written, and get new digests after that."""
        metadata.rewritten += chain(*state.full_blocks(start, stop).values())
        state.digested, state.next_full = start, 0
        self._due.add(state, 0)

    def decided(self, decision: Decision, step: int, tracked: Tracked) -> list[Decision]:
        """Returns the decision for its own request, and one for each other that has used a bad block."""
        bad, stops = set(decision.bad_blocks), decision.action != "continue"
        shared, decisions = self.prefix_cache.still_cached(bad, step), []
        if state := tracked.get(decision.request_id):
            self._take_blocks(state, decision, bad)
            decisions += [decision] if stops else []
        elif not decision.request_id:  # a step has saved no checkpoint in these, and a store may have them
            self._bad_entries.add(key for block in bad for key in self._checkpoint_keys.pop(block, ()))
        for other in tracked.values() if bad and decision.cause == "corrupt" else ():
            # A late verdict may find that an earlier one has evicted the blocks.
            used = bad - {NULL_BLOCK} if other.unchecked else shared
            has_used = other.unchecked and not used.isdisjoint(other.unchecked.earlier_blocks)
            if other is not state and used and (has_used or other.holds(used)):
                decisions += self._stop_holder(other, decision, used)
        (self.prefix_cache.evict if stops else self.prefix_cache.found_bad)(shared)
        decided = {each.request_id for each in decisions}
        # One request reads a block for all that begin with it, even if that has since been evicted.
        is_hit = any(each[:2] == (step, decision.request_id) for each in self._first_steps)
        for first_step, request_id, tables in self._first_steps if stops else ():
            used = bad - {NULL_BLOCK} if is_hit and first_step == step else shared
            if first_step >= step and (spoiled := _from_first_of(used, tables, self._block_sizes)):
                self.prefix_cache.evict(spoiled)
                decisions += [] if request_id in decided else [decision._replace(request_id=request_id)]
        return decisions

    def found_nan(self, state: TrackedRequest, decision: Decision) -> list[Decision]:
        """The request loses all its blocks, since a shared prefix may be the cause."""
        is_stale = drops_output(state.request) or (state.is_last_try and decision.action == "recompute")
        if is_stale or not self._controls.enforces:
            return []
        self.spoil(state, 0)
        if decision.action == "continue" or state.is_audit:
            return []
        state.is_last_try = state.skips_stores = True
        return [decision]

    def has_wrong_blocks(self, state: TrackedRequest, decision: Decision) -> None:
        """The blocks are intact for their rightful users, so only this request is stopped."""
        self._take_blocks(state, decision, set(decision.bad_blocks))

    def lacks_media(self, state: TrackedRequest, first_token: int) -> None:
        """vLLM would cache the blocks of an image that it was not given under the ids of its placeholders."""
        state.lacks_media = True
        if self._controls.enforces:
            make_hashes_unique(state.request, first_token // self._hash_size)
            if state.unchecked:  # and so it has been cached already
                self.prefix_cache.evict(state.blocks_from(first_token))

    def lost_media(self, state: TrackedRequest) -> list[Decision]:
        """vLLM has preempted a request whose prompt only its sender could compute."""
        action: Action = "fail" if self._controls.enforces else "continue"
        decision = report_lost_media(self._reporter, state.request_id, action)
        return [decision] if action == "fail" else []

    def convicted(self, state: TrackedRequest) -> None:
        """What the request had loaded before it was doubted has turned out to be far off."""
        self._bad_entries.add(state.doubted_keys)

    def spoil(self, state: TrackedRequest, token: int | None = None) -> None:
        """Keeps a request's blocks from this token on out of the prefix cache, or marks them as bad.

        Call it again with no token once more of them may be cached.
        """
        if tokens := [each for each in (token, state.spoiled_from) if each is not None]:
            state.spoiled_from = min(tokens)
            self.prefix_cache.found_bad(state.blocks_from(state.spoiled_from))

    def _take_blocks(self, state: TrackedRequest, decision: Decision, bad: set[int]) -> None:
        first, stops = state.first_token_in(bad), decision.action != "continue"
        if stops and (decision.cause == "audit" or (state.load and not state.load.is_from_peer)):
            state.skips_stores, first = True, min(first, state.hit)
        if bad and self._has_stores and decision.cause == "doubt":
            state.doubted_keys = [*state.doubted_keys, *self._stored_keys(state, bad)]
        elif bad and self._has_stores and stops and decision.is_proved:
            self._bad_entries.add(self._stored_keys(state, bad))
        if stops:  # under `observe` too, if the request is rejected as unverified
            self.prefix_cache.evict(state.blocks_from(first))
        if self._controls.enforces or not stops:
            self.spoil(state, first)

    def _stop_holder(self, state: TrackedRequest, decision: Decision, bad: set[int]) -> list[Decision]:
        """Nobody knows when the blocks went bad, so any token that the request has sent may be garbage."""
        self._take_blocks(state, decision, bad)
        action = decision.action
        has_sent = state.is_admitted and state.request.num_output_tokens > state.outputs_at_start
        if action == "recompute" and (state.unchecked or not has_sent):
            return [decision._replace(request_id=state.request_id)]
        if state.is_audit:
            return []
        action = "fail" if action == "recompute" else action
        self.prefix_cache.outcomes.append((state.request_id, "prefix_cache", CORRUPT))
        victim = report_victim(self._reporter, state.request_id, sorted(bad), action)
        return [victim] if action == "fail" else []

    def _begin(self, state: TrackedRequest, metadata: GuardMetadata) -> None:
        start, load = state.started_at, state.load
        state.digested, state.next_full = state.hit, 0
        self._due.add(state, 0)
        if load and load.store:  # its blocks get their digests as they are checked
            state.digested = start
            self.prefix_cache.filled([*chain(*state.full_blocks(state.hit, start).values())], load.ended_in)
        for group, size in enumerate(state.block_sizes):
            if start % size:
                metadata.rewritten += state.manager.blocks(
                    state.request_id, group, start // size, start // size + 1
                )
        self.spoil(state)

    def _fill_due(
        self, due: Sequence[TrackedRequest], scheduled: Mapping[str, int], metadata: GuardMetadata
    ) -> None:
        digested: list[int] = []
        try:
            for state in due:
                stop = state.request.num_computed_tokens + (count := scheduled.get(state.request_id, 0))
                if count and stop >= state.next_full:
                    digested += self._fill(state, stop, metadata)
                if state.is_admitted:
                    self._due.add(state, state.next_full - stop)
        except Exception:
            for state in due:
                self._due.add(state, 0)
            raise
        self.prefix_cache.filled(digested)

    def _fill(self, state: TrackedRequest, step_end: int, metadata: GuardMetadata) -> list[int]:
        """Returns the blocks that get digests. A draft's KV is not final, and a store knows only hashes."""
        request, start, stop = state.request, state.digested, step_end
        if self._server.has_drafts:
            stop = min(stop, request.num_tokens - self._server.redrafted)
        if self._has_keys:
            stop = min(stop, len(request.block_hashes) * self._hash_size)
        digested = state.digested = stop if stop > start else start
        state.next_full = _NEVER
        to_digest: list[int] = []
        # A drafter writes to some of the tokens before the first that the model computes.
        is_whole = state.load and state.load.stop <= state.started_at + 1
        received_tokens = state.started_at if is_whole and not self._server.has_drafts else 0
        for number, size, is_state in self._filling:
            if (full := (digested // size + 1) * size) < state.next_full:
                state.next_full = full
            if not (blocks := state.manager.blocks(state.request_id, number, start // size, stop // size)):
                continue
            if state.spoiled_from is not None:
                self.prefix_cache.found_bad(set(blocks))
                continue
            keys, read = state.content_keys(size, start, stop) if self._has_keys else [], 0
            if is_state:
                # Only a prefill that ends with a block leaves its state final. The others get their digests
                # from the sweep or at their first hit.
                is_final = stop == step_end <= request.num_prompt_tokens and not stop % size
                read = len(blocks) - is_final
            named = adapter_key(request) if keys else {}
            if (own := blocks[read:]) and (self._controls.enabled or keys):
                to_digest += own
                on_nan = metadata.on_nan.get(state.request_id, None if state.is_audit else self._on_corrupt)
                first = start // size + read
                received = max(received_tokens // size - first, 0)
                metadata.filled.append(
                    Filled(state.request_id, number, own, keys[read:], named, True, on_nan, first, received)
                )
            if keys and (unread := keys if skips_lookup(request) else keys[:read]):
                metadata.filled.append(
                    Filled(state.request_id, number, blocks[: len(unread)], unread, named, False)
                )
        return to_digest

    def _check_hit(self, state: TrackedRequest, metadata: GuardMetadata) -> None:
        """What came from a store is rechecked as a prefix hit, if the request has waited since."""
        load, stop = state.load, state.hit
        if load and load.store and load.is_async and load.has_waited(self.prefix_cache.step):
            stop = state.started_at
        if stop and state.spoiled_from is None and not state.is_audit:
            blocks = state.full_blocks(0, stop)
            if hit := self.prefix_cache.hit(state.request_id, blocks, state.draw, metadata.rewritten):
                if state.is_drill and state.manager.have_one_user(chain(*blocks.values())):
                    hit = hit._replace(is_drill=self.is_to_be_damaged(state))
                metadata.prefix_hits.append(hit)

    def _stored_keys(self, state: TrackedRequest, bad: set[int]) -> Iterable[int]:
        """A store has the bad blocks, or may have taken them and what was computed from them."""
        size, stop = self._hash_size, state.request.num_tokens
        if state.is_admitted:
            yield from state.content_keys(size, state.started_at + size - 1, stop)
        if state.is_admitted or (state.load and state.load.store):
            for table, keys in zip(state.tables, _all_keys(state, state.content_keys, stop), strict=True):
                yield from (key for block, key in zip(table, keys, strict=False) if block in bad)


def _all_keys(
    state: TrackedRequest, keys: Callable[[int, int, int], list[int]], stop: int
) -> list[list[int]]:
    return [
        [] if group.holds == "ring" else keys(group.block_size, 0, stop + group.block_size - 1)
        for group in state.groups
    ]


def _from_first_of(blocks: set[int], tables: Tables, sizes: Sequence[int]) -> set[int]:
    """Returns the blocks of every group from the first token of any of these on."""
    by_group = list(zip(tables, sizes, strict=True))
    firsts = [
        place * size for table, size in by_group for place, block in enumerate(table) if block in blocks
    ]
    return {block for table, size in by_group for block in table[min(firsts) // size :]} if firsts else set()


def _doubt_computed_loads(metadata: GuardMetadata) -> None:
    """A load can reach back into a prefix hit that another request computes in the very same step."""
    computed = {block for each in metadata.filled for block in each.blocks}
    for place, each in enumerate(metadata.expected):
        if each.store and each.store.chunk > 1 and each.request_id in metadata.loaded:
            own = {
                block
                for fill in metadata.filled
                if fill.request_id == each.request_id
                for block in fill.blocks
            }
            if not all(map((computed - own).isdisjoint, each.tables)):
                metadata.expected[place] = each._replace(has_other_writer=True)
