"""Makes the checks of a rank's blocks against their digests, for both kinds of prefix cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from kvguard.agents import Verdict
from kvguard.agents.checker import Checker
from kvguard.agents.execution import Op, ReadBytes
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health.blocks import (
    KEPT,
    NO_KEY,
    Array,
    BlockCheck,
    BlockRead,
    BlockTable,
    SeedCheck,
    StateCheck,
    StatesBefore,
)
from kvguard.agents.health.loads import LoadCheck, LoadJudge, Store
from kvguard.agents.health.stored_digests import StoredDigests, open_stored_digests
from kvguard.agents.ranges import ranges_at
from kvguard.agents.sender import SealCheck
from kvguard.agents.verdict import Policy
from kvguard.agents.verify import VerifyCheck
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.events.receipts import Source
from kvguard.integrations.common.cache_spec import NULL_BLOCK
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.receipts import DRILLED, Outcome
from kvguard.integrations.common.request import (
    Action,
    ByGroup,
    Decision,
    Filled,
    NewBlocks,
    PrefixHit,
    Request,
    Running,
    Seed,
)
from kvguard.integrations.common.stores import StorePlan, stored_model_tag
from kvguard.kernels import FirstPass
from kvguard.pool import KVPool, Report, RequestSlots

# Stored digests of version 1 take a radix cache's page at its place modulo this, and other blocks at place 0.
PLACES = 1024
_ALL_PLACES = 1 << 31


class BlockChecks:
    """Owns the rank's block tables. `WorkerGuard` says what the methods with its own names are for."""

    def __init__(
        self,
        cache: WorkerPools,
        checker: Checker,
        fingerprint: Fingerprint,
        stores: StorePlan,
        weights: str,
        decisions: list[Decision],
    ) -> None:
        self.checker = checker
        self._cache = cache
        self._read_scales = fingerprint.read_scales
        self._stores = stores
        self._weights = weights
        self._decisions = decisions
        period = PLACES if cache.separate_pools else 1 if stores.stores else _ALL_PLACES
        # Each table comes with its cache group.
        self.tables = [
            (group, BlockTable(pool, period))
            for group, pool in zip(cache.groups, cache.pools, strict=True)
            if cache.caches_states or not pool.layout.is_state
        ]
        self.not_covered = cache.not_covered or (
            "recurrent state" if len(self.tables) < len(cache.pools) else None
        )
        self.bad_blocks = set[int]()
        self.outcomes: list[Outcome] = []
        # By request: its seal in this step, or its verify, if that has passed and this step is its first.
        self.transfers: dict[str, Op] = {}
        self._before: Op | None = None  # the read of this step's `checkpoints`
        self.stored: StoredDigests | None = None
        if stores.stores:
            # The folder's name is part of the format, and leaves out a radix cache's states.
            named = (t for _, t in self.tables if not (cache.separate_pools and t.pool.layout.is_state))
            geometries = (int(table.geometry) for table in named)
            self.stored = open_stored_digests(geometries, stores.capacity(cache.pools), stores.folder)

    def model_tag(self, keys: Mapping[str, str]) -> int:
        return stored_model_tag(self._weights, keys)

    def keeping(self, reads: Sequence[BlockRead]) -> BlockCheck:
        return BlockCheck(type=CheckType.POOL, reads=reads, read_scales=self._read_scales, stored=self.stored)

    def comparing(self, reads: Sequence[BlockRead], **options: Any) -> BlockCheck:
        """The options are those of `BlockCheck`."""
        return BlockCheck(type=CheckType.KEPT_DIGEST, reads=reads, read_scales=self._read_scales, **options)

    def loading(
        self, reads: Sequence[BlockRead], store: Store, model: int, has_other_writer: bool, **options: Any
    ) -> LoadCheck:
        """The options are those of `LoadCheck`."""
        assert self.stored
        knows_every_writer = self._stores.knows_every_writer(store) and not has_other_writer
        judge = LoadJudge(store, model, self.stored, knows_every_writer)
        return LoadCheck(
            reads=reads, read_scales=self._read_scales, judge=judge, not_covered=self.not_covered, **options
        )

    def pass_over(self, reads: Sequence[BlockRead]) -> None:
        """These blocks have filled, and get no digest."""
        self.keeping(reads).finish(Verdict(status="unverified"))

    def rewritten(self, blocks: Sequence[int]) -> None:
        ids = np.array(blocks, np.int64)
        for _, table in self.tables:
            table.rewritten(ids)

    def allocated(self, to_compute: NewBlocks, to_load: Sequence[int]) -> None:
        """Groups that share their memory share their block ids. A radix cache's guard tells of the others."""
        if not self._cache.separate_pools:
            self.rewritten([*to_load, *chain(*to_compute.values())])

    def filled(self, fills: Sequence[Filled], seals: Mapping[str, Op]) -> None:
        """`seals` are those of the same requests, by their ids."""
        if self.stored and (unread := self._filled_reads([fill for fill in fills if not fill.is_read])):
            self.pass_over(unread)
        fills = [fill for fill in fills if fill.is_read]
        if self.transfers and not self.stored:
            fills = [self._left_by_transfer(fill, seals) for fill in fills]
        if reads := self._filled_reads(fills):
            check = _FillCheck(
                type=CheckType.POOL,
                reads=reads,
                read_scales=self._read_scales,
                stored=self.stored,
                fills=fills,
                seals_by_request=seals,
            )
            before, self._before = self._before, None
            self.checker.add(
                check, then=partial(self._note_checkpoints, before) if before else self._note_fill
            )

    def prefix_hit(self, hit: PrefixHit, policy: Policy) -> BlockCheck:
        reads = [
            BlockRead(table, hit.blocks[group], first_place=hit.places.get(group))
            for group, table in self.tables
            if hit.blocks.get(group)
        ]
        if hit.is_drill:
            self.damage_hit(hit.request_id, reads)
        return self.comparing(reads, policy=policy, not_covered=self.not_covered)

    def damage_hit(self, request_id: str, reads: list[BlockRead]) -> None:
        """Takes the first block that has a digest, for a drill. Only these reads will find the damage."""
        for place, read in enumerate(reads):
            if len(kept := read.blocks[read.is_in(KEPT)][:1]):
                read.table.rewritten(kept, KEPT)  # a sweep may be reading it
                reads[place] = BlockRead(read.table, read.blocks, read.places, first_place=read.first_place)
                self.damage(request_id, "prefix_cache", read.table.pool, int(kept[0]))
                return

    def damage(self, request_id: str, source: Source, pool: KVPool, block: int) -> None:
        """Zeroes a block of a drill. NaN could reach the block's next owner, and zeros cannot."""
        self.outcomes.append((request_id, source, DRILLED))
        pool.zero([block])

    def loaded(
        self, request: Request, slots: Sequence[RequestSlots], store: Store, policy: Policy, zero: bool
    ) -> LoadCheck:
        model, reads = self.model_tag(request.keys), []
        by_pool = self._cache.content_keys(request.content_keys, request.num_tokens)
        earlier = by_pool
        if request.earlier_keys:
            earlier = self._cache.content_keys(request.earlier_keys, request.num_tokens)
        for (_, table), own, keys, earlier_keys in zip(self.tables, slots, by_pool, earlier, strict=True):
            size = own.pool.layout.block_size
            if spans := [np.arange(start // size, -(-stop // size)) for start, stop in own.spans]:
                places = np.concatenate(spans)
                blocks = np.array(own.blocks)[places]
                reads.append(BlockRead(table, blocks, places, _padded(keys, len(own.blocks))[places], model))
                reads[-1].earlier_keys = _padded(earlier_keys, len(own.blocks))[places]
        return self.loading(
            reads, store, model, request.has_other_writer, request=slots, policy=policy, zero=zero
        )

    def running(self, request: Running, policy: Policy) -> StateCheck | None:
        blocks = request.blocks
        reads = [BlockRead(table, [blocks[group]]) for group, table in self.tables if group in blocks]
        return StateCheck(reads=reads, read_scales=lambda: dict, policy=policy) if reads else None

    def checkpoints(self, blocks: ByGroup) -> None:
        reads = [BlockRead(table, blocks[group]) for group, table in self.tables if group in blocks]
        self._before = self.checker.add(StatesBefore(reads=reads, read_scales=self._read_scales))

    def seeded(self, seed: Seed, policy: Policy) -> SeedCheck:
        places = np.zeros(2, np.int64)
        reads = [BlockRead(t, seed.blocks[group], places) for group, t in self.tables if group in seed.blocks]
        return SeedCheck(reads=reads, read_scales=lambda: dict, policy=policy)

    def sweep(self, round: SweepRound) -> None:
        to_keep, to_compare = [], []
        for group, table in self.tables:
            if group in round.new:
                table.rewritten(np.array(round.new[group]))
            blocks = np.array([*round.new.get(group, ()), *round.seen.get(group, ())], np.int64)
            states = table.states[blocks]
            if (states < KEPT).any():
                to_keep.append(BlockRead(table, blocks[states < KEPT]))
            if (states == KEPT).any():
                to_compare.append(BlockRead(table, blocks[states == KEPT]))
        if to_keep:
            self.checker.add(self.keeping(to_keep), then=self.note_bad_blocks)
        if to_compare:
            self.checker.add(self.comparing(to_compare), then=self.note_bad_blocks)

    def _left_by_transfer(self, fill: Filled, seals: Mapping[str, Op]) -> Filled:
        """Sums the digests of a seal or a verify by block. Returns the blocks that must still be read."""
        op = self.transfers.get(fill.request_id)
        if op is None or fill.place is None:
            return fill
        assert isinstance(op.check, SealCheck | VerifyCheck)
        blocks = np.array(fill.blocks if op.check.type is CheckType.SEAL else fill.blocks[: fill.received])
        places = np.arange(fill.place, fill.place + len(blocks) + 1)
        found = []
        for table in (table for group, table in self.tables if group == fill.group):
            layout = table.pool.layout
            if layout.is_state or not len(blocks) or not (digest := op.digest_of(table.pool)):
                return fill
            job, part = digest
            ranges = ranges_at(job.bounds, places * layout.block_size)
            if ranges is None or not np.array_equal(job.blocks[fill.place : places[-1]], blocks):
                return fill
            found.append((table, ranges, part))
        if not found:
            return fill
        reads = []
        for table, ranges, _ in found:
            table.rewritten(blocks)
            table.places[blocks] = places[:-1]
            reads.append(BlockRead(table, blocks))
            reads[-1].ranges = ranges
        check = _TransferFillCheck(
            type=CheckType.POOL,
            reads=reads,
            read_scales=self._read_scales,
            fills=[fill],
            seals_by_request=seals,
        )
        check.scales = op.check.scales
        self.checker.add_to([part for *_, part in found], check, self._note_fill)
        return fill._replace(blocks=fill.blocks[len(blocks) :])

    def _filled_reads(self, fills: Sequence[Filled]) -> list[BlockRead]:
        reads = []
        for group, table in self.tables:
            own = [fill for fill in fills if fill.group == group]
            blocks = np.array([block for fill in own for block in fill.blocks], np.int64)
            wanted = blocks != NULL_BLOCK
            if not len(blocks := blocks[wanted]):
                continue
            if own[0].is_read:
                table.rewritten(blocks)
            read = BlockRead(table, blocks)
            if self.stored:
                read.keys = np.concatenate([_padded(f.content_keys, len(f.blocks)) for f in own])[wanted]
                models = np.array([self.model_tag(fill.keys) for fill in own], np.uint64)
                read.models = models.repeat([len(fill.blocks) for fill in own])[wanted]
            reads.append(read)
        return reads

    def _note_checkpoints(self, before: Op, fill: Op) -> None:
        """A block that has not changed leaves the cache. That is no finding: it may be the same state."""
        self._note_fill(fill)
        assert isinstance(before.check, StatesBefore)
        assert isinstance(fill.check, _FillCheck)
        if blocks := [block for read in fill.check.reads for block in before.check.unchanged(read)]:
            self._decisions.append(Decision.doubt("", blocks, 0))
            self.checker.reporter.unverified(CheckType.OWNERSHIP, Reason.INCONCLUSIVE)

    def _note_fill(self, op: Op) -> None:
        if op.verdict and isinstance(op.check, _FillCheck):
            self.note_bad_blocks(op)
            self._decisions += (Decision.nan(*each) for each in op.check.with_nan.items())

    def note_bad_blocks(self, op: Op) -> None:
        if op.verdict:
            self.bad_blocks.update(op.verdict.bad_blocks)


@dataclass(eq=False, kw_only=True)
class _FillCheck(BlockCheck):
    """Digests the blocks that a step has filled for any request. Only a failure asks whose they are."""

    fills: Sequence[Filled]
    seals_by_request: Mapping[str, Op]
    with_nan: Mapping[str, Action] = field(default_factory=dict)  # but those that a check has named already

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        verdict = super().conclude(reports)
        if verdict.kind is not FindingKind.NON_FINITE:
            return verdict
        bad = set(verdict.bad_blocks)
        self.with_nan = {
            fill.request_id: fill.on_nan
            for fill in self.fills
            if fill.on_nan and not bad.isdisjoint(fill.blocks) and not self._is_reported(fill.request_id)
        }
        if self.with_nan:
            self.request_id, action = next(iter(self.with_nan.items()))
            self.policy = Policy(action)
        else:  # one fault is one finding
            self.type = None
            self.is_repeat = True
        return verdict

    def _is_reported(self, request_id: str) -> bool:
        """A seal comes first, so one that is not over yet is in pass two."""
        seal = self.seals_by_request.get(request_id)
        return seal is not None and (seal.is_corrupt or not seal.is_over)


class _TransferFillCheck(_FillCheck):
    """Takes its digests from a seal or a verify, which counts the bytes."""

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        return super().passes(answers) and (0, 0)

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        verdict = super().conclude(reports)
        if verdict.status != "corrupt":  # the seal's NaN may be in other blocks
            self.type = None
        return replace(verdict, scanned_bytes=0, unscanned_bytes=0)


def _padded(keys: Sequence[int], count: int) -> Array:
    """Returns a key for each of so many blocks, of which only the first may have one."""
    padded = np.full(count, NO_KEY, np.uint64)
    padded[: min(len(keys), count)] = keys[:count]
    return padded
