"""Keeps a digest of each full block, and compares blocks with what was kept."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from operator import or_
from typing import NamedTuple

import numpy as np

from kvguard.agents.blame import config_mismatch, local_finding, scan_verdict
from kvguard.agents.execution import BlockClaims, Check, Jobs
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health import block_identity
from kvguard.agents.health.block_identity import LOW, Difference
from kvguard.agents.health.sweep import Sweep
from kvguard.agents.ranges import Run, to_bounds
from kvguard.agents.scales import impossible_scales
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

_ZERO = array("q", [0])
_REPORTED = 0x80
MAX_POOLS = _REPORTED - 1
_MAX_VISITS = 4096
_MEANINGS = {
    "format": "another format",
    "kv_scales": "other KV scales",
    "token_ids": "other token ids",
    "extra_keys": "other extra_keys",
}


class KeptBlocks(NamedTuple):
    """These are some blocks of one pool. Each later column has a value for each block, or is empty."""

    pool: KVPool
    blocks: Sequence[int]
    asked: Sequence[int] = ()  # the content that the caller takes it for, as `block_identity` describes it
    digests: Sequence[int | None] = ()  # that were kept, in the same form
    found: Sequence[int] = ()  # the digest of its bytes now, with its pool's tag

    def where(self, wanted: Sequence[bool]) -> "KeptBlocks":
        return KeptBlocks(self.pool, *[list(compress(column, wanted)) for column in self[1:]])  # type: ignore[arg-type]

    @property
    def bound(self) -> Sequence[int]:
        """Returns the digests that would be kept now."""
        return list(map(or_, self.found, self.asked)) if self.asked else self.found


class BlockDigestTable:
    """Has an entry of 9 bytes for each block, or of 25 once a digest is bound to tokens or keys.

    Pools over the same memory share their blocks' entries.
    """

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
        self._contents = array("Q")  # two words for each entry
        self._lasting: dict[int, tuple[FindingKind, str]] = {}  # with the request that it was reported for
        self.has_impossible_scales = False
        self.format_tags = {pool: block_identity.format_tag(pool.layout) for pool in pools}

    @property
    def nbytes(self) -> int:
        return len(self._kept_by) * (1 + self._digests.itemsize) + 8 * len(self._contents)

    def entries(self, pool: KVPool, blocks: Iterable[int]) -> Iterable[int]:
        return map(start.__add__, blocks) if (start := self.starts[pool]) else blocks

    def forget(self, pool: KVPool, blocks: Iterable[int]) -> None:
        gone, kept_by = set(self.entries(pool, blocks)), self._kept_by
        with self.claims.lock:
            for entry in gone:
                kept_by[entry] = 0
            for entry in gone & self._lasting.keys() if self._lasting else ():
                del self._lasting[entry]
            self.claims.revoke(gone)

    def keep(self, pool: KVPool, blocks: Sequence[int], digests: Sequence[int]) -> None:
        if not self._contents and max(digests, default=0) > LOW:
            self._contents = array("Q", [0]) * (2 * len(self._digests))
        contents, own, kept_by, tag = self._contents, self._digests, self._kept_by, self._tags[pool]
        for entry, digest in zip(self.entries(pool, blocks), digests, strict=True):
            if contents:
                contents[2 * entry], contents[2 * entry + 1] = digest >> 64 & LOW, digest >> 128 & LOW
            own[entry] = digest & LOW
            kept_by[entry] = tag  # last, in case the process forks here

    def is_repeat(self, read: Iterable[int], verdict: Verdict, request_id: str) -> bool:
        """Takes note of a verdict on these entries, and says whether all of it was already reported."""
        if not (verdict.kind or self._lasting):
            return False
        groups = verdict.bad_blocks_by_group
        bad = {start + b for pool, start in self.starts.items() for b in groups.get(pool.layout.group, ())}
        with self.claims.lock:
            is_known = all(self._lasting.get(entry) == (verdict.kind, request_id) for entry in bad)
            for entry in self._lasting.keys() & read:
                del self._lasting[entry]
            if verdict.kind:
                self._lasting.update(dict.fromkeys(bad, (verdict.kind, request_id)))
        return bool(bad) and is_known

    def mark_reported(self, pool: KVPool, block: int) -> None:
        """Makes the sweep pass over the block from now on, so that one fault is one finding."""
        if self._kept_by[entry := self.starts[pool] + block]:
            self._kept_by[entry] |= _REPORTED

    def get(self, pool: KVPool, blocks: Sequence[int]) -> list[int | None]:
        contents, own, kept_by, tag = self._contents, self._digests, self._kept_by, self._tags[pool]
        return [
            None
            if kept_by[entry] & ~_REPORTED != tag
            else own[entry] | contents[2 * entry] << 64 | contents[2 * entry + 1] << 128
            if contents
            else own[entry]
            for entry in self.entries(pool, blocks)
        ]

    def next_to_sweep(self, budget: int) -> list[KeptBlocks]:
        costs = {tag: pool.layout.block_bytes for pool, tag in self._tags.items()}
        entries = self._sweep.next_blocks(lambda entry: costs.get(self._kept_by[entry]), budget)
        by_pool = {
            pool: [entry - self.starts[pool] for entry in entries if self._kept_by[entry] == tag]
            for pool, tag in self._tags.items()
        }
        return [KeptBlocks(pool, own, digests=self.get(pool, own)) for pool, own in by_pool.items()]


def job_by_block(pool: KVPool, blocks: Sequence[int], positions: Sequence[int] = ()) -> Job:
    """Digests each block by itself. By default as a request's first, so that it compares in any place."""
    bounds = to_bounds((Run(0, pool.layout.block_size, len(blocks)),))
    return Job(blocks, bounds, pool.all_layers, True, positions=positions or _ZERO * len(blocks))


