"""Registers the ops with torch. Each checks its arguments, allocates its outputs and calls a backend.

A backend is `reference`, `cpu` or `gpu`. It gets `x` as [token, row of the token, element], with a row's
elements side by side.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from kvguard.engine import arguments, reference
from kvguard.engine.checkpoints import Checkpoint, CheckpointState, count_tokens, find_state, token_major
from kvguard.kernels.dispatch import asked_isa, backend_name

OPS: Any = torch.ops.kvguard
_LIBRARY = torch.library.Library("kvguard", "DEF")
_FLAGS = "Tensor(f!)? flags, Tensor? index"
_NORM = "Tensor x, Tensor weight, float eps"
_ADD = f"Tensor(r!)? residual, {_FLAGS}"

Op = Callable[..., Any]


def _op(signature: str) -> Callable[[Op], None]:
    """Registers an op. Its first argument says whether the tensors are real, or a compiler's fake ones."""

    def register(function: Op) -> None:
        name = function.__name__.lstrip("_")
        _LIBRARY.define(name + signature)
        _LIBRARY.impl(name, partial(function, True), "CompositeExplicitAutograd")
        torch.library.register_fake(f"kvguard::{name}", partial(function, False), lib=_LIBRARY)

    return register


@cache
def backend_on(device: torch.device) -> Any:
    """Returns the device's backend. It is cached, as reading the environment costs a sixth of a small op."""
    if (name := backend_name(device)) == "cpu":
        return import_module("kvguard.engine.cpu").CpuOps(asked_isa())
    return import_module("kvguard.engine.gpu") if name == "triton" else reference


def _backend(x: Tensor) -> Any:
    return reference if x.dtype == torch.float64 else backend_on(x.device)


def _as_rows(x: Tensor, tokens: int, width: int) -> Tensor:
    rows = x.reshape(tokens, -1, width)
    return rows if rows.stride(2) == 1 else rows.contiguous()


def _checkpoint(x: Tensor, flags: Tensor, index: Tensor) -> tuple[Checkpoint, CheckpointState | None]:
    state = find_state(index)
    if state and state.flags is flags and x.device == state.device:
        return state.located, state
    arguments.check_flags(flags, x)  # they are a compiler's copy, or the caller's own
    return Checkpoint(flags, index), state


def _by_token(x: Tensor, flags: Tensor | None, index: Tensor | None) -> tuple[Tensor, Checkpoint | None]:
    shape = x.shape
    if flags is not None and index is not None:
        checkpoint, state = _checkpoint(x, flags, index)
        if tokens := count_tokens(shape, flags, state):
            if tokens != shape[0] and shape.numel() // tokens % shape[-1]:
                raise ValueError(f"the checkpoint's token_axes leave no axis of {list(shape)} for a row")
            return _as_rows(x, tokens, shape[-1]), checkpoint
    return _as_rows(x, shape[0], shape[-1]), None


