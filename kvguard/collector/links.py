"""Counts recent checks and findings by link."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from itertools import chain, repeat
from sys import intern
from typing import NamedTuple

from kvguard.check_types import CheckType, FindingKind
from kvguard.collector.confirmations import Accusation, Confirmations, NamedSeal
from kvguard.collector.periods import Periods
from kvguard.collector.suspects import Link, Place
from kvguard.events import FindingEvent, Heartbeat, Identity
from kvguard.events.messages import Recent

WINDOWS = {60: 4, 600: 4}  # seconds, and the periods into which each is cut
SLOT_SECONDS = 15  # within which the fleet's share of findings is taken to be steady
MAX_LINKS = 250_000  # in one slot or period
_MAX_REJECTED = 10_000

_Finder = tuple[str, Identity, str]  # a check, the agent that made it, and its peer
_Checker = tuple[str, str, str]  # a check, a model and a worker
# A large fleet has a million of these. Each is three counts in one integer, which are summed at once: the
# checks, their bytes, and the findings that they would have had if all failed alike, in billionths.
_ByPeer = defaultdict[_Checker, Counter[str]]
_SIZE_SHIFT, _EXPECTED_SHIFT = 64, 160
_CHECKS_MASK, _SIZE_MASK = (1 << _SIZE_SHIFT) - 1, (1 << _EXPECTED_SHIFT - _SIZE_SHIFT) - 1


@dataclass
class _Counts:
    checks: _ByPeer = field(default_factory=lambda: defaultdict(Counter))
    num_links: int = 0
    reported: Counter[_Finder] = field(default_factory=Counter)
    confirmed: Counter[_Finder] = field(default_factory=Counter)
    refuted: Counter[_Finder] = field(default_factory=Counter)
    excused: Counter[_Finder] = field(default_factory=Counter)  # seals of prompts that overflow anywhere
    latest: dict[tuple[str, str, str, str], float] = field(default_factory=dict)  # time of a link's finding


@dataclass
class _Slot:
    """Holds the latest checks, until it is known how many of the fleet's were corrupt meanwhile."""

    began: float
    checks: _ByPeer = field(default_factory=lambda: defaultdict(Counter))
    num_links: int = 0
    findings: Counter[tuple[str, str]] = field(default_factory=Counter)  # by check and model

    def add_to(self, *periods: _Counts) -> None:
        totals = _totals(self.checks)
        for key, by_peer in self.checks.items():
            share = 10**9 * self.findings[key[:2]] // (totals[key[:2]] & _CHECKS_MASK or 1) << _EXPECTED_SHIFT
            weighed = {peer: count + share * (count & _CHECKS_MASK) for peer, count in by_peer.items()}
            for counts in periods:
                own = counts.checks[key]
                is_full = counts.num_links >= MAX_LINKS
                counts.num_links -= len(own)
                own.update(
                    {peer: weighed[peer] for peer in weighed.keys() & own.keys()} if is_full else weighed
                )
                counts.num_links += len(own)


class _Worker(NamedTuple):
    place: Place
    last_seen: float


