"""Passes verdicts on to the collectors, the log and the evidence folder, and waits for none of them."""

import logging
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict
from kvguard.agents.work_queue import WorkQueue
from kvguard.check_types import CheckType, Reason
from kvguard.events import Identity, Incident, Place, Settings, publisher_for
from kvguard.events.keys import read_keys
from kvguard.events.messages import MAX_DETAIL_LENGTH, MAX_LISTED
from kvguard.events.metrics import Metric
from kvguard.events.rate import LogThrottle
from kvguard.events.recent import WEIGHED_CHECKS
from kvguard.events.record import to_label
from kvguard.events.settings import collector_endpoints
from kvguard.evidence import Snapshot, Store
from kvguard.evidence.store import MAX_FILE_BYTES
from kvguard.pool import RequestSlots

log = logging.getLogger("kvguard")

LINES_PER_SECOND, LINES_AT_ONCE = 1, 100
MAX_WAITING_LINES = 1024
# A finding's blocks are copied before its verdict frees them, and are written later.
SNAPSHOT_BYTES, MAX_UNWRITTEN_BYTES = 8 << 20, 8 << 20

# A log handler or a disk may block for any time, and neither may hold up the other.
_lines, _files = WorkQueue("kvguard-log"), WorkQueue("kvguard-evidence")
_unwritten: dict[Snapshot, int] = {}  # with their bytes
os.register_at_fork(after_in_child=_unwritten.clear)

Folder = str | os.PathLike[str]

_OUTCOMES = {
    "continue": "no request was stopped",
    "recompute": "the request is computed again",
    "fail": "the request is failed",
}
# These leave a whole deployment unchecked, so they are logged as well as counted.
_LOGGED_REASONS = {Reason.NO_SEAL, Reason.BAD_SEAL, Reason.OTHER_WRITER, Reason.LOSSY_STORE}
_MAX_TRACED = 4096


class OtherIds(NamedTuple):
    """An incident keeps these beside its request's own id."""

    trace_id: str | None = None
    request_ids: tuple[str, ...] = ()


_other_ids: OrderedDict[str, OtherIds] = OrderedDict()


def note_other_ids(request_id: str, ids: OtherIds) -> None:
    """Keeps them for the latest requests, since a check may end after its request."""
    _other_ids[request_id] = ids
    if len(_other_ids) > _MAX_TRACED:
        _other_ids.popitem(last=False)


drills: deque[str] = deque(maxlen=256)  # the latest requests of drills, whose findings accuse nobody


def incident_reference(request_id: str) -> str:
    """Names a request's incidents in a client's error and in the log. Every rank arrives at the same name."""
    return "kvg-" + blake2b(to_label(request_id).encode(), digest_size=6).hexdigest()


