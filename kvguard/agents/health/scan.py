"""Scans a worker's own blocks for NaN and Inf, and zeroes the dirty ones where that is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvguard.agents.blame import scan_verdict
from kvguard.agents.execution import Check, Jobs, ReadBytes, Wait
from kvguard.agents.health.digests import BlockDigestTable
from kvguard.agents.verdict import Policy, Verdict, unless_taken_back
from kvguard.check_types import CheckType, FindingKind
from kvguard.kernels import FirstPass, Job
from kvguard.pool import Finding, KVPool, Report, RequestSlots


class ScanCheck(Check[Verdict]):
    """Each of its slots is one span of rows that runs to the end of a block."""

    type: CheckType

    def __init__(
        self,
        kind: FindingKind,
        table: BlockDigestTable,
        slots: Sequence[RequestSlots],
        zero: bool,
        policy: Policy,
    ) -> None:
        self.type = _check_type(kind)
        self._kind, self._table, self._zero, self.policy = kind, table, zero, policy
        self.slots = [each for each in slots if each.bounds]
        entries = (
            table.starts[pool] + block
            for pool, blocks, (start, stop), *_ in self.slots
            for block in blocks[start // pool.layout.block_size : stop // pool.layout.block_size]
        )
        self._claimed = table.claims.claim(self, entries)
        self._num_blocks = len(self._claimed)

    def jobs(self) -> Jobs:
        return [
            (pool, [Job(blocks, bounds, pool.all_layers, False)]) for pool, blocks, bounds, *_ in self.slots
        ]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        self._scans = []
        for (pool, *_), (report,) in zip(self.slots, reports, strict=True):
            report.findings = [each for each in report.findings if self._claims(pool, each.block)]
            report.unlocated = [block for block in report.unlocated if self._claims(pool, block)]
            self._scans.append((pool.layout.group, report))
        verdict = scan_verdict(self.type, self._kind, self._scans)
        if self._kind is not FindingKind.WARMUP_RESIDUE:
            self.is_repeat = self._table.is_repeat(self._claimed, verdict, self.request_id)
        return unless_taken_back(verdict, len(self._claimed) < self._num_blocks)

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        if not self._zero:
            return verdict
        dirty = [
            {
                self._table.starts[pool] + b
                for b in (*(each.block for each in report.findings), *report.unlocated)
            }
            for (pool, *_), (_, report) in zip(self.slots, self._scans, strict=True)
        ]
        with self._table.claims.zeroing(self, every := set[int]().union(*dirty)) as claimed:
            for (pool, _, (start, _), *_), entries in zip(self.slots, dirty, strict=True):
                if blocks := [entry - self._table.starts[pool] for entry in entries & claimed]:
                    pool.zero_from(blocks, start % pool.layout.block_size, in_background)
        return _zeroed(verdict) if claimed == every else verdict

    def finish(self, verdict: Verdict) -> Verdict:
        self._table.claims.release(self)
        return verdict

    def _claims(self, pool: KVPool, block: int) -> bool:
        return self._table.starts[pool] + block in self._claimed


class WarmUpCheck(ScanCheck):
    """Reads its slots one after another, and keeps few findings, since all of the pool may be dirty."""

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Wait:
        return lambda: [_one_finding_a_block(pool.start(jobs)()[0])]


class ScrubCheck(Check[Verdict]):
    """Scans whole blocks ahead of the engine's next writes. So it claims none, and has no evidence."""

    def __init__(
        self, kind: FindingKind, slots: Sequence[RequestSlots], zeroes: bool, policy: Policy
    ) -> None:
        self.type: CheckType | None = _check_type(kind)
        self._kind = kind
        self._slots = [each for each in slots if each.bounds]
        self.zeroes = zeroes  # as it reads, and not in `repair`
        self.policy = policy

    def jobs(self) -> Jobs:
        return [
            (pool, [Job(blocks, bounds, pool.all_layers, False)]) for pool, blocks, bounds, *_ in self._slots
        ]

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Wait:
        wait = pool.scrub(jobs[0], self.zeroes)
        return lambda: pool.reports(jobs, wait())

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        scanned = unscanned = 0
        for (pool, _, (start, stop), *_), (answer,) in zip(self._slots, answers, strict=True):
            if answer.suspects:
                return None
            scanned += (stop - start) * pool.row_bytes[0]
            unscanned += (stop - start) * pool.row_bytes[1]
        return (scanned, unscanned) if scanned else None

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        scans = [
            (slots.pool.layout.group, _one_finding_a_block(report))
            for slots, (report,) in zip(self._slots, reports, strict=True)
        ]
        return scan_verdict(_check_type(self._kind), self._kind, scans)

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        return _zeroed(verdict) if self.zeroes else verdict

    def finish(self, verdict: Verdict) -> Verdict:
        return verdict


class TailCheck(ScrubCheck):
    """Scans past the last token of a request that is held. So it is an ordinary read, which zeroes later."""

    def __init__(self, request: Sequence[RequestSlots], zero: bool) -> None:
        self.slots, self.zero = tails(request, zero)
        super().__init__(FindingKind.DIRTY_TAIL, self.slots, False, Policy())
        self.is_explained: Callable[[], bool] = bool  # by a finding in the request's own tokens

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        self.is_repeat = self.is_explained()
        return super().conclude(reports)

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        if not self.zero:
            return verdict
        for pool, _, (start, _), *_ in self.slots:
            if blocks := verdict.bad_blocks_by_group.get(pool.layout.group):
                pool.zero_from(blocks, start % pool.layout.block_size, in_background)
        return _zeroed(verdict)


def tails(request: Sequence[RequestSlots], zero: bool) -> tuple[list[RequestSlots], bool]:
    """Returns the slots of a request's last blocks that lie past its last token, and whether to zero them."""
    found = [
        slots._replace(bounds=(slots.rows, slots.rows + unwritten))
        for slots in request
        if slots.rows in slots.bounds[-1:] and (unwritten := -slots.rows % slots.pool.layout.block_size)
    ]
    # An opaque block's rows need not be tokens, so no part of it is known to be unwritten.
    return found, zero and not any(slots.pool.layout.has_opaque_layers for slots in found)


def _check_type(kind: FindingKind) -> CheckType:
    return CheckType.RECYCLE if kind is FindingKind.STALE_BLOCK else CheckType.POOL


def _zeroed(verdict: Verdict) -> Verdict:
    """Slots that no token holds are harmless once they are zeroed, so no policy rejects their request."""
    return replace(verdict, detail=f"{verdict.detail}; now zeroed", action="continue")


def _one_finding_a_block(report: Report) -> Report:
    """Lets a block's first layer stand for the rest, with all their counts. A new pool can have millions."""
    if not report.findings:
        return report
    merged: dict[int, Finding] = {}
    counts: dict[int, tuple[int, int]] = {}
    for found in report.findings:
        merged.setdefault(found.block, found)
        nan, inf = counts.get(found.block, (0, 0))
        counts[found.block] = nan + found.nan, inf + found.inf
    findings = [replace(merged[block], nan=nan, inf=inf) for block, (nan, inf) in counts.items()]
    return replace(report, findings=findings)
