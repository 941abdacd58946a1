"""Keeps a digest of each full block, and compares blocks with what was kept."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvguard.agents.blame import local_finding, scan_verdict
from kvguard.agents.execution import BlockClaims, Check, Jobs
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health import block_identity
from kvguard.agents.health.block_identity import LOW, Difference
from kvguard.agents.health.sweep import Sweep
from kvguard.agents.verdict import (
    EMPTY,
    Policy,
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
_MEANINGS = {
    "format": "another format",
    "kv_scales": "other KV scales",
    "token_ids": "other token ids",
    "extra_keys": "other extra_keys",
}


class KeptBlock(NamedTuple):
    pool: KVPool
    block: int
    digest: int | None = None  # as `block_identity` describes it
    asked: int = 0  # the content that the caller takes the block for, in the same form


class BlockDigestTable:
    """Has an entry of 9 bytes for each block, or of 25 once a digest is bound to tokens or keys.

    Pools over the same memory share their blocks' entries, unless `shares` is off.
    """

    def __init__(self, pools: Sequence[KVPool], shares: bool = True) -> None:
        memory = {pool: {buffer.data_ptr() for buffer in pool.buffers if shares} for pool in pools}
        self._pools, self._tags = pools, {pool: tag for tag, pool in enumerate(pools, 1)}
        self.starts, size = dict[KVPool, int](), 0  # a block's entry is its pool's start plus its id
        for pool in pools:
            alike = (other for other in self.starts if other.layout.num_blocks == pool.layout.num_blocks)
            twin = next((other for other in alike if memory[other] & memory[pool]), None)
            self.starts[pool] = self.starts[twin] if twin else size
            size += 0 if twin else pool.layout.num_blocks
        self._digests, self._kept_by = array("Q", [0]) * size, bytearray(size)  # a pool's tag, or 0
        self._sweep, self.claims = Sweep(size, _MAX_VISITS, _MAX_VISITS), BlockClaims()
        self._contents = array("Q")  # two words for each entry
        self._lasting: dict[int, tuple[FindingKind, str]] = {}  # with the request that it was reported for
        self.format_tags = {pool: block_identity.format_tag(pool.layout) for pool in pools}

    @property
    def nbytes(self) -> int:
        return len(self._kept_by) * (1 + self._digests.itemsize) + 8 * len(self._contents)

    def forget(self, pool: KVPool, blocks: Iterable[int]) -> None:
        gone = set(map(self.starts[pool].__add__, blocks))
        with self.claims.lock:
            for entry in gone:
                self._kept_by[entry] = 0
            for entry in gone & self._lasting.keys() if self._lasting else ():
                del self._lasting[entry]
            self.claims.revoke(gone)

    def keep(self, pool: KVPool, block: int, digest: int) -> None:
        entry = self.starts[pool] + block
        if digest > LOW and not self._contents:
            self._contents = array("Q", [0]) * (2 * len(self._digests))
        if self._contents:
            self._contents[2 * entry], self._contents[2 * entry + 1] = digest >> 64 & LOW, digest >> 128 & LOW
        self._digests[entry] = digest & LOW
        self._kept_by[entry] = self._tags[pool]  # last, in case the process forks here

    def is_repeat(self, read: Iterable[int], verdict: Verdict, request_id: str) -> bool:
        """Takes note of a verdict on these entries, and says whether all of it was already reported."""
        groups = verdict.bad_blocks_by_group
        bad = {start + b for pool, start in self.starts.items() for b in groups.get(pool.layout.group, ())}
        with self.claims.lock:
            is_known = all(self._lasting.get(entry) == (verdict.kind, request_id) for entry in bad)
            for entry in read if self._lasting else ():
                self._lasting.pop(entry, None)
            if verdict.kind:
                self._lasting.update(dict.fromkeys(bad, (verdict.kind, request_id)))
        return bool(bad) and is_known

    def mark_reported(self, pool: KVPool, block: int) -> None:
        """Makes the sweep pass over the block from now on, so that one fault is one finding."""
        if self._kept_by[entry := self.starts[pool] + block]:
            self._kept_by[entry] |= _REPORTED

    def get(self, pool: KVPool, block: int, asked: int = 0) -> KeptBlock:
        entry = self.starts[pool] + block
        if self._kept_by[entry] & ~_REPORTED != self._tags[pool]:
            return KeptBlock(pool, block, None, asked)
        tokens, keys = self._contents[2 * entry : 2 * entry + 2] or (0, 0)
        return KeptBlock(pool, block, self._digests[entry] | tokens << 64 | keys << 128, asked)

    def next_to_sweep(self, budget: int) -> list[KeptBlock]:
        costs = {tag: pool.layout.block_bytes for pool, tag in self._tags.items()}
        entries = self._sweep.next_blocks(lambda entry: costs.get(self._kept_by[entry]), budget)
        pools = ((self._pools[self._kept_by[entry] - 1], entry) for entry in entries)
        return [self.get(pool, entry - self.starts[pool]) for pool, entry in pools]


class DigestCheck(Check[Verdict]):
    """With no `kind`, it records the blocks' digests. With one, it compares them and names a difference so.

    A block is digested as if it were a request's first, so that it compares in any place and under any id.
    """

    def __init__(
        self,
        table: BlockDigestTable,
        blocks: Sequence[KeptBlock],
        kind: FindingKind | None,
        fingerprint: Fingerprint,
        policy: Policy,
    ) -> None:
        # To record a digest compares nothing, so it counts only as a scan of the pool.
        self.type = CheckType.KEPT_DIGEST if kind else CheckType.POOL
        self._table, self._kind, self._fingerprint, self.policy = table, kind, fingerprint, policy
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
            self, (table.starts[pool] + block for pool, block, *_ in self._blocks)
        )

    def jobs(self) -> Jobs:
        self._scales = self._fingerprint.read_scales() if self.slots else dict
        return [
            (pool, [Job((block,), (0, pool.layout.block_size), pool.all_layers, True) for block in blocks])
            for pool, blocks, *_ in self.slots
        ]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        read = zip(self._blocks, (report for own in reports for report in own), strict=True)
        scales, formats = self._scales(), self._table.format_tags
        self._tags = {p: formats[p] | block_identity.scales_tag(p.layout, scales) for p, *_ in self.slots}
        with self._table.claims.lock:
            starts = self._table.starts
            current = [
                (kept, report) for kept, report in read if starts[kept.pool] + kept.block in self._claimed
            ]
            verdict = self._compare(current, self._kind) if self._kind else self._record(current)
            self.is_repeat = self._table.is_repeat(self._claimed, verdict, self.request_id)
        return unless_taken_back(verdict, len(current) < len(self._blocks))

    def finish(self, verdict: Verdict) -> Verdict:
        self._table.claims.release(self)
        return verdict

    def _record(self, read: list[tuple[KeptBlock, Report]]) -> Verdict:
        for (pool, block, _, asked), report in read:
            if report.clean and report.digest:
                self._table.keep(pool, block, report.digest.total ^ self._tags[pool] | asked)
        scans = [(kept.pool.layout.group, report) for kept, report in read]
        verdict = scan_verdict(CheckType.KEPT_DIGEST, FindingKind.NON_FINITE, scans)
        if verdict.status == "corrupt":
            self.type = CheckType.KEPT_DIGEST
        return verdict

    def _compare(self, read: list[tuple[KeptBlock, Report]], kind: FindingKind) -> Verdict:
        reports, bad, unknown = [report for _, report in read], list[tuple[KeptBlock, Difference]](), 0
        for kept, report in read:
            if kept.digest is None and report.clean:
                unknown += 1
            elif differs := self._compare_block(kept, report):
                bad.append((kept, differs))
        if bad:
            blocks = bad_block_fields((kept.pool.layout.group, kept.block) for kept, _ in bad)
            fields = blocks | coverage_fields(reports)
            if not (changed := [kept for kept, differs in bad if differs == "bytes"]):
                (kept, differs), kind = bad[0], FindingKind.CONFIG_MISMATCH
                detail = f"block {kept.block} is intact, but its digest was kept for {_MEANINGS[differs]}"
                return local_finding(CheckType.KEPT_DIGEST, kind, differs=differs, detail=detail, **fields)
            if all(report.clean for report in reports):
                fields["detail"] = f"block {changed[0].block} differs from its kept digest"
            else:
                fields |= place_fields(
                    [finding for report in reports for finding in report.findings], reports
                )
            was_kept = any(kept.digest is not None for kept in changed)
            return local_finding(
                CheckType.KEPT_DIGEST, kind if was_kept else FindingKind.NON_FINITE, **fields
            )
        if unknown:
            detail = f"{unknown} of the blocks have no kept digest"
            return Verdict(
                status="unverified", reason=Reason.NOT_KEPT, detail=detail, **coverage_fields(reports)
            )
        return Verdict(status="ok", **coverage_fields(reports)) if read else EMPTY

    def _compare_block(self, kept: KeptBlock, report: Report) -> Difference | None:
        """Leaves the table with what the block should hold, so that a bad block's next hit is bad too."""
        (pool, block, digest, asked), tag = kept, self._tags[kept.pool]
        if digest is None or not report.digest:
            return "bytes"
        differs = block_identity.difference(digest, total := report.digest.total, tag, asked)
        own = digest if differs else block_identity.completed(digest & ~LOW | total ^ tag, asked)
        self._table.keep(pool, block, own)
        if differs in ("bytes", "format", "kv_scales"):
            self._table.mark_reported(pool, block)
        return differs
