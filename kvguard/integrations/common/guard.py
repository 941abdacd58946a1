"""Declares what an engine tells each of its workers' guards, and has the guard's three forms."""

from collections.abc import Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from kvguard.agents import Sender
from kvguard.agents.execution import background, withdraw_all
from kvguard.agents.fingerprint import NamedKeys
from kvguard.agents.reporter import log
from kvguard.agents.serving import ServingReceiver, ServingWatch
from kvguard.check_types import CheckType, Reason
from kvguard.events.metrics import UNGUARDED
from kvguard.integrations.common.audits import AuditSide
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.decisions import Decisions
from kvguard.integrations.common.decode import DecodeSide, count_transfer, strictly
from kvguard.integrations.common.envelope import EntryJson, ticket_entry
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pool_health import PoolHealth
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefill import PendingEntries, PrefillSide, sampled
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.request import (
    Action,
    Audit,
    ByGroup,
    Decision,
    Filled,
    PrefixHit,
    Request,
    Running,
    Tables,
    Verdict,
)
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import StorePlan
from kvguard.sidecar.client import SidecarClient
from kvguard.sidecar.options import Options


class Completions(NamedTuple):
    sent: set[str]  # their blocks may now be freed
    received: set[str]  # they may go on, unless `decisions` now says otherwise


class WorkerGuard(Protocol):
    """An engine calls these on one thread, inside an `ErrorBoundary`. Each does nothing by default."""

    def warmed_up(self) -> None:
        """Profiling and graph capture are over, and no request has run yet."""
        return

    def set_controls(self, controls: Controls) -> None:
        """The operator has changed them."""
        return

    def batch(self, checks: int) -> AbstractContextManager[None]:
        """The checks that start inside it share one launch. Call no method there that waits."""
        return nullcontext()

    def allocated(self, to_compute: ByGroup, to_load: Sequence[int]) -> None:
        """Blocks are reallocated. Call it before the forward pass, a transfer or a copy writes to them."""
        return

    def rewritten(self, blocks: Sequence[int]) -> None:
        """Blocks that may have a digest are about to be written again, by the request that holds them."""
        return

    def rejected(self, blocks: Sequence[int]) -> None:
        """A corrupt request gives these blocks back. Their NaN is zeroed later, and is no new finding."""
        return

    def prefix_hit(self, hit: PrefixHit) -> None:
        """This step first reads what `PrefixCacheGuard.hit` gave. Call it before the forward pass."""
        return

    def first_use(self, request_id: str, waited: bool) -> None:
        """This step is a received request's first. Call it before the forward pass."""
        return

    def save_for_audit(self, audit: Audit) -> None:
        """Copies the rows that are about to be computed again. For a transfer, call it before `first_use`."""
        return

    def recomputed(self, audit_id: str, tables: Tables | None, action: Action | None = None) -> None:
        """The step just enqueued has computed an audit's or a doubted request's tokens again.

        They are in these blocks, or else in place. `action` is that of a finding, if not the policy's.
        """
        return

    def decide(self, request_id: str, verdict: Verdict) -> Decision | None:
        """Decides on a check that the guard did not start. The request must still have its blocks."""
        return Decision.of(request_id, verdict)

    def sample(self, blocks: ByGroup) -> None:
        """These full blocks of a prompt are computed. Call it in an engine that never calls `filled`."""
        return

    def filled(self, fills: Sequence[Filled]) -> None:
        """The step just enqueued fills these blocks. Leave out the requests that have a decision."""
        return

    def sweep(self, round: SweepRound) -> None:
        """A round of `PrefixCacheGuard.next_round` is due. Call it only in a step that computes."""
        return

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        """The step just enqueued ends these prompts. This waits, and returns entries for their envelopes."""
        return {}

    def prefilled_async(self, requests: Sequence[Request]) -> PendingEntries:
        """Works like `prefilled`, but leaves the wait to whichever thread calls the result."""
        return PendingEntries(self.prefilled(requests).copy)

    def held(self, request_id: str, tables: Tables) -> None:
        """A prefilled request has finished, and these blocks are held for transfer."""
        return

    def sent(self, request_id: str) -> bool:
        """Its blocks were read, or their lease is over. If this is True, keep them until `poll` names it."""
        return False

    def freed_early(self, request_id: str) -> None:
        """A prefilled request's blocks are freed, although `poll` has not named it."""
        return

    def expected(self, request: Request) -> None:
        """A transfer or a load into this request's blocks is about to start."""
        return

    def load_errors(self, blocks: Set[int]) -> None:
        """The connector could not bring these blocks. Call it before `received` or `loaded`."""
        return

    def loaded(self, request_id: str) -> None:
        """The step just enqueued has loaded this request's blocks, and has used them."""
        return

    def running(self, request: Running) -> None:
        """The step just enqueued has written these states. Name each request now and then, and a new one."""
        return

    def received(self, request_id: str, failed: bool) -> bool:
        """Its transfer is over. If this is True, neither use nor free its blocks until `poll` names it."""
        return False

    def verify_now(self, requests: Sequence[Request]) -> None:
        """Stands for `expected` and `received` of each. It waits once for all, and `decisions` answers."""
        for request in requests:
            self.expected(request)
            self.received(request.request_id, False)

    def dropped(self, request_id: str) -> None:
        """An audit or a request that was prefilled or expected is aborted, or is to be computed again."""
        return

    def released(self, request_id: str, tables: Tables) -> None:
        """Any request has finished. Only a sidecar needs to know."""
        return

    def is_idle(self) -> bool:
        """Says that `poll`, `decisions` and `take_bad_blocks` have nothing until some other call."""
        return False

    def poll(self) -> Completions:
        """Returns the requests whose checks are over. Call it in every step, even an idle one."""
        return Completions(set(), set())

    def decisions(self) -> list[Decision]:
        """Waits for this step's checks. Act on the answer before the step's tokens are taken."""
        return []

    def take_bad_blocks(self) -> set[int]:
        """Returns the blocks found bad since the last call, for `PrefixCacheGuard.found_bad`."""
        return set()

    def sleep(self) -> None:
        """The cache's memory is about to be taken away."""
        return

    def wake(self) -> None:
        """The cache's memory is back."""
        return


