"""Decides which worker, link, node, store or version best explains the recent findings.

A candidate is weighed by the log of how much likelier the findings are if its checks fail at a rate of their
own, than if all fail alike. So what counts is its share of the findings against its share of the traffic.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import comb, log
from operator import attrgetter
from typing import NamedTuple

from kvguard.check_types import CheckType

# The weight that names a candidate, beyond the log of how many of its kind there are. By chance, even noise
# reaches it in less than one look of e^11, or 60,000.
_ENOUGH = 11
_LEAD = 4  # that it needs over a narrower explanation of the same findings
_TIMES_AS_OFTEN = 3  # as the rest
_TIMES_AS_OFTEN_TOGETHER = 10  # for several workers, each of which the others' findings would hide
MIN_FINDINGS, MIN_STORE_FINDINGS = 3, 5
_MIN_QUIET_SECONDS, _MAX_QUIET_SECONDS = 60, 240
_MAX_ROUNDS = 32  # for one model and check
_NARROWEST_FIRST = "link", "sender", "receiver", "node", "version"
_CHECKED = {
    CheckType.VERIFY.value: "transfers",
    CheckType.SEAL.value: "seals",
    CheckType.RECHECK.value: "rechecks before first use",
}


class Place(NamedTuple):
    """Says where a worker runs, and what."""

    node: str = ""
    version: str = ""


class Link(NamedTuple):
    """Holds the counts of one check between two workers. A check of one worker has "" at the other end."""

    check: str
    model_name: str
    sender: str  # for a load, the store of its findings
    receiver: str
    checks: int
    findings: int  # all but those whose seal is known not to be the sender's
    confirmed: int
    # The checks again, each weighed by how often the fleet's failed at the time. Without this, a worker that
    # joins as a fault of the whole fleet begins would stand out against the others' healthy past.
    exposed: int
    quiet_seconds: int  # since its latest finding
    size: int = 0  # the bytes that were checked, or 0 if they are not known


class Suspect(NamedTuple):
    kind: str
    name: str
    worker: str  # the one with most of the findings, or for a link its receiver
    sender: str  # of a link, or the sender itself
    workers: Sequence[str]  # all of it that fail
    model_name: str
    findings: int
    checks: int
    other_findings: int
    other_checks: int
    seconds: int
    quiet_seconds: int  # since the latest of its findings
    reason: str

    @property
    def is_quiet(self) -> bool:
        """Says that it has had no finding for much longer than it used to take."""
        usual = self.seconds / self.findings
        return self.quiet_seconds > min(max(3 * usual, _MIN_QUIET_SECONDS), _MAX_QUIET_SECONDS)


class _Key(NamedTuple):
    kind: str
    name: str
    side: str = ""  # a link's receiver. A node or a version may be at fault only as "sender" or "receiver".


class _Rest(NamedTuple):
    findings: int
    checks: int
    exposed: int
    size: int


class _Sum:
    __slots__ = "checks", "confirmed", "exposed", "findings", "links", "size"

    def __init__(self) -> None:
        self.checks = self.findings = self.confirmed = self.exposed = self.size = 0
        self.links: set[Link] = set()

    def extend(self, links: Iterable[Link]) -> None:
        """A link between two workers of one node counts once for it."""
        new = [link for link in links if link not in self.links] if self.links else list(links)
        self.links.update(new)
        self.checks += sum([link.checks for link in new])
        self.exposed += sum([link.exposed for link in new])
        self.size += sum([link.size for link in new])
        for link in filter(attrgetter("findings"), new):
            self.findings, self.confirmed = self.findings + link.findings, self.confirmed + link.confirmed

    def remove(self, link: Link) -> None:
        self.checks -= link.checks
        self.findings -= link.findings
        self.confirmed -= link.confirmed
        self.exposed -= link.exposed
        self.size -= link.size
        self.links.remove(link)


def name_suspects(windows: Mapping[int, Sequence[Link]], places: Mapping[str, Place]) -> list[Suspect]:
    """Takes the links of the last so many seconds. A shorter window shows a new fault among older noise."""
    named: dict[tuple[str, str, str], Suspect] = {}
    explained: set[tuple[str, str, str, str]] = set()
    for seconds in sorted(windows, reverse=True):
        by_check = defaultdict[tuple[str, str], list[Link]](list)
        for link in windows[seconds]:
            if link[:4] not in explained:
                by_check[link.check, link.model_name].append(link)
        for (check, _), links in by_check.items():
            for suspect, own in _explanations(check, links, places, seconds):
                explained.update(link[:4] for link in own)
                key = suspect.model_name, suspect.kind, suspect.name
                named[key] = max(named.get(key, suspect), suspect, key=lambda each: each.findings)
    return sorted(named.values(), key=lambda each: (-each.findings, each.name))


def _explanations(
    check: str, links: Sequence[Link], places: Mapping[str, Place], seconds: int
) -> Iterable[tuple[Suspect, set[Link]]]:
    """A check that only a newer agent knows names nobody."""
    if check == CheckType.STORE_LOAD:
        return _stores(links, seconds)
    return _Search(links, places).run(seconds) if check in _CHECKED else ()


class _Search:
    """Takes the best explanation, sets its links aside, and looks again at the rest."""

    def __init__(self, links: Sequence[Link], places: Mapping[str, Place]) -> None:
        has_versions = len({place.version for place in places.values()}) > 1  # or none can stand out
        self._places = places if has_versions else {name: Place(own.node) for name, own in places.items()}
        self._all, self._sums = _Sum(), dict[_Key, _Sum]()
        if sum([link.confirmed for link in links]) < MIN_FINDINGS:
            return
        self._all.extend(links)
        by_end = {
            "sender": defaultdict[str, list[Link]](list),
            "receiver": defaultdict[str, list[Link]](list),
        }
        for link in links:
            by_end["sender"][link.sender].append(link)
            by_end["receiver"][link.receiver].append(link)
        self._sums = {key: _Sum() for link in links if link.findings for key in self._keys(link)}
        everything = defaultdict[str, set[_Key]](set)
        for side, by_worker in by_end.items():
            for worker, own in by_worker.items():
                for key in self._worker_keys(side, worker):
                    everything[key.kind].add(key)
                    if key in self._sums:
                        self._sums[key].extend(own)
        for link in links:
            if link.findings and (key := _Key("link", link.sender, link.receiver)) in self._sums:
                self._sums[key].extend([link])
        self._counts = {kind: len(keys) for kind, keys in everything.items()} | {"link": len(links)}
        self._penalties = {kind: log(count) for kind, count in self._counts.items()}

    def run(self, seconds: int) -> Iterator[tuple[Suspect, set[Link]]]:
        for _ in range(_MAX_ROUNDS):
            if best := self._best():
                keys, rest = [best], self._rest(self._sums[best])
            elif together := self._best_together("sender") or self._best_together("receiver"):
                keys, rest = together
            else:
                return
            for key in keys:
                links = set((own := self._sums[key]).links)
                if _weight(own.confirmed, own, rest) - self._penalties[key.kind] >= _ENOUGH:
                    yield self._suspect(key, rest, seconds), links
                for link in links:
                    for each in (self._all, *filter(None, map(self._sums.get, self._keys(link)))):
                        each.remove(link)

    def _best(self) -> _Key | None:
        """Of explanations that are close, it returns the narrowest."""
        scores = {
            key: _weight(own.findings, own, self._rest(own)) - self._penalties[key.kind]
            for key, own in self._sums.items()
        }
        scores = {key: score for key, score in scores.items() if score > 0 and self._is_distinct(key)}
        if not scores or scores[best := max(scores, key=scores.__getitem__)] < _ENOUGH:
            return None
        rivals = [
            key for key, score in scores.items() if score > scores[best] - _LEAD and self._overlap(best, key)
        ]
        ends = {key.kind: key.name for key in sorted(rivals, key=scores.__getitem__)}
        # If either end would explain it as well as the other, only their link is certain.
        if (link := _Key("link", ends.get("sender", ""), ends.get("receiver", ""))) in self._sums:
            return link
        return min(rivals, key=lambda key: (_NARROWEST_FIRST.index(key.kind), -scores[key]))

    def _best_together(self, kind: str) -> tuple[list[_Key], _Rest] | None:
        """Looks for several workers that stand out together, and returns them with the rest of the fleet."""
        failing = [
            key for key, own in self._sums.items() if key.kind == kind and own.findings >= MIN_FINDINGS
        ]
        failing.sort(key=lambda key: -self._sums[key].findings / self._sums[key].checks)
        group, best, found = _Sum(), float(_ENOUGH), None
        for count, own in enumerate((self._sums[key] for key in failing), 1):
            group.findings, group.checks = group.findings + own.findings, group.checks + own.checks
            group.exposed += own.exposed
            group.size += own.size
            weight = _weight(group.findings, group, rest := self._rest(group), _TIMES_AS_OFTEN_TOGETHER)
            if (
                count > 1
                and weight > best
                and (score := weight - log(comb(self._counts[kind], count))) > best
            ):
                best, found = score, (failing[:count], rest)
        return found

    def _keys(self, link: Link) -> set[_Key]:
        keys = {_Key("link", link.sender, link.receiver)} if link.sender and link.receiver else set()
        return keys | self._worker_keys("sender", link.sender) | self._worker_keys("receiver", link.receiver)

    def _worker_keys(self, side: str, worker: str) -> set[_Key]:
        if not worker:
            return set()
        places = zip(Place._fields, self._places.get(worker, ()), strict=False)
        return {_Key(side, worker), *(_Key(*each, own) for each in places if each[1] for own in ("", side))}

    def _rest(self, own: _Sum) -> _Rest:
        every = self._all
        return _Rest(*(getattr(every, name) - getattr(own, name) for name in _Rest._fields))

    def _is_distinct(self, key: _Key) -> bool:
        """Of several names for the same links, one is kept. A fleet's only receiver has no bad link."""
        links = self._sums[key].links
        if key.kind in Place._fields:
            return len(self._failing_members(key)) > 1
        link = next(iter(links))
        if len(links) > 1 or not (link.sender and link.receiver):
            return True
        is_alone = {
            side: len(self._sums[_Key(side, getattr(link, side))].links) == 1
            for side in ("sender", "receiver")
        }
        if key.kind == "link":
            return is_alone["sender"] == is_alone["receiver"]
        return not all(is_alone.values())

    def _overlap(self, best: _Key, other: _Key) -> bool:
        """Says whether the other would explain most of the same findings."""
        own = self._sums[best]
        return 2 * sum(link.findings for link in own.links & self._sums[other].links) > own.findings

    def _failing_members(self, key: _Key) -> list[str]:
        """Returns those of a node or a version that fail at least half as often as all, worst first."""
        members, own = defaultdict[str, _Sum](_Sum), self._sums[key]
        for link in own.links:
            for worker in {getattr(link, key.side)} if key.side else {link.sender, link.receiver}:
                if getattr(self._places.get(worker, Place()), key.kind) == key.name:
                    members[worker].extend([link])
        failing = (
            name
            for name, each in members.items()
            if 2 * each.findings * own.checks >= own.findings * each.checks
        )
        return sorted(failing, key=lambda name: (-members[name].findings, name))

    def _suspect(self, key: _Key, rest: _Rest, seconds: int) -> Suspect:
        link = next(iter((own := self._sums[key]).links))
        name, workers, sender = key.name, [key.name], key.name if key.kind in ("link", "sender") else ""
        if key.kind == "link":
            name, workers = f"{sender} -> {key.side}", [key.side, sender]
            whose = f"from {sender} to {key.side}"
        elif key.kind in Place._fields:
            workers = self._failing_members(key)
            whose = f"of the workers {'on' if key.kind == 'node' else 'with'} {name}"
        elif link.check == CheckType.VERIFY:
            partners = _counted(sum(bool(each.confirmed) for each in own.links), "worker")
            whose = f"from {name} to {partners}" if sender else f"to {name} from {partners}"
        else:
            whose = f"of {name}"
        reason = (
            f"In the last {_minutes(seconds)}, {own.confirmed:,} of {own.checks:,} {_CHECKED[link.check]} "
            f"{whose} were corrupt, against {rest.findings:,} of {rest.checks:,} elsewhere."
        )
        counts = own.confirmed, own.checks, rest.findings, rest.checks, seconds, _quiet_seconds(own.links)
        return Suspect(key.kind, name, workers[0], sender, workers, link.model_name, *counts, reason)


