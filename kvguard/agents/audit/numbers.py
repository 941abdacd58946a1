"""Turns a cache's bytes into numbers, and says how far rounding can have moved each."""

import torch
from torch import Tensor

from kvguard.layout import Kind
from kvguard.pool.tensors import DTYPES

# These are the kinds whose values can be decoded. Each has the bits of its mantissa, and the value below
# which its steps get no smaller.
PRECISION = {
    "f32": (23, 2.0**-100),
    "f16": (10, 2.0**-14),
    "bf16": (7, 2.0**-100),
    "fp8_e4m3": (3, 2.0**-6),
    "fp8_e4m3fnuz": (3, 2.0**-7),
    "fp8_e5m2": (2, 2.0**-14),
    "e2m1": (1, 1.0),
    "int8": (7, 2.0**7),
}
_EXPONENT = 0x7F800000  # of a float32


def decoded(kind: Kind, data: Tensor) -> Tensor:
    """Takes bytes whose last axis is a row, and returns its values as float32. They may also be scales."""
    if kind.name == "e8m0":
        return torch.exp2(data.float() - 127)
    if kind.name == "e2m1":
        codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
        exponent, half = (codes >> 1 & 3).float(), (codes & 1).float() / 2
        magnitude = torch.where(exponent == 0, half, (1 + half) * torch.exp2(exponent - 1))
        return torch.where(codes > 7, -magnitude, magnitude)
    return data.view(DTYPES.get(kind.name, torch.int8)).float()


def rounding_error(kind: Kind, values: Tensor) -> Tensor:
    """Returns half of the step between each value and the next that its kind can hold."""
    bits, smallest = PRECISION[kind.name]
    powers = (values.view(torch.int32) & _EXPONENT).view(torch.float32)
    return powers.clamp_(min=smallest).mul_(2.0 ** -(bits + 1))
