"""Keeps what is known of each block, and compares a server's blocks with it.

A read's result counts only for the blocks that have not been allocated again since it began.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvguard.agents.blame import config_mismatch, local_finding, scan_verdict
from kvguard.agents.execution import Check, Jobs, ReadBytes, background
from kvguard.agents.health import block_identity
from kvguard.agents.health.stored_digests import UNKNOWN_ORIGIN, StoredDigests
from kvguard.agents.ranges import Run, to_bounds
from kvguard.agents.scales import PackedScales, impossible_scales
from kvguard.agents.shards import Mismatch
from kvguard.agents.verdict import (
    Policy,
    Verdict,
    bad_block_fields,
    coverage_fields,
    place_fields,
    unless_not_covered,
    unless_taken_back,
)
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.kernels import FirstPass, Job
from kvguard.pool import Finding, KVPool, Report, RequestSlots

Array = NDArray[Any]
ReadScales = Callable[[], Callable[[], PackedScales]]

# A block's state. The first three have no digest yet.
UNKNOWN = 0
FILLING = 1  # a step may still be writing it
DIGESTING = 2
KEPT = 3
LOADED = 4  # from a store, and not yet compared
BAD = 5  # and reported

NO_KEY = 0
_NO_DIGESTS = np.zeros(0, np.uint64)


class BlockTable:
    """Has up to 17 bytes for each block of a pool. A block is digested at its place, modulo `period`.

    With a store, that number is part of the stored digests' format.
    """

    def __init__(self, pool: KVPool, period: int) -> None:
        size = pool.layout.num_blocks
        self.pool = pool
        self.period = period
        self.num_heads = len(pool.layout.heads)
        self.geometry = np.uint64(block_identity.geometry_tag(pool.layout))
        # They are written now, so that memory does not grow later.
        self.states = np.full(size, UNKNOWN, np.uint8)
        self.digests = np.full(size, 0, np.uint64)  # with their tag
        self.places = np.full(size, 0, np.uint32) if period > 1 else np.broadcast_to(np.uint32(0), size)
        self.written_at = np.full(size, 0, np.uint32)  # by a clock that goes round
        self._clock = 0
        self._swept_to = 0
        # An engine that tells of its allocations late does so when this is called.
        self.catch_up: Callable[[], object] = _nothing
        self.impossible_scales: Mismatch | None = None
        self.has_reported_scales = False
        self._format_tag = block_identity.format_tag(pool.layout)
        self._latest: tuple[PackedScales, int] = {}, self._format_tag

    def rewritten(self, blocks: Array | slice, state: int = UNKNOWN) -> None:
        """Forgets the blocks' digests, and takes the blocks from every read in flight."""
        self._clock = (self._clock + 1) & 0xFFFFFFFF
        self.states[blocks] = state
        self.written_at[blocks] = self._clock

    def next_to_sweep(self, most: int, visits: int) -> Array:
        """Looks at the next so many blocks in turn, and returns up to `most` that have a good digest."""
        size = len(self.states)
        visited = np.arange(self._swept_to, self._swept_to + min(visits, size)) % size
        kept: Array = visited[self.states[visited] == KEPT]
        self._swept_to = int(kept[most]) if len(kept) > most else (self._swept_to + len(visited)) % size
        return kept[:most]

    def tag(self, scales: PackedScales) -> int:
        """Returns what binds a digest to the format and to these KV scales."""
        if scales is not self._latest[0] and scales != self._latest[0]:
            self._latest = scales, self._format_tag | block_identity.scales_tag(self.pool.layout, scales)
            self.impossible_scales = impossible_scales(scales)
            self.has_reported_scales = False
        return self._latest[1]


