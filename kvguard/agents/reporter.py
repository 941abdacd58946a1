"""Passes verdicts on to the log, the collectors and the evidence folder."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict
from kvguard.check_types import CheckType, Reason
from kvguard.events import Identity, Incident, Place, Settings, publisher_for
from kvguard.events.keys import read_keys
from kvguard.events.messages import MAX_DETAIL_LENGTH, MAX_LISTED
from kvguard.events.metrics import Metric
from kvguard.events.rate import LogThrottle
from kvguard.events.record import to_label
from kvguard.events.settings import collector_endpoints
from kvguard.evidence import Store
from kvguard.pool import RequestSlots

log = logging.getLogger("kvguard")

LINES_PER_SECOND, LINES_AT_ONCE = 1, 100

Folder = str | os.PathLike[str]


class Reporter:
    def __init__(
        self,
        checks: Sequence[CheckType],
        identity: Identity | None,
        collector: str | None,
        evidence: Folder | None = "",
        more_reasons: tuple[Reason, ...] = (),
    ) -> None:
        """An argument that is None is taken from the environment."""
        if identity is not None and not isinstance(identity, Identity):
            raise ValueError(f"identity must be a kvguard.Identity, not {identity!r}")
        settings = Settings.from_environment()
        self.identity = identity or settings.identity
        folder = settings.evidence_dir if evidence is None else evidence
        self._store = Store(folder, settings.evidence_max_bytes) if folder else None
        self._throttle = LogThrottle("findings", LINES_PER_SECOND, LINES_AT_ONCE)
        endpoints = collector_endpoints(settings.collector if collector is None else collector)
        keys = read_keys(settings.key_file, "agent")
        self.publishers = [publisher_for(endpoint, self.identity, keys) for endpoint in endpoints]
        for publisher in self.publishers:
            for check in checks:
                publisher.declare(check, more_reasons)

    def report(
        self,
        check: CheckType,
        request_id: str,
        verdict: Verdict,
        seconds: float = 0,
        slots: Sequence[RequestSlots] = (),
        seals: Sequence[Seal] = (),
    ) -> None:
        """Counts a verdict. A corrupt one is also sent, logged, and saved with its slots and seals."""
        say = log.warning
        try:
            incident = _incident(check, request_id, verdict) if verdict.status == "corrupt" else None
            cost = verdict.scanned_bytes, verdict.unscanned_bytes, seconds
            for publisher in self.publishers:
                publisher.record(check, verdict.status, verdict.reason, cost, incident)
            if not incident:
                return
            told = incident.check, incident.request_id, incident.blame, incident.detail
            if not self._throttle.log(logging.WARNING, "%s: request %r is corrupt (blame: %s): %s", *told):
                say = log.debug
            if slots and self._store:
                wires = [seal.to_bytes() for seal in seals if seal.id in incident.seal_ids]
                path = self.save(request_id, slots, verdict.bad_blocks_by_group, wires, incident)
                say("its evidence is in %s", path)
        except OSError as error:
            say("its evidence was not saved: %s", error)
        except Exception:
            log.exception("%s: a verdict could not be reported", check)

    def unverified(self, check: CheckType, reason: Reason, count: int = 1, timed: bool = True) -> None:
        """Counts checks that were due and never ran. With `timed`, one is a duration of zero too."""
        for publisher in self.publishers:
            publisher.record(check, "unverified", reason, (0, 0, 0) if timed else None, count=count)

    def count(self, metric: Metric, labels: tuple[str, ...], amount: float) -> None:
        for publisher in self.publishers:
            publisher.count(metric, labels, amount)

    def save(
        self,
        request_id: str,
        slots: Sequence[RequestSlots],
        blocks: dict[int, list[int]] | None = None,
        seals: Sequence[bytes] = (),
        incident: Incident | None = None,
    ) -> Path:
        if not self._store:
            raise ValueError(
                "evidence is off: pass evidence=FOLDER to the agent, or set KVGUARD_EVIDENCE_DIR"
            )
        if not any(each.bounds for each in slots):
            raise ValueError("there are no tokens to save")
        return self._store.save(slots, blocks, seals, self.identity, to_label(request_id), incident)


def _incident(check: CheckType, request_id: str, verdict: Verdict) -> Incident:
    places = verdict.findings[:MAX_LISTED]
    copied = "kind", "blame", "action", "sender", "differs", "layer", "token", "head"
    return Incident(
        check=check,
        request_id=to_label(request_id),
        detail=verdict.detail[:MAX_DETAIL_LENGTH],
        seal_ids=verdict.seal_ids[:MAX_LISTED],
        num_bad_blocks=len(verdict.bad_blocks),
        bad_blocks=verdict.bad_blocks[:MAX_LISTED],
        places=[Place(layer=each.layer, block=each.block, nan=each.nan, inf=each.inf) for each in places],
        **{name: getattr(verdict, name) for name in copied},
    )
