"""Which backend serves a pool."""

import os
from collections.abc import Sequence

import torch

from kvguard.kernels.backend import Backend
from kvguard.kernels.reference import ReferenceBackend
from kvguard.layout import Layout

BACKENDS = ("reference", "cpu")


def bind(layout: Layout, buffers: Sequence[torch.UntypedStorage], threads: int | None) -> Backend:
    device = buffers[0].device
    name = os.environ.get("KVGUARD_BACKEND", "").strip().lower()
    name = name or ("cpu" if device.type == "cpu" else "reference")
    if name not in BACKENDS:
        raise ValueError(f"KVGUARD_BACKEND is {name!r}: use one of {', '.join(BACKENDS)}, or leave it unset")
    if name == "reference":
        return ReferenceBackend(layout, buffers)
    if device.type != "cpu":
        raise ValueError(f"KVGUARD_BACKEND is 'cpu', which cannot read a cache on {device}")
    # Imported here, so that the other backends work from a source tree with nothing built.
    from kvguard.kernels.cpu import CpuBackend

    return CpuBackend(layout, buffers, threads)
