"""These kernels flag bad tokens as they work, if they are given a `checkpoint`. That changes no output.

`x` is [tokens, ..., width] in float32, float16 or bfloat16, and a row is at most 32,768 wide. With
`residual`, a norm first adds `x` to it in place, and then norms the rounded sum. A norm never hides a NaN.
There is no e4m3fnuz output.
"""

import torch
from torch import Tensor

from kvguard.engine.checkpoints import Checkpoint
from kvguard.engine.library import OPS

_OFF = None, None


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    checkpoint: Checkpoint | None = None,
) -> Tensor:
    """Returns x * rsqrt(mean(x^2) + eps) from float32, rounded to its dtype, times `weight`, as in vLLM."""
    out: Tensor = OPS.rms_norm(x, weight, eps, residual, *(checkpoint or _OFF))
    return out


def rms_norm_static_fp8(
    x: Tensor,
    weight: Tensor,
    eps: float,
    scale: Tensor,
    *,
    residual: Tensor | None = None,
    checkpoint: Checkpoint | None = None,
) -> Tensor:
    """Returns `rms_norm` divided by `scale`, as e4m3fn, which saturates at 448."""
    out: Tensor = OPS.rms_norm_static_fp8(x, weight, eps, scale, residual, *(checkpoint or _OFF))
    return out


def rms_norm_dynamic(
    x: Tensor,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    block: int | None = None,
    residual: Tensor | None = None,
    checkpoint: Checkpoint | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the values, and a float32 scale for each row or for each `block` of its elements.

    A scale is the largest magnitude over 448 for e4m3fn, or over 127 for int8. It is at least 1 / (448 *
    512), or 2^-23.
    """
    values, scales = OPS.rms_norm_dynamic(x, weight, eps, dtype, block, residual, *(checkpoint or _OFF))
    return values, scales


def nvfp4_quant(
    x: Tensor,
    global_scale: Tensor,
    *,
    swizzled: bool = True,
    mask: bool = True,
    checkpoint: Checkpoint | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns matrices of e2m1 pairs and of their e4m3 scales. With `mask`, NaN and Inf count as zero.

    A scale is the largest magnitude of 16 values, over 6 and times `global_scale`. Swizzled scales are in
    padded tiles of 128 rows by 4, as Blackwell reads them. One NaN would spread to its scale, and then to the
    token's whole output. `mask` prevents that, but hides the fault unless there is a checkpoint.
    """
    values, scales = OPS.nvfp4_quant(x, global_scale, swizzled, mask, *(checkpoint or _OFF))
    return values, scales
