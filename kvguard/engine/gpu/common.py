"""Holds what the kernels share: their launch, the setting of flags and the number formats."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kvguard.engine.checkpoints import Checkpoint

INF = tl.constexpr(0x7F800000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)


def launch(kernel: Any, programs: int, x: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(x):
        kernel[programs,](x, *arguments, **constants)


def flag_arguments(checkpoint: Checkpoint | None) -> tuple[Any, Any, int]:
    return (*checkpoint, checkpoint.flags.shape[1]) if checkpoint else (None, None, 0)


@triton.jit
def raise_flags(flags: tensor, index: tensor, columns: tensor, tokens: tensor, bad: tensor) -> None:
    tl.store(flags + tl.load(index) * columns + tokens, 1, bad)


# The interpreter's casts to bf16 and fp8 neither round to even nor keep NaN, so there we do them by hand.
_INTERPRETED = tl.constexpr(not isinstance(raise_flags, triton.JITFunction))


@triton.jit
def to_bits(value: tensor) -> tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tensor) -> tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def nearest_code(magnitude: tensor, MANTISSA: constexpr, LEAST_EXPONENT: constexpr) -> tensor:
    """Returns the nearest code, ties to even, as csrc/engine/number_formats.h does."""
    least: constexpr = (127 + LEAST_EXPONENT) << 23
    exponent = tl.maximum(to_bits(magnitude) & INF, least)
    power = exponent + ((23 - MANTISSA) << 23)
    return to_bits(magnitude + from_bits(power)) - power + ((exponent - least) >> (23 - MANTISSA))


@triton.jit
def e4m3_code(value: tensor) -> tensor:
    code = tl.where(value != value, 0x7F, nearest_code(tl.minimum(tl.abs(value), 448.0), 3, -6))
    return code | to_bits(value) >> 24 & 0x80


@triton.jit
def to_e4m3(value: tensor) -> tensor:
    """Returns the e4m3 code as a byte. The hardware's cast saturates."""
    if _INTERPRETED:
        return e4m3_code(value).to(tl.uint8)
    else:
        return value.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def to_f32(value: tensor) -> tensor:
    if _INTERPRETED and value.dtype == tl.bfloat16:
        return from_bits(value.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return value.to(tl.float32)


@triton.jit
def from_f32(value: tensor, dtype: constexpr) -> tensor:
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = to_bits(value)
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)
