"""Turns the scheduler's decisions into each step's metadata, and the workers' results into actions."""

import random
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from kvguard.check_types import CheckType, Reason
from kvguard.integrations.common.controls import ControlFile
from kvguard.integrations.common.envelope import EntryJson, Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.prefix_cache import PrefixCacheGuard, why_no_digests
from kvguard.integrations.common.request import Decision, Filled, Request, Tables
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.side_channel import open_seal_server
from kvguard.integrations.common.stores import BadEntries, Store
from kvguard.integrations.vllm.content import RequestKeys, adapter_key
from kvguard.integrations.vllm.introspect import BlockManager, ScheduledStep, drops_output, other_ids
from kvguard.integrations.vllm.metadata import GuardMetadata, GuardWorkerMetadata
from kvguard.integrations.vllm.protocols import Peer, Protocols, has_several_prompts, side_channel_endpoint
from kvguard.integrations.vllm.specs import ServerSpec

_KEY = "kvguard"  # of the envelope, in `kv_transfer_params`
_NOTHING = GuardMetadata()
_random = random.Random()  # vLLM seeds the module's own, alike in every server


@dataclass(slots=True)
class _Load:
    """A transfer or a load brings a request's tokens from its prefix hit up to `stop`."""

    stop: int
    store: Store | None
    is_async: bool
    ended_in: int | None = None  # the step
    was_zeroed: bool = False  # vLLM has queued a zeroing of its blocks


@dataclass(slots=True)
class _Tracked:
    request: Any  # vLLM's own object
    draw: float = field(default_factory=_random.random)
    skips_stores: bool = False
    # Since it last began from nothing.
    hit: int = 0  # tokens of its local prefix hit
    is_async: bool = False  # what the connector said of its match
    load: _Load | None = None
    is_admitted: bool = False
    started_at: int = 0  # the first token that it computed
    digested: int = 0  # tokens whose full blocks the workers have been told of
    next_full: int = 0  # the tokens that it has when its next block is full
    is_spoiled: bool = False  # it was computed from a corrupt block
    restart: Decision | None = None  # for as soon as it runs
    serial: int | None = None
    seals: list[EntryJson] = field(default_factory=list)


