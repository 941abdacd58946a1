"""Compares the outputs of two runs of an op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def collect_outputs(result: object) -> list[Tensor]:
    tensors: list[Any] = list(result) if isinstance(result, tuple | list) else [result]
    if not tensors or not all(isinstance(each, Tensor) for each in tensors):
        raise ValueError(f"return a tensor or a tuple of tensors to compare, not {result!r:.80}")
    return [each.detach().to("cpu", copy=True) for each in tensors]


def changed(before: Tensor, after: Tensor, rtol: float) -> Tensor:
    """Marks the elements that differ. `rtol` is a share of the largest finite value, and NaN equals NaN."""
    if before.shape != after.shape:
        raise AssertionError(f"an output's shape went from {list(before.shape)} to {list(after.shape)}")
    before, after = before.double(), after.double()
    slack = rtol * float(before.nan_to_num(0, 0, 0).abs().max()) if before.numel() else 0
    return ~torch.isclose(before, after, rtol=0, atol=slack, equal_nan=True)


def baseline(run: Callable[[], list[Tensor]], rtol: float, rows: list[int] | None = None) -> list[Tensor]:
    """Returns a healthy run's outputs, which must repeat and have no NaN in `rows` (by default, in any)."""
    first = run()
    if any(each.double()[... if rows is None else rows].isnan().any() for each in first):
        raise ValueError(
            "the healthy run already gives NaN, which would hide a leak: it may divide by a zero"
        )
    if any(changed(*pair, rtol).any() for pair in zip(first, run(), strict=True)):
        raise ValueError("two healthy runs differ: seed them, make their state anew in each, or pass rtol")
    return first
