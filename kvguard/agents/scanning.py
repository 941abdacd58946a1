"""A check of a worker's own blocks that has nothing but a scan to go by."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvguard.agents.agent import Check, Work
from kvguard.agents.checks import RECYCLE
from kvguard.agents.ledger import Ledger
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict, verdict_of_scan
from kvguard.events.tally import CheckType
from kvguard.evidence import Sample
from kvguard.kernels import Job
from kvguard.pool import Finding, KVPool, Report


class Scanning(Check[Verdict]):
    """Each sample is one span of rows that runs to the end of a block. Its key is its owner in the ledger."""

    def __init__(
        self, type: CheckType, kind: str, ledger: Ledger, samples: list[tuple[int, Sample]], zero: bool
    ) -> None:
        self.type, self._kind, self._ledger, self._zero = type, kind, ledger, zero
        self._samples = [(owner, sample) for owner, sample in samples if sample.bounds]
        self._caller = threading.get_ident()
        self._claim = ledger.claim(
            (owner, block)
            for owner, (pool, blocks, (start, stop)) in self._samples
            for block in blocks[start // pool.layout.block_size : stop // pool.layout.block_size]
        )
        self._claimed = len(self._claim.entries)

    def jobs(self) -> Work:
        return [
            (pool, [Job(blocks, bounds, pool.all_layers, False)])
            for _, (pool, blocks, bounds) in self._samples
        ]

    def conclude(self, reports: list[list[Report]]) -> tuple[Verdict, Verdict]:
        scans, self._dirty = [], []
        for (owner, sample), (report,) in zip(self._samples, reports, strict=True):
            current = [each for each in report.findings if self._ledger.holds(self._claim, owner, each.block)]
            scans.append((sample.pool.layout.group, replace(report, findings=current)))
            self._dirty.append({each.block for each in current})
        verdict = unless_taken_back(
            verdict_of_scan(scans, self._kind, "worker"), len(self._claim.entries) < self._claimed
        )
        return verdict, verdict

    def give_up(self, verdict: Verdict) -> Verdict:
        return verdict

    def evidence(self) -> tuple[list[Sample], Sequence[Seal]]:
        return [sample for _, sample in self._samples], ()

    def repair(self, answer: Verdict) -> Verdict:
        with self._ledger.lock:  # so that no block gets a new owner between the question and the zeroing
            self._ledger.release(self._claim)
            if not self._zero or answer.status != "corrupt":
                return answer
            for (owner, (pool, _, bounds)), dirty in zip(self._samples, self._dirty, strict=True):
                if blocks := [block for block in dirty if self._ledger.holds(self._claim, owner, block)]:
                    pool.zero_from(
                        blocks, bounds[0] % pool.layout.block_size, threading.get_ident() != self._caller
                    )
        return replace(answer, detail=f"{answer.detail}; now zeroed")


class Scrubbing(Check[Verdict]):
    """A scan of recycled blocks that is ordered before the new owner's writes, and so needs no claim."""

    type = RECYCLE

    def __init__(self, sample: Sample, zero: bool) -> None:
        self._sample, self._zero = sample, zero

    def jobs(self) -> Work:
        pool, blocks, bounds = self._sample
        return [(pool, [Job(blocks, bounds, pool.all_layers, False)])] if bounds else []

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Callable[[], list[Report]]:
        return pool.scrub(jobs[0], self._zero)

    def conclude(self, reports: list[list[Report]]) -> tuple[Verdict, Verdict]:
        scans = [(self._sample.pool.layout.group, one_finding_a_block(report)) for (report,) in reports]
        verdict = verdict_of_scan(scans, "stale_block", "worker")
        if self._zero and verdict.findings:
            verdict = replace(verdict, detail=f"{verdict.detail}; now zeroed")
        return verdict, verdict

    def give_up(self, verdict: Verdict) -> Verdict:
        return verdict

    def evidence(self) -> tuple[list[Sample], Sequence[Seal]]:
        """By now the blocks are their new owner's."""
        return [], ()


def unless_taken_back(verdict: Verdict, taken_back: bool) -> Verdict:
    if verdict.status == "corrupt" or not taken_back:
        return verdict
    detail = "the engine took blocks back while they were being read"
    return replace(verdict, status="unverified", reason="cache_changed", detail=detail)


def one_finding_a_block(report: Report) -> Report:
    """An uninitialised pool can have millions. The first layer stands for the rest, with all their counts."""
    merged: dict[int, Finding] = {}
    counts: dict[int, tuple[int, int]] = {}
    for found in report.findings:
        merged.setdefault(found.block, found)
        nan, inf = counts.get(found.block, (0, 0))
        counts[found.block] = nan + found.nan, inf + found.inf
    findings = [replace(merged[block], nan=nan, inf=inf) for block, (nan, inf) in counts.items()]
    return replace(report, findings=findings)
