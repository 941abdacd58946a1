"""Checks the health of a worker's own pool."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

from kvguard.agents.agent import Agent, Blocks, Pending, Pools
from kvguard.agents.fingerprint import Content, ExtraKeys, Fingerprint
from kvguard.agents.health.block_identity import completed, content_bits
from kvguard.agents.health.fp8_range import Fp8RangeCheck, Fp8Sampler
from kvguard.agents.health.scan import ScanCheck, tails
from kvguard.agents.health.watched import DigestCheck, NamedBlocks, WatchedBlocks, WatchedScan
from kvguard.agents.reporter import Folder
from kvguard.agents.scales import Scales
from kvguard.agents.verdict import Policy, Verdict
from kvguard.check_types import CheckType, FindingKind
from kvguard.events import Identity
from kvguard.layout.arguments import block_ids, in_order, switch, whole_number
from kvguard.pool import KVPool, RequestSlots

_CHECKS = CheckType.RECYCLE, CheckType.POOL, CheckType.KEPT_DIGEST
_WARM_UP_BLOCKS = 4096  # at a time


class Watch(Agent):
    """With `zero`, what a scan finds dirty in unused slots is zeroed. Otherwise a watch never writes.

    `policy` sets the action of a finding, and `on_unverified` that of a hit or reload that is not compared.
    `token_ids` run from the request's token 0, and `blocks` then from its `start_token`.
    `group` picks one of several pools. An `_async` form returns at once, and nothing may write to its blocks
    until the future is done, unless `forget` or `recycled` is told first.

    A lasting fault is corrupt at every check, but is one incident until the block has new contents. A kept
    digest takes 13 bytes, or 29 once any is bound to tokens or keys, and matches only under the same format
    and KV scales. `Agent` has the other arguments.
    """

    def __init__(
        self,
        pool: Pools,
        *,
        zero: bool = False,
        policy: str | None = None,
        on_unverified: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        identity: Identity | None = None,
        collector: str | None = None,
        evidence: Folder | None = None,
    ) -> None:
        super().__init__(pool, _CHECKS, identity, collector, evidence)
        self._zero = switch(zero, "zero")
        self._watched = WatchedBlocks(self._pools)
        self._serving = Policy.named(policy, on_unverified)  # for blocks that a request is about to use
        self._policy = Policy(self._serving.on_corrupt)
        self._fingerprint = Fingerprint(self._pools, None, kv_scales)
        self._sampler = cache(Fp8Sampler)
        self._groups = [each.layout.group for each in self._pools]

    def recycled(self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None) -> Verdict:
        """Scans reallocated blocks in the format of their next request, before its first write.

        The last request's NaN matters even in a slot that stays masked: 0 * NaN is NaN.
        """
        return self._run(request_id, self._recycled(blocks, group))

    def recycled_async(
        self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None
    ) -> Pending[Verdict]:
        return self._submit(request_id, self._recycled(blocks, group))

    def scrub(
        self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None
    ) -> Pending[Verdict]:
        """Works like `recycled` for an engine that goes on at once: its next writes come after the zeroing.

        On a GPU its stream waits for them, and the host does not.

        It returns a future, and saves no evidence.
        """
        pool, ids = self._find(blocks, group)
        self._watched.forget(pool, ids)
        slots = [RequestSlots.whole(pool, ids)]
        check = ScanCheck(FindingKind.STALE_BLOCK, slots, self._zero, self._policy, scrubs=True)
        return self._submit(request_id, check) if pool.is_async else Pending.of(self._run(request_id, check))

    def tail(self, blocks: Blocks, num_tokens: int, request_id: str = "") -> Verdict:
        """Scans the slots of a request's last block that lie past its last token."""
        return self._run(request_id, self._tail(blocks, num_tokens))

    def tail_async(self, blocks: Blocks, num_tokens: int, request_id: str = "") -> Pending[Verdict]:
        return self._submit(request_id, self._tail(blocks, num_tokens))

    def null_block(self) -> Verdict:
        """Scans the block at which all padding points."""
        return self._run("", self._null_block())

    def null_block_async(self) -> Pending[Verdict]:
        return self._submit("", self._null_block())

    def state(self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None) -> Verdict:
        """Scans recurrent states, in which a NaN stays for good. They are in use, and so never zeroed."""
        return self._run(request_id, self._state(blocks, group))

    def state_async(
        self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None
    ) -> Pending[Verdict]:
        return self._submit(request_id, self._state(blocks, group))

    def warmed_up(self, *, first_block: int = 0) -> Verdict:
        """Scans every block, after profiling and graph capture and before the first request."""
        return self._run("", self._warm_up(whole_number(first_block, "first_block")))

    def fp8_range(self, blocks: Iterable[int], *, group: int | None = None) -> Verdict:
        """Samples full blocks for fp8 values that are nearly all zero, or mostly saturated.

        Each call takes the last four blocks in the next four layers. The finding concerns no request.
        """
        return self._run("", self._fp8_range(blocks, group))

    def fp8_range_async(self, blocks: Iterable[int], *, group: int | None = None) -> Pending[Verdict]:
        return self._submit("", self._fp8_range(blocks, group))

    def keep(
        self,
        blocks: Iterable[int],
        request_id: str = "",
        *,
        group: int | None = None,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        start_token: int = 0,
    ) -> Verdict:
        """Scans blocks that have just become full, and keeps a digest of each that is clean."""
        named = self._named(blocks, group, token_ids, extra_keys, start_token)
        return self._run(request_id, self._keep(named))

    def keep_async(
        self,
        blocks: Iterable[int],
        request_id: str = "",
        *,
        group: int | None = None,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        start_token: int = 0,
    ) -> Pending[Verdict]:
        named = self._named(blocks, group, token_ids, extra_keys, start_token)
        return self._submit(request_id, self._keep(named))

    def forget(self, blocks: Iterable[int], *, group: int | None = None) -> None:
        """Call it, or `recycled`, before any rightful write to a block that is kept or is being checked."""
        self._watched.forget(*self._find(blocks, group))

    def digests(
        self,
        blocks: Iterable[int],
        *,
        group: int | None = None,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        start_token: int = 0,
    ) -> list[int | None]:
        """Returns the kept digests, to store beside blocks that leave for host memory or disk.

        A block that was kept for other tokens or keys stays bound to those, so its reload is a finding.
        """
        pool, ids, asked, *_ = self._named(blocks, group, token_ids, extra_keys, start_token)
        with self._watched.lock:
            kept = self._watched.get(pool, ids)
        if not asked:
            return kept
        return [None if own is None else completed(own, bits) for own, bits in zip(kept, asked, strict=True)]

    def prefix_hit(
        self,
        blocks: Iterable[int],
        request_id: str = "",
        *,
        group: int | None = None,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        start_token: int = 0,
    ) -> Verdict:
        """Compares blocks with their kept digests."""
        named = self._named(blocks, group, token_ids, extra_keys, start_token)
        return self._run(request_id, self._prefix_hit(named))

    def prefix_hit_async(
        self,
        blocks: Iterable[int],
        request_id: str = "",
        *,
        group: int | None = None,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        start_token: int = 0,
    ) -> Pending[Verdict]:
        named = self._named(blocks, group, token_ids, extra_keys, start_token)
        return self._submit(request_id, self._prefix_hit(named))

    def reloaded(
        self,
        blocks: Iterable[int],
        digests: Sequence[int | None],
        request_id: str = "",
        *,
        group: int | None = None,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        start_token: int = 0,
    ) -> Verdict:
        """Compares blocks that came back, under any ids, with what `digests` gave, and keeps that."""
        named = self._named(blocks, group, token_ids, extra_keys, start_token)
        return self._run(request_id, self._reloaded(named, digests))

    def reloaded_async(
        self,
        blocks: Iterable[int],
        digests: Sequence[int | None],
        request_id: str = "",
        *,
        group: int | None = None,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        start_token: int = 0,
    ) -> Pending[Verdict]:
        named = self._named(blocks, group, token_ids, extra_keys, start_token)
        return self._submit(request_id, self._reloaded(named, digests))

    def sweep(self, max_bytes: int) -> Verdict:
        """Compares the next kept blocks in turn, as many as fit in `max_bytes`."""
        return self._run("", self._sweep(max_bytes))

    def sweep_async(self, max_bytes: int) -> Pending[Verdict]:
        return self._submit("", self._sweep(max_bytes))

    def _warm_up(self, first_block: int) -> ScanCheck:
        slots = [
            RequestSlots.whole(pool, range(first, min(first + _WARM_UP_BLOCKS, pool.layout.num_blocks)))
            for pool in self._pools
            for first in range(first_block, pool.layout.num_blocks, _WARM_UP_BLOCKS)
        ]
        return WatchedScan(self._watched, FindingKind.WARMUP_RESIDUE, slots, self._zero, self._policy)

    def _recycled(self, blocks: Iterable[int], group: int | None) -> ScanCheck:
        self._watched.forget(*(found := self._find(blocks, group)))
        slots = [RequestSlots.whole(*found)]
        return WatchedScan(self._watched, FindingKind.STALE_BLOCK, slots, self._zero, self._policy)

    def _tail(self, blocks: Blocks, num_tokens: int) -> ScanCheck:
        slots, zero = tails(self._slots(blocks, num_tokens), self._zero)
        return WatchedScan(self._watched, FindingKind.DIRTY_TAIL, slots, zero, self._policy)

    def _null_block(self) -> ScanCheck:
        nulls = ((pool, pool.layout.null_block) for pool in self._pools)
        if not (slots := [RequestSlots.whole(pool, [null]) for pool, null in nulls if null is not None]):
            raise ValueError("no pool has a null block: pass null_block= to KVPool.from_tensors")
        return WatchedScan(self._watched, FindingKind.POISONED_NULL_BLOCK, slots, self._zero, self._policy)

    def _state(self, blocks: Iterable[int], group: int | None) -> ScanCheck:
        pool, ids = self._find(blocks, group)
        live = RequestSlots.whole(pool, [block for block in ids if block != pool.layout.null_block])
        return WatchedScan(self._watched, FindingKind.LATCHED_STATE, [live], False, self._policy)

    def _fp8_range(self, blocks: Iterable[int], group: int | None) -> Fp8RangeCheck:
        pool, ids = self._find(blocks, group)
        return Fp8RangeCheck(self._sampler(pool), ids, self._fingerprint)

    def _keep(self, named: NamedBlocks) -> DigestCheck:
        self._watched.forget(named.pool, named.blocks)
        return self._digest_check([named], None, self._policy)

    def _prefix_hit(self, named: NamedBlocks) -> DigestCheck:
        with self._watched.lock:
            kept = named._replace(kept=self._watched.get(named.pool, named.blocks))
            return self._digest_check([kept], FindingKind.LATE_WRITE, self._serving)

    def _reloaded(self, named: NamedBlocks, digests: Sequence[int | None]) -> DigestCheck:
        count = len(named.blocks)
        if not hasattr(digests, "__len__") or len(in_order(digests, "digests")) != count:
            raise ValueError(f"digests must hold one digest, or None, for each of the {count} blocks")
        expected = [None if digest is None else whole_number(digest, "a digest") for digest in digests]
        self._watched.forget(named.pool, named.blocks)
        return self._digest_check([named._replace(kept=expected)], FindingKind.BAD_RELOAD, self._serving)

    def _sweep(self, max_bytes: int) -> DigestCheck:
        largest = max(pool.layout.block_bytes for pool in self._pools)
        budget = whole_number(max_bytes, "max_bytes, which must hold a block,", least=largest)
        with self._watched.lock:
            return self._digest_check(
                self._watched.next_to_sweep(budget), FindingKind.LATE_WRITE, self._policy
            )

    def _digest_check(
        self, wanted: Sequence[NamedBlocks], kind: FindingKind | None, policy: Policy
    ) -> DigestCheck:
        read_scales = self._fingerprint.read_scales
        return DigestCheck(
            watched=self._watched, wanted=wanted, kind=kind, read_scales=read_scales, policy=policy
        )

    def _named(
        self,
        blocks: Iterable[int],
        group: int | None,
        token_ids: Sequence[int] | None,
        extra_keys: ExtraKeys | None,
        start_token: int,
    ) -> NamedBlocks:
        pool, ids = self._find(blocks if token_ids is None else in_order(blocks, "a block table"), group)
        content, start = Content.checked(token_ids, extra_keys, 0), whole_number(start_token, "start_token")
        return NamedBlocks(pool, ids, content_bits(pool.layout, content, start, len(ids)))

    def _find(self, blocks: Iterable[int], group: int | None) -> tuple[KVPool, Sequence[int]]:
        """Returns the group's pool, and the block ids once they are checked against it."""
        groups = self._groups
        if group not in groups and (group is not None or len(groups) > 1):
            raise ValueError(f"group must be one of {', '.join(map(str, groups))}, not {group!r}")
        pool = self._pools[0 if group is None else groups.index(group)]
        return pool, block_ids(blocks, pool.layout.num_blocks, "the pool")
