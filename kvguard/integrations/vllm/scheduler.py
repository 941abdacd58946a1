"""Turns the scheduler's decisions into each step's metadata, and the workers' results into actions."""

import time
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from kvguard.check_types import CheckType, Reason
from kvguard.drill_salts import is_drill_salt
from kvguard.events.receipts import Source
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.controls import ControlFile
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.ownership import BlockContents, ownership_reporter
from kvguard.integrations.common.receipts import Receipts
from kvguard.integrations.common.request import Decision, Request, Tables, drills, packed_ids, report_victim
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.side_channel import open_seal_server
from kvguard.integrations.common.stores import Store
from kvguard.integrations.vllm.audits import create_audits, is_audit
from kvguard.integrations.vllm.cached_blocks import CachedBlocks
from kvguard.integrations.vllm.content import RequestKeys
from kvguard.integrations.vllm.introspect import (
    BlockManager,
    ScheduledStep,
    new_request,
    other_ids,
    skip_prefix_cache,
)
from kvguard.integrations.vllm.metadata import GuardMetadata, GuardWorkerMetadata
from kvguard.integrations.vllm.ownership import BlockOwners, why_no_ownership
from kvguard.integrations.vllm.protocols import Peer, Protocols, has_several_prompts, side_channel_endpoint
from kvguard.integrations.vllm.running_states import RunningStates
from kvguard.integrations.vllm.seals import Seals
from kvguard.integrations.vllm.specs import ServerSpec
from kvguard.integrations.vllm.tracked import NO_KEYS, Load, TrackedRequest
from kvguard.integrations.vllm.unchecked import Unchecked, UncheckedRequests

_KEY = "kvguard"  # of the envelope, in `kv_transfer_params`
_NOTHING = GuardMetadata()
_TABLES = itemgetter(1)
_MAX_VIOLATIONS = 2  # after which a request is no longer computed again
# Proof comes before a doubt evicts its blocks, and a request that was rejected has NaN for that reason.
_ORDER = {"media": -1, "corrupt": 0, "nan": 2}


