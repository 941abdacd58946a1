"""Gathers the ranks' seals of each prefilled request, and says which responses must wait for more."""

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import count
from time import monotonic

from kvguard.integrations.common.envelope import EntryJson
from kvguard.integrations.vllm.metadata import GuardWorkerMetadata

_SPARE_SECONDS = 5  # past the ranks' own timeout, so that this one ends only a wait for a rank that failed


@dataclass(slots=True, eq=False)
class RequestSeals:
    request_id: str
    serial: int  # a preempted request is sealed again
    entries: list[EntryJson] = field(default_factory=list)
    awaited: int = 0  # ranks whose step ended before their seal


class Seals:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._serials = timeout + _SPARE_SECONDS, count()
        self.by_serial: dict[int, RequestSeals] = {}
        # Finished requests that still await a seal, each with its deadline.
        self.held_back: dict[str, tuple[RequestSeals, float]] = {}

    def begin(self, request_id: str) -> RequestSeals:
        own = RequestSeals(request_id, next(self._serials))
        return self.by_serial.setdefault(own.serial, own)

    def drop(self, own: RequestSeals) -> None:
        del self.by_serial[own.serial]

    def hold_back(self, own: RequestSeals) -> None:
        """The request's response has its list of entries, and must wait until that is whole."""
        self.held_back[own.request_id] = own, monotonic() + self._timeout

    def update(self, results: GuardWorkerMetadata | None, freed: Container[str]) -> None:
        """`freed` are requests whose blocks are no longer held. vLLM may take no further step for them."""
        if results:
            for serial, entry in results.seals:
                if own := self.by_serial.get(serial):
                    own.entries.append(entry)
            for serial, change in results.awaited:
                if own := self.by_serial.get(serial):
                    own.awaited += change
        for request_id, (own, deadline) in list(self.held_back.items()):
            if not own.awaited or request_id in freed or monotonic() > deadline:
                del self.held_back[request_id]
                self.drop(own)
                if own.awaited:  # a replica's seal would be taken for the one that is missing
                    own.entries.clear()
