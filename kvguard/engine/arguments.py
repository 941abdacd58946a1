"""Validates the ops' arguments. The kernels take addresses, so nothing wrong may get past this."""

import torch
from torch import Tensor

from kvguard.layout import KINDS

FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # in the order of csrc's Dtype
MAX_WIDTH = 32_768  # of a norm, whose row a GPU holds in registers


def _bit_test(name: str) -> tuple[int, int, int]:
    kind = KINDS[name]
    first_bad = kind.inf or kind.nan_first
    flip = kind.mask ^ first_bad if kind.nan_last < kind.mask else 0  # a lone NaN becomes the highest code
    return flip, kind.mask, first_bad ^ flip


# An element is NaN or Inf when ((bits ^ flip) & mask) >= first_bad.
BIT_TESTS = {
    getattr(torch, dtype): _bit_test(name)
    for dtype, name in {
        "float32": "f32",
        "float16": "f16",
        "bfloat16": "bf16",
        "float8_e4m3fn": "fp8_e4m3",
        "float8_e4m3fnuz": "fp8_e4m3fnuz",
        "float8_e5m2": "fp8_e5m2",
        "float8_e5m2fnuz": "fp8_e4m3fnuz",  # has the same one NaN
        "float8_e8m0fnu": "e8m0",
    }.items()
    if hasattr(torch, dtype)
}


def positive(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
    return value


def _spec(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def check_tensor(x: Tensor) -> None:
    if not x.dim() or (x.dtype not in BIT_TESTS and x.dtype != torch.float64):
        raise ValueError(
            f"cannot check {_spec(x)}: it needs an axis of tokens and a float dtype that can hold NaN. "
            "If bytes hold fp8, pass .view(torch.float8_e4m3fn) or the kind that they are"
        )


def check_activations(x: Tensor) -> None:
    if x.dtype not in FLOATS or x.dim() < 2 or not x.shape[-1]:
        raise ValueError(f"x must be float32, float16 or bfloat16 [tokens, ..., width], not {_spec(x)}")


def check_norm(x: Tensor, weight: Tensor, residual: Tensor | None) -> None:
    check_activations(x)
    if x.shape[-1] > MAX_WIDTH:
        raise ValueError(f"x is {x.shape[-1]} wide, and a norm takes at most {MAX_WIDTH}")
    for name, other, shape in (("weight", weight, x.shape[-1:]), ("residual", residual, x.shape)):
        if other is not None and (other.dtype != x.dtype or other.shape != shape or other.device != x.device):
            raise ValueError(f"{name} must be {x.dtype} {list(shape)} on {x.device}, not {_spec(other)}")


def check_scale(name: str, scale: Tensor, x: Tensor) -> None:
    if scale.dtype != torch.float32 or scale.numel() != 1 or scale.device != x.device:
        raise ValueError(f"{name} must be one float32 on {x.device}, not {_spec(scale)}")


def check_dynamic(x: Tensor, dtype: torch.dtype, block: int | None) -> None:
    if dtype not in (torch.float8_e4m3fn, torch.int8):
        raise ValueError(f"dtype must be torch.float8_e4m3fn or torch.int8, not {dtype}")
    if block is not None and (block < 16 or block & (block - 1) or x.shape[-1] % block):
        raise ValueError(f"block must be a power of two from 16 that divides {x.shape[-1]}, not {block}")


def check_flags(flags: Tensor, x: Tensor) -> None:
    if flags.device != x.device:
        raise ValueError(f"the flags are on {flags.device}, but the tensor is on {x.device}: pass device=")
    if flags.dtype != torch.uint8 or flags.dim() != 2 or not flags.is_contiguous():
        raise ValueError(f"the flags must be a contiguous uint8 matrix, not {_spec(flags)}")


def check_logits(logits: Tensor) -> None:
    if logits.dim() != 2 or not logits.shape[1] or logits.dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"logits must be floats of 16 bits or more, [rows, vocabulary], not {_spec(logits)}")


def check_ids(ids: Tensor) -> None:
    if ids.dim() not in (1, 2) or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"ids must be int32 or int64, [rows] or [rows, several], not {_spec(ids)}")


def checked_requests(rows: Tensor, requests: Tensor | None, flags: Tensor) -> Tensor | None:
    check_flags(flags, rows)
    count, (reasons, columns) = rows.shape[0], flags.shape
    if reasons != 3:
        raise ValueError(f"the flags must have a row for each of the 3 reasons, not {reasons}")
    last = count - 1
    if requests is not None:
        if requests.shape != (count,) or requests.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"request_of_row must be int32 or int64 [{count}], not {_spec(requests)}")
        last = max(requests.tolist(), default=0) if requests.is_cpu else 0
        requests = requests.to(rows.device).contiguous()
    if last >= columns - 1:
        raise ValueError(f"there is a request {last}, but max_requests is {columns - 1}: raise that")
    return requests
