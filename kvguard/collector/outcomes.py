"""Says what an incident meant for a user."""

from collections.abc import Sequence

from kvguard.check_types import CheckType, FindingKind
from kvguard.events import Incident
from kvguard.events.messages import ZEROED

# Each has a few words for a list, and a sentence. The worst comes first.
OUTCOMES = {
    "wrong": ("possibly wrong text", "Nothing was stopped, so a user may have been served wrong text."),
    "unknown": (
        "left to the receiver",
        "No worker has reported that it received this KV. If one did, and is not guarded or publishes "
        "elsewhere, its user may have been served wrong text.",
    ),
    "failed": ("failed", "The request ended with an error. Text that it had already streamed may be wrong."),
    "recomputed": ("answered correctly", "The request was stopped, computed again and answered correctly."),
    "none": ("harmless", "No user is known to be harmed. A request that meets it has its own incident."),
}
_BY_ACTION = {"fail": "failed", "recompute": "recomputed"}
_OF_EVERY_REQUEST = FindingKind.POISONED_NULL_BLOCK, FindingKind.FP8_RANGE, FindingKind.CONFIG_MISMATCH


def outcome_of(incident: Incident, role: str) -> str:
    """Another incident of the same request may change this."""
    if incident.check == "drill" or (incident.detail.endswith(ZEROED) and incident.action == "continue"):
        return "none"
    if incident.check == "probe" or incident.kind == FindingKind.STALE_BLOCK:
        return "wrong"
    if not incident.request_id:  # a request that meets the block gets an incident of its own
        return "wrong" if incident.kind in _OF_EVERY_REQUEST else "none"
    if incident.check in (CheckType.SEAL, CheckType.SOURCE_RECHECK) and incident.action != "fail":
        return "unknown"
    if (role, incident.kind, incident.action) == ("prefill", FindingKind.NON_FINITE, "continue"):
        return "unknown"
    computes_wrongly = incident.kind == FindingKind.RECOMPUTE_MISMATCH and incident.blame == "worker"
    if computes_wrongly and incident.action == "recompute":
        return "wrong"  # the worker that computed it again is the faulty one
    return _BY_ACTION.get(incident.action, "wrong")


def outcome_of_request(own: Sequence[tuple[str, str]], received: Sequence[str]) -> str | None:
    """Takes the outcome and the kind of a request's incidents on one worker, and its receivers' outcomes.

    Returns None if each incident keeps its own.
    """
    outcomes = {outcome for outcome, _ in own}
    if "failed" in outcomes:
        return "failed"
    if "unknown" in outcomes:
        return min(received, key=list(OUTCOMES).index, default="unknown")
    return "wrong" if ("wrong", FindingKind.KNOWN_BAD) in own else None
