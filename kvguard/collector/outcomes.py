"""Says what an incident meant for a user."""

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
    "none": ("harmless", "No user's request was harmed."),
}
_BY_ACTION = {"fail": "failed", "recompute": "recomputed"}
_OF_EVERY_REQUEST = FindingKind.POISONED_NULL_BLOCK, FindingKind.FP8_RANGE, FindingKind.CONFIG_MISMATCH


def outcome_of(incident: Incident) -> str:
    """Another incident of the same request may change this."""
    if incident.check == "drill" or (incident.detail.endswith(ZEROED) and incident.action == "continue"):
        return "none"
    if incident.check == "probe" or incident.kind == FindingKind.STALE_BLOCK:
        return "wrong"
    if not incident.request_id:  # a request that meets the block gets an incident of its own
        return "wrong" if incident.kind in _OF_EVERY_REQUEST else "none"
    if incident.check in (CheckType.SEAL, CheckType.SOURCE_RECHECK) and incident.action != "fail":
        return "unknown"
    return _BY_ACTION.get(incident.action, "wrong")
