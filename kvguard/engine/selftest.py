"""Runs known faults through the token flags and the logits guard, before an engine relies on them."""

import torch
from torch import Tensor

from kvguard.check_types import CheckSkipped, Reason
from kvguard.engine.flags import TokenFlags
from kvguard.engine.logits import PlainLogitsGuard
from kvguard.engine.step_logits import StepLogitsGuard

_VOCABULARY = 50_257  # odd, and more than a kernel takes at once


def self_test_flags(device: torch.device, dtype: torch.dtype) -> None:
    flags = TokenFlags(4, max_checkpoints=1)
    flags.check("rows", _rows(device, dtype))
    if [hit.tokens for hit in flags.collect(4)] != [[1, 3]]:
        raise _failure(device)


def self_test_logits(device: torch.device, dtype: torch.dtype) -> None:
    """The kernels must flag and sanitise just as plain torch does, with and without speculation's rows."""
    for requests in (None, [0, 1, 1, 3]):
        for logits_dtype in {dtype, torch.float32}:
            answers = []
            for guard in (StepLogitsGuard(4, device=device), PlainLogitsGuard(4, device=device)):
                guard.audit(logits := _rows(device, logits_dtype), requests)
                guard.audit_ids(ids := torch.tensor([[0], [1], [_VOCABULARY], [2]], device=device))
                answers.append((guard.reasons(), logits, ids))
            (reasons, *tensors), (right_reasons, *right_tensors) = answers
            if reasons != right_reasons or not all(map(torch.equal, tensors, right_tensors)):
                raise _failure(device)


def _rows(device: torch.device, dtype: torch.dtype) -> Tensor:
    rows = torch.ones(4, _VOCABULARY, dtype=dtype, device=device)
    rows[0, 0], rows[1, -1], rows[3] = torch.finfo(dtype).max, torch.nan, -torch.inf
    return rows


def _failure(device: torch.device) -> CheckSkipped:
    return CheckSkipped(Reason.SELF_TEST_FAILED, f"the kernels on {device} did not flag known faults rightly")
