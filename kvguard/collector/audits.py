"""Names the workers that compute wrongly, from whose audits of whom have failed of late.

Two workers that disagree do not say which is wrong. A third does, by agreeing with only one of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kvguard.collector.periods import Periods
from kvguard.collector.suspects import Suspect
from kvguard.collector.totals import Totals, sum_series
from kvguard.events import Identity
from kvguard.events.metrics import AUDIT_DIFFERENCE, SELF, SUM, UNKNOWN_PEER

PERIOD_SECONDS, PERIODS = 300, 3  # so an audit counts for 10 to 15 minutes
MAX_COUNTS = 500_000  # in one period
MIN_FINDINGS = 3
# Audits clear a worker if they have less than this share of the findings that its fault would have caused.
_CLEARING_SHARE = 0.2


class Audits(NamedTuple):
    total: int = 0
    findings: int = 0

    @classmethod
    def sum(cls, parts: Iterable["Audits"]) -> "Audits":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def disagree(self) -> bool:
        return self.findings >= MIN_FINDINGS

    def rule_out(self, fault: "Audits") -> bool:
        """Says whether these are enough, and clean enough, to show that they lack the same fault."""
        expected = self.total * fault.findings / fault.total
        return expected >= MIN_FINDINGS and self.findings < expected * _CLEARING_SHARE


class RecentAudits:
    def __init__(self) -> None:
        # Each period's counts are by auditor, peer and status.
        self._periods = Periods(Counter[tuple[Identity, str, str]], PERIODS * PERIOD_SECONDS, PERIODS)
        self.latest: dict[str, float] = {}  # the time of each worker's latest finding, at either end

    def add(self, agent: Identity, before: Totals, after: Totals, now: float) -> None:
        """Takes two successive totals of one process. A series that fell was dropped and has begun again."""
        if before.get(AUDIT_DIFFERENCE) == after.get(AUDIT_DIFFERENCE):
            return
        counts, earlier = self._periods.at(now), sum_series(AUDIT_DIFFERENCE, [before])
        for labels, value in sum_series(AUDIT_DIFFERENCE, [after]).items() - earlier.items():
            (peer, status, bucket), last = labels, earlier.get(labels, 0)
            if bucket != SUM and status != "unverified" and len(counts) < MAX_COUNTS:
                counts[agent, peer, status] += int(value - last if value > last else value)
                if status == "corrupt":
                    self.latest[agent.worker] = self.latest[peer] = now

    def by_pair(self, now: float) -> dict[tuple[str, str], Audits]:
        """Returns them by auditing worker and peer. Ranks audit the same requests, so the worst counts."""
        self.latest = {name: at for name, at in self.latest.items() if now - at < PERIODS * PERIOD_SECONDS}
        counts, pairs = sum(self._periods.until(now), Counter()), dict[tuple[str, str], Audits]()
        for agent, peer, _ in counts:
            findings, pair = counts[agent, peer, "corrupt"], (agent.worker, peer)
            own = Audits(counts[agent, peer, "ok"] + findings, findings)
            pairs[pair] = max(own, pairs.get(pair, own), key=lambda each: (each.findings, each.total))
        return pairs


def outliers(by_pair: Mapping[tuple[str, str], Audits]) -> set[str]:
    named, between = set(), defaultdict[str, dict[str, Audits]](dict)
    for (worker, peer), audits in by_pair.items():
        if peer == SELF and audits.disagree:
            named.add(worker)
        elif peer not in (SELF, UNKNOWN_PEER, worker):
            both = Audits.sum([audits, between[worker].get(peer, Audits())])
            between[worker][peer] = between[peer][worker] = both
    totals = {worker: Audits.sum(own.values()) for worker, own in between.items()}
    clean = {
        worker: sum(each.total for each in own.values() if not each.findings)
        for worker, own in between.items()
    }
    return named | {worker for worker, own in between.items() if _is_outlier(own, totals, clean)}


def outlier_suspects(
    by_pair: Mapping[tuple[str, str], Audits], models: Mapping[str, str], quiet: Mapping[str, int]
) -> list[Suspect]:
    """`models` has the workers that publish here, since any other name could have come from a client."""
    found, everyone = [], Audits.sum([Audits(), *by_pair.values()])
    seconds = PERIODS * PERIOD_SECONDS
    for worker in sorted(outliers(by_pair) & models.keys()):
        own = Audits.sum(audits for pair, audits in by_pair.items() if worker in pair)
        others = everyone.findings - own.findings, everyone.total - own.total
        reason = (
            f"{worker} computes other KV than the workers that it is compared with. In the last "
            f"{seconds // 60} minutes, {own.findings:,} of its {own.total:,} audits failed, against "
            f"{others[0]:,} of {others[1]:,} elsewhere."
        )
        counts = own.findings, own.total, *others, seconds, quiet.get(worker, 0)
        found.append(Suspect("worker", worker, worker, "", [worker], models[worker], *counts, reason))
    return found


def _is_outlier(
    by_other: Mapping[str, Audits], totals: Mapping[str, Audits], clean: Mapping[str, int]
) -> bool:
    """`totals` has all audits of each worker, and `clean` counts those of its pairs that have no finding."""
    failed = {other: audits for other, audits in by_other.items() if audits.findings}
    if not (fault := Audits.sum(failed.values())).disagree:
        return False
    if any(audits.rule_out(fault) for audits in by_other.values()):  # someone agrees with it
        return False
    # These are the audits between its accusers and everyone else.
    others = Audits.sum(
        Audits(totals[other].total - own.total, totals[other].findings - own.findings)
        for other, own in failed.items()
    )
    # A fault that shows in most audits spares no pair by chance, so a second faulty worker need not hide it.
    is_lasting = 2 * fault.findings > fault.total
    if is_lasting and Audits(sum(clean[other] for other in failed)).rule_out(fault):
        return True
    # A lone prefill or decode worker has accusers that are never compared with anyone else.
    accusers = sum(audits.disagree for audits in failed.values())
    return others.rule_out(fault) or (is_lasting and accusers > 1 and not others.findings)
