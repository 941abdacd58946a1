"""Watch: the health of a worker's own pool."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace

from kvguard.agents.agent import COMMON_REASONS, Agent
from kvguard.agents.verdict import Verdict, verdict_of_scan
from kvguard.events import Identity
from kvguard.events.tally import CheckType
from kvguard.kernels import Job
from kvguard.pool import KVPool, Report
from kvguard.pool.arguments import checked_request

RECYCLE = CheckType("recycle", (("stale_block", "worker"),), (*COMMON_REASONS, "opaque"))


class Watch(Agent[Verdict]):
    """With `zero`, a dirty block is zeroed in every layer. Otherwise a watch never writes."""

    def __init__(
        self,
        pool: KVPool,
        *,
        zero: bool = False,
        identity: Identity | None = None,
        collector: str | None = None,
    ) -> None:
        super().__init__(pool, RECYCLE, identity, collector)
        self._zero = zero

    def recycled(self, blocks: Iterable[int], request_id: str = "") -> Verdict:
        """Scans whole blocks that are about to get a new owner, before that owner's first write.

        The last owner's NaN matters even in a slot that stays masked: 0 * NaN is NaN.
        """
        return self._run(request_id, _Recycling(self._pool, blocks, self._zero))

    def recycled_async(self, blocks: Iterable[int], request_id: str = "") -> "Future[Verdict]":
        """Returns at once. Nothing may write to the blocks until the future is done."""
        return self._submit(request_id, _Recycling(self._pool, blocks, self._zero))


class _Recycling:
    def __init__(self, pool: KVPool, blocks: Iterable[int], zero: bool) -> None:
        self._pool, self._zero, self._caller = pool, zero, threading.get_ident()
        self._blocks, self._tokens = checked_request(pool.layout, blocks, None)

    def jobs(self) -> list[Job]:
        return [Job(self._blocks, (0, self._tokens) if self._tokens else (), self._pool.all_layers, False)]

    def conclude(self, reports: list[Report]) -> tuple[Verdict, Verdict]:
        verdict = verdict_of_scan(reports[0], "stale_block", "worker")
        if self._zero and verdict.bad_blocks:
            self._pool.zero(verdict.bad_blocks, _background=threading.get_ident() != self._caller)
            verdict = replace(verdict, detail=f"{verdict.detail}; the blocks are now zeroed")
        return verdict, verdict

    def give_up(self, verdict: Verdict) -> Verdict:
        return verdict