class SchedulerGuard:
    """A `request` here is vLLM's own object."""

    def __init__(
        self,
        manager: BlockManager,
        groups: Sequence[CacheGroup],
        protocols: Protocols,
        server: ServerSpec,
        keys: RequestKeys,
        settings: GuardSettings,
        boundary: ErrorBoundary,
    ) -> None:
        self._manager, self._settings, self._boundary = manager, settings, boundary
        self._block_sizes, self._protocols = tuple(group.block_size for group in groups), protocols
        self._cached = CachedBlocks(manager, groups, bool(protocols.stores), server, settings, boundary)
        self._prefix_cache, self._lease = self._cached.prefix_cache, server.lease
        # A drafter may skip a step, and one micro-batch may read a block of which the next writes the rest.
        self._writes_whole_blocks = not (server.has_drafts or server.has_micro_batches)
        self._has_dummy_steps = server.dp_size > 1
        self._largest_block = max((each.block_size for each in groups if each.holds != "ring"), default=1)
        self._groups, self._states = groups, RunningStates(groups, settings)
        self.audits = create_audits(manager, groups, protocols, server, settings)
        self._has_connector, self._has_state = (
            bool(server.connector),
            any(each.holds != "tokens" for each in groups),
        )
        self._owners: BlockOwners | None = None
        if not why_no_ownership(groups):
            contents = BlockContents(manager.num_blocks, True, ownership_reporter(settings), boundary)
            self._owners = BlockOwners(manager, groups, server, contents)
        self._keys, self._metadata, self.seals = keys, GuardMetadata(), Seals(settings.seal_timeout)
        self._controls = settings.controls
        self._control_file = ControlFile(settings.control_file, self._controls, boundary.reporter)
        self._receipts = Receipts(boundary.reporter, server.num_ranks)
        self._tracked: dict[str, TrackedRequest] = {}
        self._prefilling: dict[str, TrackedRequest] = {}
        self._restarts: list[Decision] = []
        self._retried: dict[str, TrackedRequest] = {}  # that a decision has stopped
        self.unchecked = UncheckedRequests()
        address = protocols.peer.own_address() if protocols.peer else None
        self._seal_server = None
        if address and server.role != "decode":
            endpoint = side_channel_endpoint(address[0], address[1] + settings.seal_port_offset)
            self._seal_server = open_seal_server(endpoint, settings.key_file)

    def close(self) -> None:
        if self._seal_server:
            self._seal_server.close()

    # Before a step.

    def matched(self, request: Any, hit: int, num_tokens: int | None, is_async: bool) -> bool:
        """Says whether the connector's match may be loaded."""
        self._begin_again(state := self._track(request))
        state.hit = state.shared = hit
        state.is_async = is_async
        if not num_tokens or isinstance(source := self._protocols.loading(request.request_id), Peer):
            return True
        if (
            isinstance(source, Store)
            and source.overwrites_hits
            and hit % source.chunk
            and self._protocols.peer
        ):
            return False  # the blocks of the hit may be sealed, and the store's copy may be rounded otherwise
        return self._cached.may_load(state, num_tokens)

    def allocated(self, request: Any, num_external_tokens: int) -> None:
        """After an asynchronous load vLLM calls this again, with no tokens."""
        request_id, params, state = request.request_id, request.kv_transfer_params or {}, self._track(request)
        if params.get("do_remote_decode") and self._protocols.peer:
            self._prefilling[request_id] = state
        if not num_external_tokens:
            return
        source, stop = self._protocols.loading(request_id), state.hit + num_external_tokens
        store = source if isinstance(source, Store) else None
        state.load = Load(stop, state.is_async, isinstance(source, Peer), store)
        if store and not state.is_async:
            state.hit -= state.hit % store.chunk
        expected = self._expected(state, stop, has_ids=not store)
        if store:
            expected = self._cached.with_keys(expected._replace(store=store), state)
        elif isinstance(source, Peer):
            expected = self._from_peer(expected, source, params, request.arrival_time)
            if self._cached.is_to_be_damaged(state):
                expected = expected._replace(is_drill=True)
        else:  # it may write over the prefix hit too
            self._cached.fill_again(state, 0, state.hit, self._metadata)
            state.hit = 0
        self._metadata.expected.append(expected)
        self._note_ids(state)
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

    def has_news(self, results: GuardWorkerMetadata | None, output: Any) -> bool:
        """Says whether `update` has anything to do."""
        transfers = output and (output.finished_recving or output.invalid_block_ids)
        return bool(results or transfers or self._restarts or self.seals.held_back)

    def update(self, results: GuardWorkerMetadata | None, output: Any) -> list[Decision]:
        """Takes vLLM's `KVConnectorOutput` too. Returns the requests that must fail or be computed again."""
        decisions, self._restarts = self._restarts, []
        self.seals.update(results, (output and output.finished_sending) or ())
        for request_id in (output and output.finished_recving) or ():
            if (state := self._tracked.get(request_id)) and state.load:
                state.load.ended_in = self._prefix_cache.step
        failed = output.invalid_block_ids if output else set()
        for state in self._tracked.values() if failed else ():
            if state.is_admitted and state.holds(failed):  # up to 0.35, vLLM computes them in place
                self._cached.fill_again(state, state.first_token_in(failed), state.digested, self._metadata)
        if not results:
            return decisions
        if results.outcomes:
            self._receipts.take(each for each in results.outcomes if not each[0] or each[0] in self._tracked)
        for step, decision in sorted(results.decisions, key=lambda each: _ORDER.get(each[1].cause, 1)):
            if decision.cause != "nan" or all(each.request_id != decision.request_id for each in decisions):
                decisions += self._decided(decision, step)
            if decision.action == "continue" and decision.request_id in self._tracked:
                self._receipts.decided(decision)
        decisions = [decision for decision in map(self._unless_media_is_lacking, decisions) if decision]
        if self.unchecked:
            decisions = [decision for decision in map(self._unless_too_late, decisions) if decision]
        for decision in decisions:
            self._note_stop(decision)
        self._prefix_cache.found_bad(results.bad_blocks)
        if self._prefix_cache.outcomes:
            self._take_own_outcomes()
        return decisions

    def preempted(self, request: Any) -> None:
        if not (state := self._tracked.get(request.request_id)):
            return
        if self._owners:
            self._owners.end(state)
        if state.unchecked:  # a late verdict could not find the blocks that it has computed
            state.unchecked.earlier_blocks |= state.blocks_from(0)
            self._prefix_cache.evict(state.blocks_from(state.hit))
        if state.lacks_media and self._controls.enabled:
            for decision in self._cached.lost_media(state):
                self._receipts.decided(decision)
                self._restarts.append(decision)

    def can_fail_load(self, request_id: str) -> bool:
        state = self._tracked.get(request_id)
        return not (state and state.load and state.load.store) or state.load.store.can_fail_loads

    def restart_when_running(self, decision: Decision) -> None:
        """vLLM can preempt only a request that runs."""
        self._tracked[decision.request_id].restart = decision

    def finished(self, request: Any, is_held: bool, response: dict[str, Any] | None) -> None:
        """`response` is the `kv_transfer_params` of vLLM's connector."""
        request_id = request.request_id
        self._prefilling.pop(request_id, None)
        self._retried.pop(request_id, None)
        if self.audits:
            self.audits.finished(request_id, self._metadata)
        if not (state := self._tracked.get(request_id)):
            return
        if self._owners:
            self._owners.end(state)
        self._cached.finished(state)
        if not state.unchecked:
            self._forget(state)
        is_sent = is_held and self._send_envelope(state, response)
        if state.unchecked:
            state.unchecked.is_left_to_peer = is_sent
        if (state.load and not state.is_admitted) or (state.seals and not is_sent):
            self._metadata.dropped.append(request_id)
        self._drop_seal(state)

    def checked(self, own: Unchecked) -> Any:
        """A request has its verdicts, and still its blocks. Returns a new one if it is to begin again."""
        state = self._tracked[own.request.request_id]
        state.unchecked = None
        if not own.request.is_finished():
            return None
        self._cached.finished(state)
        if not own.begins_again:
            self._forget(state)
            return None
        state.request = new_request(own.request)
        if state.violations:
            skip_prefix_cache(state.request)
        self._retried[state.request_id] = state
        self._begin_again(state)
        return state.request

    def _forget(self, state: TrackedRequest) -> None:
        request = state.request
        del self._tracked[state.request_id]
        self._retried.pop(state.request_id, None)
        if state.is_audit:  # any NaN that it leaves is the audited request's
            self._metadata.rejected += state.blocks_from(state.started_at)
            self._receipts.drop(state.request_id)
        else:
            is_served = bool(request.num_output_tokens or (request.pooling_params and state.is_admitted))
            self._receipts.finished(state.request_id, is_served, state.trace_id)

    def _decided(self, decision: Decision, step: int) -> list[Decision]:
        if decision.cause == "audit" and is_audit(decision.request_id) and self.audits:
            return self.audits.decided(decision, self._tracked)
        if decision.cause == "sender":
            self._manager.evict(set(range(NULL_BLOCK + 1, self._manager.num_blocks)))
            return []
        if decision.cause not in ("nan", "verdict", "media", "engine"):
            return self._cached.decided(decision, step, self._tracked)
        if not (state := self._tracked.get(decision.request_id)):
            return []
        if decision.cause == "verdict":
            self._cached.convicted(state)
            return []
        if decision.cause == "media":
            self._cached.lacks_media(state, decision.compare_at)
            return []
        if decision.cause == "engine":
            if decision.action == "continue" or state.spoiled_from is not None:
                return []
            self._take_wrong_blocks(state, decision)
            return [decision._replace(cause="corrupt")]
        return self._cached.found_nan(state, decision)

    def _unless_too_late(self, decision: Decision) -> Decision | None:
        """A request that ran ahead may have tokens that cannot be taken back. Only proof fails it."""
        if not (own := self.unchecked.get(decision.request_id)) or own.is_left_to_peer:
            return decision
        if own.has_failed:
            return None
        if own.is_aborted:
            if own.has_sent and decision.is_proved:
                report_victim(self._boundary.reporter, decision.request_id, decision.bad_blocks, "continue")
            return None
        if decision.action == "recompute" and own.has_tokens and not own.can_begin_again:
            if not decision.is_proved:
                return None
            decision = report_victim(
                self._boundary.reporter, decision.request_id, decision.bad_blocks, "fail"
            )
        own.has_failed = decision.action == "fail"
        return decision

    def _unless_media_is_lacking(self, decision: Decision) -> Decision | None:
        """This server cannot compute such a request again, and only proof fails it."""
        state = self._tracked.get(decision.request_id)
        if not state or not state.lacks_media or decision.action != "recompute":
            return decision
        if not decision.is_proved:
            return None
        report_victim(self._boundary.reporter, decision.request_id, decision.bad_blocks, "fail")
        return decision._replace(action="fail")

    def _note_stop(self, decision: Decision) -> None:
        """A retry is always checked, whatever share of requests is."""
        if not (state := self._tracked.get(decision.request_id)):
            return
        self._retried[state.request_id] = state
        self._receipts.decided(decision)
        state.draw, state.compare_at = 0, max(state.compare_at, decision.compare_at)
        if decision.cause in ("corrupt", "nan"):
            self._metadata.rejected += state.blocks_from(0)

    def _send_envelope(self, state: TrackedRequest, response: dict[str, Any] | None) -> bool:
        """Says whether a peer will read the request's blocks, which a store may hold too as it saves them."""
        params, peer = state.request.kv_transfer_params or {}, self._protocols.peer
        if not (peer and params.get("do_remote_decode")):
            return False
        transfer_id = peer.transfer_id(state.request_id, params)
        if transfer_id is None and not (response and response.get("do_remote_prefill")):
            return False
        if not (own := state.seals):
            self._boundary.reporter.unverified(CheckType.SEAL, Reason.INTERNAL_ERROR)
            return False
        # A request that has gone on past its prompt no longer holds the state that was sealed.
        is_intact = (
            not self._has_state or state.request.num_computed_tokens <= state.request.num_prompt_tokens
        )
        if is_intact:
            self._metadata.held[state.request_id] = state.tables
        envelope = {"seals": own.entries if is_intact else [], "draw": state.draw}
        if transfer_id is None and response:
            response[_KEY] = envelope | {"lease_ends": time.time() + self._lease}
            if is_intact and own.awaited:
                state.seals = None
                self.seals.hold_back(own)
        elif transfer_id is not None and self._seal_server:
            self._seal_server.publish(transfer_id, state.request.prompt_token_ids, envelope)
        return is_intact

    def _plan(self, step: ScheduledStep, requests: dict[str, Any]) -> None:
        self._prefix_cache.next_step()
        if self._control_file.current is not self._controls:
            self._controls = self._metadata.controls = self._control_file.current
            self._cached.set_controls(self._controls)
        for request_id in step.preempted - step.scheduled.keys() if step.preempted else ():
            if (state := self._tracked.get(request_id)) and state.is_admitted:
                self._begin_again(state)
        for state in self._tracked.values() if step.zeroed else ():
            if state.load and not state.is_admitted and state.load.ended_in is not None:
                state.load.may_be_written |= state.holds(step.zeroed)
        if self._has_dummy_steps and not step.scheduled:  # an idle rank steps with the others
            for state in self._tracked.values():
                if state.load and not state.is_admitted:
                    state.load.may_be_written = True
        grown, admitted = list(map(_TABLES, step.grown)), []
        for request_id, tables, computed in step.admitted:
            admitted.append(state := self._track(requests[request_id]))
            grown.append(self._admit(state, tables, computed))
        if self._owners and (grown or step.copied_to or self._metadata.expected):
            self._check_ownership(self._owners, step, admitted)
        # With no connector, the workers hear of a step before vLLM has zeroed its blocks.
        unscanned = step.copied_to if self._has_connector else step.copied_to | step.zeroed
        for group, own in enumerate(zip(*grown, strict=True)) if grown else ():
            if new := [b for blocks in own for b in blocks if b != NULL_BLOCK and b not in unscanned]:
                self._metadata.allocated[group] = new
        self._metadata.allocated_for_load += unscanned
        if self._retried:
            self._follow_retries(step)
        if (self._prefilling or self.seals.by_serial) and self._controls.actions.on_corrupt == "recompute":
            self._leave_nan_to_peers(step)
        for request_id, state in list(self._prefilling.items()) if self._prefilling else ():
            if step.completes_prompt(state.request):
                del self._prefilling[request_id]
                self._seal(state)
        self._cached.plan(step, admitted, self._metadata)
        if admitted:
            self._open_accounts(admitted)
        if step.checkpoints:
            self._cached.plan_checkpoints(step, self._tracked, self._metadata)
        # A retry must not meet stale NaN, whatever the model leaves unwritten.
        if step.num_tokens > len(step.scheduled) and self._writes_whole_blocks and not self._retried:
            fills = self._metadata.filled
            self._metadata.overwritten = {block for fill in fills if fill.is_read for block in fill.blocks}
        self._metadata.drain = not requests  # vLLM takes one more step once its last request has ended
        if self._has_state and self._controls.enabled:
            self._metadata.running = self._states.plan(step.scheduled, admitted, self._tracked)
            self._metadata.seeded = self._states.seeds(step.scheduled, admitted)
        if self.audits:
            self._boundary.attempt(
                None, self.audits.plan, step, admitted, self._tracked, self._controls, self._metadata
            )

    def _open_accounts(self, admitted: Sequence[TrackedRequest]) -> None:
        """vLLM counts a prompt once, however often it is preempted."""
        outcomes = self._prefix_cache.outcomes
        for state in admitted:
            if state.outputs_at_start:
                continue
            loaded: Source = "store" if state.load and state.load.store else "transfer"
            tokens: dict[Source, int] = {
                "prefix_cache": state.hit,
                loaded: state.started_at - state.hit,
                "computed": state.request.num_prompt_tokens - state.started_at,
            }
            self._receipts.admitted(state.request_id, tokens, self._controls.enabled)
            if state.hit and not self._prefix_cache.wants_digests:
                outcomes.append((state.request_id, "prefix_cache", str(Reason.NOT_COVERED)))
            elif state.hit % self._largest_block:
                outcomes.append((state.request_id, "prefix_cache", str(Reason.PARTIAL_PAGE)))
        self._take_own_outcomes()

    def _take_own_outcomes(self) -> None:
        self._receipts.take(self._prefix_cache.outcomes)
        self._prefix_cache.outcomes = []

    def _check_ownership(
        self, owners: BlockOwners, step: ScheduledStep, admitted: Sequence[TrackedRequest]
    ) -> None:
        """The step still runs. A stopped request's tokens are dropped, and its blocks give no hits."""
        owners.grown(step.grown)
        if step.copied_to:
            owners.copied_to(step.copied_to)
            for checkpoint in step.checkpoints:
                owners.checkpointed(checkpoint)
        for state, violation, others in owners.check(admitted, step.scheduled, self._controls.enabled):
            if state.spoiled_from is not None:  # it has been stopped already
                continue
            action = self._controls.actions.on_corrupt
            if action == "recompute" and (state.violations >= _MAX_VIOLATIONS or state.lacks_media):
                action = "fail"
            decision = owners.contents.report(state.request_id, violation, action)
            self._receipts.decided(decision)
            if action != "continue":
                for stopped in (state, *others):
                    self._stop(stopped, decision._replace(request_id=stopped.request_id))

    def _take_wrong_blocks(self, state: TrackedRequest, decision: Decision) -> None:
        state.violations += 1
        skip_prefix_cache(state.request)
        self._cached.has_wrong_blocks(state, decision)

    def _stop(self, state: TrackedRequest, decision: Decision) -> None:
        self._take_wrong_blocks(state, decision)
        self._note_stop(decision)
        if state.is_admitted or decision.action == "fail":
            self._restarts.append(decision)
        else:  # its load has yet to end
            state.restart = decision

    def _follow_retries(self, step: ScheduledStep) -> None:
        for request_id in self._retried.keys() & step.scheduled.keys():
            state = self._retried[request_id]
            if state.is_last_try and self._controls.enforces:
                self._metadata.on_nan[request_id] = "fail"
            computed = state.request.num_computed_tokens + step.scheduled[request_id]
            if 0 < state.compare_at <= computed and not (state.load or state.restart):
                self._metadata.recomputed[request_id], state.compare_at = (state.tables, None), 0

    def _leave_nan_to_peers(self, step: ScheduledStep) -> None:
        """The decode worker rejects the transfer and computes the prompt itself, which is a better retry."""
        sealing = (each.request_id for each in self.seals.by_serial.values())
        for request_id in step.scheduled.keys() & {*self._prefilling, *sealing}:
            self._metadata.on_nan[request_id] = "continue"

    def _track(self, request: Any) -> TrackedRequest:
        if (state := self._tracked.get(request.request_id)) is None:
            state = TrackedRequest(request.request_id, request, self._manager, self._groups)
            self._tracked[request.request_id] = state
            state.skips_stores = state.is_audit = is_audit(request.request_id)
            if (secret := self._controls.drill_secret) and is_drill_salt(request.cache_salt, secret):
                state.is_drill = not state.is_audit
                drills.append(request.request_id)
                self._metadata.drills.append(request.request_id)
        return state

    def _begin_again(self, state: TrackedRequest) -> None:
        """The request has no blocks, as when it is new, was preempted or had its load fail."""
        if self._owners and not (state.is_admitted and state.request.resumable):  # which keeps its blocks
            self._owners.end(state)
        if not state.request.num_output_tokens:
            self._receipts.began_again(state.request_id)
        state.packed_prompt = ()
        state.known_keys = NO_KEYS
        if state.load or state.seals:
            self._metadata.dropped.append(state.request_id)
        if state.request_id in self._retried:
            self._metadata.began_again.append(state.request_id)
        self._drop_seal(state)
        state.load, state.restart, state.spoiled_from, state.is_admitted = None, None, None, False

    def _note_ids(self, state: TrackedRequest) -> None:
        if ids := other_ids(state.request):
            self._metadata.other_ids[state.request_id] = ids
            state.trace_id = ids.trace_id

    def _expected(self, state: TrackedRequest, stop: int, has_ids: bool) -> Request:
        tables, hits = state.tables, [state.hit // size for size in self._block_sizes]
        if state.is_async:  # The blocks of a synchronous load are in the prefix cache already.
            hits = self._manager.prefix_hits(state.request_id)
            if self._owners:
                self._owners.begin(state, tables, hits, stop)
        for own, hit in zip(tables, hits, strict=True):
            self._metadata.allocated_for_load += own[hit:]
        starts = [min(stop, hit * size) for hit, size in zip(hits, self._block_sizes, strict=True)]
        return self._described(state, tables, stop, has_ids)._replace(starts=starts)

    def _from_peer(self, expected: Request, peer: Peer, params: dict[str, Any], arrival: float) -> Request:
        # The decode worker computes the last token again, so the sender need not have it.
        held, request_id = params.get("remote_num_tokens"), expected.request_id
        envelope = Envelope.parse(params.get(_KEY), f"kv_transfer_params.{_KEY}")
        # vLLM renews the lease of a request that arrives in time, and 0.35 fails a read after the lease.
        if envelope.lease_ends and (
            params.get("remote_lease_extension") or arrival + self._lease / 3 < envelope.lease_ends
        ):
            envelope = envelope.model_copy(update={"lease_ends": None})
        return expected._replace(
            envelope=envelope,
            is_envelope_clients=True,
            seal_address=peer.seal_address(request_id, params, self._settings.seal_port_offset),
            sender_tokens=held + 1 if isinstance(held, int) and held > 0 else 0,
            several_prompts=has_several_prompts(request_id, params.get("remote_request_id")),
        )

    def _admit(self, state: TrackedRequest, tables: Tables, computed: int) -> Tables:
        """Takes note of a request's first step, and returns the blocks that it newly has for computing."""
        self._restarts += [state.restart] if state.restart else []
        if state.is_admitted:  # with no connector to say so, it was preempted or has more streamed input
            self._begin_again(state)
        load, state.is_admitted, state.started_at = state.load, True, computed
        state.outputs_at_start = state.request.num_output_tokens
        state.hit = min(state.hit, computed) if load else computed
        if self._owners:
            shared = min(state.shared, computed) if load else computed
            hits = [0 if own.holds == "ring" else shared // own.block_size for own in self._groups]
            self._owners.begin(state, tables, hits, load.stop if load else 0)
        self._note_ids(state)
        if self._settings.sidecar and computed:
            state.unchecked = self.unchecked.admitted(state.request, self._prefix_cache.step)
            self._metadata.step = self._prefix_cache.step  # so that this step has metadata
        if load and load.is_async:
            is_whole = load.stop <= computed + 1
            self._metadata.first_use[state.request_id] = is_whole and load.has_waited(self._prefix_cache.step)
        # After a transfer of the whole prompt, its last token is computed again.
        filled = computed + bool(load and load.stop == computed + 1)
        firsts = (
            -(-filled // each.block_size) if each.holds != "ring" else bool(load) for each in self._groups
        )
        return [own[first:] for own, first in zip(tables, firsts, strict=True)]

    def _seal(self, state: TrackedRequest) -> None:
        request = state.request
        state.seals = self.seals.begin(state.request_id)
        self._metadata.prefilled[state.seals.serial] = self._described(
            state, state.tables, request.num_prompt_tokens
        )
        # A later step could write to what is being sealed, and a side channel needs it before the transfer.
        self._metadata.waits_for_seals |= request.max_tokens > 1 or bool(self._seal_server)

    def _drop_seal(self, state: TrackedRequest) -> None:
        if state.seals:
            self.seals.drop(state.seals)
            state.seals = None

    def _described(
        self, state: TrackedRequest, tables: Tables, num_tokens: int, has_ids: bool = True
    ) -> Request:
        request = state.request
        if (ids := request.prompt_token_ids if has_ids else None) is not None:
            # A preempted request loads what it has generated too.
            ids = state.packed_prompt = packed_ids(ids if len(ids) >= num_tokens else request.all_token_ids)
        keys = self._boundary.attempt(None, self._keys.of, request) or {}
        return Request(request.request_id, tables, num_tokens, ids, keys, state.draw)
