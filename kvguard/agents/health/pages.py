"""Keeps and compares the digests of a radix cache's pages, with arrays in the place of an object for each.

A page may be one token, so one job reads many pages and gives a digest for each. A page in a radix cache
always has the same place in a request, and its digest is taken at that place, modulo `PLACES`.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvguard.agents.blame import local_finding
from kvguard.agents.execution import Agent, Check, Jobs, Pending, Wait
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health import block_identity
from kvguard.agents.health.loads import LoadedBlock, LoadJudge, Store
from kvguard.agents.health.stored_digests import UNKNOWN_ORIGIN, StoredDigests, open_stored_digests
from kvguard.agents.reporter import Folder
from kvguard.agents.scales import Scales
from kvguard.agents.verdict import (
    EMPTY,
    Doubt,
    Policy,
    Verdict,
    bad_block_fields,
    coverage_fields,
    place_fields,
    unless_not_covered,
    unless_taken_back,
)
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.events import Identity
from kvguard.kernels import Job
from kvguard.pool import Finding, KVPool, Report, RequestSlots

PLACES = 1024  # It bounds a job's block table, and is part of the stored digests' format.

Array = NDArray[Any]


class PageState(IntEnum):
    UNKNOWN = 0
    FILLING = 1  # a step may still be writing it
    DIGESTING = 2
    KEPT = 3
    LOADED = 4  # from a store, and not yet compared
    BAD = 5  # and reported


class PageTable:
    """Has 21 bytes for each page of a pool. Hold `lock` to change a state."""

    def __init__(self, pool: KVPool) -> None:
        self.pool, self.lock, size = pool, threading.Lock(), pool.layout.num_blocks
        # They are written now, so that memory does not grow later.
        self.states, self.digests = np.full(size, 0, np.uint8), np.full(size, 0, np.uint64)
        self.places, self.checked_in, self.fillings = (np.full(size, 0, np.uint32) for _ in range(3))
        self.geometry = np.uint64(block_identity.geometry_tag(pool.layout))
        self.format_tag = block_identity.format_tag(pool.layout)

    def rewritten(self, pages: Array | slice, state: PageState = PageState.UNKNOWN) -> None:
        """Forgets the pages' digests, and takes the pages from every check in flight."""
        with self.lock:
            self.states[pages] = state
            self.fillings[pages] += 1


class PageRead:
    """Reads some pages of one pool. `keys` name their content, if a store may hold them."""

    def __init__(self, table: PageTable, pages: Array, places: Array, keys: Array | None = None) -> None:
        self.table, self.pages, self.places = table, pages, places
        self.keys = None if keys is None else keys ^ table.geometry
        self._fillings = table.fillings[pages]

    def jobs(self) -> list[Job]:
        """Gives each page to the first job that has none at its place."""
        pool, places = self.table.pool, self.places.astype(np.int64) % PLACES
        order = np.argsort(places, kind="stable")
        numbers = np.arange(len(order)) - np.searchsorted(places[order], places[order])
        self._order = order[np.argsort(numbers, kind="stable")]
        jobs = []
        for own in np.split(self._order, np.cumsum(np.bincount(numbers))[:-1]):
            blocks = np.zeros(places[own[-1]] + 1, np.int64)
            blocks[places[own]] = self.pages[own]
            bounds = (places[own, None] + (0, 1)) * pool.layout.block_size
            jobs.append(Job(blocks.tolist(), bounds.ravel().tolist(), pool.all_layers, True))
        return jobs

    def take(self, reports: list[Report]) -> None:
        heads = len(self.table.pool.layout.heads)
        by_job = [np.frombuffer(each.digest.by_range, "<u8") for each in reports if each.digest]
        self.digests = np.empty(len(self.pages), np.uint64)
        self.digests[self._order] = np.concatenate([each.reshape(heads, -1).sum(0) for each in by_job])
        self._findings = [finding for report in reports for finding in report.findings]
        dirty = [each.block for each in self._findings] + [b for each in reports for b in each.unlocated]
        self.is_dirty = np.isin(self.pages, dirty) if dirty else np.zeros(len(self.pages), bool)

    def is_current(self) -> Array:
        """Says of each page whether it has not been allocated again since."""
        return np.equal(self.table.fillings[self.pages], self._fillings)

    def are_bad_in(self, verdict: Verdict) -> Array:
        return np.isin(self.pages, verdict.bad_blocks_by_group.get(self.table.pool.layout.group, ()))

    def findings(self, which: Array) -> list[Finding]:
        size = self.table.pool.layout.block_size
        places = dict(zip(self.pages[which].tolist(), self.places[which].tolist(), strict=True))
        own = (each for each in self._findings if each.block in places)
        return [replace(each, token=places[each.block] * size + each.token % size) for each in own]

    def change_state(self, before: PageState, after: PageState) -> None:
        with self.table.lock:
            self.table.states[self.pages[self.is_current() & (self.table.states[self.pages] == before)]] = (
                after
            )

    def keep(self, good: Array, bad: Array) -> None:
        table, pages = self.table, self.pages[good]
        table.digests[pages], table.places[pages] = self.digests[good], self.places[good]
        table.states[pages], table.states[self.pages[bad]] = PageState.KEPT, PageState.BAD

    def records(self, tag: int, model: int) -> Array:
        assert self.keys is not None
        return np.column_stack([self.keys, self.digests ^ np.uint64(tag), np.full_like(self.keys, model)])


