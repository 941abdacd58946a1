"""Extends the receiver and the watch with what only an engine's integration needs. None of it is public."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvguard.agents.blame import local_finding
from kvguard.agents.execution import Blocks, Pending, Pools, Starts
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.health.block_identity import geometry_tag
from kvguard.agents.health.digests import BlockDigestTable, DigestCheck, KeptBlocks, Read, dirty_blocks
from kvguard.agents.health.loads import LoadCheck, LoadJudge, Store
from kvguard.agents.health.scan import ScanCheck, ScrubCheck
from kvguard.agents.health.stored_digests import (
    UNKNOWN_ORIGIN,
    StoredDigests,
    open_stored_digests,
)
from kvguard.agents.receiver import Receiver
from kvguard.agents.verdict import Action, Policy, Verdict, unless_not_covered
from kvguard.agents.watch import Watch
from kvguard.check_types import CheckType, FindingKind
from kvguard.pool import KVPool, Report, RequestSlots


class Arrival(NamedTuple):
    """Says how a transfer has come, and what its engine can do about it."""

    several_prompts: bool
    takes_first_token: bool
    is_in_use: bool
    may_doubt: bool
    is_last_try: bool
    is_unsigned: bool
    of_other_prompt: bool


class ServingReceiver(Receiver):
    def set_policy(self, policy: Policy) -> None:
        self._policy = policy

    def transfer_async(self, request_id: str, arrival: Arrival, **arguments: Any) -> Pending[Verdict]:
        """Works like `verify_async`, for a whole prompt. With no first token, its end is computed again."""
        check = self._verify(partials=(), **arguments)
        check.several_prompts, check.zero = arrival.several_prompts, not arrival.is_in_use
        check.is_whole_prompt, check.takes_first_token = True, arrival.takes_first_token
        check.rewrites_last_token, check.may_doubt = not arrival.takes_first_token, arrival.may_doubt
        check.is_unsigned, check.of_other_prompt = arrival.is_unsigned, arrival.of_other_prompt
        if arrival.is_last_try:
            check.policy = check.policy.without_retry()
        return self._submit(request_id, check)

    def recheck_async(self, request_id: str, verdict: Verdict) -> Pending[Verdict]:
        """The forward pass may be reading the blocks, so nothing is zeroed. Only a change rejects them."""
        check = self._recheck(verdict)
        check.zero, check.policy = False, Policy(self._policy.on_corrupt)
        return self._submit(request_id, check)


class FilledBlocks(NamedTuple):
    pool: KVPool
    blocks: Sequence[int]
    request_id: str
    keys: Sequence[int] = ()  # of the content of the first so many, if a store may take them
    model: int = UNKNOWN_ORIGIN
    on_nan: Action | None = "continue"


class ServingWatch(Watch):
    """It rejects a request only for its own blocks. Other incidents must not say that it did."""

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

    def scrub_unreported(self, pool: KVPool, blocks: Sequence[int]) -> None:
        """Works like `scrub`, for blocks whose NaN is no news."""
        check = ScrubCheck(RequestSlots.whole(pool, blocks), self._zero, self._policy)
        check.type = None
        if pool.is_async:
            self._submit("", check)
        else:
            self._run("", check)

    def open_stored_digests(self, capacity: int, folder: str) -> None:
        self._stored = open_stored_digests(self._geometry.values(), capacity, folder)
        for publisher in self._reporter.publishers:
            publisher.declare(CheckType.STORE_LOAD)

    def filled_async(
        self, fills: Sequence[FilledBlocks], is_reported: Callable[[str], bool]
    ) -> tuple[Pending[Verdict], Mapping[str, Action]]:
        """Keeps the digests of all blocks that a step has filled, in one check.

        `is_reported` says whether a check before this one has found a request's NaN or Inf. Once the check is
        done, the mapping has the other requests with some.
        """
        keyed = [self._keyed(each) if each.keys else each for each in fills]
        check = _FillCheck(self._table, keyed, self._fingerprint, self._stored, is_reported)
        return self._submit("", check), check.with_nan

    def filled_unread(self, fills: Sequence[FilledBlocks]) -> None:
        """Notes that a store may take these blocks with no digest, so that they raise no alarm later."""
        if self._stored:
            self._stored.add(_records(map(self._keyed, fills), {}))

    def hit_async(self, request_id: str, blocks: Mapping[KVPool, Sequence[int]]) -> Pending[Verdict]:
        """Compares a prefix hit in all pools."""
        asked = [KeptBlocks(pool, own) for pool, own in blocks.items()]
        check = _HitCheck(self._table, asked, FindingKind.LATE_WRITE, self._fingerprint, self._serving)
        check.not_covered = self._not_covered
        return self._submit(request_id, check)

    def swept_async(self, blocks: Sequence[int], group: int) -> Pending[Verdict]:
        """Compares idle blocks. No request waits for them, so no policy applies."""
        check = self._prefix_hit(self._named(blocks, group, None, None, 0))
        check.policy = self._policy
        return self._submit("", check)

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
        knows_every_writer: bool,
        zero: bool,
    ) -> Pending[Verdict]:
        """`keys` has each pool's, from token 0."""
        assert self._stored
        by_pool = zip(self._geometry.items(), keys, strict=True)
        check = LoadCheck(
            slots=self._slots(tables, num_tokens, starts),
            keys={pool: [key ^ geometry for key in own] for (pool, geometry), own in by_pool},
            judge=LoadJudge(store, model, self._stored, knows_every_writer),
            table=self._table,
            fingerprint=self._fingerprint,
            policy=self._serving,
            not_covered=self._not_covered,
            zero=zero,
        )
        return self._submit(request_id, check)

    def _keyed(self, fill: FilledBlocks) -> FilledBlocks:
        return fill._replace(keys=list(map(self._geometry[fill.pool].__xor__, fill.keys)))


