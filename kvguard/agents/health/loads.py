"""Compares blocks that were loaded from a store with the digests that were taken as they filled.

A difference is a finding only if we know every version that the store can hold. Otherwise the store may have
another worker's computation of the same tokens, which is as right as ours.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from kvguard.agents.blame import store_finding
from kvguard.agents.execution import Check, Jobs, Wait
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health import block_identity
from kvguard.agents.health.digests import BlockDigestTable
from kvguard.agents.health.stored_digests import UNKNOWN_ORIGIN, DigestRecord, StoredDigests
from kvguard.agents.verdict import (
    EMPTY,
    Policy,
    Verdict,
    bad_block_fields,
    coverage_fields,
    place_fields,
    unless_blocks_lack,
    unless_not_covered,
    unless_taken_back,
)
from kvguard.agents.verify import zero_rejected
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.kernels import Job
from kvguard.pool import Finding, KVPool, Report, RequestSlots


class Store(NamedTuple):
    name: str
    # It outlives this process, or other workers write to it.
    is_shared: bool = True
    folder: str = ""  # where its data is, if digests can lie beside that
    lossy: str = ""  # how it changes bytes on purpose
    chunk: int = 1  # A load starts at a multiple of so many tokens, which may lie within a prefix hit.
    overwrites_hits: bool = False  # it does not pass over the tokens of that hit


class _Match(Enum):
    SAME = auto()
    OTHER_WEIGHTS = auto()  # these two are intact, and were computed for something else
    OTHER_SCALES = auto()
    DIFFERS = auto()
    NO_DIGEST = auto()


@dataclass(slots=True)
class LoadedBlock:
    pool: KVPool
    block: int
    place: int  # in the request's block table
    key: int | None
    rows: int  # that were loaded. A store may bring the rest of the last block too, or not.
    digest: int = 0
    is_clean: bool = True
    findings: Sequence[Finding] = ()  # a check places only its first
    records: Sequence[DigestRecord] = ()
    match: _Match = _Match.NO_DIGEST
    has_other_writer: bool = False

    @property
    def is_whole(self) -> bool:
        return self.rows == self.pool.layout.block_size


@dataclass
class LoadJudge:
    """Decides what one load's digests prove."""

    store: Store
    model: int
    stored: StoredDigests
    doubt: str = ""  # why the store may hold versions that this rank cannot know of

    def look_up(self, blocks: list[LoadedBlock], tag: int) -> None:
        """Compares each block with its records. This may wait for a folder."""
        if not self._compare(blocks, tag) and self.stored.is_shared:
            if not self.stored.catch_up():
                self.doubt = self.doubt or "the folder of digests could not be read in time"
            self._compare(blocks, tag)

    def verdict(self, blocks: Sequence[LoadedBlock]) -> Verdict:
        whole = [each for each in blocks if each.is_whole]
        differing, gap = [each for each in whole if each.match is _Match.DIFFERS], self._gap(whole)
        proven = [] if gap else differing
        if dirty := [each for each in blocks if not each.is_clean]:
            was_clean = any(each.match is _Match.DIFFERS for each in dirty)
            place = place_fields([found for each in dirty for found in each.findings])
            return self._finding(FindingKind.NON_FINITE, [*dirty, *proven], was_clean, **place)
        if alien := [each for each in whole if each.match in (_Match.OTHER_WEIGHTS, _Match.OTHER_SCALES)]:
            differs = "weights" if alien[0].match is _Match.OTHER_WEIGHTS else "kv_scales"
            detail = f"block {alien[0].block} is intact, but was computed with other {differs}"
            return self._finding(FindingKind.CONFIG_MISMATCH, alien, True, differs=differs, detail=detail)
        if proven:
            layout = proven[0].pool.layout
            token = layout.row_to_token(proven[0].place * layout.block_size)
            detail = f"the bytes differ from those that were stored, first in the block from token {token} on"
            return self._finding(FindingKind.BAD_RELOAD, proven, True, token=token, detail=detail)
        if gap and any(each.match is not _Match.SAME for each in whole):
            return Verdict(status="unverified", reason=gap[0], detail=f"{self.store.name}: {gap[1]}")
        if any(each.match is not _Match.SAME for each in blocks):
            detail = "the load ends inside a block, which can only be scanned"
            return Verdict(status="unverified", reason=Reason.PARTIAL_PAGE, detail=detail)
        return Verdict(status="ok")

    def note_unknown(self, blocks: Sequence[LoadedBlock]) -> None:
        """Notes each version that nobody computed, so that our own later one does not make it an alarm."""
        self.stored.add(
            [
                DigestRecord(each.key, each.digest, UNKNOWN_ORIGIN)
                for each in blocks
                if each.is_whole and each.key is not None
                if all(record.digest != each.digest for record in each.records)
            ]
        )

    def _compare(self, blocks: list[LoadedBlock], tag: int) -> bool:
        """Compares each block with its records, and says whether all are the same."""
        found = self.stored.find([each.key for each in blocks if each.key is not None])
        for each in blocks:
            each.records = found.get(each.key, ()) if each.key is not None else ()
            computed = [record for record in each.records if record.model != UNKNOWN_ORIGIN]
            each.match = min(
                (self._match(record, each.digest ^ tag, tag) for record in computed),
                key=lambda match: match.value,
                default=_Match.NO_DIGEST,
            )
            unexplained = {record.digest for record in each.records} - {record.digest for record in computed}
            each.has_other_writer = bool(unexplained)
        return all(each.match is _Match.SAME for each in blocks)

    def _match(self, record: DigestRecord, total: int, tag: int) -> _Match:
        is_other_model = block_identity.models_differ(record.model, self.model)
        if (differs := block_identity.difference(record.digest, total, tag, 0)) == "bytes":
            return _Match.NO_DIGEST if is_other_model else _Match.DIFFERS
        return _Match.OTHER_WEIGHTS if is_other_model else _Match.OTHER_SCALES if differs else _Match.SAME

    def _gap(self, whole: list[LoadedBlock]) -> tuple[Reason, str] | None:
        """Says why a difference would prove nothing. One unknown block shows that others wrote this entry."""
        if self.store.lossy:
            return (
                Reason.LOSSY_STORE,
                f"it changes bytes on purpose ({self.store.lossy}), so it is only scanned",
            )
        if unknown := sum(each.match is _Match.NO_DIGEST for each in whole):
            return Reason.NOT_KEPT, f"{unknown} of the blocks have no digest"
        if self.doubt or any(each.has_other_writer for each in whole):
            why = self.doubt or "it holds blocks of this prompt that no guarded worker computed"
            return Reason.OTHER_WRITER, f"the bytes differ from ours, which proves nothing: {why}"
        return None

    def _finding(self, kind: FindingKind, bad: list[LoadedBlock], was_clean: bool, **fields: Any) -> Verdict:
        in_order = sorted(bad, key=lambda each: each.place)
        fields |= bad_block_fields((each.pool.layout.group, each.block) for each in in_order)
        fields["detail"] = f"loaded from {self.store.name}: {fields['detail']}"
        return store_finding(kind, self.store.name, was_clean, **fields)


