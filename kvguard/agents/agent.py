"""How every check is run: once its arguments are accepted, it is counted and it never raises."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Generic, TypeVar

from kvguard.agents.background import MAX_WAITING, background
from kvguard.agents.pending import Pending, Withdrawn
from kvguard.agents.reporter import Reporter, log
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict
from kvguard.events import Identity
from kvguard.events.tally import CheckType
from kvguard.evidence import Sample
from kvguard.kernels import CheckSkipped, Job
from kvguard.pool import KVPool, Report
from kvguard.pool.arguments import whole_number
from kvguard.pool.held import Held, held_by

Answer = TypeVar("Answer")
Pools = KVPool | Sequence[KVPool]
Blocks = (
    Iterable[int] | Sequence[Iterable[int]]
)  # for an agent that was given a list of pools, a list of tables
Starts = int | Sequence[int]
Work = list[tuple[KVPool, list[Job]]]
Folder = str | os.PathLike[str]


class Check(Generic[Answer]):
    type: CheckType | None  # None for a step that is no check of its own

    def jobs(self) -> Work:
        raise NotImplementedError

    def start(self, pool: KVPool, jobs: list[Job], in_background: bool) -> Callable[[], list[Report]]:
        return pool.start(jobs, in_background)

    def conclude(self, reports: list[list[Report]]) -> tuple[Answer, Verdict]:
        raise NotImplementedError

    def give_up(self, verdict: Verdict) -> Answer:
        raise NotImplementedError

    def evidence(self) -> tuple[list[Sample], Sequence[Seal]]:
        """What was read, and what it was compared with."""
        raise NotImplementedError

    def repair(self, answer: Answer) -> Answer:
        """Once the evidence is safe."""
        return answer


def checked_pools(pools: Pools) -> tuple[KVPool, ...]:
    listed: tuple[Any, ...] = tuple(pools) if isinstance(pools, list | tuple) else (pools,)
    for pool in listed or (pools,):
        if not isinstance(pool, KVPool):
            raise ValueError(f"pool must be a KVPool, not {type(pool).__name__}: see KVPool.from_tensors")
    if len({pool.layout.group for pool in listed}) < len(listed):
        raise ValueError("two pools are of the same cache group: give each its own group=")
    return listed


class Agent:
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
        """Saves a request's blocks with no finding, as the other side of a `kvguard diff`."""
        return self._reporter.save(request_id, self._samples(self._held(blocks, num_tokens)), None, (), None)

    def _held(self, blocks: Any, num_tokens: int, start_token: Starts = 0) -> list[Held]:
        tokens = whole_number(num_tokens, "num_tokens")
        starts = start_token if isinstance(start_token, list | tuple) else [start_token] * len(self._pools)
        if len(starts) != len(self._pools):
            raise ValueError(f"start_token must be one number, or {len(self._pools)}: one for each pool")
        if self._several and not (hasattr(blocks, "__len__") and len(blocks) == len(self._pools)):
            raise ValueError(f"blocks must hold {len(self._pools)} block tables, one for each pool")
        tables = blocks if self._several else (blocks,)
        return [
            held_by(pool.layout, table, tokens, whole_number(start, "start_token"))
            for pool, table, start in zip(self._pools, tables, starts, strict=True)
        ]

    def _samples(self, held: Sequence[Held]) -> list[Sample]:
        return [Sample(pool, each.blocks, each.bounds) for pool, each in zip(self._pools, held, strict=True)]

    def _run(self, request_id: str, check: Check[Answer]) -> Answer:
        return self._finish(request_id, check, perf_counter(), _start(check, in_background=False))

    def _submit(self, request_id: str, check: Check[Answer]) -> Pending[Answer]:
        began = perf_counter()
        future = Pending[Answer]()
        try:
            if background.full:
                raise _Overloaded(f"{MAX_WAITING} checks are already waiting")
            waits = _start(check, in_background=True)
            background.submit(
                lambda: future.set_result(self._finish(request_id, check, began, waits, future))
            )
        except Exception as error:
            future.set_result(self._finish(request_id, check, began, [partial(_raise, error)]))
        return future

    def _finish(
        self,
        request_id: str,
        check: Check[Answer],
        began: float,
        waits: "list[_Wait]",
        future: Pending[Answer] | None = None,
    ) -> Answer:
        try:
            reports = _gathered(waits)
            if future and future.withdrawn:
                raise Withdrawn("the engine stopped waiting, and took the blocks back")
            answer, verdict = check.conclude(reports)
        except Exception as error:
            reason = error.reason if isinstance(error, CheckSkipped) else "internal_error"
            if reason == "internal_error":
                log.exception("a check failed inside kvguard, and is unverified")
            verdict = Verdict(status="unverified", reason=reason, detail=str(error) or type(error).__name__)
            answer = check.give_up(verdict)
        if check.type:
            self._reporter.report(check.type, request_id, verdict, perf_counter() - began, check.evidence)
        try:
            return check.repair(answer)
        except Exception:
            log.exception("dirty blocks could not be zeroed")
            return answer


_Wait = Callable[[], list[Report]]


class _Overloaded(CheckSkipped):
    reason = "overloaded"


def _start(check: Check[Any], in_background: bool) -> list[_Wait]:
    waits: list[_Wait] = []
    try:
        for pool, jobs in check.jobs():
            waits.append(check.start(pool, jobs, in_background))
    except Exception as error:
        waits.append(partial(_raise, error))
    return waits


def _gathered(waits: list[_Wait]) -> list[list[Report]]:
    """Waits for all even if one fails, so that no launch is left uncollected."""
    reports, errors = [], []
    for wait in waits:
        try:
            reports.append(wait())
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return reports


def _raise(error: Exception) -> list[Report]:
    raise error