_Digests = Mapping[KVPool, Mapping[int, int | None]]  # by block. One that has NaN or Inf has None.


class _FillCheck(DigestCheck):
    def __init__(
        self,
        table: BlockDigestTable,
        fills: Sequence[FilledBlocks],
        fingerprint: Fingerprint,
        stored: StoredDigests | None,
        is_reported: Callable[[str], bool],
    ) -> None:
        by_pool: dict[KVPool, list[int]] = {pool: [] for pool in table.starts}
        for each in fills:
            by_pool[each.pool] += each.blocks
        super().__init__(table, [KeptBlocks(*each) for each in by_pool.items()], None, fingerprint, Policy())
        self._stored, self._fills, self._is_reported = stored, fills, is_reported
        self._is_dirty = False
        self.with_nan: dict[str, Action] = {}
        self._digests: dict[KVPool, dict[int, int | None]] = {}

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        verdict = super().conclude(reports)
        if self._is_dirty and not self.request_id:  # one fault is one finding
            self.type, self.is_repeat = None, True
        return verdict

    def finish(self, verdict: Verdict) -> Verdict:
        if self._stored:
            self._stored.add(_records(self._fills, self._digests))
        return super().finish(verdict)

    def _record(self, reads: list[Read]) -> Verdict:
        for (pool, blocks, _, _, found), report in reads:
            dirty = dirty_blocks(report)
            if self._stored:
                self._digests[pool] = dict(zip(blocks, found, strict=True)) | dict.fromkeys(dirty)
            if dirty:
                own = (each for each in self._fills if each.pool is pool and dirty & {*each.blocks})
                self._is_dirty = True
                self.with_nan.update(
                    {e.request_id: e.on_nan for e in own if e.on_nan and not self._is_reported(e.request_id)}
                )
        self.request_id, action = next(iter(self.with_nan.items()), ("", self.policy.on_corrupt))
        self.policy = Policy(action)
        return super()._record(reads)


class _HitCheck(DigestCheck):
    """Looks the digests up only as it concludes, because the check that takes them may be just before it."""

    not_covered: str | None = None

    def _compare(self, reads: list[Read], kind: FindingKind) -> Verdict:
        table = self._table
        reads = [(each._replace(digests=table.get(each.pool, each.blocks)), own) for each, own in reads]
        verdict = super()._compare(reads, kind)
        for each, report in reads if verdict.status != "ok" else ():
            dirty, pairs = dirty_blocks(report), zip(each.blocks, each.digests, strict=True)
            new = each.where([kept is None and block not in dirty for block, kept in pairs])
            table.keep(new.pool, new.blocks, new.found)
        return unless_not_covered(verdict, self.not_covered)


def _records(fills: Iterable[FilledBlocks], digests: _Digests) -> list[tuple[int, int, int]]:
    """Returns a record for each block with a key. One that was not read is of unknown origin."""
    return [
        (key, own[block], model) if block in own else (key, 0, UNKNOWN_ORIGIN)  # type: ignore[misc]
        for pool, blocks, _, keys, model, _ in fills
        for own in [digests.get(pool, {})]
        for block, key in zip(blocks, keys, strict=False)
        if block != pool.layout.null_block and (block not in own or own[block] is not None)
    ]