def _stores(links: Sequence[Link], seconds: int) -> Iterator[tuple[Suspect, set[Link]]]:
    """A digest has proved each of these loads wrong, and there is seldom a second store to compare with."""
    for store in {link.sender for link in links if link.sender}:
        own = sorted((link for link in links if link.sender == store), key=lambda link: -link.confirmed)
        if (findings := sum(link.confirmed for link in own)) >= MIN_STORE_FINDINGS:
            workers = [link.receiver for link in own]
            checks = sum(link.checks for link in links if link.receiver in workers)
            other_checks = sum(link.checks for link in links) - checks
            where = (
                f"{len(workers)} workers" if workers[1:] else f"{workers[0]} alone, whose own copy it may be"
            )
            reason = (
                f"In the last {_minutes(seconds)}, {findings:,} of {checks:,} loads came back wrong from the "
                f"store {store}, on {where}."
            )
            counts = findings, checks, 0, other_checks, seconds, _quiet_seconds(own)
            yield (
                Suspect("store", store, workers[0], "", workers, own[0].model_name, *counts, reason),
                set(own),
            )


def _weight(findings: int, own: _Sum, rest: _Rest, times_as_often: int = _TIMES_AS_OFTEN) -> float:
    """Returns the lowest of the weights by the checks, by the exposed checks and by the bytes.

    A fault may be as likely in each byte or in each transfer, and neither may name a worker for its prompts.
    """
    weights = []
    shares: list[tuple[float, float]] = [(own.checks, rest.checks), (own.exposed, rest.exposed)]
    if own.size and rest.size:
        per_byte = (own.checks + rest.checks) / (own.size + rest.size)
        shares.append((max(own.size * per_byte, findings), max(rest.size * per_byte, rest.findings)))
    for checks, others in shares:
        if (
            findings < MIN_FINDINGS
            or not others
            or findings * others < times_as_often * rest.findings * checks
        ):
            return 0
        apart = _likelihood(findings, checks) + _likelihood(rest.findings, others)
        weights.append(apart - _likelihood(findings + rest.findings, checks + others))
    return min(weights)


def _quiet_seconds(links: Iterable[Link]) -> int:
    return min((link.quiet_seconds for link in links if link.confirmed), default=0)


def _likelihood(findings: int, checks: float) -> float:
    """Returns the log of the counts' probability at their own rate, without the binomial coefficient."""
    return sum(count * log(count / checks) for count in (findings, checks - findings) if count > 0)


def _minutes(seconds: int) -> str:
    return "minute" if seconds <= 60 else f"{seconds // 60} minutes"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' if count != 1 else ''}"
