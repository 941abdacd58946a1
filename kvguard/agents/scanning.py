"""A check of a worker's own blocks that has nothing but a scan to go by."""

import threading
from collections.abc import Sequence
from dataclasses import replace

from kvguard.agents.agent import Check, Work
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict, verdict_of_scan
from kvguard.events.tally import CheckType
from kvguard.evidence import Sample
from kvguard.kernels import Job
from kvguard.pool import Finding, Report


class Scanning(Check[Verdict]):
    """Each sample is one span of rows that runs to the end of its blocks."""

    def __init__(self, type: CheckType, kind: str, samples: list[Sample], zero: bool) -> None:
        self.type, self._kind, self._zero = type, kind, zero
        self._samples = [sample for sample in samples if sample.bounds]
        self._caller = threading.get_ident()
        self._dirty: list[list[int]] = []

    def jobs(self) -> Work:
        return [
            (pool, [Job(blocks, bounds, pool.all_layers, False)]) for pool, blocks, bounds in self._samples
        ]

    def conclude(self, reports: list[list[Report]]) -> tuple[Verdict, Verdict]:
        self._dirty = [list({found.block: None for found in report.findings}) for (report,) in reports]
        verdict = verdict_of_scan([report for (report,) in reports], self._kind, "worker")
        return verdict, verdict

    def give_up(self, verdict: Verdict) -> Verdict:
        return verdict

    def evidence(self) -> tuple[list[Sample], Sequence[Seal]]:
        return self._samples, ()

    def repair(self, answer: Verdict) -> Verdict:
        if not self._zero or answer.status != "corrupt":
            return answer
        for (pool, _, bounds), blocks in zip(self._samples, self._dirty, strict=True):
            if blocks:
                pool.zero_from(
                    blocks, bounds[0] % pool.layout.block_size, threading.get_ident() != self._caller
                )
        return replace(answer, detail=f"{answer.detail}; now zeroed")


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
