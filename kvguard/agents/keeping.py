"""Checks of full blocks against the digests that were kept of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kvguard.agents.agent import Check, Work
from kvguard.agents.checks import KEPT
from kvguard.agents.ledger import Ledger
from kvguard.agents.scanning import unless_taken_back
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import EMPTY, Verdict, bad_blocks_of, coverage_of, place_of, verdict_of_scan
from kvguard.evidence import Sample
from kvguard.kernels import Job
from kvguard.pool import KVPool, Report


class Entry(NamedTuple):
    owner: int  # its pool's place among the watch's
    block: int
    expected: int | None


class Keeping(Check[Verdict]):
    """With no `kind` it keeps the blocks' digests. With one it compares them, and names a difference so.

    A block is digested as if it were a request's first, so that it compares in any place and under any id.
    """

    type = KEPT

    def __init__(
        self, pools: Sequence[KVPool], ledger: Ledger, entries: Sequence[Entry], kind: str | None
    ) -> None:
        self._pools, self._ledger, self._kind = pools, ledger, kind
        self._entries = [[each for each in entries if each.owner == owner] for owner in range(len(pools))]
        self._claim = ledger.claim((entry.owner, entry.block) for entry in entries)

    def jobs(self) -> Work:
        return [
            (
                pool,
                [
                    Job((entry.block,), (0, pool.layout.block_size), pool.all_layers, True)
                    for entry in entries
                ],
            )
            for pool, entries in zip(self._pools, self._entries, strict=True)
        ]

    def conclude(self, reports: list[list[Report]]) -> tuple[Verdict, Verdict]:
        read = [pair for both in zip(self._entries, reports, strict=True) for pair in zip(*both, strict=True)]
        with self._ledger.lock:
            self._ledger.release(self._claim)
            current = [pair for pair in read if self._ledger.holds(self._claim, pair[0].owner, pair[0].block)]
            verdict = self._compared(current) if self._kind else self._kept(current)
        verdict = unless_taken_back(verdict, len(current) < len(read))
        return verdict, verdict

    def give_up(self, verdict: Verdict) -> Verdict:
        self._ledger.release(self._claim)
        return verdict

    def evidence(self) -> tuple[list[Sample], Sequence[Seal]]:
        pairs = zip(self._pools, self._entries, strict=True)
        return [
            Sample(pool, [each.block for each in own], (0, len(own) * pool.layout.block_size))
            for pool, own in pairs
            if own
        ], ()

    def _group(self, entry: Entry) -> int:
        return self._pools[entry.owner].layout.group

    def _kept(self, read: list[tuple[Entry, Report]]) -> Verdict:
        for entry, report in read:
            if report.clean and report.digest:
                self._ledger.keep(entry.owner, entry.block, report.digest.total)
        verdict = verdict_of_scan(
            [(self._group(entry), report) for entry, report in read], "non_finite", "worker"
        )
        return (
            replace(verdict, status="ok", reason=None, detail="") if verdict.reason == "opaque" else verdict
        )

    def _compared(self, read: list[tuple[Entry, Report]]) -> Verdict:
        coverage, bad, unknown = coverage_of([report for _, report in read]), [], 0
        for entry, report in read:
            if report.clean and entry.expected is None:
                unknown += 1
            elif report.digest and report.digest.total == entry.expected:
                self._ledger.keep(entry.owner, entry.block, report.digest.total)
            else:
                bad.append(entry)
                self._ledger.mark_reported(entry.owner, entry.block)
        if bad:
            findings = [finding for _, report in read for finding in report.findings]
            place = (
                place_of(findings)
                if findings
                else {"detail": f"block {bad[0].block} differs from its kept digest"}
            )
            proven = any(entry.expected is not None for entry in bad)
            verdict = Verdict(
                status="corrupt",
                **bad_blocks_of((self._group(entry), entry.block) for entry in bad),
                **place,
                **coverage,
            )
            return (
                replace(verdict, kind=self._kind, blame="receiver")
                if proven
                else replace(verdict, kind="non_finite", blame="worker")
            )
        if unknown:
            return Verdict(
                status="unverified",
                reason="not_kept",
                detail=f"{unknown} of the blocks have no kept digest",
                **coverage,
            )
        return Verdict(status="ok", **coverage) if read else EMPTY
