"""Quantises to NVFP4. A program is one warp, so its test for NaN needs no barrier."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kvguard.engine.checkpoints import Checkpoint
from kvguard.engine.gpu.common import (
    INF,
    MAGNITUDE,
    e4m3_code,
    flag_arguments,
    from_bits,
    launch,
    nearest_code,
    raise_flags,
    to_bits,
    to_f32,
)

_BLOCKS = 64  # blocks of one row that a program quantises


@triton.jit(do_not_specialize=["count", "groups", "columns"])
def _nvfp4(
    x: tensor,
    global_scale: tensor,
    out: tensor,
    scales: tensor,
    flags: tensor,
    index: tensor,
    columns: tensor,
    count: tensor,
    groups: tensor,
    token_stride: tensor,
    group_stride: tensor,
    NUMBER: constexpr,  # the number of blocks in a row
    BLOCKS: constexpr,
    SWIZZLED: constexpr,
    MASK: constexpr,
    GROUPED: constexpr,
) -> None:
    chunks: constexpr = (NUMBER + BLOCKS - 1) // BLOCKS
    row, blocks = tl.program_id(0) // chunks, tl.program_id(0) % chunks * BLOCKS + tl.arange(0, BLOCKS)
    token, live = row // groups if GROUPED else row, blocks < tl.where(row < count, NUMBER, 0)
    start = x + token.to(tl.int64) * token_stride
    if GROUPED:
        start += (row - token * groups).to(tl.int64) * group_stride
    values = to_f32(tl.load(start + blocks[:, None] * 16 + tl.arange(0, 16)[None, :], live[:, None], other=0))
    overall = tl.load(global_scale)
    most = tl.max(to_bits(values) & MAGNITUDE, 1)
    if MASK:  # noqa: SIM102
        # The scales need the maxima anyway, and a NaN or an Inf is always its block's maximum.
        if tl.max(most) >= INF:
            values = tl.where(to_bits(values) & MAGNITUDE < INF, values, 0.0)
            most = tl.max(to_bits(values) & MAGNITUDE, 1)
            if flags is not None:
                raise_flags(flags, index, columns, token, True)
    code = e4m3_code(overall * (from_bits(most) * (1 / 6)))
    scale = tl.where(code < 8, code.to(tl.float32) / 512, from_bits((code << 20) + (120 << 23)))
    factors = tl.where(code == 0, 0.0, tl.div_rn(1.0, scale * tl.div_rn(1.0, overall)))
    values *= factors[:, None]
    codes = nearest_code(tl.minimum(tl.abs(values), 6.0), 1, 0) | to_bits(values) >> 28 & 8
    words = tl.sum(tl.reshape(codes, (BLOCKS, 2, 8)) << (4 * tl.arange(0, 8))[None, None, :], 2)
    places = row.to(tl.int64) * NUMBER + blocks
    tl.store(out + 2 * places[:, None] + tl.arange(0, 2)[None, :], words, live[:, None])
    if SWIZZLED:  # the padding is written too, and its scales come out as zero
        tiles: constexpr = (NUMBER + 3) // 4
        first = (row // 128).to(tl.int64) * tiles * 512 + row % 32 * 16 + row // 32 % 4 * 4
        tl.store(scales + first + blocks // 4 * 512 + blocks % 4, code.to(tl.uint8), blocks < 4 * tiles)
    else:
        tl.store(scales + places, code.to(tl.uint8), live)


def nvfp4(
    x: torch.Tensor,
    global_scale: torch.Tensor,
    swizzled: bool,
    mask: bool,
    out: torch.Tensor,
    scales: torch.Tensor,
    checkpoint: Checkpoint | None,
) -> None:
    number = x.shape[2] // 16
    launch(
        _nvfp4,
        len(scales) * -(-number // _BLOCKS),
        x,
        global_scale,
        out.view(torch.int32),
        scales,
        *flag_arguments(checkpoint),
        len(out),
        x.shape[1],
        *x.stride()[:2],
        NUMBER=number,
        BLOCKS=_BLOCKS,
        SWIZZLED=swizzled,
        MASK=mask,
        GROUPED=x.shape[1] > 1,
        num_warps=1,
        enable_fp_fusion=False,
    )