class Reporter:
    def __init__(
        self,
        checks: Sequence[CheckType],
        identity: Identity | None,
        collector: str | None,
        evidence: Folder | None = "",
    ) -> None:
        """An argument that is None is taken from the environment."""
        if identity is not None and not isinstance(identity, Identity):
            raise ValueError(f"identity must be a kvguard.Identity, not {identity!r}")
        settings = Settings.from_environment()
        self.identity = identity or settings.identity
        folder = settings.evidence_dir if evidence is None else evidence
        self._store = Store(folder, settings.evidence_max_bytes) if folder else None
        self._throttle = LogThrottle("findings", LINES_PER_SECOND, LINES_AT_ONCE)
        self._reason_throttles = defaultdict[Reason, LogThrottle](LogThrottle)
        endpoints = collector_endpoints(settings.collector if collector is None else collector)
        keys = read_keys(settings.key_file, "agent")
        origin = os.urandom(8).hex() if len(endpoints) > 1 else ""
        self.publishers = [publisher_for(each, self.identity, keys, self, origin) for each in endpoints]
        for publisher in self.publishers:
            for check in checks:
                publisher.declare(check)

    def snapshot(self, verdict: Verdict, slots: Sequence[RequestSlots]) -> Snapshot | None:
        """Copies a finding's blocks, if evidence is on. The check must still have the right to read them."""
        if not self._store:
            return None
        if sum(_unwritten.values()) > MAX_UNWRITTEN_BYTES:
            self.log(
                logging.WARNING, "evidence was not saved: that of earlier findings is still being written"
            )
            return None
        snapshot = Snapshot(slots, verdict.bad_blocks_by_group, SNAPSHOT_BYTES)
        return snapshot if snapshot.groups else None

    def report(
        self,
        check: CheckType,
        request_id: str,
        verdict: Verdict,
        seconds: float = 0,
        snapshot: Snapshot | None = None,
        seals: Sequence[Seal] = (),
        is_repeat: bool = False,
    ) -> None:
        """Counts a verdict. A new finding is also sent, logged, and saved with its snapshot and seals."""
        try:
            if verdict.status == "corrupt" and request_id in drills:
                self._report_drill(_incident(check, request_id, verdict, seals))
                return
            incident = _incident(check, request_id, verdict, seals) if verdict.status == "corrupt" else None
            cost = verdict.scanned_bytes, verdict.unscanned_bytes, seconds
            for publisher in self.publishers:
                outcome = verdict.status, verdict.reason, cost, incident
                publisher.record(check, *outcome, is_repeat=is_repeat, **_of_seals(check, seals))
                if verdict.difference is not None:
                    publisher.count_audit(verdict.peer, verdict.status, verdict.difference)
            if verdict.reason in _LOGGED_REASONS:
                self._log_unverified(check, request_id, verdict.reason, verdict.detail)
            if not incident or is_repeat:
                return
            told = incident.check, incident.request_id, incident.blame, incident.detail
            if incident.reference:
                line = "%s: request %r is corrupt (blame: %s): %s; %s (incident %s)"
                self.log(logging.WARNING, line, *told, _OUTCOMES[verdict.action], incident.reference)
            else:
                self.log(logging.WARNING, "%s: the cache is corrupt (blame: %s): %s", check, *told[2:])
            if snapshot:
                _unwritten[snapshot] = snapshot.nbytes
                _files.submit(partial(self._write, snapshot, seals, incident))
        except Exception as error:
            self.log(logging.ERROR, "%s: a verdict could not be reported", check, error=error)

    def passed(
        self, check: CheckType, scanned: int, unscanned: int, seconds: float, seals: Sequence[Seal] = ()
    ) -> None:
        """Counts a check that is ok, and has made no verdict."""
        for publisher in self.publishers:
            if check in WEIGHED_CHECKS:
                publisher.record(check, "ok", None, (scanned, unscanned, seconds), **_of_seals(check, seals))
            else:
                publisher.passed(check, scanned, unscanned, seconds)

    def audited(self, peer: str, difference: float) -> None:
        """Counts the difference of an audit that has passed."""
        for publisher in self.publishers:
            publisher.count_audit(peer, "ok", difference)

    def log(self, level: int, message: str, *values: object, error: BaseException | None = None) -> None:
        _log_later(partial(self._throttle.log, level, f"kvguard: {message}", *values, error=error))

    def unverified(self, check: CheckType, reason: Reason, count: int = 1, timed: bool = True) -> None:
        """Counts checks that were due and never ran. With `timed`, one is a duration of zero too."""
        for publisher in self.publishers:
            publisher.record(check, "unverified", reason, (0, 0, 0) if timed else None, count=count)

    def count(self, metric: Metric, labels: tuple[str, ...], amount: float) -> None:
        for publisher in self.publishers:
            publisher.count(metric, labels, amount)

    def receipt(self, line: bytes) -> None:
        for publisher in self.publishers:
            publisher.add_receipt(line)

    def set(self, metric: Metric, labels: tuple[str, ...], value: float) -> None:
        for publisher in self.publishers:
            publisher.set(metric, labels, value)

    def save(self, request_id: str, slots: Sequence[RequestSlots]) -> Path:
        if not self._store:
            raise ValueError(
                "evidence is off: pass evidence=FOLDER to the agent, or set KVGUARD_EVIDENCE_DIR"
            )
        if not any(each.bounds for each in slots):
            raise ValueError("there are no tokens to save")
        snapshot = Snapshot(slots, None, MAX_FILE_BYTES)
        return self._store.save(snapshot, (), self.identity, to_label(request_id), None)

    def _report_drill(self, found: Incident) -> None:
        """It counts under no real check, and names no sender, so that it can make nobody a suspect."""
        detail = f"this is a drill. The check {found.check} found {found.kind}: {found.detail}"
        labels = {"check": "drill", "kind": "drill", "blame": "none", "detail": detail[:MAX_DETAIL_LENGTH]}
        incident = found.model_copy(update=labels | dict.fromkeys(("sender", "seal_hash", "layer")))
        for publisher in self.publishers:
            publisher.record("drill", "corrupt", incident=incident)
        self.log(logging.WARNING, "request %r: %s; %s", found.request_id, detail, _OUTCOMES[found.action])

    def _log_unverified(self, check: CheckType, request_id: str, reason: Reason, detail: str) -> None:
        line = "kvguard: %s: request %r is unverified (%s): %r"
        told = check, to_label(request_id), reason, detail[:MAX_DETAIL_LENGTH]
        _log_later(partial(self._reason_throttles[reason].log, logging.WARNING, line, *told))

    def _write(self, snapshot: Snapshot, seals: Sequence[Seal], incident: Incident) -> None:
        assert self._store
        try:
            wires = [seal.to_bytes() for seal in seals if seal.id in incident.seal_ids]
            path = self._store.save(snapshot, wires, self.identity, incident.request_id, incident)
            self.log(logging.WARNING, "the evidence of request %r is in %s", incident.request_id, path)
        except OSError as error:
            self.log(
                logging.WARNING,
                "the evidence of request %r was not saved: %s",
                incident.request_id,
                str(error),
            )
        finally:
            del _unwritten[snapshot]