def block_digests(pool: KVPool, report: Report, tag: int) -> list[int]:
    assert report.digest
    sums = np.frombuffer(report.digest.by_range, "<u8").reshape(len(pool.layout.heads), -1)
    digests: list[int] = (np.add.reduce(sums) ^ np.uint64(tag)).tolist()
    return digests


def dirty_blocks(report: Report) -> set[int]:
    return {*(each.block for each in report.findings), *report.unlocated} if not report.clean else set()


Read = tuple[KeptBlocks, Report]


class DigestCheck(Check[Verdict]):
    """With no `kind`, it records the blocks' digests. With one, it compares them, and finds that kind."""

    def __init__(
        self,
        table: BlockDigestTable,
        wanted: Sequence[KeptBlocks],
        kind: FindingKind | None,
        fingerprint: Fingerprint,
        policy: Policy,
    ) -> None:
        # To record a digest compares nothing, so it counts only as a scan of the pool.
        self.type = CheckType.KEPT_DIGEST if kind else CheckType.POOL
        self._table, self._kind, self._fingerprint, self.policy = table, kind, fingerprint, policy
        self._wanted, self.slots, entries = list[KeptBlocks](), [], set[int]()
        for each in wanted:
            if (null := each.pool.layout.null_block) is not None and null in each.blocks:
                each = each.where([block != null for block in each.blocks])
            if each.blocks:
                self._wanted.append(each)
                self.slots.append(RequestSlots.whole(each.pool, each.blocks))
                entries.update(table.entries(each.pool, each.blocks))
        self._claimed, self._num_claimed = table.claims.claim(self, entries), len(entries)

    def jobs(self) -> Jobs:
        self._scales = self._fingerprint.read_scales() if self.slots else dict
        return [(each.pool, [job_by_block(each.pool, each.blocks)]) for each in self._wanted]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        scales, table, reads = self._scales(), self._table, list[Read]()
        self._tags = {
            pool: table.format_tags[pool] | block_identity.scales_tag(pool.layout, scales)
            for pool, *_ in self._wanted
        }
        for each, (report,) in zip(self._wanted, reports, strict=True):
            reads.append(
                (each._replace(found=block_digests(each.pool, report, self._tags[each.pool])), report)
            )
        with table.claims.lock:
            if is_taken_back := len(self._claimed) < self._num_claimed:
                reads = [own for own in map(self._still_claimed, reads) if own[0].blocks]
            verdict = self._compare(reads, self._kind) if self._kind else self._record(reads)
            self.is_repeat = table.is_repeat(self._claimed, verdict, self.request_id)
        mismatch = impossible_scales(scales) if scales else None
        was_reported, table.has_impossible_scales = table.has_impossible_scales, bool(mismatch)
        if mismatch and reads and verdict.status != "corrupt":
            self.is_repeat = was_reported and not self.request_id
            blocks = ((each.pool.layout.group, block) for each, _ in reads for block in each.blocks)
            return replace(config_mismatch(mismatch, None), **bad_block_fields(blocks))
        return unless_taken_back(verdict, is_taken_back)

    def finish(self, verdict: Verdict) -> Verdict:
        self._table.claims.release(self)
        return verdict

    def _still_claimed(self, read: Read) -> Read:
        every, report = read
        own = every.where([each in self._claimed for each in self._table.entries(every.pool, every.blocks)])
        blocks = set(own.blocks)
        return own, replace(
            report,
            findings=[each for each in report.findings if each.block in blocks],
            unlocated=[each for each in report.unlocated if each in blocks],
            scanned_bytes=report.scanned_bytes * len(own.blocks) // len(every.blocks),
            unscanned_bytes=report.unscanned_bytes * len(own.blocks) // len(every.blocks),
        )

    def _record(self, reads: list[Read]) -> Verdict:
        for every, report in reads:
            dirty = dirty_blocks(report)
            clean = every.where([block not in dirty for block in every.blocks]) if dirty else every
            self._table.keep(clean.pool, clean.blocks, clean.bound)
        scans = [(each.pool.layout.group, report) for each, report in reads]
        verdict = scan_verdict(CheckType.KEPT_DIGEST, FindingKind.NON_FINITE, scans)
        if verdict.status == "corrupt":
            self.type = CheckType.KEPT_DIGEST
        return verdict

    def _compare(self, reads: list[Read], kind: FindingKind) -> Verdict:
        reports, bad, unknown = [report for _, report in reads], list[_BadBlock](), 0
        for each, report in reads:
            if each.digests == (bound := each.bound):
                self._table.keep(each.pool, each.blocks, bound)
                continue
            dirty, asked = dirty_blocks(report), each.asked or [0] * len(each.blocks)
            for block, kept, found, own in zip(each.blocks, each.digests, each.found, asked, strict=True):
                if kept is None and block not in dirty:
                    unknown += 1
                elif differs := self._compare_block(each.pool, block, kept, found, own):
                    bad.append(_BadBlock(each.pool, block, differs, kept is not None))
        if bad:
            return _finding(bad, kind, reports)
        if unknown:
            detail = f"{unknown} of the blocks have no kept digest"
            return Verdict(
                status="unverified", reason=Reason.NOT_KEPT, detail=detail, **coverage_fields(reports)
            )
        return Verdict(status="ok", **coverage_fields(reports)) if reads else EMPTY

    def _compare_block(
        self, pool: KVPool, block: int, kept: int | None, found: int, asked: int
    ) -> Difference | None:
        """Leaves the table with what the block should hold, so that a bad block's next hit is bad too."""
        if kept is None:
            return "bytes"
        differs = block_identity.difference(kept, found ^ self._tags[pool], self._tags[pool], asked)
        own = kept if differs else block_identity.completed(kept & ~LOW | found, asked)
        self._table.keep(pool, [block], [own])
        if differs in ("bytes", "format", "kv_scales"):
            self._table.mark_reported(pool, block)
        return differs


class _BadBlock(NamedTuple):
    pool: KVPool
    block: int
    differs: Difference
    was_kept: bool


def _finding(bad: list[_BadBlock], kind: FindingKind, reports: list[Report]) -> Verdict:
    fields = bad_block_fields((each.pool.layout.group, each.block) for each in bad) | coverage_fields(reports)
    if not (changed := [each for each in bad if each.differs == "bytes"]):
        (_, block, differs, _), kind = bad[0], FindingKind.CONFIG_MISMATCH
        detail = f"block {block} is intact, but its digest was kept for {_MEANINGS[differs]}"
        return local_finding(CheckType.KEPT_DIGEST, kind, differs=differs, detail=detail, **fields)
    if all(report.clean for report in reports):
        fields["detail"] = f"block {changed[0].block} differs from its kept digest"
    else:
        fields |= place_fields([finding for report in reports for finding in report.findings], reports)
    was_kept = any(each.was_kept for each in changed)
    return local_finding(CheckType.KEPT_DIGEST, kind if was_kept else FindingKind.NON_FINITE, **fields)