class SchedulerGuard:
    """A `request` here is vLLM's own object."""

    def __init__(
        self,
        blocks: BlockManager,
        groups: Sequence[CacheGroup],
        protocols: Protocols,
        server: ServerSpec,
        keys: RequestKeys,
        settings: GuardSettings,
        boundary: ErrorBoundary,
    ) -> None:
        self._blocks, self._settings, self._boundary = blocks, settings, boundary
        self._lease, self._has_drafts = server.lease, server.has_drafts
        self._block_sizes, self._protocols = tuple(group.block_size for group in groups), protocols
        self._prefix_cache = PrefixCacheGuard(blocks, groups, settings, boundary.reporter)
        self._keys, self._metadata, self._serials = keys, GuardMetadata(), count()
        self._controls, self._bad_entries = settings.controls, BadEntries()
        self._control_file = ControlFile(
            settings.control_file, self._controls, settings.refuse_controls, boundary.reporter
        )
        can_digest = not why_no_digests(groups, settings)
        self._keys_blocks = can_digest and bool(protocols.stores)
        self._digests = self._keys_blocks or (self._prefix_cache.wants_digests and blocks.caches_prefixes)
        self._tracked: dict[str, _Tracked] = {}
        self._prefilling: dict[str, _Tracked] = {}
        self._sealing: dict[int, _Tracked] = {}  # by serial
        self._restarts: list[Decision] = []
        address = protocols.peer.own_address() if protocols.peer else None
        self._seal_server = None
        if address and server.role != "decode" and not settings.sidecar:
            endpoint = side_channel_endpoint(address[0], address[1] + settings.seal_port_offset)
            self._seal_server = open_seal_server(endpoint, settings.key_file)

    def close(self) -> None:
        if self._seal_server:
            self._seal_server.close()

    # Before a step.

    def matched(self, request: Any, hit: int, num_tokens: int | None, is_async: bool) -> bool:
        """Says whether the connector's match may be loaded. One with a bad entry is taken for a miss."""
        state = self._track(request)
        self._begin_again(state)
        state.hit, state.is_async = hit, is_async
        if not num_tokens or not (state.skips_stores or self._bad_entries):
            return True
        if isinstance(self._protocols.loading(request.request_id), Peer):
            return True
        keys = self._blocks.content_keys(request, self._blocks.hash_size, hit, hit + num_tokens + 1)
        return not (state.skips_stores or self._bad_entries.has_any(keys))

    def allocated(self, request: Any, num_external_tokens: int) -> None:
        """After an asynchronous load vLLM calls this again, with no tokens."""
        request_id, params, state = request.request_id, request.kv_transfer_params or {}, self._track(request)
        if params.get("do_remote_decode") and self._protocols.peer:
            self._prefilling[request_id] = state
        if not num_external_tokens:
            return
        tables, source = self._blocks.tables(request_id), self._protocols.loading(request_id)
        store, stop = source if isinstance(source, Store) else None, state.hit + num_external_tokens
        state.load = _Load(stop, store, state.is_async)
        if store and not state.is_async:
            state.hit -= state.hit % store.chunk
        # The blocks of a synchronous load are in the prefix cache already.
        hits = (
            self._blocks.prefix_hits(request_id)
            if state.is_async
            else [state.hit // n for n in self._block_sizes]
        )
        self._metadata.allocated_for_load += (
            b for own, hit in zip(tables, hits, strict=True) for b in own[hit:]
        )
        starts = [min(stop, hit * size) for hit, size in zip(hits, self._block_sizes, strict=True)]
        expected = self._described(state, tables, stop)._replace(starts=starts)
        if store:
            keys = [self._content_keys(request, size, 0, stop + size - 1) for size in self._block_sizes]
            expected = expected._replace(store=store, content_keys=keys, token_ids=None)
        elif isinstance(source, Peer):
            expected = self._from_peer(expected, source, params)
        else:  # it may write over the prefix hit too, whose blocks then fill anew
            self._metadata.rewritten += (
                b for own in self._full_blocks(tables, 0, state.hit).values() for b in own
            )
            state.hit = 0
        self._metadata.expected.append(expected)
        self._note_ids(request)
        if not state.is_async:
            self._metadata.loaded.append(request_id)

    def scheduled(self, step: ScheduledStep, requests: dict[str, Any]) -> None:
        try:
            self._plan(step, requests)
        except Exception:
            self._prefix_cache.distrust_digests()
            raise

    def take_metadata(self) -> GuardMetadata | None:
        if self._metadata == _NOTHING:
            return None
        metadata, self._metadata = self._metadata, GuardMetadata()
        metadata.step = self._prefix_cache.step
        return metadata

    # After a step, and before its tokens are taken.

    def update(self, results: GuardWorkerMetadata | None, output: Any) -> list[Decision]:
        """Takes vLLM's `KVConnectorOutput` too. Returns the requests that must fail or be computed again."""
        decisions, self._restarts = self._restarts, []
        for request_id in (output and output.finished_recving) or ():
            if (state := self._tracked.get(request_id)) and state.load:
                state.load.ended_in = self._prefix_cache.step
        if output and output.invalid_block_ids:
            self._load_failed(output.invalid_block_ids)
        if not results:
            return decisions
        for serial, entry in results.seals:
            if state := self._sealing.get(serial):
                state.seals.append(entry)
        for step, decision in results.decisions:
            decisions += self._decided(decision, step)
        decided = {each.request_id for each in decisions}
        for request_id, ends in results.flagged.items():
            state = self._tracked.get(request_id)
            if state and request_id not in decided and not drops_output(state.request):
                self._spoil(state, 0)  # a shared prefix may be the cause
                decisions += [Decision.corrupt(request_id, "fail")] if ends else []
        self._prefix_cache.found_bad(results.bad_blocks)
        return decisions

    def restart_when_running(self, decision: Decision) -> None:
        """vLLM can preempt only a request that runs."""
        self._tracked[decision.request_id].restart = decision

    def finished(self, request: Any, is_held: bool, response: dict[str, Any] | None) -> None:
        """`response` is the `kv_transfer_params` of vLLM's connector."""
        request_id, peer = request.request_id, self._protocols.peer
        if self._settings.sidecar:
            self._metadata.released[request_id] = self._blocks.tables(request_id)
        self._prefilling.pop(request_id, None)
        if not (state := self._tracked.pop(request_id, None)):
            return
        if state.is_spoiled:  # its last blocks have only now been cached
            self._spoil(state, state.started_at)
        params = request.kv_transfer_params or {}
        transfer_id = (
            peer.transfer_id(request_id, params) if peer and params.get("do_remote_decode") else None
        )
        is_sent = is_held and (
            transfer_id is not None or bool(response and response.get("do_remote_prefill"))
        )
        is_sealed = state.serial is not None and self._sealing.pop(state.serial)
        if (state.load and not state.is_admitted) or (is_sealed and not is_sent):
            self._metadata.dropped.append(request_id)
        if not is_sent or not params.get("do_remote_decode") or not peer:
            return
        if not is_sealed:
            return self._boundary.reporter.unverified(CheckType.SEAL, Reason.INTERNAL_ERROR)
        self._metadata.held[request_id] = self._blocks.tables(request_id)
        envelope = {"seals": state.seals, "draw": state.draw}
        if transfer_id is None and response:
            response[_KEY] = envelope | {"lease_ends": time.time() + self._lease}
        elif transfer_id is not None and self._seal_server:
            self._seal_server.publish(transfer_id, request.prompt_token_ids, envelope)

    def _plan(self, step: ScheduledStep, requests: dict[str, Any]) -> None:
        self._prefix_cache.next_step()
        if self._control_file.current is not self._controls:
            self._controls = self._metadata.controls = self._control_file.current
            self._prefix_cache.set_controls(self._controls)
        for request_id in step.preempted:
            if (
                request_id not in step.scheduled
                and (state := self._tracked.get(request_id))
                and state.is_admitted
            ):
                self._begin_again(state)
        for state in self._tracked.values() if step.zeroed else ():
            if state.load and not state.is_admitted and state.load.ended_in is not None:
                state.load.was_zeroed |= self._holds(state, step.zeroed)
        grown, admitted = step.grown, []
        for request_id, tables, computed in step.admitted:
            admitted.append(state := self._track(requests[request_id]))
            grown.append(self._admit(state, tables, computed))
        for group, own in enumerate(zip(*grown, strict=True)):
            if new := [b for blocks in own for b in blocks if b != NULL_BLOCK and b not in step.copied_to]:
                self._metadata.allocated[group] = new
        self._metadata.allocated_for_load += step.copied_to
        for request_id, state in list(self._prefilling.items()):
            if step.completes_prompt(state.request):
                del self._prefilling[request_id]
                self._seal(state)
        if self._digests:
            tracked = self._tracked
            for request_id, scheduled in step.scheduled.items():
                state = tracked[request_id]
                if (stop := state.request.num_computed_tokens + scheduled) >= state.next_full:
                    self._fill(state, stop)
            for state, (_, tables, _) in zip(admitted, step.admitted, strict=True):
                self._check_hit(state, tables)
        if step.scheduled:  # a sleeping engine can take an empty step, and its cache has no memory then
            self._metadata.sweep = self._prefix_cache.next_round()

    def _track(self, request: Any) -> _Tracked:
        if (state := self._tracked.get(request.request_id)) is None:
            state = self._tracked[request.request_id] = _Tracked(request)
        return state

    def _begin_again(self, state: _Tracked) -> None:
        """The request has no blocks, as when it is new, was preempted or had its load fail."""
        if state.load or state.serial is not None:
            self._metadata.dropped.append(state.request.request_id)
        self._sealing.pop(-1 if state.serial is None else state.serial, None)
        state.load = state.restart = state.serial = None
        state.is_admitted = state.is_spoiled = False

    def _note_ids(self, request: Any) -> None:
        if ids := other_ids(request):
            self._metadata.other_ids[request.request_id] = ids

    def _from_peer(self, expected: Request, peer: Peer, params: dict[str, Any]) -> Request:
        # The decode worker computes the last token again, so the sender need not have it.
        held, request_id = params.get("remote_num_tokens"), expected.request_id
        return expected._replace(
            envelope=Envelope.parse(params.get(_KEY), f"kv_transfer_params.{_KEY}"),
            seal_address=peer.seal_address(request_id, params, self._settings.seal_port_offset),
            sender_tokens=held + 1 if isinstance(held, int) and held > 0 else 0,
            several_prompts=has_several_prompts(request_id, params.get("remote_request_id")),
        )

    def _admit(self, state: _Tracked, tables: Tables, computed: int) -> Tables:
        """Takes note of a request's first step, and returns the blocks that it newly has for computing."""
        request_id, sizes = state.request.request_id, self._block_sizes
        if state.is_admitted:  # with no connector to say so, it was preempted or has more streamed input
            self._begin_again(state)
        load, state.is_admitted, state.started_at = state.load, True, computed
        state.hit = min(state.hit, computed) if load else computed
        # A store's blocks get their digests as they are checked.
        state.digested, state.next_full = computed if load and load.store else state.hit, 0
        self._note_ids(state.request)
        if state.restart:
            self._restarts.append(state.restart)
        if load and load.is_async:
            is_whole = load.stop <= computed + 1
            self._metadata.first_use[request_id] = is_whole and self._has_waited(load)
        if load and load.store and self._digests:
            loaded = self._full_blocks(tables, state.hit, computed).values()
            self._prefix_cache.filled((b for own in loaded for b in own), load.ended_in)
        if self._digests:
            partly = zip(tables, sizes, strict=True)
            self._metadata.rewritten += (own[computed // size] for own, size in partly if computed % size)
        # After a transfer of the whole prompt, its last token is computed again.
        filled = computed + bool(load and load.stop == computed + 1)
        return [own[-(-filled // size) :] for own, size in zip(tables, sizes, strict=True)]

    def _has_waited(self, load: _Load) -> bool:
        """A request that is ready runs in the very next step, unless the engine is full."""
        return load.was_zeroed or load.ended_in is None or self._prefix_cache.step > load.ended_in + 1

    def _check_hit(self, state: _Tracked, tables: Tables) -> None:
        load = state.load
        is_reloaded = load and load.store and load.is_async and self._has_waited(load)
        if not state.is_spoiled and (stop := state.started_at if is_reloaded else state.hit):
            blocks, rewritten = self._full_blocks(tables, 0, stop), self._metadata.rewritten
            if hit := self._prefix_cache.hit(state.request.request_id, blocks, state.draw, rewritten):
                self._metadata.prefix_hits.append(hit)

    def _fill(self, state: _Tracked, stop: int) -> None:
        """A draft's KV is not final, and a store knows a block only by its hash."""
        request = state.request
        if self._has_drafts:
            stop = min(stop, request.num_tokens)
        if self._keys_blocks:
            stop = min(stop, len(request.block_hashes) * self._blocks.hash_size)
        start = state.digested
        if stop > start:
            state.digested = stop
            for group, blocks in self._full_blocks(
                self._blocks.tables(request.request_id), start, stop
            ).items():
                self._digest(state, group, blocks, start, stop)
        state.next_full = min((state.digested // size + 1) * size for size in self._block_sizes)

    def _digest(self, state: _Tracked, group: int, blocks: list[int], start: int, stop: int) -> None:
        if state.is_spoiled:
            return self._prefix_cache.found_bad(set(blocks))
        keys = self._content_keys(state.request, self._block_sizes[group], start, stop)
        if self._controls.enabled:
            self._prefix_cache.filled(blocks)
        if self._controls.enabled or keys:
            adapter = adapter_key(state.request) if keys else {}
            self._metadata.filled.append(Filled(state.request.request_id, group, blocks, keys, adapter))

    def _seal(self, state: _Tracked) -> None:
        request, state.serial, state.seals = state.request, next(self._serials), []
        self._sealing[state.serial], tables = state, self._blocks.tables(request.request_id)
        self._metadata.prefilled[state.serial] = self._described(state, tables, request.num_prompt_tokens)

    def _decided(self, decision: Decision, step: int) -> list[Decision]:
        """Returns the decision for its own request, and for each other one that holds a bad block."""
        bad, stops = set(decision.bad_blocks), decision.action != "continue"
        shared, decisions = self._prefix_cache.still_cached(bad, step), []
        for request_id, state in self._tracked.items():
            is_own = request_id == decision.request_id
            if not (is_own or (shared and self._holds(state, shared))):
                continue
            first = self._first_token_in(state, bad if is_own else shared)
            if is_own and state.load and not isinstance(self._protocols.loading(request_id), Peer):
                state.skips_stores |= stops
                first = min(first, state.hit)
            if stops and self._keys_blocks and bad:
                self._note_bad_entries(state, bad if is_own else shared)
            self._spoil(state, first)
            decisions += [decision._replace(request_id=request_id)] if stops else []
        self._prefix_cache.found_bad(shared)
        return decisions

    def _note_bad_entries(self, state: _Tracked, bad: set[int]) -> None:
        """A store has the bad blocks, or may have taken them or what was computed from them."""
        request, size = state.request, self._blocks.hash_size
        if state.is_admitted:
            self._bad_entries.add(
                self._blocks.content_keys(request, size, state.started_at + size - 1, request.num_tokens)
            )
        elif not (state.load and state.load.store):
            return
        for table, size in zip(self._blocks.tables(request.request_id), self._block_sizes, strict=True):
            keys = self._blocks.content_keys(request, size, 0, request.num_tokens)
            self._bad_entries.add(key for block, key in zip(table, keys, strict=False) if block in bad)

    def _spoil(self, state: _Tracked, first_token: int) -> None:
        """Keeps a request's blocks from this token on out of the prefix cache, or out of later checks."""
        state.is_spoiled, tables = True, self._blocks.tables(state.request.request_id)
        by_group = zip(tables, self._block_sizes, strict=True)
        self._prefix_cache.found_bad(
            {block for own, size in by_group for block in own[first_token // size :]}
        )

    def _load_failed(self, blocks: set[int]) -> None:
        """vLLM computes these again in place, with all that follows them, and so they fill again."""
        for state in self._tracked.values():
            if state.is_admitted and self._holds(state, blocks):
                first, tables = (
                    self._first_token_in(state, blocks),
                    self._blocks.tables(state.request.request_id),
                )
                later = self._full_blocks(tables, first, state.digested).values()
                self._metadata.rewritten += (block for own in later for block in own)
                state.digested, state.next_full = first, 0

    def _holds(self, state: _Tracked, blocks: set[int]) -> bool:
        return not all(map(blocks.isdisjoint, self._blocks.tables(state.request.request_id)))

    def _first_token_in(self, state: _Tracked, blocks: Iterable[int]) -> int:
        by_group = zip(self._blocks.tables(state.request.request_id), self._block_sizes, strict=True)
        places = (
            place * size for own, size in by_group for place, block in enumerate(own) if block in blocks
        )
        return min(places, default=state.hit)

    def _full_blocks(self, tables: Tables, start: int, stop: int) -> dict[int, list[int]]:
        """Returns by group the blocks that end after token `start`, and no later than `stop`."""
        by_group = enumerate(zip(tables, self._block_sizes, strict=True))
        return {
            group: own
            for group, (table, size) in by_group
            if (own := list(table[start // size : stop // size]))
        }

    def _content_keys(self, request: Any, block_size: int, start: int, stop: int) -> list[int]:
        return self._blocks.content_keys(request, block_size, start, stop) if self._keys_blocks else []

    def _described(self, state: _Tracked, tables: Tables, num_tokens: int) -> Request:
        request = state.request
        ids = None if request.prompt_token_ids is None else array("q", request.prompt_token_ids)
        if ids is not None and len(ids) < num_tokens:  # a preempted request loads what it has generated too
            ids = array("q", request.all_token_ids)
        keys = self._boundary.attempt(None, self._keys.of, request) or {}
        return Request(request.request_id, tables, num_tokens, ids, keys, state.draw)