class BlockRead:
    """Reads some blocks of one pool. Each array has a value for each block.

    `places` are in the request's table. Without them, a block is digested at the place that it last had.
    `first_place` then serves only a finding, to say where consecutive blocks lie in their request.
    `keys` name the content of the blocks that a store may hold.
    """

    def __init__(
        self,
        table: BlockTable,
        blocks: Array | Sequence[int],
        places: Array | None = None,
        keys: Array | None = None,
        models: Array | int = UNKNOWN_ORIGIN,
        first_place: int | None = None,
    ) -> None:
        self.table = table
        self.blocks = np.asarray(blocks, np.int64)
        self.places, self.first_place = places, first_place
        self.keys = keys
        self.models = models
        self.earlier_keys: Array | None = None  # under which version 1 stored the same blocks' digests
        # In the job of a seal or a verify: each block's first range, and then the one after the last block.
        self.ranges: Array | None = None
        self.digests: Array = _NO_DIGESTS  # until `take`
        self.catch_up = table.catch_up
        self._written_at = table.written_at[self.blocks]

    def job(self) -> Job:
        """Digests each block by itself."""
        table, pool = self.table, self.table.pool
        blocks = array("q", self.blocks.tobytes())
        # A kernel would take it for an address. One that is too large has been refused by numpy already.
        if self.blocks[self.blocks.argmin()] < 0:
            raise ValueError("a block id is negative")
        places = table.places[self.blocks] if self.places is None else self.places
        positions = array("q", np.remainder(places, table.period, dtype=np.int64).tobytes())
        return Job(
            blocks, _bounds(pool.layout.block_size, len(blocks)), pool.all_layers, True, positions=positions
        )

    def take(self, by_range: bytes, scales: PackedScales) -> None:
        self.tag = self.table.tag(scales)
        sums = np.add.reduce(np.frombuffer(by_range, np.uint64).reshape(self.table.num_heads, -1))
        if self.ranges is not None:
            sums = np.add.reduceat(sums[: self.ranges[-1]], self.ranges[:-1])
        self.digests = sums ^ np.uint64(self.tag)

    def is_current(self) -> Array:
        """Says of each block whether it has not been allocated again since."""
        is_same: Array = self.table.written_at[self.blocks] == self._written_at
        return is_same

    def is_in(self, state: int) -> Array:
        has_state: Array = self.table.states[self.blocks] == state
        return has_state & self.is_current()

    def is_dirty(self, report: Report) -> Array:
        if not (report.findings or report.unlocated):
            return np.zeros(len(self.blocks), bool)
        return np.isin(self.blocks, [*(found.block for found in report.findings), *report.unlocated])

    def is_bad_in(self, verdict: Verdict) -> Array:
        return np.isin(self.blocks, verdict.bad_blocks_by_group.get(self.table.pool.layout.group, ()))

    def mark(self, which: Array, state: int) -> None:
        self.table.states[self.blocks[which]] = state

    def keep(self, which: Array) -> None:
        blocks = self.blocks[which]
        self.table.digests[blocks] = self.digests[which]
        self.table.states[blocks] = KEPT
        if self.places is not None and self.table.period > 1:
            self.table.places[blocks] = self.places[which]

    def first_tokens(self, which: Array) -> dict[int, int]:
        """Returns where each of these blocks begins in its request, or 0 if that is not known."""
        layout, blocks = self.table.pool.layout, self.blocks[which].tolist()
        if self.first_place is not None:
            places = (self.first_place + np.flatnonzero(which)).tolist()
        else:
            places = [0] * len(blocks) if self.places is None else self.places[which].tolist()
        tokens = (layout.row_to_token(place * layout.block_size) for place in places)
        return dict(zip(blocks, tokens, strict=True))

    def findings(self, report: Report, which: Array) -> list[Finding]:
        firsts = self.first_tokens(which)
        wanted = (found for found in report.findings if found.block in firsts)
        return [replace(found, token=firsts[found.block] + found.token) for found in wanted]

    def records(self, is_digested: Array | None = None) -> Array:
        """Returns a store's record of each block. One that has no digest is of unknown origin."""
        assert self.keys is not None
        rows = np.zeros((len(self.blocks), 3), np.uint64)
        rows[:, 0] = self.keys ^ self.table.geometry
        if is_digested is not None:
            rows[:, 1] = self.digests
            rows[:, 2] = self.models
            rows[~is_digested, 1:] = 0, UNKNOWN_ORIGIN
        return rows