def create_guard(
    cache: WorkerPools,
    settings: GuardSettings,
    boundary: ErrorBoundary,
    stores: StorePlan = StorePlan(),  # noqa: B008
    notes: Sequence[str] = (),
) -> WorkerGuard:
    """`notes` are the engine's own part of the line that says what is covered."""
    if not cache.pools:
        boundary.report_unguarded(f"there are only {cache.not_covered or 'layers with no KV cache'}")
        return NullGuard(boundary, settings, Reason.NOT_COVERED)
    guard: WorkerGuard
    if settings.sidecar:
        guard = SidecarGuard(cache, settings, boundary)
        lines = [
            f"checked by the sidecar at {guard.endpoint}, which stops no request",
            *cache.summary(),
            *notes,
        ]
    elif failure := next(filter(None, (pool.self_test_failure for pool in cache.pools)), None):
        boundary.report_unguarded(failure)
        return NullGuard(boundary, settings, Reason.SELF_TEST_FAILED)
    else:
        guard = InProcessGuard(cache, stores, settings, boundary)
        lines = [str(settings.controls), f"collector: {settings.collector or 'none'}", *cache.summary()]
        lines += guard.health.summary(), *stores.summary(), *notes
    log.info("kvguard: %s", "; ".join(lines))
    boundary.reporter.set(UNGUARDED, (), 0)
    return guard


