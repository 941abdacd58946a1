"""Carries a step's calls from the scheduler to each worker's guard, and the results back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvguard.integrations.common.envelope import EntryJson
from kvguard.integrations.common.guard import WorkerGuard
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.request import ByGroup, Request, Tables


@dataclass(slots=True)
class GuardMetadata:
    """Each field holds the arguments of the `WorkerGuard` method that has its name."""

    dropped: list[str] = field(default_factory=list)
    held: dict[str, Tables] = field(default_factory=dict)
    released: dict[str, Tables] = field(default_factory=dict)
    allocated: ByGroup = field(default_factory=dict)
    allocated_for_load: list[int] = field(default_factory=list)
    expected: list[Request] = field(default_factory=list)
    sweep: SweepRound | None = None
    prefilled: dict[int, Request] = field(default_factory=dict)  # by serial: a preempted one is sealed again

    def add_keys(self, keys_for: Callable[[str], dict[str, str]]) -> None:
        """Adds to each request what only its worker knows. `keys_for` takes the name of its adapter."""

        def completed(request: Request) -> Request:
            return request._replace(keys={**keys_for(request.keys.get("lora", "")), **request.keys})

        self.expected = list(map(completed, self.expected))
        self.prefilled = {serial: completed(each) for serial, each in self.prefilled.items()}

    def before_forward(self, guard: WorkerGuard) -> None:
        """Tells the guard what had become true before this step was planned, and then what it will do."""
        try:
            for request_id in (*self.dropped, *(each.request_id for each in self.prefilled.values())):
                guard.dropped(request_id)
            for request_id, tables in self.held.items():
                guard.held(request_id, tables)
            for request_id, tables in self.released.items():
                guard.released(request_id, tables)
            for request in self.expected:
                guard.expected(request)
        finally:  # a guard that missed this would take the next request's writes for damage
            if self.allocated or self.allocated_for_load:
                guard.allocated(self.allocated, self.allocated_for_load)
        if self.sweep:
            guard.sweep(self.sweep)


@dataclass(slots=True)
class GuardWorkerMetadata:
    seals: list[tuple[int, EntryJson]] = field(default_factory=list)  # each with its request's serial
    bad_blocks: set[int] = field(default_factory=set)
    flagged: dict[str, bool] = field(default_factory=dict)  # requests, and whether each must end

    def aggregate(self, other: "GuardWorkerMetadata") -> "GuardWorkerMetadata":
        """vLLM calls this to merge the ranks' results."""
        return GuardWorkerMetadata(
            self.seals + other.seals, self.bad_blocks | other.bad_blocks, self.flagged | other.flagged
        )
