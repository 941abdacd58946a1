"""Scans a worker's pool where no digest helps: for stale NaN, for fp8 out of range, and for stale state."""

import time
from collections.abc import Sequence, Set

from kvguard.agents import Verdict, Watch
from kvguard.agents.blame import local_finding
from kvguard.agents.checker import Checker
from kvguard.agents.execution import Op
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health.fp8_range import Fp8RangeCheck, Fp8Sampler
from kvguard.agents.health.scan import ScanCheck, tails
from kvguard.agents.verdict import Policy
from kvguard.check_types import CheckType, FindingKind
from kvguard.integrations.common.cache_spec import NULL_BLOCK
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import ByGroup, NewBlocks, Running
from kvguard.integrations.common.settings import GuardSettings
from kvguard.kernels import DeviceIds
from kvguard.layout.arguments import block_ids
from kvguard.pool import KVPool, Report, RequestSlots

_SAMPLE_SECONDS = 1.0
_STOPS_NOBODY = Policy()


class _Scrub(ScanCheck):
    """NaN in the blocks that a rejected request has given back is no new finding."""

    reported: set[int] = set()  # noqa: RUF012

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        verdict = super().conclude(reports)
        if verdict.bad_blocks and self.reported.issuperset(verdict.bad_blocks):
            self.type = None
        self.reported.difference_update(verdict.bad_blocks)
        return verdict


class PoolScans:
    """`WorkerGuard` says what each method is for."""

    def __init__(
        self, cache: WorkerPools, checker: Checker, fingerprint: Fingerprint, settings: GuardSettings
    ) -> None:
        self._cache = cache
        self._checker = checker
        self._fingerprint = fingerprint
        self._settings = settings
        self.enforces = settings.controls.enforces
        # A state's block is rightly stale until its request's first step has written it.
        self._scrubbed = [
            (group, pool)
            for group, pool in zip(cache.groups, cache.pools, strict=True)
            if pool.row_bytes[0] and not pool.layout.is_state and (cache.engine_zeroes or not cache.overlaid)
        ]
        self._samplers = {pool: Fp8Sampler(pool) for pool in cache.fp8_pools}
        self.rejected_blocks = set[int]()
        self._is_warm = False
        self._is_null_dirty = False
        self._sample_due = 0.0

    def summary(self) -> str:
        if self._cache.overlaid:
            but = "scanned only as the engine zeroes them" if self._cache.engine_zeroes else "not scanned"
            return f"the pool: stale bytes are {but}, because cache groups of unlike formats share them"
        return "the pool: all checks"

    def warmed_up(self) -> None:
        cache, settings = self._cache, self._settings
        was_warm, self._is_warm = self._is_warm, True
        if cache.overlaid or cache.engine_zeroes or was_warm:
            return
        watch = Watch(
            cache.pools,
            zero=self.enforces,
            policy="observe",
            on_unverified="continue",
            identity=settings.identity,
            collector=settings.collector,
            evidence=settings.evidence_dir,
        )
        watch.warmed_up(first_block=NULL_BLOCK + cache.separate_pools)

    def rejected(self, blocks: Sequence[int]) -> None:
        self.rejected_blocks.update(blocks)

    def allocated(
        self, to_compute: NewBlocks, to_load: Sequence[int], overwritten: Set[int], is_on: bool
    ) -> None:
        for group, pool in self._scrubbed if is_on else ():
            blocks = to_compute.get(group)
            if blocks and overwritten:
                blocks = [
                    block for block in blocks if block not in overwritten or block in self.rejected_blocks
                ]
            if type(blocks) is DeviceIds:
                self._scrub(pool, blocks, self.rejected_blocks)
            elif blocks:
                self._scrub(pool, blocks, self.rejected_blocks.intersection(blocks))
        if self.rejected_blocks:
            on_host = (blocks for blocks in to_compute.values() if type(blocks) is not DeviceIds)
            self.rejected_blocks.difference_update(to_load, *on_host)

    def tail(self, request: Sequence[RequestSlots]) -> ScanCheck | None:
        """A transfer brings whole blocks, with whatever they hold past the last token."""
        slots, zero = tails(request, self.enforces)
        if not slots or self._cache.overlaid:
            return None
        return ScanCheck(FindingKind.DIRTY_TAIL, slots, zero, _STOPS_NOBODY)

    def null_block(self) -> None:
        """Where padding writes to block 0, a healthy server can have NaN there, and so that is no finding."""
        cache = self._cache
        if cache.separate_pools:
            for _, pool in self._scrubbed:
                self._scrub(pool, [NULL_BLOCK], None)
        elif not cache.overlaid:
            slots = [RequestSlots.whole(pool, [NULL_BLOCK]) for pool in cache.pools]
            check = ScanCheck(
                FindingKind.POISONED_NULL_BLOCK, slots, self.enforces, _STOPS_NOBODY, scrubs=True
            )
            check.is_repeat = self._is_null_dirty
            self._checker.add(check, then=self._note_null_block)

    def sample(self, blocks: ByGroup) -> None:
        """Samples a prompt's fp8 values. It takes two blocks, since one may be all padding."""
        if not self.wants_sample():
            return
        for group, pool in zip(self._cache.groups, self._cache.pools, strict=True):
            if pool in self._samplers and (own := blocks.get(group)):
                ends = block_ids({own[0], own[-1]}, pool.layout.num_blocks, "the pool")
                self._checker.add(Fp8RangeCheck(self._samplers[pool], ends, self._fingerprint))
                self._sample_due = time.monotonic() + _SAMPLE_SECONDS

    def wants_sample(self) -> bool:
        return bool(self._samplers) and time.monotonic() >= self._sample_due

    def began(self, request: Running) -> Verdict | None:
        """Before a request's first token, a convolution's inputs are zeros. A short step leaves some."""
        earlier = [
            (name, conv[request.blocks[group], :, : -request.first_tokens])
            for group, (name, conv) in self._cache.convs.items()
            if group in request.blocks and request.first_tokens < conv.shape[2]
        ]
        if stale := next((name for name, inputs in earlier if inputs.any()), None):
            return local_finding(
                CheckType.POOL,
                FindingKind.STATE_NOT_RESET,
                action="fail" if self.enforces else "continue",
                detail=f"the request began from an earlier one's state in layer {stale!r}",
                layer=stale,
            )
        return Verdict(status="ok") if earlier else None

    def _scrub(self, pool: KVPool, blocks: Sequence[int], reported: set[int] | None) -> None:
        if type(blocks) is not DeviceIds or not pool.is_async:
            blocks = block_ids(list(blocks), pool.layout.num_blocks, "the pool")
        slots = [RequestSlots.whole(pool, blocks)]
        check = _Scrub(FindingKind.STALE_BLOCK, slots, self.enforces, _STOPS_NOBODY, scrubs=True)
        if reported is None:
            check.type = None
        else:
            check.reported = reported
        self._checker.add(check)

    def _note_null_block(self, op: Op) -> None:
        self._is_null_dirty = op.is_corrupt
