"""Seals a request once it is prefilled, and rechecks it before its blocks are freed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic

from kvguard.agents import Seal
from kvguard.agents.checker import Checker
from kvguard.agents.execution import Op
from kvguard.agents.fingerprint import Content, Fingerprint, NamedKeys
from kvguard.agents.ranges import FINE_RANGES
from kvguard.agents.sender import LayerSet, SealCheck, failed_seal, seal_plans
from kvguard.agents.shards import Shard
from kvguard.agents.verify import VerifyCheck
from kvguard.check_types import CheckSkipped, CheckType, FindingKind, Reason
from kvguard.integrations.common.envelope import EntryJson, seal_entry
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Request, Tables
from kvguard.integrations.common.settings import GuardSettings
from kvguard.kernels.backend import wait_until
from kvguard.pool import RequestSlots

# Of a seal's finest ranges, over all its heads. These need no suffix tags, and add up to blocks' digests.
_FINE_DIGESTS = 1 << 12


@dataclass(slots=True)
class _Sealed:
    tables: Tables
    is_final: bool  # a sliding window gives blocks back until the request finishes
    op: Op | None = None  # its seal, and later its recheck


class PendingEntries:
    """Call it, on any thread, for the entries of some requests' envelopes. It waits for their seals."""

    def __init__(
        self, entries: Callable[[], dict[str, EntryJson]], seals: Mapping[str, Op] = {}, timeout: float = 0
    ) -> None:
        self._entries = entries
        self.seals = seals  # by request
        self._deadline = monotonic() + timeout

    def __call__(self) -> dict[str, EntryJson]:
        self.is_ready(inf)
        return self._entries()

    def is_ready(self, within_seconds: float = 0) -> bool:
        """Says whether a call would return at once."""
        left = self._deadline - monotonic()
        return wait_until(self._are_sealed, min(within_seconds, left)) or left <= within_seconds

    def _are_sealed(self) -> bool:
        return all([op.is_over or op.has_results() for op in self.seals.values()])  # noqa: C419, since each must be asked