@dataclass(eq=False, kw_only=True)
class LoadCheck(Check[Verdict]):
    """It also keeps the digests of good blocks, for later prefix hits."""

    slots: Sequence[RequestSlots]
    keys: Mapping[KVPool, Sequence[int]]  # of each block from token 0, as far as they are known
    judge: LoadJudge
    table: BlockDigestTable
    fingerprint: Fingerprint
    policy: Policy = Policy()  # noqa: RUF009
    zero: bool = False
    not_covered: str | None = None

    def __post_init__(self) -> None:
        self.type = CheckType.STORE_LOAD
        self._blocks = {each.pool: _loaded_blocks(each, self.keys[each.pool]) for each in self.slots}
        self._every = [each for own in self._blocks.values() for each in own]
        entries = (self.table.starts[each.pool] + each.block for each in self._every)
        self._claimed = self.table.claims.claim(self, entries)
        self._num_claimed = len(self._claimed)

    def jobs(self) -> Jobs:
        self._scales, work = self.fingerprint.read_scales(), []
        for pool, own in self._blocks.items():
            whole, layers = (0, pool.layout.block_size), pool.all_layers
            jobs = [Job((each.block,), whole, layers, True, locate=each.is_whole) for each in own]
            if own and not own[-1].is_whole:
                jobs.append(Job((own[-1].block,), (0, own[-1].rows), layers, False))
            work.append((pool, jobs))
        return work

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Wait:
        return partial(self._read, pool, pool.start(jobs, in_background))

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        scans = [
            report
            for loaded, own in zip(self._blocks.values(), reports, strict=True)
            for report in _scans(loaded, own)
        ]
        with self.table.claims.lock:
            if len(self._claimed) < self._num_claimed:
                return unless_taken_back(EMPTY, True)
            verdict = replace(self.judge.verdict(self._every), **coverage_fields(scans)) if scans else EMPTY
            if verdict.status != "corrupt":
                for pool, own in self._blocks.items():
                    whole = [each for each in own if each.is_whole]
                    self.table.keep(pool, [each.block for each in whole], [each.digest for each in whole])
                self.judge.note_unknown(self._every)
        verdict = unless_blocks_lack(verdict, any(each.lacks_blocks for each in self.slots))
        return unless_not_covered(verdict, self.not_covered)

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        return zero_rejected(verdict, self.slots, in_background) if self.zero else verdict

    def finish(self, verdict: Verdict) -> Verdict:
        self.table.claims.release(self)
        return verdict

    def _read(self, pool: KVPool, wait: Wait) -> list[Report]:
        """Looks the digests up here, where the check holds no lock, since that may wait for a folder."""
        reports, own = wait(), self._blocks[pool]
        if not own:
            return reports
        tag = self.table.format_tags[pool] | block_identity.scales_tag(pool.layout, self._scales())
        for each, report, scan in zip(own, reports, _scans(own, reports), strict=False):
            assert report.digest
            first = pool.layout.row_to_token(each.place * pool.layout.block_size)
            each.digest, each.is_clean = report.digest.total ^ tag, scan.clean
            each.findings = [replace(found, token=first + found.token) for found in scan.findings]
        self.judge.look_up(own, tag)
        return reports


def _loaded_blocks(slots: RequestSlots, keys: Sequence[int]) -> list[LoadedBlock]:
    size = slots.pool.layout.block_size
    return [
        LoadedBlock(
            slots.pool,
            slots.blocks[place],
            place,
            keys[place] if place < len(keys) else None,
            min(size, stop - place * size),
        )
        for start, stop in slots.spans
        for place in range(start // size, -(-stop // size))
    ]


def _scans(blocks: list[LoadedBlock], reports: list[Report]) -> list[Report]:
    """Returns each block's scan. A last block that is not whole has one more job for that."""
    return reports if len(reports) == len(blocks) else [*reports[:-2], reports[-1]]
