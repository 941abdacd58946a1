"""Extends the receiver and the watch with what only an engine's integration needs. None of it is public."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvguard.agents.blame import local_finding
from kvguard.agents.execution import Blocks, Pending, Pools, Starts
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health.block_identity import geometry_tag
from kvguard.agents.health.digests import BlockDigestTable, DigestCheck, KeptBlock
from kvguard.agents.health.loads import LoadCheck, LoadJudge, Store
from kvguard.agents.health.scan import ScanCheck
from kvguard.agents.health.stored_digests import (
    UNKNOWN_ORIGIN,
    DigestRecord,
    StoredDigests,
    open_stored_digests,
)
from kvguard.agents.receiver import Receiver
from kvguard.agents.verdict import Policy, Verdict, unless_not_covered
from kvguard.agents.watch import Watch
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.pool import KVPool, Report, RequestSlots


class ServingReceiver(Receiver):
    def set_policy(self, policy: Policy) -> None:
        self._policy = policy

    def transfer_async(
        self, request_id: str, several_prompts: bool, takes_first_token: bool, zero: bool, **arguments: Any
    ) -> Pending[Verdict]:
        """Works like `verify_async`, for a whole prompt. With no first token, its end is computed again."""
        check = self._verify(partials=(), **arguments)
        check.several_prompts, check.zero = several_prompts, zero
        check.is_whole_prompt, check.takes_first_token = True, takes_first_token
        check.rewrites_last_token = not takes_first_token
        return self._submit(request_id, check)

    def recheck_async(self, request_id: str, verdict: Verdict) -> Pending[Verdict]:
        """The forward pass may be reading the blocks, so nothing is zeroed. Only a change rejects them."""
        check = self._recheck(verdict)
        check.zero, check.policy = False, Policy(self._policy.on_corrupt)
        return self._submit(request_id, check)


class FilledBlock(NamedTuple):
    pool: KVPool
    block: int
    request_id: str
    key: int | None = None  # of its content, if a store may take it
    model: int = UNKNOWN_ORIGIN


class ServingWatch(Watch):
    """It rejects a request only for its prefix hit or its load. Other incidents must not say that it did."""

    def __init__(self, pools: Pools, not_covered: str | None, **options: Any) -> None:
        super().__init__(pools, policy="observe", on_unverified="continue", **options)
        # One block can lie in several pools at once, and an integration forgets it in all of them.
        self._table, self._not_covered = BlockDigestTable(self._pools, shares=False), not_covered
        self._geometry = {pool: geometry_tag(pool.layout) for pool in self._pools}
        self._stored: StoredDigests | None = None

    def set_policy(self, policy: Policy) -> None:
        self._serving, self._zero = policy, policy.on_corrupt != "continue"

    def warmed_up_from(self, first_block: int) -> Verdict:
        return self._run("", self._warm_up(first_block))

    def open_stored_digests(self, capacity: int, folder: str) -> None:
        self._stored = open_stored_digests(self._geometry.values(), capacity, folder)
        for publisher in self._reporter.publishers:
            publisher.declare(CheckType.STORE_LOAD)

    def filled_async(self, blocks: Sequence[FilledBlock]) -> Pending[Verdict]:
        """Keeps the digests of all blocks that a step has filled, in one check."""
        keyed = [each if each.key is None else self._keyed(each) for each in blocks]
        return self._submit("", _FillCheck(self._table, keyed, self._fingerprint, self._stored))

    def filled_unread(self, blocks: Sequence[FilledBlock]) -> None:
        """Notes that a store may take these blocks with no digest, so that they raise no alarm later."""
        if self._stored:
            self._stored.add(_unread([self._keyed(each) for each in blocks if each.key is not None]))

    def hit_async(
        self, request_id: str, blocks: Mapping[KVPool, Sequence[int]], left_out: Reason | None
    ) -> Pending[Verdict]:
        """Compares a prefix hit in all pools. `left_out` says why some of its blocks are not among these."""
        asked = [KeptBlock(pool, block) for pool, own in blocks.items() for block in own]
        policy = Policy(self._serving.on_corrupt)
        check = _HitCheck(self._table, asked, FindingKind.LATE_WRITE, self._fingerprint, policy)
        check.left_out, check.not_covered = left_out, self._not_covered
        return self._submit(request_id, check)

    def running_async(self, request_id: str, blocks: Mapping[KVPool, int]) -> Pending[Verdict]:
        """Scans a request's recurrent states. Its tokens have already come from them, so it can only fail."""
        slots = [RequestSlots.whole(pool, [block]) for pool, block in blocks.items()]
        policy = Policy("fail" if self._zero else "continue")
        return self._submit(
            request_id, ScanCheck(FindingKind.LATCHED_STATE, self._table, slots, False, policy)
        )

    def began(self, request_id: str, stale_layer: str | None) -> Verdict:
        """Reports whether a new request's first step started from zeros."""
        verdict = Verdict(status="ok")
        if stale_layer:
            verdict = local_finding(
                CheckType.POOL,
                FindingKind.STATE_NOT_RESET,
                action="fail" if self._zero else "continue",
                detail=f"the request began from an earlier one's state in layer {stale_layer!r}",
                layer=stale_layer,
            )
        self._reporter.report(CheckType.POOL, request_id, verdict)
        return verdict

    def loaded_async(
        self,
        request_id: str,
        tables: Blocks,
        num_tokens: int,
        starts: Starts,
        keys: Sequence[Sequence[int]],
        store: Store,
        model: int,
        doubt: str,
        zero: bool,
    ) -> Pending[Verdict]:
        """`keys` has each pool's, from token 0."""
        assert self._stored
        by_pool = zip(self._geometry.items(), keys, strict=True)
        check = LoadCheck(
            slots=self._slots(tables, num_tokens, starts),
            keys={pool: [key ^ geometry for key in own] for (pool, geometry), own in by_pool},
            judge=LoadJudge(store, model, self._stored, doubt),
            table=self._table,
            fingerprint=self._fingerprint,
            policy=self._serving,
            not_covered=self._not_covered,
            zero=zero,
        )
        return self._submit(request_id, check)

    def _keyed(self, block: FilledBlock) -> FilledBlock:
        return block._replace(key=(block.key or 0) ^ self._geometry[block.pool])


