"""Runs the ops on a CPU, with the native loops of `csrc/engine`."""

import torch
from torch import Tensor

from kvguard.engine import reference
from kvguard.engine.arguments import BIT_TESTS, FLOATS
from kvguard.engine.checkpoints import Checkpoint, LocatedCheckpoint
from kvguard.kernels import _native
from kvguard.kernels.cpu import chosen_isa


def _rows(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.shape, *x.stride()[:2]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _flags_address(checkpoint: Checkpoint | None) -> int:
    if type(checkpoint) is LocatedCheckpoint:
        return checkpoint.address
    if not checkpoint:
        return 0
    rows, columns = checkpoint.flags.shape
    if not 0 <= (row := int(checkpoint.row.tolist()[0])) < rows:
        raise ValueError(f"the checkpoint's row is {row}, but its flags have {rows} rows")
    return checkpoint.flags.data_ptr() + row * columns


class CpuOps:
    audit_ids = staticmethod(reference.audit_ids)  # too few numbers to need a native loop

    def __init__(self, isa: str) -> None:
        self._loops = _native.EngineLoops(chosen_isa(isa))

    def flag(self, tensors: list[Tensor], checkpoint: Checkpoint) -> None:
        for x in tensors:
            test = x.element_size(), *BIT_TESTS[x.dtype]
            self._loops.flag(torch.get_num_threads(), _rows(x), *test, _flags_address(checkpoint))

    def norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        out: Tensor,
        scales: Tensor | None,
        block: int,
        checkpoint: Checkpoint | None,
    ) -> None:
        output = 0 if scales is None else 1 if not block else 3 if out.dtype == torch.int8 else 2
        self._loops.norm(
            torch.get_num_threads(),
            _rows(x),
            FLOATS.index(x.dtype),
            _address(residual),
            weight.data_ptr(),
            eps,
            output,
            out.data_ptr(),
            _address(scales),
            block or x.shape[2],
            _flags_address(checkpoint),
        )

    def nvfp4(
        self,
        x: Tensor,
        global_scale: Tensor,
        swizzled: bool,
        mask: bool,
        out: Tensor,
        scales: Tensor,
        checkpoint: Checkpoint | None,
    ) -> None:
        if swizzled:
            scales[len(out) // 128 * 128 :] = 0
        self._loops.nvfp4(
            torch.get_num_threads(),
            _rows(x),
            FLOATS.index(x.dtype),
            global_scale.data_ptr(),
            swizzled,
            mask,
            out.data_ptr(),
            scales.data_ptr(),
            _flags_address(checkpoint),
        )

    def audit_logits(self, logits: Tensor, requests: Tensor | None, sanitise: bool, flags: Tensor) -> None:
        requests = None if requests is None else requests.long()
        self._loops.logits(
            torch.get_num_threads(),
            (logits.data_ptr(), logits.shape[0], 1, logits.shape[1], logits.stride(0), 0),
            FLOATS.index(logits.dtype),
            _address(requests),
            sanitise,
            flags.data_ptr(),
            flags.shape[1],
        )
