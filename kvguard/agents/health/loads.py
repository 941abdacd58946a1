"""Compares blocks that were loaded from a store with the digests that were taken as they filled.

A difference is a finding at once only if we know every version that the store can hold. Otherwise the store
may have another computation of the same tokens, which is as right as ours, and so it is only a doubt.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvguard.agents.blame import store_finding
from kvguard.agents.health import block_identity
from kvguard.agents.health.blocks import BAD, NO_KEY, Array, BlockRead, ReadsCheck
from kvguard.agents.health.stored_digests import UNKNOWN_ORIGIN, DigestRecord, StoredDigests
from kvguard.agents.verdict import (
    EMPTY,
    Doubt,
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
from kvguard.pool import Finding, KVPool, Report, RequestSlots

_DOUBTED_ROWS = 64  # of each pool, rounded up to a block
_LOADS_TO_BE_LOSSY = 4


class Store(NamedTuple):
    name: str
    # It outlives this process, or other workers write to it.
    is_shared: bool = True
    folder: str = ""  # where its data is, if digests can lie beside that
    lossy: str = ""  # how it changes bytes on purpose
    chunk: int = 1  # A load starts at a multiple of so many tokens, which may lie within a prefix hit.
    overwrites_hits: bool = False  # it does not pass over the tokens of that hit
    size: int = 0  # in bytes, as far as that is known
    can_fail_loads: bool = True  # if not, it would raise when the engine asked it for the same request again


class _Match(Enum):
    SAME = auto()
    OTHER_WEIGHTS = auto()  # these two are intact, and were computed for something else
    OTHER_SCALES = auto()
    SEEN_BEFORE = auto()  # in an earlier load, and nobody saw it computed
    DIFFERS = auto()
    NO_DIGEST = auto()
    OTHER_TOKENS = auto()  # its key has no record, and another key has its digest


@dataclass(slots=True)
class LoadedBlock:
    pool: KVPool
    block: int
    place: int  # in the request's block table
    key: int | None
    rows: int  # that were loaded. A store may bring the rest of the last block too, or not.
    digest: int = 0
    earlier_key: int | None = None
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
    knows_every_writer: bool

    def look_up(self, blocks: list[LoadedBlock], tag: int) -> None:
        """Compares each block with its records. This may wait for a folder."""
        if not self._compare(blocks, tag) and self.stored.is_shared:
            self.stored.catch_up()
            self._compare(blocks, tag)
        if unheard_of := [each for each in blocks if each.is_whole and not each.records]:
            known = self.stored.known_digests([each.digest for each in unheard_of])
            for each in unheard_of:
                if each.digest in known:
                    each.match = _Match.OTHER_TOKENS

    def verdict(self, blocks: Sequence[LoadedBlock], has_matches: bool = False) -> Verdict:
        """`has_matches` says that the load has other blocks too, which match their digests."""
        whole = [each for each in blocks if each.is_whole]
        is_recorded = has_matches  # by this version, since version 1 has no record of some states
        if has_matches := has_matches or any(each.match is _Match.SAME for each in whole):
            del self.stored.inexact_loads[self.store.name]
        lossy = self.store.lossy
        if self.stored.inexact_loads[self.store.name] >= _LOADS_TO_BE_LOSSY:
            lossy = lossy or "its loads differ, and are within rounding"
        differing = [each for each in whole if each.match is _Match.DIFFERS and not lossy]
        is_known = self.knows_every_writer and self.stored.has_lost_none
        proven = [each for each in differing if is_known and not each.has_other_writer]
        if dirty := [each for each in blocks if not each.is_clean]:
            was_clean = any(each.match is _Match.DIFFERS for each in dirty)
            place = place_fields([found for each in dirty for found in each.findings])
            return self._finding(FindingKind.NON_FINITE, [*dirty, *proven], was_clean, **place)
        if alien := [each for each in whole if each.match is _Match.OTHER_SCALES]:
            return self._mismatch(alien, "kv_scales")
        if proven:
            return self._changed(differing)
        if alien := [each for each in whole if each.match is _Match.OTHER_WEIGHTS]:
            settled = partial(self._settle_weights, alien)
            finding, rows = self._mismatch([*alien, *differing], "weights"), _rows(_sampled(alien[::-1]))
            return Doubt(CheckType.STORE_LOAD, finding, rows, settled, True).verdict(Reason.INCONCLUSIVE)
        if not lossy and (doubt := self._doubt_unheard_of(whole, differing, is_recorded, is_known)):
            return doubt.verdict(Reason.OTHER_WRITER)
        if differing:
            settled = partial(self._settle_bytes, differing, has_matches)
            finding, rows = self._changed(differing), _rows(_sampled(differing))
            return Doubt(CheckType.STORE_LOAD, finding, rows, settled, False).verdict(Reason.OTHER_WRITER)
        return self._unless_unknown(blocks, lossy)

    def note_unknown(self, blocks: Sequence[LoadedBlock]) -> None:
        """Notes each first version that nobody was seen to compute, so that a later change of it shows."""
        self._note(
            [each for each in blocks if each.is_whole and each.match is _Match.NO_DIGEST], UNKNOWN_ORIGIN
        )

    def _compare(self, blocks: list[LoadedBlock], tag: int) -> bool:
        """Compares each block with its records, and says whether all are the same."""
        keys = [[key for key in (each.key, each.earlier_key) if key is not None] for each in blocks]
        found = self.stored.find([key for own in keys for key in own])
        for each, own_keys in zip(blocks, keys, strict=True):
            each.records = [record for key in own_keys for record in found.get(key, ())]
            computed = [record for record in each.records if record.model != UNKNOWN_ORIGIN]
            each.match = min(
                (self._match(record, each.digest ^ tag, tag) for record in computed),
                key=lambda match: match.value,
                default=_Match.NO_DIGEST,
            )
            unexplained = {record.digest for record in each.records} - {record.digest for record in computed}
            each.has_other_writer = bool(unexplained)
            if each.digest in unexplained:
                each.match = _Match.SEEN_BEFORE
            elif each.match is _Match.NO_DIGEST and any(unexplained):
                each.match = _Match.DIFFERS
        return all(each.match is _Match.SAME for each in blocks)

    def _match(self, record: DigestRecord, total: int, tag: int) -> _Match:
        is_other_model = block_identity.models_differ(record.model, self.model)
        if (differs := block_identity.difference(record.digest, total, tag, 0)) == "bytes":
            return _Match.NO_DIGEST if is_other_model else _Match.DIFFERS
        return _Match.OTHER_WEIGHTS if is_other_model else _Match.OTHER_SCALES if differs else _Match.SAME

    def _doubt_unheard_of(
        self, whole: list[LoadedBlock], differing: list[LoadedBlock], is_recorded: bool, is_known: bool
    ) -> Doubt | None:
        """Doubts the blocks whose keys have no record, where a right block would have one.

        That proves nothing: a digest may be late, and another salt gives the same bytes another key.
        """
        unheard_of = [each for each in whole if each.key is not None and not each.records]
        alien = [each for each in unheard_of if each.match is _Match.OTHER_TOKENS]
        if not (alien or is_known):  # whoever has recorded the other blocks would have recorded a state
            unheard_of = [each for each in unheard_of if is_recorded and each.pool.layout.is_state]
        if not unheard_of:
            return None
        doubted = [
            *alien,
            *(each for each in unheard_of if each.match is not _Match.OTHER_TOKENS),
            *differing,
        ]
        for each in unheard_of:
            each.match = _Match.DIFFERS
        if alien:
            finding = self._mismatch(doubted, "token_ids")
        else:
            detail = (
                f"no step was seen to compute what block {doubted[0].block} is to hold, and it is far off"
            )
            finding = self._finding(FindingKind.BAD_RELOAD, doubted, True, detail=detail)
        settled = partial(self._settle_bytes, doubted, True)
        return Doubt(CheckType.STORE_LOAD, finding, _rows(_sampled(doubted)), settled, False)

    def _unless_unknown(self, blocks: Sequence[LoadedBlock], lossy: str) -> Verdict:
        others = [each for each in blocks if each.match is not _Match.SAME]
        whole = [each.match for each in others if each.is_whole]
        if not others:
            return Verdict(status="ok")
        if not whole:
            reason, why = Reason.PARTIAL_PAGE, "the load ends inside a block, which can only be scanned"
        elif lossy:
            reason, why = Reason.LOSSY_STORE, f"it changes bytes on purpose ({lossy}), so it is only scanned"
        else:
            reason, why = Reason.NOT_KEPT, f"nobody was seen to compute {len(whole)} of the blocks"
        return Verdict(status="unverified", reason=reason, detail=f"{self.store.name}: {why}")

    def _settle_bytes(self, differing: list[LoadedBlock], has_matches: bool, is_far_off: bool) -> None:
        """Only the blocks that were compared count as computed. The others are let through as unverified."""
        if is_far_off:
            del self.stored.inexact_loads[self.store.name]
            return
        self.stored.inexact_loads[self.store.name] += not has_matches
        self._note(differing, UNKNOWN_ORIGIN)
        self._note(_sampled(differing), self.model)

    def _settle_weights(self, alien: list[LoadedBlock], is_far_off: bool) -> None:
        if not is_far_off:
            self._note(alien, self.model)

    def _note(self, blocks: Sequence[LoadedBlock], model: int) -> None:
        self.stored.add([(each.key, each.digest, model) for each in blocks if each.key is not None])

    def _mismatch(self, alien: list[LoadedBlock], differs: str) -> Verdict:
        detail = f"block {alien[0].block} is intact, but was computed with other {differs}"
        return self._finding(FindingKind.CONFIG_MISMATCH, alien, True, differs=differs, detail=detail)

    def _changed(self, differing: list[LoadedBlock]) -> Verdict:
        layout = differing[0].pool.layout
        token = layout.row_to_token(differing[0].place * layout.block_size)
        detail = f"the bytes differ from those that were stored, first in the block from token {token} on"
        return self._finding(FindingKind.BAD_RELOAD, differing, True, token=token, detail=detail)

    def _finding(self, kind: FindingKind, bad: list[LoadedBlock], was_clean: bool, **fields: Any) -> Verdict:
        in_order = sorted(bad, key=lambda each: each.place)
        fields |= bad_block_fields((each.pool.layout.group, each.block) for each in in_order)
        fields["detail"] = f"loaded from {self.store.name}: {fields['detail']}"
        return store_finding(kind, self.store.name, was_clean, **fields)


@dataclass(eq=False, kw_only=True)
class LoadCheck(ReadsCheck):
    """Compares the blocks that a store has brought, and keeps the digests of the good ones for later hits.

    Only the blocks that match no record are looked at one by one.
    """

    type = CheckType.STORE_LOAD
    is_slow = True
    judge: LoadJudge
    request: Sequence[RequestSlots] = ()  # its loaded slots, if those are not just the reads' whole blocks
    zero: bool = False
    copied: Sequence[int] = ()  # these are read from copies, so the engine may have written them again

    def __post_init__(self) -> None:
        self._suspects: list[LoadedBlock] = []
        self._rows = {slots.pool: slots.rows for slots in self.request}
        if self.request:
            self.slots = self.request

    def study(self, reports: list[list[Report]]) -> None:
        """Looks the digests up, which may wait for a folder."""
        for read, (report,) in zip(self.reads, reports, strict=True):
            assert report.digest
            read.take(report.digest.by_range, self.scales())
            if suspects := self._unmatched(read, report):
                self.judge.look_up(suspects, read.tag)
                self._suspects += suspects

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        for read in self.reads:
            read.catch_up()
        if not all((read.is_current() | np.isin(read.blocks, self.copied)).all() for read in self.reads):
            return unless_taken_back(EMPTY, True)
        has_matches = len(self._suspects) < sum(len(read.blocks) for read in self.reads)
        verdict = self.judge.verdict(self._suspects, has_matches) if self.reads else EMPTY
        if doubt := verdict._doubt:
            verdict = replace(verdict, _doubt=doubt._replace(settled=partial(_settled, self.reads, doubt)))
        if verdict.status != "corrupt":
            self.judge.note_unknown(self._suspects)
        for read in self.reads:
            is_bad, is_whole = (
                read.is_bad_in(verdict),
                self._loaded_rows(read) == read.table.pool.layout.block_size,
            )
            read.keep(~is_bad & is_whole & read.is_current())
            if not doubt:  # a doubted page stays `LOADED`, and so a radix cache's next hit judges it again
                read.mark(is_bad, BAD)
        verdict = replace(verdict, **coverage_fields([report for (report,) in reports]))
        verdict = unless_blocks_lack(verdict, any(slots.lacks_blocks for slots in self.request))
        return unless_not_covered(verdict, self.not_covered)

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        return zero_rejected(verdict, self.slots, in_background) if self.zero else verdict

    def _loaded_rows(self, read: BlockRead) -> Array:
        assert read.places is not None
        pool, size = read.table.pool, read.table.pool.layout.block_size
        if pool not in self._rows:
            return np.full(len(read.blocks), size)
        return np.asarray(np.minimum(self._rows[pool] - read.places * size, size))

    def _unmatched(self, read: BlockRead, report: Report) -> list[LoadedBlock]:
        assert read.keys is not None
        assert read.places is not None
        pool, rows = read.table.pool, self._loaded_rows(read)
        # The rest of a last block may be stale, and has a scan of its own.
        last, stop = int(read.blocks[-1]), pool.layout.row_to_token(int(rows[-1]))
        if rows[-1] < pool.layout.block_size:
            loaded = [found for found in report.findings if found.block != last or found.token < stop]
            report = replace(report, findings=loaded)
        is_dirty = read.is_dirty(report)
        findings = defaultdict[int, list[Finding]](list)
        for found in read.findings(report, is_dirty):
            findings[found.block].append(found)
        records = read.records(np.ones(len(rows), bool))
        is_suspect = is_dirty | ~self.judge.stored.holds_only_computed(records)
        earlier = read.keys if read.earlier_keys is None else read.earlier_keys
        suspects = []
        for index in np.flatnonzero(is_suspect).tolist():
            block, has_key = int(read.blocks[index]), read.keys[index] != NO_KEY
            suspects.append(
                LoadedBlock(
                    pool,
                    block,
                    int(read.places[index]),
                    int(records[index, 0]) if has_key else None,
                    int(rows[index]),
                    int(read.digests[index]),
                    int(earlier[index] ^ read.table.geometry) if has_key else None,
                    not is_dirty[index],
                    findings[block],
                )
            )
        return suspects


def _settled(reads: Sequence[BlockRead], doubt: Doubt, is_far_off: bool) -> None:
    doubt.settled(is_far_off)
    if is_far_off:
        for read in reads:
            read.catch_up()
            read.mark(read.is_current() & read.is_bad_in(doubt.finding), BAD)


def _sampled(blocks: Sequence[LoadedBlock]) -> list[LoadedBlock]:
    """Returns the first few of each pool. A state is left out, since a retry need not stop where it does."""
    chosen, rows = [], Counter[KVPool]()
    for each in blocks:
        if rows[each.pool] < _DOUBTED_ROWS and not each.pool.layout.is_state:
            rows[each.pool] += each.rows
            chosen.append(each)
    return chosen


def _rows(blocks: Sequence[LoadedBlock]) -> dict[KVPool, dict[int, int]]:
    rows: dict[KVPool, dict[int, int]] = {each.pool: {} for each in blocks}
    for each in sorted(blocks, key=lambda each: each.place):
        first = each.place * each.rows
        rows[each.pool].update(dict.fromkeys(range(first, first + each.rows), each.block))
    return rows
