"""Plans the audits: of each transfer's last token, and of a block that our own request computes again."""

import uuid
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from kvguard.integrations.common.audit_plan import (
    MAX_CACHE_USAGE,
    AuditPlanner,
    Origin,
    Plan,
    describe_budget,
    why_no_audits,
)
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.request import Action, Audit, Decision
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm.introspect import BlockManager, ScheduledStep, audit_request, is_only_text
from kvguard.integrations.vllm.metadata import GuardMetadata
from kvguard.integrations.vllm.protocols import Protocols
from kvguard.integrations.vllm.specs import ServerSpec
from kvguard.integrations.vllm.tracked import TrackedRequest

Tracked = Mapping[str, TrackedRequest]
_MAX_WAIT_SECONDS = 60  # by then its prefix may be evicted, and it would cost more than was planned
_PREFIX = f"kvguard-audit-{uuid.uuid4().hex}-"  # which no client can know


def is_audit(request_id: str) -> bool:
    return request_id.startswith(_PREFIX)


@dataclass(slots=True)
class _BlockAudit:
    request: Any  # vLLM's own object, which computes the tokens again
    audited: TrackedRequest
    plan: Plan
    is_of_this_worker: bool  # and not of a sender or a store
    keys: dict[int, object]  # of the audited request's blocks
    deadline: float
    is_queued: bool = False
    is_scheduled: bool = False
    is_given_up: bool = False


class Audits:
    """At most one block is being audited at a time."""

    def __init__(
        self, manager: BlockManager, groups: Sequence[CacheGroup], planner: AuditPlanner | None
    ) -> None:
        self._manager, self._groups, self._planner = manager, groups, planner
        self._current: _BlockAudit | None = None
        self._has_finished = False

    def plan(
        self,
        step: ScheduledStep,
        admitted: Sequence[TrackedRequest],
        tracked: Tracked,
        controls: Controls,
        metadata: GuardMetadata,
    ) -> None:
        for state in admitted if controls.enabled else ():
            self._audit_last_token(state, metadata)
        is_due = self._planner and step.num_tokens and self._planner.step(step.num_tokens)
        if self._current:
            self._follow(self._current, step, tracked, controls, metadata)
        elif is_due and controls.enabled and self._manager.usage < MAX_CACHE_USAGE:
            self._begin(step, admitted, tracked, controls, metadata)

    @property
    def is_idle(self) -> bool:
        return not (self._current or self._has_finished)

    def take_may_have_output(self) -> bool:
        """Says whether a request of ours has run, or has finished since the last call."""
        has_finished, self._has_finished = self._has_finished, False
        return has_finished or bool(self._current and self._current.is_scheduled)

    def to_queue(self) -> Any:
        """Returns our request once. The step that saves the audited rows has been scheduled by then."""
        if not (own := self._current) or own.is_queued:
            return None
        own.is_queued = True
        return own.request

    def to_abort(self, at_once: bool = False) -> str | None:
        if not (own := self._current):
            return None
        own.is_given_up |= at_once
        return own.request.request_id if own.is_given_up and own.is_queued else None

    def finished(self, request_id: str, metadata: GuardMetadata) -> None:
        if self._current and self._current.request.request_id == request_id:
            self._current, self._has_finished = None, True
            metadata.dropped.append(request_id)

    def decided(self, decision: Decision, tracked: Tracked) -> list[Decision]:
        """Evicts the whole request, or the whole cache if it is this worker that has computed wrongly."""
        if not (own := self._current) or own.request.request_id != decision.request_id:
            return []
        suspects = {block for block, key in own.keys.items() if self._manager.key(block) is key}
        suspects |= tracked[decision.request_id].blocks_from(0)
        if state := tracked.get(own.audited.request_id):
            state.skips_stores, suspects = True, suspects | state.blocks_from(0)
        if own.is_of_this_worker:
            suspects = set(range(self._manager.num_blocks))
        self._manager.evict(suspects - {NULL_BLOCK})
        return (
            [decision._replace(request_id=state.request_id)]
            if state and decision.action != "continue"
            else []
        )

    def _audit_last_token(self, state: TrackedRequest, metadata: GuardMetadata) -> None:
        """After a transfer of the whole prompt, vLLM computes its last token again, in place."""
        load, last = state.load, state.started_at
        if load and load.is_from_peer and load.is_async and load.stop == last + 1 and _can_compute(state):
            starts = [last if group.holds == "tokens" else load.stop for group in self._groups]
            own = Audit(state.request_id, state.request_id, state.tables, starts, load.stop, "transfer")
            metadata.saved_before.append(own)
            metadata.recomputed[state.request_id] = None, None

    def _begin(
        self,
        step: ScheduledStep,
        admitted: Sequence[TrackedRequest],
        tracked: Tracked,
        controls: Controls,
        metadata: GuardMetadata,
    ) -> None:
        planner = self._planner
        assert planner
        candidates = [(state, origin) for state in admitted for origin in self._from_elsewhere(state)]
        if planner.wants_own:
            request_id, count = list(step.scheduled.items())[planner.any_of(len(step.scheduled))]
            candidates.insert(0, (tracked[request_id], _own(tracked[request_id], count)))
        for state, origin in candidates:
            if not planner.is_due or state.spoiled_from is not None or not _can_compute(state):
                continue
            # An adapter that is replaced in place leaves the KV of its earlier weights in the cache.
            if origin.source != "transfer" and state.request.lora_request:
                continue
            # A transfer's share was drawn by its sender, and one that was not verified is not audited.
            if origin.source != "transfer" and controls.skips(state.draw):
                continue
            requests: dict[int, Any] = {}
            if plan := planner.plan(origin, partial(self._hit_for, state, requests)):
                self._save(state, origin, plan, requests[plan.stop], metadata)

    def _hit_for(self, state: TrackedRequest, requests: dict[int, Any], _: int, stop: int) -> int | None:
        """Leaves its request in `requests`, since making one hashes all of its tokens."""
        requests[stop] = audit_request(_PREFIX + uuid.uuid4().hex, state.request, stop)
        return self._manager.hit_within(requests[stop], state.tables)

    def _from_elsewhere(self, state: TrackedRequest) -> list[Origin]:
        """Only the state at the end of a block outlasts the step that reads it."""
        sizes = [group.block_size for group in self._groups if group.holds == "state"]
        load, hit, stop = state.load, state.hit, state.started_at
        is_kept = bool(sizes) and not any(stop % size for size in sizes)
        origins = [Origin("cache", 0, hit, is_kept and hit == stop)]
        if load and load.is_from_peer and load.is_async:
            origins.insert(0, Origin("transfer", hit, stop, bool(sizes)))
        elif load and load.store:
            origins.insert(0, Origin("cache", hit, stop, is_kept, load.store.name))
        return origins

    def _save(
        self, state: TrackedRequest, origin: Origin, plan: Plan, request: Any, metadata: GuardMetadata
    ) -> None:
        """A prefix hit or a load may be written in the step that reads it, and so is saved after that."""
        ids, tables = array("q", request.prompt_token_ids), state.tables
        saved = metadata.saved_before if origin.source == "transfer" else metadata.saved_after
        saved.append(
            Audit(
                request.request_id,
                state.request_id,
                tables,
                plan.starts,
                plan.stop,
                origin.source,
                ids,
                origin.store,
            )
        )
        keys = {block: key for block in state.blocks_from(0) if (key := self._manager.key(block)) is not None}
        is_of_this_worker = origin.source != "transfer" and not origin.store
        self._current = _BlockAudit(
            request, state, plan, is_of_this_worker, keys, monotonic() + _MAX_WAIT_SECONDS
        )

    def _follow(
        self,
        own: _BlockAudit,
        step: ScheduledStep,
        tracked: Tracked,
        controls: Controls,
        metadata: GuardMetadata,
    ) -> None:
        """Gives up if another check has found the request corrupt, so that one fault is one finding."""
        request_id = own.request.request_id
        own.is_given_up |= own.audited.spoiled_from is not None or request_id in step.preempted
        if request_id not in step.scheduled:
            own.is_given_up |= monotonic() > own.deadline
            return
        own.is_scheduled, metadata.explained = True, request_id  # any NaN is the audited request's
        own.is_given_up |= tracked[request_id].started_at != own.plan.hit
        if not own.is_given_up and step.completes_prompt(own.request):
            metadata.recomputed[request_id] = (
                tracked[request_id].tables,
                _action(own.audited, tracked, controls),
            )