@dataclass(eq=False, kw_only=True)
class _PagesCheck(Check[Verdict]):
    reads: Sequence[PageRead]
    fingerprint: Fingerprint
    stored: StoredDigests | None = None
    model: int = UNKNOWN_ORIGIN
    policy: Policy = Policy()  # noqa: RUF009
    not_covered: str | None = None

    def jobs(self) -> Jobs:
        self._scales = self.fingerprint.read_scales() if self.stored else dict
        return [(each.table.pool, each.jobs()) for each in self.reads]

    def finish(self, verdict: Verdict) -> Verdict:
        return verdict

    def _tag(self, read: PageRead) -> int:
        return read.table.format_tag | block_identity.scales_tag(read.table.pool.layout, self._scales())

    def _name_slots(self) -> None:
        """A finding's evidence and a strict policy need them."""
        self.slots = [RequestSlots.whole(each.table.pool, each.pages.tolist()) for each in self.reads]


@dataclass(eq=False, kw_only=True)
class PageDigestCheck(_PagesCheck):
    """Compares the pages that have a digest, and keeps one for each of the others that is clean."""

    type: CheckType | None  # `POOL` where it is only to keep digests
    left_out: Reason | None = None  # why the request has pages that are not among these
    shared: Sequence[tuple[PageTable, Array]] = ()  # its pages that a check just before this one has read
    _recorded: Sequence[Array] = ()

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        bad, findings, recorded = list[tuple[int, int, int]](), list[Finding](), []
        has_changed = has_new = was_taken = False
        for read, own in zip(self.reads, reports, strict=True):
            read.take(own)
            with (table := read.table).lock:
                is_current, states = read.is_current(), table.states[read.pages]
                is_kept = is_current & (states == PageState.KEPT)
                is_new = is_current & (states < PageState.KEPT)
                is_changed = is_kept & (read.digests != table.digests[read.pages])
                read.keep(is_new & ~read.is_dirty, is_bad := is_changed | is_new & read.is_dirty)
            recorded.append(is_new & ~read.is_dirty)
            has_changed, has_new = has_changed or bool(is_changed.any()), has_new or bool(is_new.any())
            was_taken |= not (is_kept | is_new).all()
            if is_bad.any():
                layout = table.pool.layout
                findings += read.findings(is_bad)
                pairs = zip(read.places[is_bad].tolist(), read.pages[is_bad].tolist(), strict=True)
                bad += ((place * layout.block_size, layout.group, page) for place, page in pairs)
        self._recorded, coverage = recorded, coverage_fields([each for own in reports for each in own])
        if bad:
            return replace(self._finding(sorted(bad), findings, has_changed), **coverage)
        verdict = Verdict(status="ok", **coverage) if self.reads else EMPTY
        if self.type is CheckType.POOL:
            return verdict
        is_doubtful = any((table.states[pages] != PageState.KEPT).any() for table, pages in self.shared)
        if reason := self.left_out or (Reason.NOT_KEPT if has_new or is_doubtful else None):
            detail = "the pages that were compared are intact, but some were not compared"
            return Verdict(status="unverified", reason=reason, detail=detail, **coverage)
        return unless_not_covered(unless_taken_back(verdict, was_taken), self.not_covered)

    def finish(self, verdict: Verdict) -> Verdict:
        """A store may hold a page that got no digest. A record says so, which prevents an alarm."""
        for number, read in enumerate(self.reads):
            if not self._recorded and self.type is not CheckType.KEPT_DIGEST:
                read.change_state(PageState.DIGESTING, PageState.UNKNOWN)
            if self.stored and read.keys is not None:
                rows = _unread_records(read.keys)
                if self._recorded:
                    own = self._recorded[number]
                    rows[own] = read.records(self._tag(read), self.model)[own]
                    rows = rows[own | ~read.is_dirty]
                self.stored.renew(read.keys)
                self.stored.add(rows)
        return verdict

    def _finding(
        self, bad: list[tuple[int, int, int]], findings: list[Finding], has_changed: bool
    ) -> Verdict:
        self.type, (token, _, page) = CheckType.KEPT_DIGEST, bad[0]
        self._name_slots()
        place = {"token": token, "detail": f"page {page} differs from its kept digest"}
        return local_finding(
            CheckType.KEPT_DIGEST,
            FindingKind.LATE_WRITE if has_changed else FindingKind.NON_FINITE,
            **bad_block_fields(each[1:] for each in bad),
            **(place_fields(findings) if findings or not has_changed else place),
        )


