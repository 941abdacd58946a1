"""Finds the storms among incidents: many of one kind and blame, from one sender or on one worker."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

MIN_STORM = 5


class Alike(NamedTuple):
    """Stands for all incidents of one kind and blame between the same two workers."""

    at: float  # these two are of the newest
    number: int
    incidents: int
    model: str
    kind: str
    blame: str
    sender: str | None
    worker: str


def storms(groups: Sequence[Alike]) -> list[list[Alike]]:
    """Each group goes with those that share its sender or its worker, whichever have more incidents."""
    sizes, found = Counter[object](), defaultdict[object, list[Alike]](list)
    for each in groups:
        for end in _ends(each):
            sizes[end] += each.incidents
    for each in groups:
        found[max(_ends(each), key=sizes.__getitem__)].append(each)
    return [own for own in found.values() if sum(each.incidents for each in own) >= MIN_STORM]


def _ends(group: Alike) -> list[object]:
    kind = group.model, group.kind, group.blame
    by_worker = (*kind, "worker", group.worker)
    return [by_worker] if group.sender is None else [(*kind, "sender", group.sender), by_worker]