class InProcessGuard(WorkerGuard):
    """Runs the checks in the worker, on its own cache."""

    def __init__(
        self, cache: WorkerPools, stores: StorePlan, settings: GuardSettings, boundary: ErrorBoundary
    ) -> None:
        own: dict[str, Any] = {
            "identity": settings.identity,
            "collector": settings.collector,
            "evidence": settings.evidence_dir,
            "kv_scales": cache.scales,
            "not_covered": cache.not_covered,
        }
        model, self._decisions = settings.weights or None, Decisions(settings.check_timeout)
        self._cache, self._boundary, self._timeout = cache, boundary, settings.check_timeout
        self._watch = ServingWatch(cache.pools, **own)
        self._receiver = ServingReceiver(cache.pools, model=model, **own)
        self.health = PoolHealth(self._watch, cache, stores, settings)
        sender = Sender(cache.pools, model=model, whole_block_prefixes=True, **own)
        self._prefill = PrefillSide(sender, cache, settings, boundary)
        self._decode = DecodeSide(self._receiver, cache, self.health, self._decisions, settings, boundary)
        self._audits = AuditSide(cache, self._decode, self._decisions, settings) if cache.audited else None
        self._decisions.decide = self.decide
        self.set_controls(settings.controls)

    def warmed_up(self) -> None:
        if self._controls.enabled:
            self.health.warmed_up()

    def set_controls(self, controls: Controls) -> None:
        self._controls = self._prefill.controls = self._decode.controls = controls
        if self._audits:
            self._audits.controls = controls
        self._watch.set_policy(controls.actions)
        self._receiver.set_policy(controls.actions)

    def batch(self, checks: int) -> AbstractContextManager[None]:
        return self._cache.batch(checks)

    def allocated(self, to_compute: ByGroup, to_load: Sequence[int]) -> None:
        self.health.reallocated(to_compute, to_load)
        if self._controls.enabled:
            self.health.scrub(to_compute)

    def rewritten(self, blocks: Sequence[int]) -> None:
        self.health.forget(blocks)

    def rejected(self, blocks: Sequence[int]) -> None:
        self.health.rejected(blocks)

    def prefix_hit(self, hit: PrefixHit) -> None:
        if check := self._boundary.attempt(CheckType.KEPT_DIGEST, self.health.prefix_hit, hit):
            self._decisions.add_check(hit.request_id, check, must_wait=self._controls.may_reject)

    def first_use(self, request_id: str, waited: bool) -> None:
        self._boundary.attempt(CheckType.RECHECK, self._decode.first_use, request_id, waited)

    def save_for_audit(self, audit: Audit) -> None:
        if self._audits:
            self._boundary.attempt(CheckType.AUDIT, self._audits.save, audit)

    def recomputed(self, audit_id: str, tables: Tables | None, action: Action | None = None) -> None:
        if self._audits:
            self._boundary.attempt(CheckType.AUDIT, self._audits.recomputed, audit_id, tables, action)

    def decide(self, request_id: str, verdict: Verdict) -> Decision | None:
        """A doubt costs its request a recomputation even if no sample of it can be kept."""
        decision = self._audits and self._boundary.attempt(None, self._audits.decide, request_id, verdict)
        if not decision and verdict._doubt and verdict.action == "recompute":
            return Decision.doubt(request_id, verdict.bad_blocks, 0)
        return decision or Decision.of(request_id, verdict)

    def sample(self, blocks: ByGroup) -> None:
        self.health.sample(blocks)

    def filled(self, fills: Sequence[Filled]) -> None:
        sealed, is_corrupt = self._prefill.sealed, self._prefill.is_corrupt
        clean = [each for each in fills if each.request_id not in sealed or not is_corrupt(each.request_id)]
        self.health.filled(
            clean if self._controls.enabled else [each._replace(is_read=False) for each in clean], is_corrupt
        )

    def sweep(self, round: SweepRound) -> None:
        self.health.sweep(round)

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        return self.prefilled_async(requests)()

    def prefilled_async(self, requests: Sequence[Request]) -> PendingEntries:
        entries = self._prefill.prefilled_async(requests)
        if self._cache.fp8_pools and any(not self._controls.skips(each.shared_draw) for each in requests):
            self._boundary.attempt(None, self.health.prefilled, requests[0])
        return entries

    def held(self, request_id: str, tables: Tables) -> None:
        self._prefill.held(request_id, tables)

    def sent(self, request_id: str) -> bool:
        return self._prefill.sent(request_id)

    def freed_early(self, request_id: str) -> None:
        self._prefill.freed_early(request_id)

    def expected(self, request: Request) -> None:
        self._decode.expected(request)

    def load_errors(self, blocks: Set[int]) -> None:
        self._decode.load_errors(blocks)

    def loaded(self, request_id: str) -> None:
        self._decode.loaded(request_id)

    def running(self, request: Running) -> None:
        if not request.first_tokens:
            if check := self._boundary.attempt(CheckType.POOL, self.health.running, request):
                self._decisions.add_check(request.request_id, check, must_wait=False)
        elif verdict := self._boundary.attempt(CheckType.POOL, self.health.began, request):
            self._decisions.add(Decision.of(request.request_id, verdict))

    def received(self, request_id: str, failed: bool) -> bool:
        return self._decode.received(request_id, failed)

    def verify_now(self, requests: Sequence[Request]) -> None:
        self._decode.verify_now(requests)

    def dropped(self, request_id: str) -> None:
        self._prefill.dropped(request_id)
        self._decode.dropped(request_id)
        if self._audits:
            self._audits.dropped(request_id)

    def is_idle(self) -> bool:
        return (
            self.health.is_idle and self._decisions.is_idle and self._prefill.is_idle and self._decode.is_idle
        )

    def poll(self) -> Completions:
        return Completions(self._prefill.poll(), self._decode.poll())

    def decisions(self) -> list[Decision]:
        return self._decisions.take() + self.health.take_decisions()

    def take_bad_blocks(self) -> set[int]:
        return self._prefill.take_bad_blocks() | self.health.take_bad_blocks()

    def sleep(self) -> None:
        background.drain(self._timeout)
        withdraw_all()
        if (device := self._cache.pools[0].buffers[0].device).type == "cuda":
            torch.cuda.synchronize(device)  # for the launches of the checks that were withdrawn