class PrefillSide:
    """`WorkerGuard` says what each method is for."""

    def __init__(
        self,
        cache: WorkerPools,
        checker: Checker,
        fingerprint: Fingerprint,
        settings: GuardSettings,
        boundary: ErrorBoundary,
    ) -> None:
        self._cache = cache
        self._checker = checker
        self._fingerprint = fingerprint
        self._boundary = boundary
        self._identity = settings.identity
        self._timeout = settings.seal_timeout
        self.controls = settings.controls
        layouts = [pool.layout for pool in cache.pools]
        self._layer_sets = list(map(LayerSet.split, layouts))
        self._shards = list(map(Shard, layouts))
        self._fine_ranges = max(_FINE_DIGESTS // sum(len(layout.heads) for layout in layouts), FINE_RANGES)
        self._keeps_its_blocks = not any(layout.window or layout.chunk for layout in layouts)
        self.sealed: dict[str, _Sealed] = {}
        self.released = set[str]()
        self.bad_blocks = set[int]()

    def prefilled_async(self, requests: Sequence[Request]) -> PendingEntries:
        requests = self._sampled(requests)
        with self._checker:
            ops = {
                request.request_id: self._boundary.attempt(CheckType.SEAL, self._seal, request)
                for request in requests
            }
        entries = partial(self._entries, requests, ops)
        return PendingEntries(
            entries, {request_id: op for request_id, op in ops.items() if op}, self._timeout
        )

    def seals_of(self, request_ids: Iterable[str]) -> dict[str, Op]:
        """Returns the seals of those requests that have one, and whose recheck has not begun."""
        ops = ((name, self.sealed[name].op) for name in self.sealed.keys() & request_ids)
        return {name: op for name, op in ops if op and op.check.type is CheckType.SEAL}

    def held(self, request_id: str, tables: Tables) -> None:
        if sealed := self.sealed.get(request_id):
            sealed.tables, sealed.is_final = tables, True

    def sent(self, request_id: str) -> bool:
        if not (is_held := self._boundary.attempt(CheckType.SOURCE_RECHECK, self._recheck, request_id)):
            self.sealed.pop(request_id, None)
        return bool(is_held)

    def dropped(self, request_id: str) -> None:
        """A recheck that is under way goes on, since the engine waits for its end."""
        if (sealed := self.sealed.get(request_id)) and sealed.op and sealed.op.check.type is CheckType.SEAL:
            self.freed_early(request_id)

    def freed_early(self, request_id: str) -> None:
        if (sealed := self.sealed.pop(request_id, None)) and sealed.op:
            self._end(sealed.op)
        self.released.discard(request_id)

    def recheck_of(self, seal: Seal, slots: Sequence[RequestSlots]) -> VerifyCheck:
        return VerifyCheck(
            type=CheckType.SOURCE_RECHECK,
            shards=self._shards,
            seals=[seal],
            slots=slots,
            not_covered=self._cache.not_covered,
        )

    def _entries(self, requests: Sequence[Request], ops: Mapping[str, Op | None]) -> dict[str, EntryJson]:
        entries = {}
        for request in requests:
            op = ops[request.request_id]
            seal = (op and self._boundary.attempt(None, _seal_of, op)) or Reason.INTERNAL_ERROR
            if isinstance(seal, Reason):  # With no entry, a replica's seal would be taken for this rank's.
                seal = failed_seal(self._identity, self._cache.pools, request.num_tokens, seal.value)
            entries[request.request_id] = seal_entry(seal, self._cache.heads, self._fingerprint.secret)
        return entries

    def _sampled(self, requests: Sequence[Request]) -> list[Request]:
        """Returns the requests that are to be sealed, and counts the others."""
        reasons = [self.controls.skips(each.shared_draw) for each in requests]
        for reason in filter(None, reasons):
            self._boundary.reporter.unverified(CheckType.SEAL, reason)
        return [each for each, reason in zip(requests, reasons, strict=True) if not reason]

    def _seal(self, request: Request) -> Op:
        slots = self._cache.slots(request.tables, request.num_tokens)
        check = SealCheck(
            CheckType.SEAL,
            self._identity,
            slots,
            seal_plans(self._layer_sets, slots, whole_blocks=True, fine_ranges=self._fine_ranges),
            self._fingerprint,
            Content.checked(request.token_ids, NamedKeys(request.keys), request.num_tokens),
            self._cache.not_covered,
            source="identity",
        )
        sealed = self.sealed[request.request_id] = _Sealed(request.tables, self._keeps_its_blocks)
        # On a CPU, to hand the work to another thread and wait for it would only cost more.
        start = self._checker.add if self._cache.pools[0].is_async else self._checker.run
        sealed.op = start(check, request.request_id, partial(self._note_seal, sealed))
        return sealed.op

    def _note_seal(self, sealed: _Sealed, op: Op) -> None:
        """A policy that acts evicts the whole request."""
        if op.is_corrupt and self.controls.enforces:
            self.bad_blocks.update(*sealed.tables)

    def _recheck(self, request_id: str) -> bool:
        if (sealed := self.sealed.get(request_id)) is None or not (op := sealed.op):
            return False
        self._end(op)
        if not self.controls.enabled or op.is_corrupt:  # whose finding has settled the blame
            return False
        if isinstance(seal := _seal_of(op), Reason) or not sealed.is_final:
            reason = seal if seal is Reason.TIMEOUT else Reason.NOT_COVERED
            self._boundary.reporter.unverified(CheckType.SOURCE_RECHECK, reason)
            return False
        check = self.recheck_of(seal, self._cache.slots(sealed.tables, seal.num_tokens))
        sealed.op = self._checker.hold(check, request_id, partial(self._note_recheck, sealed))
        return True

    def _note_recheck(self, sealed: _Sealed, op: Op) -> None:
        """Under `observe`, only a block that is proved bad is named."""
        self.released.add(op.check.request_id)
        self.sealed.pop(op.check.request_id, None)
        if op.verdict and op.verdict.kind is FindingKind.SOURCE_CHANGED:
            self.bad_blocks.update(*sealed.tables if self.controls.enforces else [op.verdict.bad_blocks])

    def _end(self, op: Op) -> None:
        """Takes a check's result if the device has it by now."""
        if not op.is_over:
            op.has_results()
            self._checker.withdraw(op)


def _seal_of(op: Op) -> Seal | Reason:
    """Returns the seal, or why there is none."""
    assert isinstance(op.check, SealCheck)
    if op.check.seals:
        return op.check.seals[0]
    if op.results is None:
        return Reason.TIMEOUT
    if isinstance(op.results, Exception):
        return op.results.reason if isinstance(op.results, CheckSkipped) else Reason.INTERNAL_ERROR
    return op.check.seal(op.results)
