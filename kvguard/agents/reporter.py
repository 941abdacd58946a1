"""From a verdict to the log, the collector and the evidence folder."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict
from kvguard.events import Identity, Incident, Place, Settings, publisher_for
from kvguard.events.keys import read_keys
from kvguard.events.messages import MAX_DETAIL_LENGTH, MAX_LISTED
from kvguard.events.metrics import Metric
from kvguard.events.rate import Allowance
from kvguard.events.record import label_of
from kvguard.events.settings import collector_endpoints
from kvguard.events.tally import CheckType, Outcome
from kvguard.evidence import Sample, Store

log = logging.getLogger("kvguard")

LINES_PER_SECOND, LINES_AT_ONCE = 1, 100

Gather = Callable[[], tuple[list[Sample], Sequence[Seal]]]


class Reporter:
    def __init__(
        self,
        checks: Sequence[CheckType],
        identity: Identity | None,
        collector: str | None,
        evidence: str | os.PathLike[str] | None,
    ) -> None:
        if identity is not None and not isinstance(identity, Identity):
            raise ValueError(f"identity must be a kvguard.Identity, not {identity!r}")
        settings = Settings.from_environment()
        self.identity = identity or settings.identity
        folder = settings.evidence_dir if evidence is None else evidence
        self._store = Store(folder, settings.evidence_max_bytes) if folder else None
        self._lines, self._unlogged = Allowance(LINES_PER_SECOND, LINES_AT_ONCE), 0
        endpoints = collector_endpoints(settings.collector if collector is None else collector)
        keys = read_keys(settings.key_file, "agent")
        self.publishers = [publisher_for(endpoint, self.identity, keys) for endpoint in endpoints]
        for publisher in self.publishers:
            for check in checks:
                publisher.declare(check)

    def report(
        self,
        check: CheckType,
        request_id: str,
        verdict: Verdict,
        seconds: float,
        gather: Gather | None = None,
    ) -> None:
        say = log.warning
        try:
            incident = _incident(check, request_id, verdict) if verdict.status == "corrupt" else None
            read = verdict.scanned_bytes, verdict.unscanned_bytes
            for publisher in self.publishers:
                publisher.record(
                    Outcome(check.name, verdict.status, verdict.reason, *read, seconds), incident
                )
            say = log.warning if incident and self._logged(incident) else log.debug
            samples, seals = gather() if incident and gather and self._store else ([], ())
            if samples:
                say(
                    "its evidence is in %s",
                    self.save(request_id, samples, verdict.bad_blocks_by_group, seals, incident),
                )
        except OSError as error:
            say("its evidence was not saved: %s", error)
        except Exception:
            log.exception("%s: a verdict could not be reported", check.name)

    def count(self, metric: Metric, labels: tuple[str, ...], amount: float) -> None:
        for publisher in self.publishers:
            publisher.count(metric, labels, amount)

    def _logged(self, incident: Incident) -> bool:
        if not self._lines.take():
            self._unlogged += 1
            return False
        skipped = f" ({self._unlogged} findings before it were not logged)" * bool(self._unlogged)
        told, self._unlogged = (incident.check, incident.request_id, incident.blame, incident.detail), 0
        log.warning("%s: request %r is corrupt (blame: %s): %s%s", *told, skipped)
        return True

    def save(
        self,
        request_id: str,
        samples: list[Sample],
        blocks: dict[int, list[int]] | None,
        seals: Sequence[Seal],
        incident: Incident | None,
    ) -> Path:
        if not self._store:
            raise ValueError(
                "evidence is off: pass evidence=FOLDER to the agent, or set KVGUARD_EVIDENCE_DIR"
            )
        if not any(sample.bounds for sample in samples):
            raise ValueError("there are no tokens to save")
        wires = [seal.to_bytes() for seal in seals if not incident or seal.id in incident.seal_ids]
        return self._store.save(samples, blocks, wires, self.identity, label_of(request_id), incident)


def _incident(check: CheckType, request_id: str, verdict: Verdict) -> Incident:
    places = verdict.findings[:MAX_LISTED]
    return Incident(
        check=check.name,
        kind=str(verdict.kind),
        blame=str(verdict.blame),
        action=verdict.action,
        request_id=label_of(request_id),
        detail=verdict.detail[:MAX_DETAIL_LENGTH],
        sender=verdict.sender,
        seal_ids=verdict.seal_ids[:MAX_LISTED],
        differs=verdict.differs,
        layer=verdict.layer,
        token=verdict.token,
        head=verdict.head,
        num_bad_blocks=len(verdict.bad_blocks),
        bad_blocks=verdict.bad_blocks[:MAX_LISTED],
        places=[Place(layer=each.layer, block=each.block, nan=each.nan, inf=each.inf) for each in places],
    )
