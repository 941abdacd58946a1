"""These kernels check any tensor's tokens, rows of logits, and sampled ids."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kvguard.engine.arguments import BIT_TESTS
from kvguard.engine.checkpoints import Checkpoint
from kvguard.engine.gpu.common import flag_arguments, from_f32, launch, raise_flags, to_f32

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_FLAG_BYTES = 2048
_LOGITS_STEP, _LOGITS_WARPS = 8192, 16


@triton.jit(do_not_specialize=["columns"])
def _flag(
    x: tensor,
    other: tensor,
    flags: tensor,
    index: tensor,
    columns: tensor,
    stride: tensor,
    other_stride: tensor,
    WIDTH: constexpr,
    STEP: constexpr,
    FLIP: constexpr,
    MASK: constexpr,
    FIRST_BAD: constexpr,
) -> None:
    chunks: constexpr = (WIDTH + STEP - 1) // STEP
    token = (tl.program_id(0) // chunks).to(tl.int64)
    each = tl.program_id(0) % chunks * STEP + tl.arange(0, STEP)
    most = (tl.load(x + token * stride + each, each < WIDTH, other=0).to(tl.int32) ^ FLIP) & MASK
    if other is not None:
        bits = tl.load(other + token * other_stride + each, each < WIDTH, other=0).to(tl.int32)
        most = tl.maximum(most, (bits ^ FLIP) & MASK)
    if tl.max(most) >= FIRST_BAD:
        raise_flags(flags, index, columns, token, True)


def flag(tensors: list[torch.Tensor], checkpoint: Checkpoint) -> None:
    (tokens, _, width), size = tensors[0].shape, tensors[0].element_size()
    flip, mask, first_bad = BIT_TESTS[tensors[0].dtype]
    x, *other = (each.view(_INTEGERS[size]) for each in tensors)
    step = min(_FLAG_BYTES // size, 1 << (width - 1).bit_length())
    launch(
        _flag,
        tokens * -(-width // step),
        x,
        other[0] if other else None,
        *flag_arguments(checkpoint),
        x.stride(0),
        tensors[-1].stride(0),
        WIDTH=width,
        STEP=step,
        FLIP=flip,
        MASK=mask,
        FIRST_BAD=first_bad,
        num_warps=1,
    )


@triton.jit
def _flag_request(flags: tensor, reason: tensor, columns: tensor, requests: tensor, row: tensor) -> None:
    request = row if requests is None else tl.load(requests + row)
    tl.store(flags + reason * columns + tl.minimum(request, columns - 1), 1, request >= 0)


@triton.jit(do_not_specialize=["columns"])
def _audit_logits(
    logits: tensor,
    requests: tensor,
    flags: tensor,
    columns: tensor,
    stride: tensor,
    WIDTH: constexpr,
    STEP: constexpr,
    SANITISE: constexpr,
) -> None:
    row, each = tl.program_id(0), tl.arange(0, STEP)
    start, tops = logits + row.to(tl.int64) * stride, tl.full((STEP,), -float("inf"), tl.float32)
    for first in tl.range(0, WIDTH, STEP, loop_unroll_factor=2):
        live = first + each < WIDTH
        values = tl.where(live, to_f32(tl.load(start + first + each, live)), -float("inf"))
        tops = tl.maximum(tops, values, tl.PropagateNan.ALL)
    top = tl.max(tl.where(tops == tops, tops, float("inf")))
    if tl.abs(top) == float("inf"):
        _flag_request(flags, (top < 0).to(tl.int32), columns, requests, row)
        if SANITISE:
            masked = tl.where(top > 0, -float("inf"), 0.0)
            for first in range(0, WIDTH, STEP):
                live = first + each < WIDTH
                was_masked = to_f32(tl.load(start + first + each, live)) == -float("inf")
                safe = from_f32(tl.where(was_masked, masked, 0.0), logits.dtype.element_ty)
                tl.store(start + first + each, safe, live)


def audit_logits(
    logits: torch.Tensor, requests: torch.Tensor | None, sanitise: bool, flags: torch.Tensor
) -> None:
    width = logits.shape[1]
    step = min(_LOGITS_STEP, 1 << (width - 1).bit_length())
    launch(
        _audit_logits,
        len(logits),
        logits,
        requests,
        flags,
        flags.shape[1],
        logits.stride(0),
        WIDTH=width,
        STEP=step,
        SANITISE=sanitise,
        num_warps=max(1, step * _LOGITS_WARPS // _LOGITS_STEP),
    )


@triton.jit(do_not_specialize=["columns", "row_stride", "stride", "width", "size", "allowed"])
def _audit_ids(
    ids: tensor,
    requests: tensor,
    flags: tensor,
    columns: tensor,
    row_stride: tensor,
    stride: tensor,
    width: tensor,
    size: tensor,
    allowed: tensor,
    SANITISE: constexpr,
) -> None:
    row = tl.program_id(0)
    place = row * 0
    while place < width:
        own = ids + row * row_stride + place * stride
        value = tl.load(own)
        if ((value < 0) | (value >= size)) & (value != allowed):
            _flag_request(flags, 2, columns, requests, row)
            if SANITISE:
                tl.store(own, 0)
        place += 1


def audit_ids(
    ids: torch.Tensor,
    requests: torch.Tensor | None,
    size: int,
    allowed: int,
    sanitise: bool,
    flags: torch.Tensor,
) -> None:
    shape = *ids.stride(), ids.shape[1]
    arguments = requests, flags, flags.shape[1], *shape, size, allowed
    launch(_audit_ids, len(ids), ids, *arguments, SANITISE=sanitise, num_warps=1)