@dataclass(eq=False, kw_only=True)
class ReadsCheck(Check[Verdict]):
    """Digests the blocks of some reads."""

    reads: Sequence[BlockRead]
    read_scales: ReadScales
    policy: Policy = Policy()  # noqa: RUF009
    not_covered: str | None = None

    @cached_property
    def slots(self) -> Sequence[RequestSlots]:  # type: ignore[override]
        return [RequestSlots.whole(read.table.pool, read.blocks.tolist()) for read in self.reads]

    def jobs(self) -> Jobs:
        self.scales = self.read_scales() if self.reads else dict
        return [(read.table.pool, [read.job()]) for read in self.reads]

    def _impossible_scales(self) -> Verdict | None:
        table = self.reads[0].table
        if not table.impossible_scales:
            return None
        self.is_repeat = table.has_reported_scales and (self.type is CheckType.POOL or not self.request_id)
        table.has_reported_scales = True
        current = ((read.table.pool.layout.group, read.blocks[read.is_current()]) for read in self.reads)
        blocks = ((group, block) for group, own in current for block in own.tolist())
        return replace(config_mismatch(table.impossible_scales, None), **bad_block_fields(blocks))


@dataclass(eq=False, kw_only=True)
class BlockCheck(ReadsCheck):
    """Compares the blocks that have a digest, and keeps one for each of the others that is clean."""

    type: CheckType | None  # `POOL` where it is only to keep digests
    stored: StoredDigests | None = None
    left_out: Reason | None = None  # why the request has blocks that are not among these
    shared: Sequence[tuple[BlockTable, Array]] = ()  # its blocks that a check just before this one has read

    def __post_init__(self) -> None:
        self._outcomes: list[_Outcome] = []

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        """Changes the table as far as pass one allows, so that the next check finds it up to date."""
        scales = self.scales()
        is_well = True
        scanned = unscanned = 0
        for read, (answer,) in zip(self.reads, answers, strict=True):
            read.take(answer.by_range, scales)
            outcome = _Outcome(read, is_clean=not answer.suspects)
            self._outcomes.append(outcome)
            pool = read.table.pool
            rows = len(read.blocks) * pool.layout.block_size
            scanned += rows * pool.row_bytes[0]
            unscanned += rows * pool.row_bytes[1]
            is_well &= outcome.is_well and not read.table.impossible_scales
        if not is_well or not (scanned if self.type is CheckType.POOL else self._is_all_compared()):
            return None
        self._tell_stores()
        return scanned, unscanned

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        every = [report for (report,) in reports]
        for outcome, report in zip(self._outcomes, every, strict=True):
            outcome.settle(report)
        if any(outcome.is_bad.any() for outcome in self._outcomes):
            self.type = CheckType.KEPT_DIGEST
            return replace(self._finding(every), **coverage_fields(every))
        if finding := self._impossible_scales():
            return finding
        if self.type is CheckType.POOL:
            scans = [(0, replace(report, findings=[], unlocated=())) for report in every]
            verdict = scan_verdict(CheckType.POOL, FindingKind.NON_FINITE, scans)
            return unless_taken_back(verdict, not all(report.clean for report in every))
        verdict = Verdict(status="ok", **coverage_fields(every))
        has_new = any(outcome.is_new.any() for outcome in self._outcomes)
        if reason := self.left_out or (Reason.NOT_KEPT if has_new or self._shares_a_doubt() else None):
            detail = "the blocks that were compared are intact, but some have no digest"
            return replace(verdict, status="unverified", reason=reason, detail=detail)
        was_taken = not all(read.is_in(KEPT).all() for read in self.reads)
        return unless_not_covered(unless_taken_back(verdict, was_taken), self.not_covered)

    def finish(self, verdict: Verdict) -> Verdict:
        for outcome in self._outcomes:
            if not outcome.is_settled:
                outcome.undo()
        if self.type is not CheckType.KEPT_DIGEST:
            for read in self.reads:
                read.mark(read.is_in(DIGESTING), UNKNOWN)
        self._tell_stores()
        return verdict

    def known_bad(self) -> list[int]:
        return [block for read in self.reads for block in read.blocks[read.is_in(BAD)].tolist()]

    def _is_all_compared(self) -> bool:
        if self.left_out or self.not_covered or self._shares_a_doubt():
            return False
        return all(outcome.is_kept.all() for outcome in self._outcomes)

    def _shares_a_doubt(self) -> bool:
        return any((table.states[blocks] != KEPT).any() for table, blocks in self.shared)

    def _tell_stores(self) -> None:
        """A store may hold a block that got no digest. A record says so, which prevents an alarm."""
        if not self.stored:
            return
        outcomes = {outcome.read: outcome for outcome in self._outcomes if outcome.is_settled}
        for read in self.reads:
            if read.keys is None:
                continue
            if outcome := outcomes.get(read):
                rows = read.records(outcome.is_new & ~outcome.is_bad)[(read.keys != NO_KEY) & ~outcome.is_bad]
            else:
                rows = read.records()[read.keys != NO_KEY]
            background.submit(partial(self.stored.add_version, rows))

    def _finding(self, reports: list[Report]) -> Verdict:
        bad, findings = list[tuple[int, int, int]](), list[Finding]()
        for outcome, report in zip(self._outcomes, reports, strict=True):
            read = outcome.read
            findings += read.findings(report, outcome.is_bad)
            group = read.table.pool.layout.group
            bad += ((token, group, block) for block, token in read.first_tokens(outcome.is_bad).items())
        bad.sort(key=lambda place: place[0])
        token, _, block = bad[0]
        fields = bad_block_fields(place[1:] for place in bad)
        differences = {differs for outcome in self._outcomes for differs in outcome.differences()}
        if differences == {"kv_scales"} and not findings:
            detail = f"block {block} is intact, but its digest was kept for other KV scales"
            fields |= {"differs": "kv_scales", "detail": detail}
            return local_finding(CheckType.KEPT_DIGEST, FindingKind.CONFIG_MISMATCH, **fields)
        if findings or not differences:
            fields |= place_fields(findings, reports)
        else:
            is_placed = all(read.places is not None or read.first_place is not None for read in self.reads)
            fields["token"] = token if is_placed else None
            where = "" if fields["token"] is None else f", which begins at token {token},"
            fields["detail"] = f"block {block}{where} differs from its kept digest"
        kind = FindingKind.LATE_WRITE if differences else FindingKind.NON_FINITE
        return local_finding(CheckType.KEPT_DIGEST, kind, **fields)


