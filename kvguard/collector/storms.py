"""Finds the storms among incidents: many that are alike, from one sender or on one worker."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

MIN_STORM = 5


class Alike(NamedTuple):
    """Stands for all incidents of one kind, blame and outcome between the same two workers."""

    at: float  # these two are of the newest
    number: int
    incidents: int
    model: str
    kind: str
    blame: str
    outcome: str
    sender: str | None
    found_by: str


class Storm(NamedTuple):
    filters: dict[str, str]  # which list just its incidents
    groups: list[Alike]

    @property
    def incidents(self) -> int:
        return sum(each.incidents for each in self.groups)


def storms(groups: Sequence[Alike]) -> list[Storm]:
    """Like incidents go by their senders or by their finders, whichever are fewer."""
    by_kind = defaultdict[tuple[str, ...], list[Alike]](list)
    for each in groups:
        by_kind[each.model, each.kind, each.blame, each.outcome].append(each)
    found = []
    for kind, alike in by_kind.items():
        senders, finders = {each.sender for each in alike}, {each.found_by for each in alike}
        end = "sender" if all(senders) and len(senders) <= len(finders) else "found_by"
        by_end = defaultdict[str, list[Alike]](list)
        for each in alike:
            by_end[getattr(each, end)].append(each)
        filters = dict(zip(("model", "kind", "blame", "outcome"), kind, strict=True))
        found += [Storm(filters | {end: name}, own) for name, own in by_end.items()]
    return [storm for storm in found if storm.incidents >= MIN_STORM]
