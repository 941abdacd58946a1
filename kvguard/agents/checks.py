"""Every kind of check, with every way in which it can end."""

from kvguard.engine.logits import REASONS
from kvguard.events.tally import CheckType

_ANY = (
    "empty",
    "overloaded",
    "cache_changed",
    "self_test_failed",
    "graph_capture",
    "device_timeout",
    "timeout",
    "internal_error",
)
_SEALS = (
    "no_seal",
    "part_not_sealed",
    "tokens_not_sealed",
    "sender_unverified",
    "incomparable",
    "prefix_differs",
    "partial_page",
    "null_block",
    "not_covered",
)
TRANSFER_REASONS = ("timeout", "peer_lost", "transfer_failed")

SEAL = CheckType("seal", (("non_finite", "sender"),), (*_ANY, "opaque", "not_covered"))
SOURCE = CheckType(
    "source_recheck", (("non_finite", "sender"), ("source_changed", "sender")), (*_ANY, *_SEALS)
)
VERIFY = CheckType(
    "verify",
    (
        ("non_finite", "sender"),
        ("non_finite", "transit"),
        ("non_finite", "unknown"),
        ("digest_mismatch", "sender"),
        ("digest_mismatch", "transit"),
        ("digest_mismatch", "unknown"),
        ("config_mismatch", "config"),
    ),
    (*_ANY, *_SEALS, "bad_seal", *TRANSFER_REASONS),
)
RECHECK = CheckType("recheck", (("late_write", "receiver"),), (*_ANY, *_SEALS))
RECYCLE = CheckType("recycle", (("stale_block", "worker"),), (*_ANY, "opaque"))
POOL = CheckType(
    "pool",
    tuple(
        (kind, "worker") for kind in ("dirty_tail", "poisoned_null_block", "warmup_residue", "latched_state")
    ),
    (*_ANY, "opaque"),
)
KEPT = CheckType(
    "kept_digest",
    (("non_finite", "worker"), ("late_write", "receiver"), ("bad_reload", "receiver")),
    (*_ANY, "not_kept"),
)

_STEP = ("not_covered", "self_test_failed", "internal_error")
FORWARD = CheckType("forward", (("non_finite", "worker"),), _STEP)
LOGITS = CheckType("logits", tuple((kind, "worker") for kind in REASONS), _STEP)
