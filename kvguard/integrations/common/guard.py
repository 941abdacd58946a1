"""Declares what an engine tells each of its workers' guards, and runs its checks."""

from collections.abc import Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import torch

from kvguard.agents.agent import withdraw_all
from kvguard.agents.checker import Checker
from kvguard.agents.execution import Op
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health.blocks import BlockCheck
from kvguard.agents.reporter import Reporter
from kvguard.agents.verdict import Policy
from kvguard.check_types import CheckType, Reason
from kvguard.integrations.common.audits import AuditSide, Decide
from kvguard.integrations.common.block_checks import BlockChecks
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.decode import DecodeSide, strictly
from kvguard.integrations.common.envelope import EntryJson
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefill import PendingEntries, PrefillSide
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.receipts import Outcome, note_outcome
from kvguard.integrations.common.request import (
    Action,
    Audit,
    ByGroup,
    Decision,
    Filled,
    NewBlocks,
    PrefixHit,
    Request,
    Running,
    Seed,
    Tables,
    Verdict,
    report_victim,
)
from kvguard.integrations.common.scans import PoolScans
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import StorePlan

_CHECKS = (
    CheckType.RECYCLE,
    CheckType.POOL,
    CheckType.KEPT_DIGEST,
    CheckType.SEAL,
    CheckType.SOURCE_RECHECK,
    CheckType.VERIFY,
    CheckType.RECHECK,
)


class Completions(NamedTuple):
    sent: set[str]  # their blocks may now be freed
    received: set[str]  # they may go on, unless `decisions` now says otherwise


class WorkerGuard(Protocol):
    """An engine calls these on one thread, inside an `ErrorBoundary`. Each does nothing by default."""

    # A request then runs while its transfer, its load or its hit is checked, and `decisions` waits for none.
    # The engine must keep it from finishing until `first_unchecked_step` has passed its first step.
    runs_ahead: bool = False

    def warmed_up(self) -> None:
        """Profiling and graph capture are over, and no request has run yet."""
        return

    def weights_changed(self) -> None:
        """The KV scales may have been replaced too. Otherwise the sweep's next round notices that."""
        return

    def set_controls(self, controls: Controls) -> None:
        """The operator has changed them."""
        return

    def begin_step(self, step: int) -> None:
        """Names the step of the calls that follow, for `first_unchecked_step`."""
        return

    def batch(self) -> AbstractContextManager[None]:
        """The checks that start inside it share one launch. Call no method there that waits."""
        return nullcontext()

    def allocated(
        self, to_compute: NewBlocks, to_load: Sequence[int], overwritten: Set[int] = frozenset()
    ) -> None:
        """Blocks are reallocated. Call it before the forward pass, a transfer or a copy writes to them.

        This step writes every slot of the blocks in `overwritten`, so their stale bytes cannot matter.
        """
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

    def seeded(self, seed: Seed) -> None:
        """The engine has enqueued these copies, and not yet the forward pass."""
        return

    def checkpoints(self, blocks: ByGroup) -> None:
        """The forward pass is to save states in these blocks. Name them in this step's `filled` too."""
        return

    def save_for_audit(self, audit: Audit) -> None:
        """Copies the rows that are about to be computed again. For a transfer, call it before `first_use`."""
        return

    def recomputed(self, audit_id: str, tables: Tables | None, action: Action | None = None) -> None:
        """The step just enqueued has computed an audit's or a doubted request's tokens again.

        They are in these blocks, or else in place. `action` is that of a finding, if not the policy's.
        """
        return

    def take_audits(self) -> Decide | None:
        """Keeps `decisions` from waiting for this step's audits, and so for the whole step.

        Call the result, on any thread, before the step's tokens are taken.
        """
        return None

    def decide(self, request_id: str, verdict: Verdict) -> Decision | None:
        """Decides on a check that the guard did not start. The request must still have its blocks."""
        return Decision.of(request_id, verdict)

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

    def is_idle(self) -> bool:
        """Says that `poll`, `decisions` and `take_bad_blocks` have nothing until some other call."""
        return False

    def advance(self) -> None:
        """Takes the results that are there, as `poll` and `decisions` do. Call it between two steps."""
        return

    def drain(self) -> None:
        """Waits for all checks. Call it if no step may follow, since no other thread takes their results."""
        return

    def poll(self) -> Completions:
        """Returns the requests whose checks are over. Call it in every step, even an idle one."""
        return Completions(set(), set())

    def decisions(self) -> list[Decision]:
        """Waits for this step's checks. Act on the answer before the step's tokens are taken."""
        return []

    def first_unchecked_step(self) -> int | None:
        """Returns the earliest step whose requests may yet get a decision. Ask right after `decisions`."""
        return None

    def take_bad_blocks(self) -> set[int]:
        """Returns the blocks found bad since the last call, for `PrefixCacheGuard.found_bad`."""
        return set()

    def take_outcomes(self) -> list[Outcome]:
        """Returns what the checks of hits, loads and transfers have said since the last call."""
        return []

    def sleep(self) -> None:
        """The cache's memory is about to be taken away."""
        return

    def wake(self) -> None:
        """The cache's memory is back."""
        return


