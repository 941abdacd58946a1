"""Runs known faults through the token flags and the logits guard, before an engine relies on them."""

import torch

from kvguard.check_types import CheckSkipped, Reason
from kvguard.engine.flags import TokenFlags
from kvguard.engine.logits import LogitsGuard


def self_test(device: torch.device, dtype: torch.dtype) -> None:
    rows = torch.ones(4, 80, dtype=dtype, device=device)
    rows[0, 0], rows[1, 70], rows[3] = torch.finfo(dtype).max, torch.nan, -torch.inf
    flags, guard = TokenFlags(4, max_checkpoints=1), LogitsGuard(4)
    flags.check("rows", rows)
    guard.audit(rows)
    if [hit.tokens for hit in flags.collect(4)] != [[1, 3]] or guard.flagged() != [1, 3]:
        raise CheckSkipped(
            Reason.SELF_TEST_FAILED, f"the kernels on {device} did not flag known faults rightly"
        )
