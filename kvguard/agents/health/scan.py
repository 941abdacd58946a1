"""Scans a worker's own blocks for NaN and Inf, and zeroes the dirty ones where that is asked for."""

from collections.abc import Sequence
from dataclasses import replace

from kvguard.agents.blame import scan_verdict
from kvguard.agents.execution import Check, Jobs, Wait
from kvguard.agents.health.digests import BlockDigestTable
from kvguard.agents.verdict import Policy, Verdict, unless_taken_back
from kvguard.check_types import CheckType, FindingKind
from kvguard.kernels import Job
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
        self.type = CheckType.RECYCLE if kind is FindingKind.STALE_BLOCK else CheckType.POOL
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
    """Scans recycled blocks ahead of the next request's writes. So it claims none, and has no evidence."""

    type: CheckType | None = CheckType.RECYCLE

    def __init__(self, slots: RequestSlots, zero: bool, policy: Policy) -> None:
        self._slots, self._zero, self.policy = slots, zero, policy

    def jobs(self) -> Jobs:
        pool, blocks, bounds, *_ = self._slots
        return [(pool, [Job(blocks, bounds, pool.all_layers, False)])] if bounds else []

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Wait:
        return pool.scrub(jobs[0], self._zero)

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        scans = [(self._slots.pool.layout.group, _one_finding_a_block(report)) for (report,) in reports]
        return scan_verdict(CheckType.RECYCLE, FindingKind.STALE_BLOCK, scans)

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        return _zeroed(verdict) if self._zero else verdict

    def finish(self, verdict: Verdict) -> Verdict:
        return verdict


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