class RecentLinks:
    """It has no lock and no clock."""

    def __init__(self) -> None:
        self._windows = {seconds: Periods(_Counts, seconds, count) for seconds, count in WINDOWS.items()}
        self._slot: _Slot | None = None
        self.confirmations = Confirmations()
        self._workers: dict[str, _Worker] = {}  # those of a release that confirms its seals
        self._rejected: dict[tuple[str, str], Identity] = {}  # senders of NaN, by receiver and request
        # All ranks check the same requests, so the lowest one's checks stand for all.
        self._counting: dict[tuple[str, int], tuple[tuple[int, int], float]] = {}

    @property
    def places(self) -> dict[str, Place]:
        return {name: own.place for name, own in self._workers.items()}

    def add_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        if not (recent := heartbeat.recent):
            return
        agent, about = heartbeat.agent, heartbeat.about
        self._workers[agent.worker] = _Worker(Place(about.node, about.versions), now)
        if recent.sealed:
            self.confirmations.sealed(agent.worker, recent.sealed, now)
        if recent.checks:
            self._add_checks(agent, recent, now)
        for seal in recent.accused:
            self.confirmations.accused(Accusation(now, agent, seal))

    def add_finding(self, event: FindingEvent, now: float) -> None:
        if event.incident.kind == FindingKind.NON_FINITE:
            self._excuse_sender(event, now)

    def settle(self, now: float, sealed_elsewhere: Set[NamedSeal]) -> None:
        """Counts the findings that are now confirmed or refuted, and forgets what is old."""
        self._close_slot(now)
        for each, is_confirmed in self.confirmations.settled(now, sealed_elsewhere):
            finder = CheckType.VERIFY, each.agent, each.seal[0]
            for counts in (window.at(each.time) for window in self._windows.values()):
                (counts.confirmed if is_confirmed else counts.refuted)[finder] += 1
        for window in self._windows.values():
            window.until(now)

    def forget_workers(self, now: float) -> None:
        oldest = now - max(WINDOWS)
        self._workers = {name: own for name, own in self._workers.items() if own.last_seen > oldest}
        self._counting = {key: own for key, own in self._counting.items() if own[1] > oldest}

    def has_findings(self, now: float) -> bool:
        return any(each.reported for each in self._windows[max(WINDOWS)].until(now))

    def unconfirmed(self, now: float) -> int:
        """Returns how many findings of the longer window no sender has answered for."""
        return sum(_by_worker(each.refuted for each in self._windows[max(WINDOWS)].until(now)).values())

    def links(self, now: float) -> dict[int, list[Link]]:
        latest = _Counts()
        if self._slot:
            self._slot.add_to(latest)
        return {
            seconds: list(_links([*own.until(now), latest], now)) for seconds, own in self._windows.items()
        }

    def _excuse_sender(self, event: FindingEvent, now: float) -> None:
        """If the receiver gets NaN too as it computes the prompt itself, the prompt is the cause."""
        incident, request = event.incident, (event.agent.worker, event.incident.request_id)
        if incident.check == CheckType.VERIFY and incident.blame == "sender" and incident.sender:
            self._rejected[request] = incident.sender
            if len(self._rejected) > _MAX_REJECTED:
                del self._rejected[next(iter(self._rejected))]
        elif incident.check == CheckType.LOGITS and (sender := self._rejected.pop(request, None)):
            for counts in (window.at(now) for window in self._windows.values()):
                counts.excused[CheckType.SEAL, sender, ""] += 1

    def _add_checks(self, agent: Identity, recent: Recent, now: float) -> None:
        self._close_slot(now)
        slot = self._slot = self._slot or _Slot(now)
        counts_checks = self._is_lowest_rank(agent, now)
        for (check, peer, checks, findings), size in zip(
            recent.checks, chain(recent.sizes, repeat(0)), strict=False
        ):
            if not (counts_checks or findings):
                continue
            by_peer = slot.checks[check, agent.model_name, agent.worker]
            if (is_new := peer not in by_peer) and slot.num_links >= MAX_LINKS:
                continue
            slot.num_links += is_new
            by_peer[intern(peer)] += checks + (size << _SIZE_SHIFT) if counts_checks else 0
            if findings:
                slot.findings[check, agent.model_name] += findings
                for counts in (window.at(slot.began) for window in self._windows.values()):
                    counts.reported[check, agent, peer] += findings
                    counts.latest[check, agent.model_name, agent.worker, peer] = now

    def _close_slot(self, now: float) -> None:
        if self._slot and now - self._slot.began >= SLOT_SECONDS:
            self._slot.add_to(*(window.at(self._slot.began) for window in self._windows.values()))
            self._slot = None

    def _is_lowest_rank(self, agent: Identity, now: float) -> bool:
        key, rank = (agent.worker, agent.dp_rank), (agent.pp_rank, agent.tp_rank)
        lowest, last_seen = self._counting.get(key, (rank, now))
        if is_lowest := rank <= lowest or now - last_seen > SLOT_SECONDS:
            self._counting[key] = rank, now
        return is_lowest


def _by_worker(periods: Iterable[Counter[_Finder]]) -> Counter[tuple[str, str, str, str]]:
    """Ranks find the same requests, so the worst of them counts. Data-parallel engines add up."""
    total, worst = Counter[_Finder](), dict[tuple[str, str, str, str, int], int]()
    for each in periods:
        total.update(each)
    for (check, agent, peer), count in total.items():
        key = check, agent.model_name, agent.worker, peer, agent.dp_rank
        worst[key] = max(count, worst.get(key, 0))
    summed = Counter[tuple[str, str, str, str]]()
    for key, count in worst.items():
        summed[key[:4]] += count
    return summed


def _totals(table: _ByPeer) -> Counter[tuple[str, str]]:
    """Sums it for each check and model."""
    totals = Counter[tuple[str, str]]()
    for key, by_peer in table.items():
        totals[key[:2]] += by_peer.total()
    return totals


def _links(periods: list[_Counts], now: float) -> Iterator[Link]:
    reported, confirmed, refuted, excused = (
        _by_worker(getattr(each, name) for each in periods)
        for name in ("reported", "confirmed", "refuted", "excused")
    )
    reported -= excused
    totals = sum((_totals(each.checks) for each in periods), Counter())
    for key in {key: None for each in periods for key in each.checks}:
        (check, model, worker), by_peer = key, Counter[str]()
        for each in periods:
            by_peer.update(each.checks.get(key))
        # Scaled to add up to the checks, the expected findings can stand beside those of another collector.
        all_expected = totals[check, model] >> _EXPECTED_SHIFT
        scale = (totals[check, model] & _CHECKS_MASK) / all_expected if all_expected else 0
        for peer, counts in by_peer.items():
            sure = findings = reported.get(own := (*key, peer), 0)
            quiet = now - max(each.latest.get(own, float("-inf")) for each in periods) if findings else 0
            if findings and check == CheckType.VERIFY:
                sure = min(confirmed[own], findings)
                findings = max(sure, findings - refuted[own])
            if count := max(counts & _CHECKS_MASK, findings):
                ends = (worker, "") if check == CheckType.SEAL else (peer, worker)
                exposed = max(round((counts >> _EXPECTED_SHIFT) * scale), findings) if scale else count
                size = counts >> _SIZE_SHIFT & _SIZE_MASK
                yield Link(check, model, *ends, count, findings, sure, exposed, int(quiet), size)
