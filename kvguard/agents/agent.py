"""Holds what the public agents share: their arguments, and the future of a check that does not block."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from kvguard.agents.execution import MAX_WAITING, Answer, Check, Op, background, overloaded
from kvguard.agents.reporter import Folder, Reporter
from kvguard.check_types import CheckType
from kvguard.events import Identity
from kvguard.layout.arguments import whole_number
from kvguard.pool import KVPool, RequestSlots

Pools = KVPool | Sequence[KVPool]
Blocks = Iterable[int] | Sequence[Iterable[int]]  # an agent with a list of pools takes a list of tables
Starts = int | Sequence[int]


class Pending(Future[Answer]):
    """A check that does not block returns this future.

    To commit is one step under the lock of the op's access: the check makes its verdict, copies its evidence
    and repairs its slots.

    A process finishes these checks in order, on one thread. A forked child sees its parent's as withdrawn. At
    exit, a process takes up to 10 seconds each to finish them, write their evidence and log them.
    """

    def __init__(self, op: Op | None = None) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # a check that was asked for is always counted
        self._op = op
        self._is_withdrawn = False

    @classmethod
    def of(cls, answer: Answer) -> "Pending[Answer]":
        pending = cls()
        pending.set_result(answer)
        return pending

    def withdraw(self) -> Answer | None:
        """Returns the answer if the check has committed. If not, it is unverified and its slots are free.

        It waits only for the piece that is being read, or for a commit that has begun. A kernel that is
        already launched on a GPU still reads, so synchronise the device before you free the memory.
        """
        if op := self._op:
            op.access.revoked.value = True
            with op.access.lock:
                if is_mine := op.verdict is None:
                    self._give_up(op)
            if is_mine:
                self._resolve(op)
        return None if self._is_withdrawn else self.result()

    def _advance(self, op: Op) -> None:
        """Runs on `background`. A withdrawn check reads nothing here, and only collects its launches."""
        op.explain(in_background=True)
        with op.access.lock:
            if op.access.revoked:
                return
            op.verdict = op.repair(op.judge(), in_background=True)
        self._resolve(op)

    def _give_up(self, op: Op) -> None:
        self._is_withdrawn = True
        op.verdict = op.judge(is_withdrawn=True)

    def _resolve(self, op: Op) -> None:
        assert op.verdict
        self.set_result(op.report(op.verdict))
        _unfinished.pop(self, None)
        self._op = None

    def _resolve_in_child(self) -> None:
        """Ends a check that a fork has copied. Its thread is gone, and it is the parent that reports it."""
        op = self._op
        assert op
        Future.__init__(self)  # for new locks
        self._op = None
        if op.verdict is None:
            self._give_up(op)
        assert op.verdict
        self.set_result(op.check.finish(op.verdict))


def withdraw_all() -> None:
    for pending in list(_unfinished):
        pending.withdraw()


def _reset_in_child() -> None:
    while _unfinished:
        _unfinished.popitem()[0]._resolve_in_child()


_unfinished: dict[Pending[Any], None] = {}
background.give_up = withdraw_all
os.register_at_fork(after_in_child=_reset_in_child)


def checked_pools(pools: Pools) -> tuple[KVPool, ...]:
    listed: tuple[Any, ...] = tuple(pools) if isinstance(pools, list | tuple) else (pools,)
    for pool in listed or (pools,):
        if not isinstance(pool, KVPool):
            raise ValueError(f"pool must be a KVPool, not {type(pool).__name__}: see KVPool.from_tensors")
    if len({pool.layout.group for pool in listed}) < len(listed):
        raise ValueError("two pools are of the same cache group: give each its own group=")
    return listed


class Agent:
    """`Sender`, `Receiver`, `Watch` and `Auditor` run their checks through this base class.

    - `pool` may be a list, with one for each cache group. `blocks` is then a list of block tables.
    - `blocks` is a request's whole block table, from token 0. It may be padded with -1.
    - `request_id` is only a label, since routers rewrite it.
    - `policy`, `collector` and `identity` win over the variables.
    - `evidence` is a folder for each finding's bad blocks. Its file is written on another thread, shortly
      after the verdict, and none is saved while 8 MiB wait for the disk. On a GPU the copy synchronises and
      allocates, so it can break a graph capture.
    """

    def __init__(
        self,
        pools: Pools,
        checks: Sequence[CheckType],
        identity: Identity | None,
        collector: str | None,
        evidence: Folder | None,
    ) -> None:
        self._several = isinstance(pools, list | tuple)
        self._pools = checked_pools(pools)
        self._reporter = Reporter(checks, identity, collector, evidence)

    def save_evidence(self, request_id: str, blocks: Blocks, num_tokens: int) -> Path:
        """Saves a request's blocks with no finding, as the other side of a `kvguard diff`.

        It waits for the file, which holds up to 256 MiB.
        """
        return self._reporter.save(request_id, self._slots(blocks, num_tokens))

    def _slots(self, blocks: Any, num_tokens: int, start_token: Starts = 0) -> list[RequestSlots]:
        tokens = whole_number(num_tokens, "num_tokens")
        starts = start_token if isinstance(start_token, list | tuple) else [start_token] * len(self._pools)
        if len(starts) != len(self._pools):
            raise ValueError(f"start_token must be one number, or {len(self._pools)}: one for each pool")
        if self._several and not (hasattr(blocks, "__len__") and len(blocks) == len(self._pools)):
            raise ValueError(f"blocks must hold {len(self._pools)} block tables, one for each pool")
        return [
            RequestSlots.find(pool, table, tokens, whole_number(start, "start_token"))
            for pool, table, start in zip(
                self._pools, blocks if self._several else (blocks,), starts, strict=True
            )
        ]

    def _run(self, request_id: str, check: Check[Answer]) -> Answer:
        op = Op(self._reporter, check, request_id)
        op.start()
        answer: Answer = op.complete()
        return answer

    def _submit(self, request_id: str, check: Check[Answer]) -> Pending[Answer]:
        op = Op(self._reporter, check, request_id)
        pending: Pending[Answer] = Pending(op)
        try:
            if background.waiting >= MAX_WAITING:
                raise overloaded()
            op.start(in_background=True)
            _unfinished[pending] = None
            background.submit(partial(pending._advance, op))
        except Exception as error:
            _unfinished.pop(pending, None)
            op.results = error
            return Pending.of(op.report(op.judge()))
        return pending