class _Outcome:
    """Compares one read with its table, and brings the table up to date.

    Where pass one has seen NaN or Inf, that holds only until pass two says in which blocks.
    """

    def __init__(self, read: BlockRead, is_clean: bool) -> None:
        table = read.table
        states = table.states[read.blocks]
        self.read = read
        self._kept = table.digests[read.blocks]
        self.is_kept = states == KEPT
        self._is_changed = self.is_kept & (read.digests != self._kept)
        self.is_well = is_clean and not self._is_changed.any()
        if not self.is_well or read.keys is not None:
            read.catch_up()
        is_current = read.is_current()
        self.is_kept &= is_current
        self.is_new = is_current & (states < KEPT)
        self.is_bad = self._is_changed
        self.is_settled = is_clean
        read.keep(self.is_new)
        if not self.is_well:
            self.is_bad = self._is_changed & is_current
            read.mark(self.is_bad, BAD)

    def settle(self, report: Report) -> None:
        """A block with NaN that an earlier check has reported is not this one's finding."""
        if self.is_settled:
            return
        read = self.read
        read.catch_up()
        is_current = read.is_current()
        self.is_new &= is_current
        self.is_bad = is_current & (self.is_bad | (read.is_dirty(report) & ~read.is_in(BAD)))
        self.is_settled = True
        read.mark(self.is_bad, BAD)

    def undo(self) -> None:
        """Pass two has given no answer, so a later read must find again what this one cannot report."""
        self.read.mark(self.is_new & self.read.is_in(KEPT), UNKNOWN)
        self.read.mark(self.is_bad & self.read.is_in(BAD), KEPT)

    def differences(self) -> set[str | None]:
        """Says in what the bad blocks that had a digest differ from it."""
        read, is_changed = self.read, self.is_bad & self._is_changed
        pairs = zip(self._kept[is_changed].tolist(), read.digests[is_changed].tolist(), strict=True)
        return {block_identity.difference(kept, found ^ read.tag, read.tag, 0) for kept, found in pairs}


