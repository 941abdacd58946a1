"""Names every check, every kind of finding, and every reason why a check can end unverified."""

from enum import Enum


class _Name(str, Enum):
    """A member compares, hashes and prints as its string, on every Python that kvguard supports."""

    __str__, __repr__ = str.__str__, str.__repr__


class CheckType(_Name):
    SEAL = "seal"
    SOURCE_RECHECK = "source_recheck"
    VERIFY = "verify"
    RECHECK = "recheck"
    RECYCLE = "recycle"
    POOL = "pool"
    KEPT_DIGEST = "kept_digest"
    STORE_LOAD = "store_load"
    OWNERSHIP = "ownership"
    FORWARD = "forward"
    LOGITS = "logits"
    AUDIT = "audit"
    AUDIT_TOKEN = "audit_token"


class FindingKind(_Name):
    """docs/reference.md explains each kind."""

    NON_FINITE = "non_finite"
    DIGEST_MISMATCH = "digest_mismatch"
    CONFIG_MISMATCH = "config_mismatch"
    SHARED_TRANSFER = "shared_transfer"
    SOURCE_CHANGED = "source_changed"
    LATE_WRITE = "late_write"
    BAD_RELOAD = "bad_reload"
    KNOWN_BAD = "known_bad"
    STALE_BLOCK = "stale_block"
    DIRTY_TAIL = "dirty_tail"
    POISONED_NULL_BLOCK = "poisoned_null_block"
    WARMUP_RESIDUE = "warmup_residue"
    LATCHED_STATE = "latched_state"
    STATE_NOT_RESET = "state_not_reset"
    FP8_RANGE = "fp8_range"
    ALL_MASKED = "all_masked"
    BAD_TOKEN_ID = "bad_token_id"
    RECOMPUTE_MISMATCH = "recompute_mismatch"
    UNWRITTEN_BLOCK = "unwritten_block"
    OTHER_TOKENS = "other_tokens"
    MISSING_BLOCK = "missing_block"
    BLOCK_IN_USE = "block_in_use"


class Reason(_Name):
    """docs/reference.md explains each reason."""

    EMPTY = "empty"
    OPAQUE = "opaque"
    OVERLOADED = "overloaded"
    CACHE_CHANGED = "cache_changed"
    SELF_TEST_FAILED = "self_test_failed"
    GRAPH_CAPTURE = "graph_capture"
    DEVICE_TIMEOUT = "device_timeout"
    INTERNAL_ERROR = "internal_error"
    NO_SEAL = "no_seal"
    BAD_SEAL = "bad_seal"
    PART_NOT_SEALED = "part_not_sealed"
    TOKENS_NOT_SEALED = "tokens_not_sealed"
    SENDER_UNVERIFIED = "sender_unverified"
    INCOMPARABLE = "incomparable"
    PREFIX_DIFFERS = "prefix_differs"
    PARTIAL_PAGE = "partial_page"
    NULL_BLOCK = "null_block"
    NOT_COVERED = "not_covered"
    NOT_KEPT = "not_kept"
    OTHER_WRITER = "other_writer"
    LOSSY_STORE = "lossy_store"
    TURNED_OFF = "turned_off"
    NOT_SAMPLED = "not_sampled"
    INCONCLUSIVE = "inconclusive"
    TIMEOUT = "timeout"
    PEER_LOST = "peer_lost"
    TRANSFER_FAILED = "transfer_failed"
    BLOCKS_REUSED = "blocks_reused"
    OVER_BUDGET = "over_budget"


TRANSFER_REASONS = Reason.TIMEOUT, Reason.PEER_LOST, Reason.TRANSFER_FAILED
SIDECAR_REASONS = Reason.BLOCKS_REUSED, Reason.OVER_BUDGET, *TRANSFER_REASONS

_SCAN = "empty overloaded cache_changed self_test_failed graph_capture device_timeout timeout internal_error"
_COMPARISON = (
    f"{_SCAN} no_seal part_not_sealed tokens_not_sealed sender_unverified incomparable prefix_differs "
    "partial_page null_block not_covered"
)
_SKIPPED = "turned_off not_sampled"
_STEP = "not_covered self_test_failed internal_error"
_AUDIT = f"{_SCAN} opaque null_block incomparable inconclusive"
# These are all the ways in which a check can end, so that each series exists at zero before its first event.
# A row has the check's reasons, and its kinds of finding by blame. `agents/blame.py` chooses among those.
_OUTCOMES = {
    CheckType.SEAL: (
        f"{_SCAN} {_SKIPPED} opaque not_covered null_block",
        {"sender": "non_finite", "config": "config_mismatch"},
    ),
    CheckType.SOURCE_RECHECK: (_COMPARISON, {"sender": "non_finite source_changed"}),
    CheckType.VERIFY: (
        f"{_COMPARISON} {_SKIPPED} bad_seal inconclusive peer_lost transfer_failed",
        dict.fromkeys(("sender", "transit", "unknown"), "non_finite digest_mismatch")
        | {"config": "config_mismatch", "router": "shared_transfer"},
    ),
    CheckType.RECHECK: (f"{_COMPARISON} bad_seal not_kept", {"receiver": "late_write"}),
    CheckType.RECYCLE: (f"{_SCAN} opaque", {"worker": "stale_block"}),
    CheckType.POOL: (
        f"{_SCAN} opaque",
        {
            "worker": "dirty_tail poisoned_null_block warmup_residue latched_state state_not_reset",
            "config": "fp8_range config_mismatch",
        },
    ),
    CheckType.KEPT_DIGEST: (
        f"{_SCAN} {_SKIPPED} not_kept not_covered",
        {
            "worker": "non_finite late_write bad_reload",
            "config": "config_mismatch",
            "unknown": "known_bad",
        },
    ),
    CheckType.STORE_LOAD: (
        f"{_SCAN} {_SKIPPED} not_kept other_writer lossy_store partial_page null_block not_covered "
        "inconclusive transfer_failed",
        {"store": "bad_reload non_finite config_mismatch", "unknown": "non_finite"},
    ),
    CheckType.OWNERSHIP: (
        "not_kept partial_page not_covered turned_off",
        {"engine": "unwritten_block other_tokens missing_block block_in_use"},
    ),
    CheckType.FORWARD: (_STEP, {"worker": "non_finite"}),
    CheckType.LOGITS: (_STEP, {"worker": "non_finite all_masked bad_token_id"}),
    CheckType.AUDIT: (_AUDIT, dict.fromkeys(("worker", "unknown"), "recompute_mismatch")),
    CheckType.AUDIT_TOKEN: (_AUDIT, dict.fromkeys(("worker", "unknown"), "recompute_mismatch")),
}
POSSIBLE_REASONS = {check: list(map(Reason, names.split())) for check, (names, _) in _OUTCOMES.items()}
POSSIBLE_FINDINGS = {
    check: [(FindingKind(kind), blame) for blame, kinds in by_blame.items() for kind in kinds.split()]
    for check, (_, by_blame) in _OUTCOMES.items()
}


class CheckSkipped(RuntimeError):
    """A check gave no answer, for a reason that is no bug. Agents report it as unverified."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[Reason, str]]:
        return type(self), (self.reason, str(self))