class _FillCheck(DigestCheck):
    def __init__(
        self,
        table: BlockDigestTable,
        blocks: Sequence[FilledBlock],
        fingerprint: Fingerprint,
        stored: StoredDigests | None,
    ) -> None:
        super().__init__(table, [KeptBlock(*each[:2]) for each in blocks], None, fingerprint, Policy())
        self._stored, self._unread = stored, {each[:2]: each for each in blocks}
        self._records: list[DigestRecord] = []

    def finish(self, verdict: Verdict) -> Verdict:
        if self._stored:
            self._stored.add([*self._records, *_unread(list(self._unread.values()))])
        return super().finish(verdict)

    def _record(self, read: list[tuple[KeptBlock, Report]]) -> Verdict:
        for kept, report in read:
            if not (filled := self._unread.pop(kept[:2], None)):
                continue
            if not report.clean:
                self.request_id = self.request_id or filled.request_id
            elif filled.key is not None and report.digest:
                digest = report.digest.total ^ self._tags[kept.pool]
                self._records.append(DigestRecord(filled.key, digest, filled.model))
        return super()._record(read)


class _HitCheck(DigestCheck):
    """Looks the digests up only as it concludes, because the check that takes them may be just before it."""

    left_out: Reason | None = None
    not_covered: str | None = None

    def _compare(self, read: list[tuple[KeptBlock, Report]], kind: FindingKind) -> Verdict:
        read = [(self._table.get(kept.pool, kept.block), report) for kept, report in read]
        verdict = super()._compare(read, kind)
        self._record([(kept, report) for kept, report in read if kept.digest is None and report.clean])
        if verdict.status == "ok" and self.left_out:
            detail = "the blocks that were read are intact, but some were left out"
            return replace(verdict, status="unverified", reason=self.left_out, detail=detail)
        return unless_not_covered(verdict, self.not_covered)


def _unread(blocks: Sequence[FilledBlock]) -> list[DigestRecord]:
    return [DigestRecord(each.key, 0, UNKNOWN_ORIGIN) for each in blocks if each.key is not None]