def create_audits(
    manager: BlockManager,
    groups: Sequence[CacheGroup],
    protocols: Protocols,
    server: ServerSpec,
    settings: GuardSettings,
) -> Audits | None:
    if server.why_no_audits or why_no_audits(groups, protocols.stores, settings):
        return None
    by_block = settings.audit_budget and not protocols.why_no_own_requests
    # An audit's step takes every data-parallel rank off its full CUDA graph.
    planner = AuditPlanner(groups, manager.hash_size, settings, server.dp_size) if by_block else None
    return Audits(manager, groups, planner)


def audit_summary(
    groups: Sequence[CacheGroup], protocols: Protocols, why_not: str | None, settings: GuardSettings
) -> str:
    if why := why_not or why_no_audits(groups, protocols.stores, settings):
        return f"audit: none, because {why}"
    blocks = (
        f"no blocks, because {why}" if (why := protocols.why_no_own_requests) else describe_budget(settings)
    )
    return f"audit: the last token of a transfer, and {blocks}"


def _can_compute(state: TrackedRequest) -> bool:
    return not state.lacks_media and is_only_text(state.request)


def _action(audited: TrackedRequest, tracked: Tracked, controls: Controls) -> Action:
    """Says what a finding would do to the audited request. The tokens that it has sent cannot be recalled."""
    if audited.request_id not in tracked:
        return "continue"
    request = audited.request  # whose first token may be in flight
    has_token = request.num_output_tokens or request.num_computed_tokens >= request.num_prompt_tokens
    return "fail" if has_token else controls.actions.on_corrupt


def _own(state: TrackedRequest, scheduled: int) -> Origin:
    """Past the prompt, the latest token's KV may be a draft's, and a state is a step ahead of the tokens."""
    request = state.request
    if (stop := request.num_computed_tokens + scheduled) <= request.num_prompt_tokens:
        return Origin("own", state.started_at, stop, any(each.holds == "state" for each in state.groups))
    return Origin("own", state.started_at, min(request.num_computed_tokens, request.num_tokens - 1))
