"""These kernels flag bad tokens as they work. docs/engine.md defines their arithmetic.

With `residual`, a norm first adds `x` to it in place, and then norms that sum.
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
    """Returns the values, and a float32 scale for each row or for each `block` of its elements."""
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
    """Returns matrices of e2m1 pairs and of their e4m3 scales. With `mask`, NaN and Inf count as zero."""
    values, scales = OPS.nvfp4_quant(x, global_scale, swizzled, mask, *(checkpoint or _OFF))
    return values, scales
