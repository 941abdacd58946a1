"""From a verdict to the log and the collector."""

import logging

from kvguard.agents.verdict import Verdict
from kvguard.events import Identity, Incident, Place, Settings, publisher_for
from kvguard.events.messages import MAX_DETAIL_LENGTH, MAX_LISTED
from kvguard.events.record import MAX_LABEL_LENGTH
from kvguard.events.settings import collector_endpoint
from kvguard.events.tally import CheckType, Outcome

log = logging.getLogger("kvguard")


class Reporter:
    def __init__(self, check: CheckType, identity: Identity | None, collector: str | None) -> None:
        if identity is not None and not isinstance(identity, Identity):
            raise ValueError(f"identity must be a kvguard.Identity, not {identity!r}")
        settings = Settings.from_environment()
        self.identity = identity or settings.identity
        self._check = check.name
        endpoint = settings.collector if collector is None else collector_endpoint(collector)
        self._publisher = publisher_for(endpoint, self.identity) if endpoint else None
        if self._publisher:
            self._publisher.declare(check)

    def report(self, request_id: str, verdict: Verdict, seconds: float) -> None:
        try:
            incident = self._incident(request_id, verdict) if verdict.status == "corrupt" else None
            if self._publisher:
                read = verdict.scanned_bytes, verdict.unscanned_bytes
                self._publisher.record(
                    Outcome(self._check, verdict.status, verdict.reason, *read, seconds), incident
                )
            if incident:
                told = incident.request_id, incident.blame, incident.detail
                log.warning("%s: request %r is corrupt (blame: %s): %s", self._check, *told)
        except Exception:
            log.exception("%s: a verdict could not be reported", self._check)

    def _incident(self, request_id: str, verdict: Verdict) -> Incident:
        places = verdict.findings[:MAX_LISTED]
        return Incident(
            check=self._check,
            kind=str(verdict.kind),
            blame=str(verdict.blame),
            action=verdict.action,
            # JSON cannot carry a lone surrogate, which a client can put in a request id.
            request_id=str(request_id).encode(errors="backslashreplace").decode()[:MAX_LABEL_LENGTH],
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