class SidecarGuard(WorkerGuard):
    """Sends notices to a sidecar, which runs the checks. It holds no request back.

    A decode worker computes the prompt's last token again, perhaps before the sidecar reads it. So both sides
    leave that token out.
    """

    def __init__(self, cache: WorkerPools, settings: GuardSettings, boundary: ErrorBoundary) -> None:
        self._cache, self._boundary, self._controls = cache, boundary, settings.controls
        self.endpoint = settings.sidecar if isinstance(settings.sidecar, str) else Options.notices
        self._is_asleep = False
        # The scales lie among the weights, which may still be asleep when the cache wakes.
        copies = {name: [torch.as_tensor(x).cpu() for x in each] for name, each in cache.scales().items()}
        own: dict[str, Any] = {
            "model": settings.weights or None,
            "kv_scales": lambda: copies if self._is_asleep else cache.scales(),
        }
        self._connect = partial(
            SidecarClient,
            cache.pools,
            self.endpoint,
            not_covered=cache.not_covered,
            whole_block_prefixes=True,
            identity=settings.identity,
            **own,
        )
        self._client = self._connect()
        self._prefilled: dict[str, tuple[Request, str]] = {}  # with its ticket
        self._expected: dict[str, Request] = {}

    def set_controls(self, controls: Controls) -> None:
        self._controls = controls

    def allocated(self, to_compute: ByGroup, to_load: Sequence[int]) -> None:
        self._client.recycled([*to_load, *(block for blocks in to_compute.values() for block in blocks)])

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        requests = sampled(requests, self._controls, CheckType.SEAL, self._boundary)
        self._prefilled |= (new := {each.request_id: (each, self._client.ticket()) for each in requests})
        return {
            request_id: ticket_entry(ticket, self._cache.heads) for request_id, (_, ticket) in new.items()
        }

    def held(self, request_id: str, tables: Tables) -> None:
        if request_id in self._prefilled:
            self._boundary.attempt(CheckType.SEAL, self._offer, request_id, tables)

    def expected(self, request: Request) -> None:
        self._expected[request.request_id] = request

    def received(self, request_id: str, failed: bool) -> bool:
        if (request := self._expected.pop(request_id, None)) and failed:
            self._boundary.reporter.unverified(CheckType.VERIFY, Reason.TRANSFER_FAILED)
        elif request:
            is_checked = bool(sampled([request], self._controls, CheckType.VERIFY, self._boundary))
            count_transfer(request, self._cache, self._boundary.reporter, is_checked)
            if is_checked:
                self._boundary.attempt(CheckType.VERIFY, self._receive, request)
        return False

    def loaded(self, request_id: str) -> None:
        self.received(request_id, False)

    def dropped(self, request_id: str) -> None:
        self._prefilled.pop(request_id, None)
        self._expected.pop(request_id, None)

    def released(self, request_id: str, tables: Tables) -> None:
        if self._controls.enabled and not (self._cache.overlaid or self._cache.engine_zeroes):
            self._client.released(request_id, self._cache.by_pool(tables))

    def sleep(self) -> None:
        if self._is_asleep:
            return
        self._client.recycled(range(self._cache.pools[0].layout.num_blocks))
        self._client.close()
        self._is_asleep = True

    def wake(self) -> None:
        if self._is_asleep:
            self._client, self._is_asleep = self._connect(), False

    def _offer(self, request_id: str, tables: Tables) -> None:
        (request, ticket), own = self._prefilled.pop(request_id), self._cache.by_pool(tables)
        self._client.offered(
            request_id,
            own,
            request.num_tokens - 1,
            token_ids=request.token_ids,
            extra_keys=NamedKeys(request.keys),
            ticket=ticket,
        )

    def _receive(self, request: Request) -> None:
        self._client.received(
            request.request_id,
            self._cache.by_pool(request.tables),
            tokens := request.num_tokens - 1,
            request.envelope.tickets(self._cache.heads),
            start_token=[min(start, tokens) for start in self._cache.by_pool(request.starts)],
            token_ids=request.token_ids,
            extra_keys=NamedKeys(request.keys),
            lease_over=request.envelope.lease_over,
            sender_tokens=request.sender_tokens,
        )


class NullGuard(WorkerGuard):
    """Stands in for a guard that could not start, and counts each transfer as unverified."""

    def __init__(
        self, boundary: ErrorBoundary, settings: GuardSettings, reason: Reason = Reason.INTERNAL_ERROR
    ) -> None:
        self._controls, self._decisions = settings.controls, Decisions(0)
        self._reporter, self._reason = boundary.reporter, reason

    def set_controls(self, controls: Controls) -> None:
        self._controls = controls

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        for _ in requests:
            self._reporter.unverified(CheckType.SEAL, self._reason)
        return {}

    def received(self, request_id: str, failed: bool) -> bool:
        self._reporter.unverified(CheckType.VERIFY, self._reason)
        if not failed:
            self._decisions.add(strictly(self._controls, request_id, self._reason))
        return False

    def loaded(self, request_id: str) -> None:
        self.received(request_id, False)

    def decisions(self) -> list[Decision]:
        return self._decisions.take()
