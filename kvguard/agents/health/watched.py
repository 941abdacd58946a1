"""Lets any thread use the block tables of a `Watch`, and checks blocks against them."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvguard.agents.blame import local_finding, scan_verdict
from kvguard.agents.health import block_identity
from kvguard.agents.health.block_identity import LOW, Difference
from kvguard.agents.health.blocks import BAD, KEPT, Array, BlockRead, BlockTable, ReadsCheck
from kvguard.agents.health.scan import ScanCheck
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
from kvguard.pool import KVPool, Report, RequestSlots

_MAX_VISITS = 4096  # of one sweep, in each pool
_MEANINGS = {
    "format": "another format",
    "kv_scales": "other KV scales",
    "token_ids": "other token ids",
    "extra_keys": "other extra_keys",
}


class WatchedBlocks:
    """A digest here is a number as `block_identity` describes it. Hold `lock` to act on what is read."""

    lock = threading.Condition()  # one for the process, so that a forked child can replace it
    being_zeroed: list[tuple[KVPool, Sequence[int]]] = []  # noqa: RUF012

    def __init__(self, pools: Sequence[KVPool]) -> None:
        self.tables = {pool: BlockTable(pool, period=1) for pool in pools}
        self._sharing = {pool: [other for other in pools if _share_blocks(pool, other)] for pool in pools}
        self._to_sweep = deque(self.tables.values())
        self._contents: dict[KVPool, Array] = {}  # the two high words of each block's digest
        self._lasting: dict[tuple[KVPool, int], tuple[FindingKind, str]] = {}  # with its request

    def forget(self, pool: KVPool, blocks: Sequence[int]) -> None:
        """It waits only if one of these very blocks is being zeroed, since that write must come first."""
        pools, ids = self._sharing[pool], np.asarray(blocks, np.int64)
        with self.lock:
            for each in pools:
                self.tables[each].rewritten(ids)
                for block in blocks if self._lasting else ():
                    self._lasting.pop((each, block), None)
            while any(each in pools and np.isin(own, ids).any() for each, own in self.being_zeroed):
                self.lock.wait()

    def get(self, pool: KVPool, blocks: Sequence[int] | Array) -> list[int | None]:
        table, ids = self.tables[pool], np.asarray(blocks, np.int64)
        digests = table.digests[ids].tolist()
        if pool in self._contents:
            words = zip(digests, *self._contents[pool][:, ids].tolist(), strict=True)
            digests = [low | tokens << 64 | keys << 128 for low, tokens, keys in words]
        has_one = (table.states[ids] >= KEPT).tolist()
        return [digest if is_kept else None for digest, is_kept in zip(digests, has_one, strict=True)]

    def keep(self, pool: KVPool, blocks: Sequence[int], digests: Sequence[int], state: int = KEPT) -> None:
        table, ids = self.tables[pool], np.asarray(blocks, np.int64)
        if pool not in self._contents and max(digests, default=0) > LOW:
            self._contents[pool] = np.zeros((2, len(table.states)), np.uint64)
        for words, shift in zip((table.digests, *self._contents.get(pool, ())), (0, 64, 128), strict=False):
            words[ids] = np.array([digest >> shift & LOW for digest in digests], np.uint64)
        table.states[ids] = state  # last, in case the process forks here

    def is_repeat(self, reads: Sequence[BlockRead], verdict: Verdict, request_id: str) -> bool:
        """Takes note of a verdict on these reads, and says whether all of it was already reported."""
        if not (verdict.kind or self._lasting):
            return False
        groups = verdict.bad_blocks_by_group
        bad = [(pool, block) for pool in self.tables for block in groups.get(pool.layout.group, ())]
        is_known = all(self._lasting.get(place) == (verdict.kind, request_id) for place in bad)
        for read in reads:
            for block in read.blocks[read.is_current()].tolist():
                self._lasting.pop((read.table.pool, block), None)
        if verdict.kind:
            self._lasting.update(dict.fromkeys(bad, (verdict.kind, request_id)))
        return bool(bad) and is_known

    def next_to_sweep(self, budget: int) -> list["NamedBlocks"]:
        """The pools take turns to come first."""
        chosen = []
        for table in self._to_sweep:
            size = table.pool.layout.block_bytes
            blocks = table.next_to_sweep(budget // size, _MAX_VISITS)
            chosen.append(NamedBlocks(table.pool, blocks.tolist(), kept=self.get(table.pool, blocks)))
            budget -= len(blocks) * size
        self._to_sweep.rotate()
        return chosen


class NamedBlocks(NamedTuple):
    """These are some blocks of one pool. Each later column has a value for each block, or is empty."""

    pool: KVPool
    blocks: Sequence[int]
    asked: Sequence[int] = ()  # the content that the caller takes it for
    kept: Sequence[int | None] = ()  # its digest

    def where(self, wanted: Array) -> "NamedBlocks":
        if wanted.all():
            return self
        places = np.flatnonzero(wanted).tolist()
        return NamedBlocks(self.pool, *([own[place] for place in places] if own else () for own in self[1:]))  # type: ignore[arg-type]


class WatchedScan(ScanCheck):
    """Neither reports nor zeroes the blocks that its watch has been told to forget since it began."""

    def __init__(
        self,
        watched: WatchedBlocks,
        kind: FindingKind,
        slots: Sequence[RequestSlots],
        zero: bool,
        policy: Policy,
    ) -> None:
        super().__init__(kind, slots, zero, policy)
        self._watched = watched
        self._reads = []
        for pool, blocks, (start, stop), *_ in self.slots:
            size = pool.layout.block_size
            self._reads.append(BlockRead(watched.tables[pool], blocks[start // size : stop // size]))

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        with self._watched.lock:
            current = [read.is_current() for read in self._reads]
            own = [[_of_blocks(*each)] for each in zip(reports, self._reads, current, strict=True)]
            verdict = super().conclude(own)
            if self._kind is not FindingKind.WARMUP_RESIDUE:
                self.is_repeat = self._watched.is_repeat(self._reads, verdict, self.request_id)
        return unless_taken_back(verdict, not all(map(np.all, current)))

    def _zero(self, place: int, blocks: Sequence[int], in_background: bool) -> bool:
        """It frees the lock while it writes, since a GPU may be slow."""
        read, watched = self._reads[place], self._watched
        with watched.lock:
            own = read.blocks[read.is_current() & np.isin(read.blocks, blocks)].tolist()
            watched.being_zeroed.append(entry := (read.table.pool, own))
        try:
            return bool(own) and super()._zero(place, own, in_background) and set(own) >= set(blocks)
        finally:
            with watched.lock:
                watched.being_zeroed.remove(entry)
                watched.lock.notify_all()


class _BadBlock(NamedTuple):
    pool: KVPool
    block: int
    differs: Difference
    was_kept: bool


@dataclass(eq=False, kw_only=True)
class DigestCheck(ReadsCheck):
    """With no `kind`, it records the blocks' digests. With one, it compares them, and finds that kind."""

    watched: WatchedBlocks
    wanted: Sequence[NamedBlocks]
    kind: FindingKind | None
    reads: Sequence[BlockRead] = ()

    def __post_init__(self) -> None:
        # To record a digest compares nothing, so it counts only as a scan of the pool.
        self.type = CheckType.KEPT_DIGEST if self.kind else CheckType.POOL
        wanted = (own.where(np.asarray(own.blocks) != own.pool.layout.null_block) for own in self.wanted)
        self.wanted = [own for own in wanted if own.blocks]
        self.reads = [BlockRead(self.watched.tables[own.pool], own.blocks) for own in self.wanted]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        self._bad: list[_BadBlock] = []
        self._unknown = 0
        scans, is_taken_back = [], False
        with self.watched.lock:
            for named, read, own in zip(self.wanted, self.reads, reports, strict=True):
                assert own[0].digest
                read.take(own[0].digest.by_range, self.scales())
                is_current = read.is_current()
                is_taken_back |= not is_current.all()
                if is_current.any():
                    scans.append((named.pool.layout.group, _of_blocks(own, read, is_current)))
                    self._take(named, read, read.is_dirty(own[0]), is_current)
            verdict = self._verdict(scans)
            self.is_repeat = self.watched.is_repeat(self.reads, verdict, self.request_id)
        if scans and verdict.status != "corrupt" and (finding := self._impossible_scales()):
            return finding
        return unless_taken_back(verdict, is_taken_back)

    def _take(self, named: NamedBlocks, read: BlockRead, is_dirty: Array, is_current: Array) -> None:
        wanted = is_current if self.kind else is_current & ~is_dirty
        pool, blocks, asked, kept = named.where(wanted)
        found = read.digests[wanted].tolist()
        asked = asked or [0] * len(found)
        bound = [digest | content for digest, content in zip(found, asked, strict=True)]
        if not self.kind or kept == bound:
            self.watched.keep(pool, blocks, bound)
            return
        for block, before, now, content, has_nan in zip(
            blocks, kept, found, asked, is_dirty[wanted], strict=True
        ):
            if before is None and not has_nan:
                self._unknown += 1
            elif before is None:
                self._bad.append(_BadBlock(pool, block, "bytes", False))
            elif differs := block_identity.difference(before, now ^ read.tag, read.tag, content):
                self._bad.append(_BadBlock(pool, block, differs, True))
                # The next hit is bad too, but the sweep passes over a block that is itself at fault.
                self.watched.keep(
                    pool, [block], [before], KEPT if differs in ("token_ids", "extra_keys") else BAD
                )
            else:
                self.watched.keep(pool, [block], [block_identity.completed(before & ~LOW | now, content)])

    def _verdict(self, scans: list[tuple[int, Report]]) -> Verdict:
        reports = [report for _, report in scans]
        if not self.kind:
            verdict = scan_verdict(CheckType.KEPT_DIGEST, FindingKind.NON_FINITE, scans)
            self.type = CheckType.KEPT_DIGEST if verdict.status == "corrupt" else self.type
            return verdict
        if self._bad:
            return _finding(self._bad, self.kind, reports)
        if self._unknown:
            detail = f"{self._unknown} of the blocks have no kept digest"
            return Verdict(
                status="unverified", reason=Reason.NOT_KEPT, detail=detail, **coverage_fields(reports)
            )
        return Verdict(status="ok", **coverage_fields(reports)) if scans else EMPTY


def _of_blocks(reports: list[Report], read: BlockRead, wanted: Array) -> Report:
    """Returns what a read's one report says of some of its blocks."""
    (report,) = reports
    if wanted.all():
        return report
    blocks, count = set(read.blocks[wanted].tolist()), int(wanted.sum())
    return replace(
        report,
        findings=[found for found in report.findings if found.block in blocks],
        unlocated=[block for block in report.unlocated if block in blocks],
        scanned_bytes=report.scanned_bytes * count // len(wanted),
        unscanned_bytes=report.unscanned_bytes * count // len(wanted),
    )


def _share_blocks(one: KVPool, other: KVPool) -> bool:
    addresses = {buffer.data_ptr() for buffer in one.buffers}
    overlap = any(buffer.data_ptr() in addresses for buffer in other.buffers)
    return one is other or (overlap and one.layout.num_blocks == other.layout.num_blocks)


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


def _reset_in_child() -> None:
    WatchedBlocks.lock = threading.Condition()
    WatchedBlocks.being_zeroed.clear()


os.register_at_fork(after_in_child=_reset_in_child)