@_op("(Tensor x, Tensor? other, Tensor(f!) flags, Tensor index) -> ()")
def _flag(real: bool, x: Tensor, other: Tensor | None, flags: Tensor, index: Tensor) -> None:
    arguments.check_tensor(x)
    if not real or not x.numel():
        return
    checkpoint, state = _checkpoint(x, flags, index)
    both = [token_major(x, state)]
    if other is not None and other.numel() == x.numel() and other.device == x.device:
        arguments.check_tensor(other)
        both.append(token_major(other, state))
    if tokens := count_tokens(both[0].shape, flags, state):
        rows = [_as_rows(each, tokens, x.numel() // tokens) for each in both]
        for alike in [rows] if rows[0].dtype == rows[-1].dtype else [rows[:1], rows[1:]]:
            _backend(alike[0]).flag(alike, checkpoint)


def _norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor,
    scales: Tensor | None,
    block: int,
    residual: Tensor | None,
    flags: Tensor | None,
    index: Tensor | None,
) -> None:
    """Runs a norm on its backend. A `block` of 0 means that the scale is static."""
    if x.numel():
        rows, checkpoint = _by_token(x, flags, index)
        total = None if residual is None else residual.contiguous()
        _backend(x).norm(rows, total, weight.contiguous(), eps, out, scales, block, checkpoint)
        if residual is not None and total is not None and total is not residual:
            residual.copy_(total)


@_op(f"({_NORM}, {_ADD}) -> Tensor")
def _rms_norm(real: bool, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, *at: Any) -> Tensor:
    arguments.check_norm(x, weight, residual)
    out = x.new_empty(x.shape)
    if real:
        _norm(x, weight, eps, out, None, 0, residual, *at)
    return out


@_op(f"({_NORM}, Tensor scale, {_ADD}) -> Tensor")
def _rms_norm_static_fp8(
    real: bool, x: Tensor, weight: Tensor, eps: float, scale: Tensor, residual: Tensor | None, *at: Any
) -> Tensor:
    arguments.check_norm(x, weight, residual)
    arguments.check_scale("scale", scale, x)
    out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    if real:
        _norm(x, weight, eps, out, scale, 0, residual, *at)
    return out


@_op(f"({_NORM}, ScalarType dtype, int? block, {_ADD}) -> (Tensor, Tensor)")
def _rms_norm_dynamic(
    real: bool,
    x: Tensor,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    block: int | None,
    residual: Tensor | None,
    *at: Any,
) -> tuple[Tensor, Tensor]:
    arguments.check_norm(x, weight, residual)
    arguments.check_dynamic(x, dtype, block)
    out = x.new_empty(x.shape, dtype=dtype)
    scales = x.new_empty((*x.shape[:-1], x.shape[-1] // block if block else 1), dtype=torch.float32)
    if real:
        _norm(x, weight, eps, out, scales, block or x.shape[-1], residual, *at)
    return out, scales


@_op(f"(Tensor x, Tensor global_scale, bool swizzled, bool mask, {_FLAGS}) -> (Tensor, Tensor)")
def _nvfp4_quant(
    real: bool, x: Tensor, scale: Tensor, swizzled: bool, mask: bool, flags: Tensor | None, index: Any
) -> tuple[Tensor, Tensor]:
    arguments.check_activations(x)
    arguments.check_scale("global_scale", scale, x)
    if x.shape[-1] % 16:
        raise ValueError(f"x is {x.shape[-1]} wide, but NVFP4 takes blocks of 16: pad it")
    if flags is not None and not mask:
        raise ValueError("it is the mask that flags: pass mask=True, or no checkpoint")
    rows, columns = x.numel() // x.shape[-1], x.shape[-1] // 16
    shape = ((rows + 127) // 128 * 128, (columns + 3) // 4 * 4) if swizzled else (rows, columns)
    out = x.new_empty((rows, 8 * columns), dtype=torch.uint8)
    scales = x.new_empty(shape, dtype=torch.float8_e4m3fn)
    if real and rows:
        by_token, checkpoint = _by_token(x, flags, index)
        _backend(x).nvfp4(by_token, scale, swizzled, mask, out, scales.view(torch.uint8), checkpoint)
    return out, scales


@_op("(Tensor(l!) logits, Tensor? requests, bool sanitise, Tensor(f!) flags) -> ()")
def _audit_logits(real: bool, logits: Tensor, requests: Tensor | None, sanitise: bool, flags: Tensor) -> None:
    arguments.check_logits(logits)
    if real:
        requests = arguments.checked_requests(logits, requests, flags)
        backend = _backend(logits) if logits.stride(1) == 1 and logits.numel() else reference
        for rows, own, sanitises in _passes(logits, requests, sanitise):
            backend.audit_logits(rows, own, sanitises, flags)


@_op("(Tensor(i!) ids, Tensor? requests, SymInt size, int allowed, bool sanitise, Tensor(f!) flags) -> ()")
def _audit_ids(
    real: bool, ids: Tensor, requests: Tensor | None, size: int, allowed: int, sanitise: bool, flags: Tensor
) -> None:
    arguments.check_ids(ids)
    if real:
        requests = arguments.checked_requests(ids, requests, flags)
        if ids.numel():
            for rows, own, sanitises in _passes(ids.view(len(ids), -1), requests, sanitise):
                _backend(ids).audit_ids(rows, own, size, allowed, sanitises, flags)


def _passes(
    rows: Tensor, requests: Tensor | None, sanitise: bool
) -> list[tuple[Tensor, Tensor | None, bool]]:
    """Rows that are expanded from one are all flagged first, since sanitising one hides the fault of all."""
    if not sanitise or len(rows) < 2 or rows.stride(0):
        return [(rows, requests, sanitise)]
    return [(rows, requests, False), (rows[:1], None if requests is None else requests.amax(0, True), True)]