@dataclass(eq=False, kw_only=True)
class StateCheck(ReadsCheck):
    """Scans a running request's recurrent states. They change in every step, and so get no digest."""

    type = CheckType.POOL

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        if not all(read.is_current().all() for read in self.reads):
            return unless_taken_back(Verdict(status="ok"), True)
        scans = list(zip(self.reads, (report for (report,) in reports), strict=True))
        dirty = [(read, read.is_dirty(report)) for read, report in scans if not report.clean]
        self.is_repeat = bool(dirty) and all(read.is_in(BAD)[which].all() for read, which in dirty)
        for read, which in dirty:
            read.mark(which, BAD)
        by_group = [(read.table.pool.layout.group, report) for read, report in scans]
        return scan_verdict(CheckType.POOL, FindingKind.LATCHED_STATE, by_group)


@dataclass(eq=False, kw_only=True)
class StatesBefore(ReadsCheck):
    """Digests the blocks in which the next step is to save recurrent states."""

    type = None
    precedes_step = True

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        for read, (report,) in zip(self.reads, reports, strict=True):
            assert report.digest
            read.take(report.digest.by_range, self.scales())
        return Verdict(status="ok")

    def unchanged(self, later: BlockRead) -> list[int]:
        """Returns those of its blocks that a later read has found as they were."""
        after = dict(zip(later.blocks.tolist(), later.digests.tolist(), strict=False))
        own = (read for read in self.reads if read.table is later.table)
        pairs = (zip(read.blocks.tolist(), read.digests.tolist(), strict=False) for read in own)
        return [block for block, digest in chain(*pairs) if after.get(block) == digest]


@dataclass(eq=False, kw_only=True)
class SeedCheck(ReadsCheck):
    """Compares a running state, before its first step, with the one that it was to be copied from.

    Each read has those two blocks.
    """

    type: CheckType | None = CheckType.OWNERSHIP
    precedes_step = True

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        for read, (report,) in zip(self.reads, reports, strict=True):
            assert report.digest
            read.take(report.digest.by_range, {})
            if read.digests[0] != read.digests[1]:
                source, copy = read.blocks.tolist()
                detail = f"its recurrent state in block {copy} does not begin as the one in block {source}"
                kind = FindingKind.OTHER_TOKENS
                return local_finding(CheckType.OWNERSHIP, kind, detail=detail, bad_blocks=[source, copy])
        self.type = None  # the scheduler has counted the hit
        return Verdict(status="ok")


@lru_cache(maxsize=64)
def _bounds(block_size: int, num_blocks: int) -> Sequence[int]:
    return to_bounds((Run(0, block_size, num_blocks),))


def _nothing() -> None:
    return
