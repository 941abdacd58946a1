"""Keeps a digest of each full block, and compares blocks with what was kept."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvguard.agents.blame import local_finding, scan_verdict
from kvguard.agents.execution import BlockClaims, Check, Jobs
from kvguard.agents.health.sweep import Sweep
from kvguard.agents.verdict import (
    EMPTY,
    Verdict,
    bad_block_fields,
    coverage_fields,
    place_fields,
    unless_taken_back,
)
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.kernels import Job
from kvguard.pool import KVPool, Report, RequestSlots

_REPORTED = 0x80
MAX_POOLS = _REPORTED - 1
_MAX_VISITS = 4096


class KeptBlock(NamedTuple):
    pool: KVPool
    block: int
    digest: int | None = None


class BlockDigestTable:
    """Has an entry of 9 bytes for each block. Pools over the same memory share their blocks' entries."""

    def __init__(self, pools: Sequence[KVPool]) -> None:
        memory = {pool: {buffer.data_ptr() for buffer in pool.buffers} for pool in pools}
        self._pools, self._tags = pools, {pool: tag for tag, pool in enumerate(pools, 1)}
        self.starts, size = dict[KVPool, int](), 0  # a block's entry is its pool's start plus its id
        for pool in pools:
            alike = (other for other in self.starts if other.layout.num_blocks == pool.layout.num_blocks)
            twin = next((other for other in alike if memory[other] & memory[pool]), None)
            self.starts[pool] = self.starts[twin] if twin else size
            size += 0 if twin else pool.layout.num_blocks
        self._digests, self._kept_by = array("Q", [0]) * size, bytearray(size)  # a pool's tag, or 0
        self._sweep, self.claims = Sweep(size, _MAX_VISITS, _MAX_VISITS), BlockClaims()

    @property
    def nbytes(self) -> int:
        return len(self._kept_by) * (1 + self._digests.itemsize)

    def forget(self, pool: KVPool, blocks: Iterable[int]) -> None:
        gone = set(map(self.starts[pool].__add__, blocks))
        with self.claims.lock:
            for entry in gone:
                self._kept_by[entry] = 0
            self.claims.revoke(gone)

    def keep(self, pool: KVPool, block: int, digest: int) -> None:
        entry = self.starts[pool] + block
        self._kept_by[entry], self._digests[entry] = self._tags[pool], digest

    def mark_reported(self, pool: KVPool, block: int) -> None:
        """Makes the sweep pass over the block from now on, so that one fault is one finding."""
        if self._kept_by[entry := self.starts[pool] + block]:
            self._kept_by[entry] |= _REPORTED

    def get(self, pool: KVPool, block: int) -> KeptBlock:
        entry = self.starts[pool] + block
        is_kept = self._kept_by[entry] & ~_REPORTED == self._tags[pool]
        return KeptBlock(pool, block, self._digests[entry] if is_kept else None)

    def next_to_sweep(self, budget: int) -> list[KeptBlock]:
        costs = {tag: pool.layout.block_bytes for pool, tag in self._tags.items()}
        entries = self._sweep.next_blocks(lambda entry: costs.get(self._kept_by[entry]), budget)
        pools = ((self._pools[self._kept_by[entry] - 1], entry) for entry in entries)
        return [self.get(pool, entry - self.starts[pool]) for pool, entry in pools]


class DigestCheck(Check[Verdict]):
    """With no `kind`, it records the blocks' digests. With one, it compares them and names a difference so.

    A block is digested as if it were a request's first, so that it compares in any place and under any id.
    """

    type = CheckType.KEPT_DIGEST

    def __init__(
        self, table: BlockDigestTable, blocks: Sequence[KeptBlock], kind: FindingKind | None
    ) -> None:
        self._table, self._kind = table, kind
        self._blocks = [
            each
            for pool in table.starts
            for each in blocks
            if each.pool is pool and each.block != pool.layout.null_block
        ]
        by_pool = (
            (pool, [each.block for each in self._blocks if each.pool is pool]) for pool in table.starts
        )
        self.slots = [RequestSlots.whole(pool, own) for pool, own in by_pool if own]
        self._claimed = table.claims.claim(
            self, (table.starts[pool] + block for pool, block, _ in self._blocks)
        )

    def jobs(self) -> Jobs:
        return [
            (pool, [Job((block,), (0, pool.layout.block_size), pool.all_layers, True) for block in blocks])
            for pool, blocks, *_ in self.slots
        ]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        read = zip(self._blocks, (report for own in reports for report in own), strict=True)
        with self._table.claims.lock:
            starts = self._table.starts
            current = [
                (kept, report) for kept, report in read if starts[kept.pool] + kept.block in self._claimed
            ]
            verdict = self._compare(current, self._kind) if self._kind else self._record(current)
        return unless_taken_back(verdict, len(current) < len(self._blocks))

    def finish(self, verdict: Verdict) -> Verdict:
        self._table.claims.release(self)
        return verdict

    def _record(self, read: list[tuple[KeptBlock, Report]]) -> Verdict:
        for (pool, block, _), report in read:
            if report.clean and report.digest:
                self._table.keep(pool, block, report.digest.total)
        scans = [(kept.pool.layout.group, report) for kept, report in read]
        verdict = scan_verdict(CheckType.KEPT_DIGEST, FindingKind.NON_FINITE, scans)
        return (
            replace(verdict, status="ok", reason=None, detail="")
            if verdict.reason is Reason.OPAQUE
            else verdict
        )

    def _compare(self, read: list[tuple[KeptBlock, Report]], kind: FindingKind) -> Verdict:
        coverage, bad, unknown = coverage_fields([report for _, report in read]), [], 0
        for kept, report in read:
            if report.clean and kept.digest is None:
                unknown += 1
            elif report.digest and report.digest.total == kept.digest:
                self._table.keep(kept.pool, kept.block, kept.digest)
            else:
                bad.append(kept)
                self._table.mark_reported(kept.pool, kept.block)
        if bad:
            findings = [finding for _, report in read for finding in report.findings]
            detail = f"block {bad[0].block} differs from its kept digest"
            return local_finding(
                CheckType.KEPT_DIGEST,
                kind if any(kept.digest is not None for kept in bad) else FindingKind.NON_FINITE,
                **bad_block_fields((kept.pool.layout.group, kept.block) for kept in bad),
                **(place_fields(findings) if findings else {"detail": detail}),
                **coverage,
            )
        if unknown:
            detail = f"{unknown} of the blocks have no kept digest"
            return Verdict(status="unverified", reason=Reason.NOT_KEPT, detail=detail, **coverage)
        return Verdict(status="ok", **coverage) if read else EMPTY
