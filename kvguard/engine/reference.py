"""Implements the ops in plain torch, to test the kernels against. Nothing here waits for a device."""

import torch
from torch import Tensor

from kvguard.engine.checkpoints import Checkpoint

# These are the boundaries between successive e2m1 codes. A tie goes to the even code.
_E2M1_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def flag(tensors: list[Tensor], checkpoint: Checkpoint | None) -> None:
    if checkpoint:
        for x in tensors:
            bad = ~(x.float() if x.element_size() == 1 else x).isfinite().flatten(1).all(1)
            cells = checkpoint.flags[:, : len(x)]
            cells[checkpoint.row] |= bad


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    out: Tensor,
    scales: Tensor | None,
    block: int,
    checkpoint: Checkpoint | None,
) -> None:
    if residual is not None:
        x = residual.view(x.shape).add_(x)
    flag([x], checkpoint)
    y = (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight
    if scales is not None:
        y, is_fp8 = y.float().reshape(-1, block or x.shape[-1]), out.dtype != torch.int8
        if block:
            most, least = (448, 1 / (448 * 512)) if is_fp8 else (127, 2**-23)
            scales.view(-1).copy_((y.abs().amax(1) / most).clamp(min=least))
        y = y * scales.view(-1, 1).reciprocal()
        y = _to_e4m3(y) if is_fp8 else y.nan_to_num(0).round()
    out.copy_(y.reshape(out.shape))


def nvfp4(
    x: Tensor,
    global_scale: Tensor,
    swizzled: bool,
    mask: bool,
    out: Tensor,
    scales: Tensor,
    checkpoint: Checkpoint | None,
) -> None:
    flag([x], checkpoint)
    blocks = (x.nan_to_num(0, 0, 0) if mask else x).float().reshape(len(out), -1, 16)
    own = _to_e4m3(global_scale.view(1) * (blocks.abs().amax(2) * (1 / 6)))
    factors = torch.where(own.float() == 0, 0, (own.float() * global_scale.view(1).reciprocal()).reciprocal())
    values = (blocks * factors[..., None]).flatten(1)
    codes = 8 * values.signbit()
    for below, edge in enumerate(_E2M1_EDGES):
        codes += values.abs() >= edge if below % 2 else values.abs() > edge
    out.copy_(codes[:, ::2] | codes[:, 1::2] << 4)
    padded = torch.zeros_like(scales)
    padded[: own.shape[0], : own.shape[1]] = own.view(torch.uint8)
    if swizzled:
        padded = padded.view(-1, 4, 32, scales.shape[1] // 4, 4).transpose(1, 3).reshape(scales.shape)
    scales.copy_(padded)


def _flag_requests(flags: Tensor, bad: Tensor, requests: Tensor | None) -> None:
    if requests is None:
        requests = torch.arange(len(bad), device=bad.device)
    hits = (bad & (requests >= 0)).to(torch.uint8)
    flags.scatter_reduce_(0, requests.clamp(0, len(flags) - 1).long(), hits, "amax")


def audit_logits(logits: Tensor, requests: Tensor | None, sanitise: bool, flags: Tensor) -> None:
    top = logits.amax(1)
    non_finite, all_masked = top.isnan() | top.isposinf(), top.isneginf()
    _flag_requests(flags[0], non_finite, requests)
    _flag_requests(flags[1], all_masked, requests)
    if sanitise:
        logits.masked_fill_(non_finite[:, None] & ~logits.isneginf() | all_masked[:, None], 0)


def audit_ids(
    ids: Tensor, requests: Tensor | None, size: int, allowed: int, sanitise: bool, flags: Tensor
) -> None:
    bad = ((ids < 0) | (ids >= size)) & (ids != allowed)
    _flag_requests(flags[2], bad.reshape(len(bad), -1).any(1), requests)
    if sanitise:
        ids.masked_fill_(bad, 0)
