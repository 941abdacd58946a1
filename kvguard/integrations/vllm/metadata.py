"""Carries a step's calls from the scheduler to each worker's guard, and the results back."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.envelope import EntryJson
from kvguard.integrations.common.guard import WorkerGuard
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.receipts import Outcome
from kvguard.integrations.common.request import (
    Action,
    Audit,
    ByGroup,
    Decision,
    Filled,
    OtherIds,
    PrefixHit,
    Request,
    Running,
    Seed,
    Tables,
    drills,
    note_other_ids,
)

Keyed = TypeVar("Keyed", Request, Filled)


@dataclass(slots=True)
class GuardMetadata:
    """Each field holds the arguments of the `WorkerGuard` method that has its name."""

    step: int = 0
    controls: Controls | None = None
    other_ids: dict[str, OtherIds] = field(default_factory=dict)
    drills: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    held: dict[str, Tables] = field(default_factory=dict)
    rejected: list[int] = field(default_factory=list)
    allocated: ByGroup = field(default_factory=dict)
    allocated_for_load: list[int] = field(default_factory=list)
    overwritten: Set[int] = frozenset()
    rewritten: list[int] = field(default_factory=list)
    expected: list[Request] = field(default_factory=list)
    saved_before: list[Audit] = field(default_factory=list)  # both are for `save_for_audit`
    first_use: dict[str, bool] = field(default_factory=dict)
    prefix_hits: list[PrefixHit] = field(default_factory=list)
    sweep: SweepRound | None = None
    # A hook of the model runner takes these two.
    seeded: list[Seed] = field(default_factory=list)
    checkpoints: ByGroup = field(default_factory=dict)
    # These three are for the `ForwardGuard`.
    explained: str | None = None
    began_again: list[str] = field(default_factory=list)
    on_nan: dict[str, Action] = field(default_factory=dict)
    # These follow the forward pass.
    loaded: list[str] = field(default_factory=list)
    saved_after: list[Audit] = field(default_factory=list)
    recomputed: dict[str, tuple[Tables | None, Action | None]] = field(default_factory=dict)
    running: list[Running] = field(default_factory=list)
    prefilled: dict[int, Request] = field(default_factory=dict)  # by serial: a preempted one is sealed again
    waits_for_seals: bool = False
    filled: list[Filled] = field(default_factory=list)
    drain: bool = False

    def add_keys(self, keys_for: Callable[[str], dict[str, str]]) -> None:
        """Adds to each request what only its worker knows. `keys_for` takes the name of its adapter."""

        def completed(each: Keyed) -> Keyed:
            return each._replace(keys={**keys_for(each.keys.get("lora", "")), **each.keys})

        if self.expected or self.prefilled:
            self.expected = list(map(completed, self.expected))
            self.prefilled = {serial: completed(each) for serial, each in self.prefilled.items()}
        self.filled = [completed(each) if each.content_keys else each for each in self.filled]

    def before_forward(self, guard: WorkerGuard) -> None:
        """Tells the guard what had become true before this step was planned, and then what it will do."""
        try:
            guard.advance()
            if guard.runs_ahead:
                guard.begin_step(self.step)
            if self.controls:
                guard.set_controls(self.controls)
            for request_id, ids in self.other_ids.items():
                note_other_ids(request_id, ids)
            if self.drills:
                drills.extend(self.drills)
            for request_id in self.dropped:
                guard.dropped(request_id)
            for request_id, tables in self.held.items():
                guard.held(request_id, tables)
            if self.rejected:
                guard.rejected(self.rejected)
            for request in self.expected:
                guard.expected(request)
        finally:  # a guard that missed these would take the next writes for damage
            if self.rewritten:
                guard.rewritten(self.rewritten)
            if self.allocated or self.allocated_for_load:
                guard.allocated(self.allocated, self.allocated_for_load, self.overwritten)
        for audit in self.saved_before:
            guard.save_for_audit(audit)
        if self.first_use or self.prefix_hits or self.sweep:
            with guard.batch():
                for request_id, waited in self.first_use.items():
                    guard.first_use(request_id, waited)
                for hit in self.prefix_hits:
                    guard.prefix_hit(hit)
                if self.sweep:
                    guard.sweep(self.sweep)

    def after_forward(self, guard: WorkerGuard) -> None:
        """Starts the checks that may stop a request before it is sealed."""
        for request_id in self.loaded:
            guard.loaded(request_id)
        for audit in self.saved_after:
            guard.save_for_audit(audit)
        for audit_id, (tables, action) in self.recomputed.items():
            guard.recomputed(audit_id, tables, action)
        for request in self.running:
            guard.running(request)
        if self.drain:
            guard.drain()


@dataclass(slots=True)
class GuardWorkerMetadata:
    theirs: Any = None  # the connector's own, which the scheduler's hook takes out again
    seals: list[tuple[int, EntryJson]] = field(default_factory=list)  # each with its request's serial
    # A rank adds 1 to a serial if its seal will come in a later step, and then -1 with that seal.
    awaited: list[tuple[int, int]] = field(default_factory=list)
    bad_blocks: set[int] = field(default_factory=set)
    decisions: list[tuple[int, Decision]] = field(default_factory=list)  # each with its step
    outcomes: list[Outcome] = field(default_factory=list)
    # A rank whose sidecar has work says from which step on requests must not finish, if only from `inf`.
    first_unchecked_step: float | None = None

    def aggregate(self, other: "GuardWorkerMetadata") -> "GuardWorkerMetadata":
        """vLLM calls this to merge the ranks' results."""
        theirs = [each for each in (self.theirs, other.theirs) if each is not None]
        steps = (each.first_unchecked_step for each in (self, other))
        return GuardWorkerMetadata(
            theirs[0].aggregate(theirs[1]) if len(theirs) == 2 else next(iter(theirs), None),
            self.seals + other.seals,
            self.awaited + other.awaited,
            self.bad_blocks | other.bad_blocks,
            self.decisions + other.decisions,
            self.outcomes + other.outcomes,
            min((step for step in steps if step is not None), default=None),
        )
