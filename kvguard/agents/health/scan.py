"""Scans a worker's own blocks for NaN and Inf, and zeroes the dirty ones where that is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvguard.agents.blame import scan_verdict
from kvguard.agents.execution import Check, Jobs, ReadBytes
from kvguard.agents.verdict import Policy, Verdict
from kvguard.check_types import CheckType, FindingKind
from kvguard.events.messages import ZEROED
from kvguard.kernels import FirstPass, Job
from kvguard.pool import Finding, KVPool, Report, RequestSlots


class ScanCheck(Check[Verdict]):
    """Each of its slots is one span of rows that runs to the end of a block.

    One that `scrubs` has no evidence, since the engine writes to its blocks at once.
    """

    is_explained: Callable[[], bool] = bool  # by another check's finding

    def __init__(
        self,
        kind: FindingKind,
        slots: Sequence[RequestSlots],
        zero: bool,
        policy: Policy,
        scrubs: bool = False,
    ) -> None:
        self._type = self.type = CheckType.RECYCLE if kind is FindingKind.STALE_BLOCK else CheckType.POOL
        self._kind = kind
        self._scanned = [own for own in slots if own.bounds]
        self.slots = () if scrubs else self._scanned
        self.zero = zero
        self.policy = policy
        self.scrubs = scrubs
        self.reads_in_turn = kind is FindingKind.WARMUP_RESIDUE

    def jobs(self) -> Jobs:
        return [
            (own.pool, [Job(own.blocks, own.bounds, own.pool.all_layers, False)]) for own in self._scanned
        ]

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        scanned = unscanned = 0
        for (pool, _, (start, stop), *_), (answer,) in zip(self._scanned, answers, strict=True):
            if answer.suspects:
                return None
            scanned += (stop - start) * pool.row_bytes[0]
            unscanned += (stop - start) * pool.row_bytes[1]
        return (scanned, unscanned) if scanned else None

    def reports(self, pool: KVPool, jobs: list[Job], answers: list[FirstPass]) -> list[Report]:
        (report,) = pool.reports(jobs, answers)
        is_brief = self.scrubs or self._kind is FindingKind.WARMUP_RESIDUE
        return [_one_finding_a_block(report) if is_brief else report]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        self._reports = [report for (report,) in reports]
        self.is_repeat |= self.is_explained()
        groups = (own.pool.layout.group for own in self._scanned)
        return scan_verdict(self._type, self._kind, list(zip(groups, self._reports, strict=True)))

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        """Slots that no token holds are harmless once they are zeroed, so no policy rejects their request."""
        is_zeroed = self.zero
        if self.zero and not self.scrubs:
            for place, report in enumerate(self._reports):
                if dirty := [*{found.block: None for found in report.findings}, *report.unlocated]:
                    is_zeroed &= self._zero(place, dirty, in_background)
        return replace(verdict, detail=verdict.detail + ZEROED, action="continue") if is_zeroed else verdict

    def _zero(self, place: int, blocks: Sequence[int], in_background: bool) -> bool:
        """Zeroes the dirty blocks of one of its slots, and says whether it has zeroed all."""
        pool, _, (start, _), *_ = self._scanned[place]
        pool.zero_from(blocks, start % pool.layout.block_size, in_background)
        return True


def tails(request: Sequence[RequestSlots], zero: bool) -> tuple[list[RequestSlots], bool]:
    """Returns the slots of a request's last blocks that lie past its last token, and whether to zero them."""
    found = [
        slots._replace(bounds=(slots.rows, slots.rows + unwritten))
        for slots in request
        if slots.rows in slots.bounds[-1:] and (unwritten := -slots.rows % slots.pool.layout.block_size)
    ]
    # An opaque block's rows need not be tokens, so no part of it is known to be unwritten.
    return found, zero and not any(slots.pool.layout.has_opaque_layers for slots in found)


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