def _of_seals(check: CheckType, seals: Sequence[Seal]) -> dict[str, Any]:
    """Returns what a collector needs to tell which worker's transfers fail."""
    if check is CheckType.VERIFY:
        return {"senders": {seal.sender.worker for seal in seals}}
    return {"sealed": seals[0]._hash} if seals and check is CheckType.SEAL else {}


def _log_later(line: Callable[[], object]) -> None:
    if _lines.waiting < MAX_WAITING_LINES:
        try:
            _lines.submit(line)
        except RuntimeError:  # the process can start no thread
            line()


def _incident(check: CheckType, request_id: str, verdict: Verdict, seals: Sequence[Seal]) -> Incident:
    places, others = verdict.findings[:MAX_LISTED], _other_ids.get(request_id, OtherIds())
    copied = "kind", "blame", "action", "sender", "store", "differs", "layer", "token", "head"
    named = (seal for seal in seals if seal.id in verdict.seal_ids and seal.sender == verdict.sender)
    return Incident(
        check=check,
        request_id=to_label(request_id),
        reference=incident_reference(request_id) if request_id else None,
        trace_id=others.trace_id,
        other_request_ids=others.request_ids,
        detail=verdict.detail[:MAX_DETAIL_LENGTH],
        seal_ids=([seal.id for seal in seals] if check is CheckType.SEAL else verdict.seal_ids)[:MAX_LISTED],
        seal_hash=next((seal._hash for seal in named), None),
        num_bad_blocks=len(verdict.bad_blocks),
        bad_blocks=verdict.bad_blocks[:MAX_LISTED],
        places=[Place(layer=each.layer, block=each.block, nan=each.nan, inf=each.inf) for each in places],
        **{name: getattr(verdict, name) for name in copied},
    )
