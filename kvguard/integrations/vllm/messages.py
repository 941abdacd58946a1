"""What the scheduler and the workers of one server tell each other, inside vLLM's own messages."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvguard.integrations.vllm.envelope import Envelope
from kvguard.integrations.vllm.facts import Tables

ByGroup = dict[int, list[int]]


class Prefilled(NamedTuple):
    request_id: str
    serial: int  # a preempted request is sealed again
    tables: Tables
    tokens: int
    token_ids: "array[int] | None"


class Expected(NamedTuple):
    request_id: str
    tables: Tables
    tokens: int
    starts: list[int]  # for each group, the first token that is transferred
    token_ids: "array[int] | None"
    envelope: Envelope | str


class Round(NamedTuple):
    """Idle blocks of the prefix cache for the sweep."""

    new: ByGroup
    seen: ByGroup  # unchanged, as far as the scheduler knows


@dataclass(slots=True)
class Orders:
    fresh: ByGroup = field(default_factory=dict)  # have a new owner, who is about to compute into them
    refilled: list[int] = field(default_factory=list)  # have a new owner, and are filled in another way
    prefilled: list[Prefilled] = field(default_factory=list)  # by this step
    offered: dict[str, Tables] = field(default_factory=dict)
    expected: list[Expected] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    released: dict[str, Tables] = field(default_factory=dict)  # only for a sidecar
    round: Round | None = None


@dataclass(slots=True)
class Results:
    seals: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # a serial, and an envelope's entry
    bad_blocks: set[int] = field(default_factory=set)  # must give no prefix hit
    flagged: dict[str, bool] = field(default_factory=dict)  # requests, and whether each is to end

    def aggregate(self, other: "Results") -> "Results":
        """vLLM calls it, to merge the ranks'."""
        return Results(
            self.seals + other.seals, self.bad_blocks | other.bad_blocks, self.flagged | other.flagged
        )
