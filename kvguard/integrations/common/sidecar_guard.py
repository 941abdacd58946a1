"""Guards a worker whose sidecar reads its cache. No request waits for a check before it runs.

A prefill worker answers with a ticket. It gives its sidecar the seal once the request's own hit or load has
a verdict too, so that the decode worker can stop a request whose prefix turns out to have been bad.
"""

import os
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain

import msgspec

from kvguard.agents.checker import Checker
from kvguard.agents.execution import Op
from kvguard.agents.health.blocks import BAD, Array
from kvguard.agents.reporter import Reporter
from kvguard.check_types import CheckType
from kvguard.integrations.common.envelope import ticket_entry
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import CacheGuard, Completions
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefill import PendingEntries
from kvguard.integrations.common.request import ByGroup, Decision, Filled, NewBlocks, Request, Running, Seed
from kvguard.integrations.common.scans import PoolScans
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.sidecar_decode import SidecarDecodeSide
from kvguard.integrations.common.stores import StorePlan
from kvguard.pool import KVPool
from kvguard.sidecar.checker import Moment, SidecarChecker

_CHECKS = CheckType.POOL, CheckType.KEPT_DIGEST, CheckType.SEAL, CheckType.SOURCE_RECHECK, CheckType.VERIFY


class _NoScans(PoolScans):
    """No block can be scanned before its next write, so a rejected request's blocks are zeroed unread."""

    def summary(self) -> str:
        return f"the cache is read by the sidecar at {self._settings.sidecar_path}; the pool: not scanned"

    def warmed_up(self) -> None:
        return

    def null_block(self) -> None:
        return

    def _scrub(self, pool: KVPool, blocks: Sequence[int], reported: set[int] | None) -> None:
        if self.enforces and reported and (rejected := reported.intersection(blocks)):
            pool.zero(rejected)


@dataclass(eq=False)
class _Unpublished:
    key: str
    op: Op
    entries: PendingEntries
    moment: Moment
    is_sent: bool = False  # so its blocks are held only for the sidecar


class SidecarGuard(CacheGuard):
    """An engine that cannot stop a request late sets `runs_ahead` to False, and so waits for the sidecar."""

    runs_ahead = True
    _scans_type = _NoScans
    _decode_type = SidecarDecodeSide
    _checker: SidecarChecker
    _decode: SidecarDecodeSide

    def __init__(
        self, cache: WorkerPools, stores: StorePlan, settings: GuardSettings, boundary: ErrorBoundary
    ) -> None:
        cache.audited, cache.fp8_pools = [], []
        super().__init__(cache, stores, settings, boundary)
        self._unpublished: dict[str, _Unpublished] = {}
        self._is_asleep = False

    def hears_late(self, catch_up: Callable[[], object]) -> None:
        """With separate pools, `reallocated` may come after the writes, if at the latest in `catch_up`."""
        self._checker.catch_up = catch_up

    def begin_step(self, step: int) -> None:
        self._checker.step = step

    def allocated(
        self, to_compute: NewBlocks, to_load: Sequence[int], overwritten: Set[int] = frozenset()
    ) -> None:
        if not self._cache.separate_pools:
            self._checker.allocated(self._cache.pools, [*to_load, *chain(*to_compute.values())])
        super().allocated(to_compute, to_load, overwritten)

    def reallocated(self, group: int, pages: Array) -> None:
        by_pool = zip(self._cache.groups, self._cache.pools, strict=True)
        self._checker.allocated([pool for own, pool in by_pool if own == group], pages)
        if self.scans.rejected_blocks:
            self.scans.rejected_blocks.difference_update(pages.tolist())

    def first_use(self, request_id: str, waited: bool) -> None:
        return

    def seeded(self, seed: Seed) -> None:
        return

    def checkpoints(self, blocks: ByGroup) -> None:
        return

    def running(self, request: Running) -> None:
        return

    def filled(self, fills: Sequence[Filled]) -> None:
        if fills := [fill for fill in fills if not self._decode.takes(fill)]:
            super().filled(fills)

    def prefilled_async(self, requests: Sequence[Request]) -> PendingEntries:
        entries = {}
        for request in requests:
            pending, request_id = super().prefilled_async([request]), request.request_id
            if self._checker.link.is_up and (op := pending.seals.get(request_id)):
                key = os.urandom(12).hex()
                self._unpublished[request_id] = _Unpublished(key, op, pending, self._checker.now())
                entries[request_id] = ticket_entry(self._checker.ticket(key), self._cache.heads)
            else:  # it has failed already, or is not wanted
                entries |= pending()
        return PendingEntries(entries.copy)

    def sent(self, request_id: str) -> bool:
        if unpublished := self._unpublished.get(request_id):
            unpublished.is_sent = True
        else:
            self._prefill.freed_early(request_id)
        return bool(unpublished)

    def verify_now(self, requests: Sequence[Request]) -> None:
        super().verify_now(requests)
        if not self.runs_ahead:
            self._checker.wait_for_verdicts()

    def is_idle(self) -> bool:
        return super().is_idle() and not self._unpublished

    def advance(self) -> None:
        super().advance()
        self._publish()

    def drain(self) -> None:
        """The engine goes on taking steps until `is_idle`."""

    def poll(self) -> Completions:
        self.advance()
        return super().poll()

    def decisions(self) -> list[Decision]:
        self._awaited.clear()
        decisions = super().decisions()
        self._publish()
        return decisions

    def first_unchecked_step(self) -> int | None:
        return self._checker.first_open_step

    def sleep(self) -> None:
        self._checker.stop()
        self._is_asleep = True

    def wake(self) -> None:
        if self._is_asleep:
            self._checker.connect()
            self._is_asleep = False

    def _new_checker(self, more_checks: list[CheckType], settings: GuardSettings) -> Checker:
        checks = *_CHECKS, *more_checks
        reporter = Reporter(checks, settings.identity, settings.collectors, settings.evidence_dir)
        checker = SidecarChecker(reporter, settings.check_timeout, self._cache.pools, settings.sidecar_path)
        self._cache.pools = checker.pools
        return checker

    def _publish(self) -> None:
        for request_id, seal in list(self._unpublished.items()) if self._unpublished else ():
            first_open = self._checker.first_open_step
            if not seal.op.is_over or (first_open is not None and first_open <= seal.moment.step):
                continue
            del self._unpublished[request_id]
            if seal.is_sent:
                self._prefill.freed_early(request_id)
                self._prefill.released.add(request_id)
            envelope = {"seals": list(seal.entries().values()), "is_spoiled": self._is_spoiled(seal.op)}
            self._checker.publish(seal.key, msgspec.json.encode(envelope), partial(self._recheck, seal))

    def _is_spoiled(self, seal: Op) -> bool:
        """A seal that has NaN says so itself, and gives the better incident."""
        tables = {table.pool: table for _, table in self.blocks.tables}
        known = ((tables[own.pool], own.blocks) for own in seal.check.slots if own.pool in tables)
        return not seal.is_corrupt and any((table.states[blocks] == BAD).any() for table, blocks in known)

    def _recheck(self, seal: _Unpublished) -> None:
        if (check := seal.op.check).seals:
            again = self._prefill.recheck_of(check.seals[0], check.slots)
            self._checker.add(again, check.request_id, self.blocks.note_bad_blocks, seal.moment)