class CacheGuard(WorkerGuard):
    """Runs the checks in the worker, on its own cache."""

    _scans_type: type[PoolScans] = PoolScans
    _decode_type: type[DecodeSide] = DecodeSide

    def __init__(
        self, cache: WorkerPools, stores: StorePlan, settings: GuardSettings, boundary: ErrorBoundary
    ) -> None:
        self._cache = cache
        self._checker = checker = self._new_checker([CheckType.STORE_LOAD] if stores.stores else [], settings)
        self._reporter = checker.reporter
        self._boundary = boundary
        self._decisions: list[Decision] = []
        self._awaited: list[Op] = []  # before this step's tokens are taken
        fingerprint = Fingerprint(cache.pools, settings.weights or None, cache.scales)
        self.scans = self._scans_type(cache, checker, fingerprint, settings)
        self.blocks = BlockChecks(cache, checker, fingerprint, stores, settings.weights, self._decisions)
        self._prefill = PrefillSide(cache, checker, fingerprint, settings, boundary)
        self._decode = self._decode_type(
            cache,
            checker,
            fingerprint,
            self.blocks,
            self.scans,
            self._decisions,
            self._decide_on,
            settings,
            boundary,
        )
        self._audits = AuditSide(cache, self._decode, self._decisions, settings) if cache.audited else None
        self.set_controls(settings.controls)

    def warmed_up(self) -> None:
        self._cache.find_scales()
        if self._controls.enabled:
            self.scans.warmed_up()

    def weights_changed(self) -> None:
        self._cache.find_scales()

    def set_controls(self, controls: Controls) -> None:
        self._controls = self._prefill.controls = self._decode.controls = controls
        self.scans.enforces = controls.enforces
        if self._audits:
            self._audits.controls = controls

    def batch(self) -> AbstractContextManager[None]:
        return self._checker

    def allocated(
        self, to_compute: NewBlocks, to_load: Sequence[int], overwritten: Set[int] = frozenset()
    ) -> None:
        self.blocks.allocated(to_compute, to_load)
        self.scans.allocated(to_compute, to_load, overwritten, self._controls.enabled)

    def rewritten(self, blocks: Sequence[int]) -> None:
        self.blocks.rewritten(blocks)

    def rejected(self, blocks: Sequence[int]) -> None:
        self.scans.rejected(blocks)

    def prefix_hit(self, hit: PrefixHit) -> None:
        check = self._boundary.attempt(
            CheckType.KEPT_DIGEST, self.blocks.prefix_hit, hit, self._controls.actions
        )
        if check and check.reads:
            op = self._checker.add(check, hit.request_id, self._decide_on_hit)
            if self._controls.may_reject:
                self._awaited.append(op)
        elif check:
            self._reporter.unverified(CheckType.KEPT_DIGEST, Reason.EMPTY)

    def first_use(self, request_id: str, waited: bool) -> None:
        if (transfer := self._decode.verified(request_id)) and not transfer.op.verdict:
            self.blocks.transfers[request_id] = transfer.op
        if op := self._boundary.attempt(CheckType.RECHECK, self._decode.first_use, request_id, waited):
            self._awaited.append(op)

    def seeded(self, seed: Seed) -> None:
        check = self.blocks.seeded(seed, Policy(self._controls.actions.on_corrupt))
        self._awaited.append(self._checker.add(check, seed.request_id, self._decide_on_seed))

    def checkpoints(self, blocks: ByGroup) -> None:
        self.blocks.checkpoints(blocks)

    def save_for_audit(self, audit: Audit) -> None:
        if self._audits:
            self._boundary.attempt(CheckType.AUDIT, self._audits.save, audit)

    def recomputed(self, audit_id: str, tables: Tables | None, action: Action | None = None) -> None:
        if self._audits:
            self._boundary.attempt(CheckType.AUDIT, self._audits.recomputed, audit_id, tables, action)

    def take_audits(self) -> Decide | None:
        """With a store, the step's blocks must not get digests before their audit has passed."""
        return None if self.blocks.stored else self._started_audits()

    def decide(self, request_id: str, verdict: Verdict) -> Decision | None:
        """A doubt costs its request a recomputation even if no sample of it can be kept."""
        if not (verdict._doubt and verdict.action == "recompute"):
            return Decision.of(request_id, verdict)
        decision = self._audits and self._boundary.attempt(
            None, self._audits.keep, request_id, verdict._doubt
        )
        return decision or Decision.doubt(request_id, verdict.bad_blocks, 0)

    def filled(self, fills: Sequence[Filled]) -> None:
        seals = self._prefill.seals_of(fill.request_id for fill in fills) if self._prefill.sealed else {}
        if corrupt := [request_id for request_id, seal in seals.items() if seal.is_corrupt]:
            fills = [fill for fill in fills if fill.request_id not in corrupt]
        if not self._controls.enabled:
            fills = [fill._replace(is_read=False) for fill in fills]
        self.blocks.filled(fills, seals)
        if self._controls.enabled and self.scans.wants_sample():
            self.scans.sample({fill.group: list(fill.blocks) for fill in fills if len(fill.blocks) > 1})

    def sweep(self, round: SweepRound) -> None:
        self._cache.find_scales()
        self.scans.null_block()
        self.blocks.sweep(round)

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        return self.prefilled_async(requests)()

    def prefilled_async(self, requests: Sequence[Request]) -> PendingEntries:
        entries = self._prefill.prefilled_async(requests)
        self.blocks.transfers |= entries.seals
        if self.scans.wants_sample() and not all(self._controls.skips(each.shared_draw) for each in requests):
            blocks = self._cache.full_blocks(requests[0].tables, requests[0].num_tokens)
            self._boundary.attempt(None, self.scans.sample, blocks)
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
        if op := self._decode.loaded(request_id):
            self._awaited.append(op)

    def running(self, request: Running) -> None:
        """The request's tokens have already come from its state, so it can only fail."""
        attempt = partial(self._boundary.attempt, CheckType.POOL)
        if not request.first_tokens:
            policy = Policy("fail" if self._controls.enforces else "continue")
            if check := attempt(self.blocks.running, request, policy):
                self._checker.add(check, request.request_id, self._decide_on)
        elif verdict := attempt(self.scans.began, request):
            self._reporter.report(CheckType.POOL, request.request_id, verdict)
            if decision := Decision.of(request.request_id, verdict):
                self._decisions.append(decision)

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
        prefill, decode = self._prefill, self._decode
        has_news = self._decisions or self.blocks.bad_blocks or self.blocks.outcomes or prefill.bad_blocks
        has_requests = prefill.released or decode.released or decode.fetching
        return self._checker.is_idle and not (has_news or has_requests)

    def advance(self) -> None:
        self.blocks.transfers.clear()
        self._checker.poll()

    def drain(self) -> None:
        self._checker.drain()

    def poll(self) -> Completions:
        prefill, decode = self._prefill, self._decode
        decode.start_checks()
        self._checker.poll()
        done = Completions(prefill.released, decode.released)
        prefill.released, decode.released = set(), set()
        return done

    def decisions(self) -> list[Decision]:
        if awaited := self._awaited:
            self._awaited = []
            self._checker.finish(awaited)
        else:
            self._checker.poll()
        if decide := self._started_audits():
            self._decisions += decide()
        decisions = self._decisions[:]
        del self._decisions[:]
        return decisions

    def take_bad_blocks(self) -> set[int]:
        blocks = self._prefill.bad_blocks | self.blocks.bad_blocks
        if blocks:
            self._prefill.bad_blocks, self.blocks.bad_blocks = set(), set()
        return blocks

    def take_outcomes(self) -> list[Outcome]:
        outcomes = self.blocks.outcomes
        self.blocks.outcomes = []
        return outcomes

    def sleep(self) -> None:
        self._checker.stop()
        withdraw_all()  # the audits
        if (device := self._cache.pools[0].buffers[0].device).type == "cuda":
            torch.cuda.synchronize(device)  # for the launches of the checks that were withdrawn

    def _new_checker(self, more_checks: list[CheckType], settings: GuardSettings) -> Checker:
        checks = *_CHECKS, *more_checks
        reporter = Reporter(checks, settings.identity, settings.collector, settings.evidence_dir)
        return Checker(reporter, settings.check_timeout)

    def _started_audits(self) -> Decide | None:
        if not (self._audits and (started := self._audits.started)):
            return None
        self._audits.started = []
        attempt = partial(self._boundary.attempt, CheckType.AUDIT)
        return lambda: [decision for decide in started for decision in attempt(decide) or ()]

    def _decide_on(self, op: Op) -> None:
        note_outcome(self.blocks.outcomes, op)
        request_id = op.check.request_id
        decision = op.verdict and self.decide(request_id, op.verdict)
        if not decision and self._audits:
            decision = self._boundary.attempt(None, self._audits.unless_trusted, request_id)
        if decision:
            self._decisions.append(decision)

    def _decide_on_seed(self, op: Op) -> None:
        if op.verdict and (decision := Decision.of(op.check.request_id, op.verdict)):
            self._decisions.append(decision._replace(cause="engine"))

    def _decide_on_hit(self, op: Op) -> None:
        """The scheduler may have chosen the hit before it heard that one of its blocks is bad."""
        if not op.verdict:
            note_outcome(self.blocks.outcomes, op)
            return
        assert isinstance(op.check, BlockCheck)
        if not op.is_corrupt and (bad := op.check.known_bad()):
            action = op.check.policy.on_corrupt
            self._decisions.append(report_victim(self._reporter, op.check.request_id, bad, action))
        else:
            self._decide_on(op)


class NullGuard(WorkerGuard):
    """Stands in for a guard that could not start, and counts each transfer as unverified."""

    def __init__(
        self, boundary: ErrorBoundary, settings: GuardSettings, reason: Reason = Reason.INTERNAL_ERROR
    ) -> None:
        self._controls = settings.controls
        self._decisions: list[Decision] = []
        self._reporter, self._reason = boundary.reporter, reason

    def set_controls(self, controls: Controls) -> None:
        self._controls = controls

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        for _ in requests:
            self._reporter.unverified(CheckType.SEAL, self._reason)
        return {}

    def received(self, request_id: str, failed: bool) -> bool:
        self._reporter.unverified(CheckType.VERIFY, self._reason)
        if not failed and (decision := strictly(self._controls, request_id, self._reason)):
            self._decisions.append(decision)
        return False

    def loaded(self, request_id: str) -> None:
        self.received(request_id, False)

    def decisions(self) -> list[Decision]:
        decisions, self._decisions = self._decisions, []
        return decisions
