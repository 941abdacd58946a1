"""Watch: the health of a worker's own pool."""

from collections.abc import Iterable, Sequence
from time import perf_counter

from kvguard.agents.agent import Agent, Blocks, Folder, Pools
from kvguard.agents.checks import KEPT, POOL, RECYCLE
from kvguard.agents.keeping import Entry, Keeping
from kvguard.agents.ledger import MAX_POOLS, Ledger
from kvguard.agents.pending import Pending
from kvguard.agents.scanning import Scanning, Scrubbing, one_finding_a_block
from kvguard.agents.verdict import Verdict
from kvguard.events import Identity
from kvguard.evidence import Sample
from kvguard.pool.arguments import checked_request, whole_number

_WARM_UP_BLOCKS = 256  # at a time


class Watch(Agent):
    """With `zero`, what a scan finds dirty in unowned slots is zeroed. Otherwise a watch never writes.

    `group` picks one of several pools. An `_async` form returns at once, and nothing may write to its blocks
    until the future is done, unless `forget` or `recycled` is told first.
    """

    def __init__(
        self,
        pool: Pools,
        *,
        zero: bool = False,
        identity: Identity | None = None,
        collector: str | None = None,
        evidence: Folder | None = None,
    ) -> None:
        super().__init__(pool, (RECYCLE, POOL, KEPT), identity, collector, evidence)
        if len(self._pools) > MAX_POOLS:
            raise ValueError(f"a watch takes at most {MAX_POOLS} pools")
        self._zero = zero
        self._ledger = Ledger(self._pools)

    def recycled(self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None) -> Verdict:
        """Scans whole blocks in the format of their new owner, before that owner's first write.

        The last owner's NaN matters even in a slot that stays masked: 0 * NaN is NaN.
        """
        return self._run(request_id, self._recycled(blocks, group))

    def recycled_async(
        self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None
    ) -> Pending[Verdict]:
        return self._submit(request_id, self._recycled(blocks, group))

    def scrub(
        self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None
    ) -> Pending[Verdict]:
        """`recycled`, for an engine that goes on at once: its next writes come after the zeroing.

        On a GPU its stream waits for them, and the host does not.
        """
        owner, table = self._table(blocks, group)
        self._ledger.forget(owner, table)
        check = Scrubbing(self._whole(owner, table)[1], self._zero)
        if self._pools[owner].lags:
            return self._submit(request_id, check)
        return Pending.of(self._run(request_id, check))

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
        """Scans recurrent states, in which a NaN stays for good. They are owned, and so never zeroed."""
        return self._run(request_id, self._state(blocks, group))

    def state_async(
        self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None
    ) -> Pending[Verdict]:
        return self._submit(request_id, self._state(blocks, group))

    def warmed_up(self) -> Verdict:
        """Scans every block, after profiling and graph capture and before the first request."""
        samples = [
            self._whole(owner, range(first, min(first + _WARM_UP_BLOCKS, pool.layout.num_blocks)))
            for owner, pool in enumerate(self._pools)
            for first in range(0, pool.layout.num_blocks, _WARM_UP_BLOCKS)
        ]
        waits = [lambda each=each: [one_finding_a_block(each.pool.scan(each.blocks))] for _, each in samples]
        check = Scanning(POOL, "warmup_residue", self._ledger, samples, self._zero)
        return self._finish("", check, perf_counter(), [*waits])

    def keep(self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None) -> Verdict:
        """Scans blocks that have just become full, and keeps a digest of each that is clean."""
        return self._run(request_id, self._keep(blocks, group))

    def keep_async(
        self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None
    ) -> Pending[Verdict]:
        return self._submit(request_id, self._keep(blocks, group))

    def forget(self, blocks: Iterable[int], *, group: int | None = None) -> None:
        """Call it, or `recycled`, before any rightful write to a block that is kept or is being checked."""
        self._ledger.forget(*self._table(blocks, group))

    def digests(self, blocks: Iterable[int], *, group: int | None = None) -> list[int | None]:
        """To store beside blocks that leave for host memory or disk."""
        owner, table = self._table(blocks, group)
        return [self._ledger.kept(owner, block) for block in table]

    def prefix_hit(self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None) -> Verdict:
        """Compares blocks with their kept digests."""
        return self._run(request_id, self._prefix_hit(blocks, group))

    def prefix_hit_async(
        self, blocks: Iterable[int], request_id: str = "", *, group: int | None = None
    ) -> Pending[Verdict]:
        return self._submit(request_id, self._prefix_hit(blocks, group))

    def reloaded(
        self,
        blocks: Iterable[int],
        digests: Sequence[int | None],
        request_id: str = "",
        *,
        group: int | None = None,
    ) -> Verdict:
        """Compares blocks that came back, under any ids, with what `digests` gave, and keeps matches."""
        return self._run(request_id, self._reloaded(blocks, digests, group))

    def reloaded_async(
        self,
        blocks: Iterable[int],
        digests: Sequence[int | None],
        request_id: str = "",
        *,
        group: int | None = None,
    ) -> Pending[Verdict]:
        return self._submit(request_id, self._reloaded(blocks, digests, group))

    def sweep(self, max_bytes: int) -> Verdict:
        """Compares the next kept blocks in turn, as many as fit in `max_bytes`."""
        return self._run("", self._sweep(max_bytes))

    def sweep_async(self, max_bytes: int) -> Pending[Verdict]:
        return self._submit("", self._sweep(max_bytes))

    def _recycled(self, blocks: Iterable[int], group: int | None) -> Scanning:
        owner, table = self._table(blocks, group)
        self._ledger.forget(owner, table)
        return Scanning(RECYCLE, "stale_block", self._ledger, [self._whole(owner, table)], self._zero)

    def _tail(self, blocks: Blocks, num_tokens: int) -> Scanning:
        samples = []
        for owner, (pool, held) in enumerate(zip(self._pools, self._held(blocks, num_tokens), strict=True)):
            if held.rows in held.bounds[-1:] and (unwritten := -held.rows % pool.layout.block_size):
                samples.append((owner, Sample(pool, held.blocks, (held.rows, held.rows + unwritten))))
        # An opaque block's rows need not be tokens, so no part of it is known to be unwritten.
        opaque = any(layer.is_opaque for _, each in samples for layer in each.pool.layout.layers)
        return Scanning(POOL, "dirty_tail", self._ledger, samples, self._zero and not opaque)

    def _null_block(self) -> Scanning:
        nulls = enumerate(pool.layout.null_block for pool in self._pools)
        if not (samples := [self._whole(owner, [null]) for owner, null in nulls if null is not None]):
            raise ValueError("no pool has a null block: pass null_block= to KVPool.from_tensors")
        return Scanning(POOL, "poisoned_null_block", self._ledger, samples, self._zero)

    def _state(self, blocks: Iterable[int], group: int | None) -> Scanning:
        owner, table = self._table(blocks, group)
        live = [block for block in table if block != self._pools[owner].layout.null_block]
        return Scanning(POOL, "latched_state", self._ledger, [self._whole(owner, live)], zero=False)

    def _keep(self, blocks: Iterable[int], group: int | None) -> Keeping:
        owner, table = self._table(blocks, group)
        self._ledger.forget(owner, table)
        return self._keeping([Entry(owner, block, None) for block in table], None)

    def _prefix_hit(self, blocks: Iterable[int], group: int | None) -> Keeping:
        owner, table = self._table(blocks, group)
        with self._ledger.lock:
            return self._keeping(
                [Entry(owner, block, self._ledger.kept(owner, block)) for block in table], "late_write"
            )

    def _reloaded(self, blocks: Iterable[int], digests: Sequence[int | None], group: int | None) -> Keeping:
        owner, table = self._table(blocks, group)
        if not hasattr(digests, "__len__") or len(digests) != len(table):
            raise ValueError(f"digests must hold one digest, or None, for each of the {len(table)} blocks")
        expected = [None if digest is None else whole_number(digest, "a digest") for digest in digests]
        self._ledger.forget(owner, table)
        return self._keeping(
            [Entry(owner, block, digest) for block, digest in zip(table, expected, strict=True)], "bad_reload"
        )

    def _sweep(self, max_bytes: int) -> Keeping:
        costs = [pool.layout.block_bytes for pool in self._pools]
        budget = whole_number(max_bytes, "max_bytes, which must hold a block,", least=max(costs))
        with self._ledger.lock:
            chosen = self._ledger.next_to_sweep(costs, budget)
            return self._keeping([Entry(*each, self._ledger.kept(*each)) for each in chosen], "late_write")

    def _keeping(self, entries: list[Entry], kind: str | None) -> Keeping:
        owned = [each for each in entries if each.block != self._pools[each.owner].layout.null_block]
        return Keeping(self._pools, self._ledger, owned, kind)

    def _table(self, blocks: Iterable[int], group: int | None) -> tuple[int, Sequence[int]]:
        """The place of the group's pool, and the checked blocks."""
        groups = [pool.layout.group for pool in self._pools]
        if group not in groups and (group is not None or len(groups) > 1):
            raise ValueError(f"group must be one of {', '.join(map(str, groups))}, not {group!r}")
        owner = 0 if group is None else groups.index(group)
        return owner, checked_request(self._pools[owner].layout, blocks, 0)[0]

    def _whole(self, owner: int, blocks: Sequence[int]) -> tuple[int, Sample]:
        pool = self._pools[owner]
        return owner, Sample(pool, blocks, (0, len(blocks) * pool.layout.block_size) if blocks else ())