@dataclass(eq=False, kw_only=True)
class PageLoadCheck(_PagesCheck):
    """Compares pages that a store has brought. Only those that match no record are looked at one by one."""

    judge: LoadJudge

    def __post_init__(self) -> None:
        self.type, self._suspects = CheckType.STORE_LOAD, list[LoadedBlock]()
        if self.policy.on_unverified != "continue":
            self._name_slots()

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Wait:
        read = next(each for each in self.reads if each.table.pool is pool)
        return partial(self._read, read, pool.start(jobs, in_background))

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        if not all(each.is_current().all() for each in self.reads):
            return unless_taken_back(EMPTY, True)
        has_matches = len(self._suspects) < sum(len(each.pages) for each in self.reads)
        verdict = self.judge.verdict(self._suspects, has_matches)
        if doubt := verdict._doubt:
            verdict = replace(verdict, _doubt=doubt._replace(settled=partial(self._settled, doubt)))
        if verdict.status == "corrupt":
            self._name_slots()
        else:
            self.judge.note_unknown(self._suspects)
        for read in self.reads:
            is_bad = read.are_bad_in(verdict)
            with read.table.lock:  # a doubted page stays `LOADED`, and so its next hit judges it again
                is_current = read.is_current()
                read.keep(is_current & ~is_bad, is_current & is_bad & (not doubt))
        coverage = coverage_fields([each for own in reports for each in own])
        return unless_not_covered(replace(verdict, **coverage), self.not_covered)

    def _settled(self, doubt: Doubt, is_far_off: bool) -> None:
        doubt.settled(is_far_off)
        for read in self.reads if is_far_off else ():
            with read.table.lock:
                read.table.states[read.pages[read.is_current() & read.are_bad_in(doubt.finding)]] = (
                    PageState.BAD
                )

    def _read(self, read: PageRead, wait: Wait) -> list[Report]:
        """Looks the digests up here, where the check holds no lock."""
        read.take(reports := wait())
        pool, rows = read.table.pool, read.records(tag := self._tag(read), self.model)
        is_suspect = read.is_dirty | ~self.judge.stored.holds_only_computed(rows)
        findings: dict[int, list[Finding]] = {}
        for each in read.findings(read.is_dirty) if read.is_dirty.any() else ():
            findings.setdefault(each.block, []).append(each)
        columns = read.pages, read.places, rows[:, 0], rows[:, 1], ~read.is_dirty
        suspects = [
            LoadedBlock(pool, page, place, key, pool.layout.block_size, digest, clean, findings.get(page, ()))
            for page, place, key, digest, clean in zip(
                *(each[is_suspect].tolist() for each in columns), strict=True
            )
        ]
        if suspects:
            self.judge.look_up(suspects, tag)
            self._suspects += suspects
        return reports


def _unread_records(keys: Array) -> Array:
    return np.column_stack([keys, np.zeros_like(keys), np.full_like(keys, UNKNOWN_ORIGIN)])


class PageWatch(Agent):
    """Runs the checks of this file. It is not public."""

    def __init__(
        self,
        pools: Sequence[KVPool],
        kv_scales: Callable[[], Scales],
        identity: Identity,
        collector: str,
        evidence: Folder,
    ) -> None:
        super().__init__(pools, (CheckType.POOL, CheckType.KEPT_DIGEST), identity, collector, evidence)
        self.tables, self._fingerprint = list(map(PageTable, pools)), Fingerprint(pools, None, kv_scales)
        self._stored: StoredDigests | None = None

    def open_stored_digests(self, capacity: int, folder: str) -> None:
        self._stored = open_stored_digests((int(each.geometry) for each in self.tables), capacity, folder)
        for publisher in self._reporter.publishers:
            publisher.declare(CheckType.STORE_LOAD)

    def keep_async(self, request_id: str, reads: Sequence[PageRead], model: int) -> Pending[Verdict]:
        known: dict[str, Any] = {"fingerprint": self._fingerprint, "stored": self._stored, "model": model}
        return self._submit(request_id, PageDigestCheck(type=CheckType.POOL, reads=reads, **known))

    def pass_over(self, reads: Sequence[PageRead]) -> None:
        """These pages have filled, and get no digest."""
        check = PageDigestCheck(type=None, reads=reads, fingerprint=self._fingerprint, stored=self._stored)
        check.finish(EMPTY)

    def compare_async(self, request_id: str, reads: Sequence[PageRead], **options: Any) -> Pending[Verdict]:
        """The options are those of `PageDigestCheck`."""
        check = PageDigestCheck(
            type=CheckType.KEPT_DIGEST, reads=reads, fingerprint=self._fingerprint, **options
        )
        return self._submit(request_id, check)

    def loaded_async(
        self,
        request_id: str,
        reads: Sequence[PageRead],
        store: Store,
        model: int,
        knows_every_writer: bool,
        **options: Any,
    ) -> Pending[Verdict]:
        """The options are those of `PageLoadCheck`."""
        assert self._stored
        options |= {"fingerprint": self._fingerprint, "stored": self._stored, "model": model}
        judge = LoadJudge(store, model, self._stored, knows_every_writer)
        return self._submit(request_id, PageLoadCheck(reads=reads, judge=judge, **options))
