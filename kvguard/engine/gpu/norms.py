"""Computes RMSNorm. A program holds whole rows in registers, so each element is read once."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kvguard.engine.checkpoints import Checkpoint
from kvguard.engine.gpu.common import (
    INF,
    MAGNITUDE,
    flag_arguments,
    from_bits,
    from_f32,
    launch,
    raise_flags,
    to_bits,
    to_e4m3,
    to_f32,
)

_WARP_ELEMENTS = 512


@triton.jit(do_not_specialize=["count", "groups", "columns"])
def _norm(
    x: tensor,
    residual: tensor,
    weight: tensor,
    out: tensor,
    scales: tensor,
    flags: tensor,
    index: tensor,
    columns: tensor,
    count: tensor,
    groups: tensor,
    token_stride: tensor,
    group_stride: tensor,
    eps: tensor,
    WIDTH: constexpr,
    PADDED: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,  # padded like the width, or 0
    GROUPED: constexpr,
) -> None:
    dtype: constexpr = x.dtype.element_ty
    rows, each = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    tokens, live = rows // groups if GROUPED else rows, (rows < count)[:, None] & (each < WIDTH)[None, :]
    starts = tokens.to(tl.int64) * token_stride
    if GROUPED:
        starts += (rows - tokens * groups).to(tl.int64) * group_stride
    places = rows.to(tl.int64)[:, None] * WIDTH + each[None, :]
    values = to_f32(tl.load(x + starts[:, None] + each[None, :], live, other=0))
    weights = to_f32(tl.load(weight + each, each < WIDTH, other=0))
    if residual is not None:
        total = from_f32(values + to_f32(tl.load(residual + places, live, other=0)), dtype)
        tl.store(residual + places, total, live)
        values = to_f32(total)
    squares = tl.sum(values * values, 1)
    y = to_f32(from_f32(values * tl.rsqrt(squares / WIDTH + eps)[:, None], dtype))
    y = from_f32(y * weights[None, :], dtype)
    if scales is None:
        tl.store(out + places, y, live)
    else:
        tl.store(out + places, _quantised(to_f32(y), out, scales, rows, count, WIDTH, BLOCK), live)
    if flags is not None:  # noqa: SIM102
        # Finite values can overflow the sum, so it only says when to look. Reading again saves registers.
        if tl.max(to_bits(squares) & MAGNITUDE) >= INF:
            tl.debug_barrier()
            own = x + starts if residual is None else residual + rows.to(tl.int64) * WIDTH
            raise_flags(flags, index, columns, tokens, _has_bad(own, rows < count, WIDTH))


@triton.jit
def _has_bad(starts: tensor, live: tensor, WIDTH: constexpr) -> tensor:
    most = tl.zeros(live.shape, tl.int32)
    for first in range(0, WIDTH, 128):
        each = first + tl.arange(0, 128)
        values = tl.load(starts[:, None] + each[None, :], live[:, None] & (each < WIDTH)[None, :], other=0)
        most = tl.maximum(most, tl.max(to_bits(to_f32(values)) & MAGNITUDE, 1))
    return most >= INF


@triton.jit
def _quantised(
    y: tensor, out: tensor, scales: tensor, rows: tensor, count: tensor, WIDTH: constexpr, BLOCK: constexpr
) -> tensor:
    is_int8: constexpr = out.dtype.element_ty == tl.int8
    if BLOCK == 0:
        y *= tl.div_rn(1.0, tl.load(scales))
    else:
        blocks = tl.reshape(y, (y.shape[0], y.shape[1] // BLOCK, BLOCK))
        scale = tl.div_rn(from_bits(tl.max(to_bits(blocks) & MAGNITUDE, 2)), 127.0 if is_int8 else 448.0)
        least: constexpr = 2.0**-23 if is_int8 else 1 / (448 * 512)
        scale = tl.where(scale < least, least, scale)
        each, number = tl.arange(0, y.shape[1] // BLOCK)[None, :], (WIDTH + BLOCK - 1) // BLOCK
        places = rows.to(tl.int64)[:, None] * number + each
        tl.store(scales + places, scale, (rows < count)[:, None] & (each < number))
        y = tl.reshape(blocks * tl.div_rn(1.0, scale)[:, :, None], y.shape)
    if is_int8:  # the sum's low bits are the nearest whole number
        return to_bits(tl.where(y == y, y, 0.0) + 12582912.0).to(tl.int8)
    else:
        return to_e4m3(y)


def norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    block: int,
    checkpoint: Checkpoint | None,
) -> None:
    tokens, groups, width = x.shape
    padded = 1 << (width - 1).bit_length()
    rows = max(1, _WARP_ELEMENTS // padded)
    launch(
        _norm,
        -(-tokens * groups // rows),
        x,
        residual,
        weight,
        out.view(torch.uint8) if out.dtype == torch.float8_e4m3fn else out,
        scales,
        *flag_arguments(checkpoint),
        tokens * groups,
        groups,
        *x.stride()[:2],
        eps,
        WIDTH=width,
        PADDED=padded,
        ROWS=rows,
        BLOCK=padded if block == width else block,
        GROUPED=groups > 1,
        num_warps=min(16, max(1, padded // _WARP_ELEMENTS)),
        enable_fp_fusion=False,
    )
