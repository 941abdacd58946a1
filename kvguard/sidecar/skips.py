"""The ways in which a check can end unverified only in a sidecar."""

from kvguard.agents.checks import RECYCLE, SEAL, SOURCE, TRANSFER_REASONS, VERIFY
from kvguard.kernels import CheckSkipped

REASONS = ("blocks_reused", "over_budget", "notice_lost", *TRANSFER_REASONS)
CHECKS = [check._replace(reasons=(*check.reasons, *REASONS)) for check in (SEAL, SOURCE, VERIFY, RECYCLE)]


class Skipped(CheckSkipped):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
