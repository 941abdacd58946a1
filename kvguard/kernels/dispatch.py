"""Selects, self-tests and creates the backend for a pool."""

import logging
import os
from collections.abc import Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import NoReturn

import torch

from kvguard.check_types import CheckSkipped, Reason
from kvguard.kernels.backend import Backend
from kvguard.kernels.reference import ReferenceBackend
from kvguard.kernels.selftest import self_test
from kvguard.layout import Layout
from kvguard.variables import BadSetting

BACKENDS = ("reference", "cpu", "triton")
ISAS = ("avx512", "avx2", "neon", "portable")
_DEFAULTS = {"cpu": "cpu", "cuda": "triton"}
_FIXES = {
    "reference": "install another release of torch",
    "cpu": "set KVGUARD_CPU_ISA=portable, or reinstall kvguard with another compiler",
    "triton": "install a C compiler and the triton that torch asks for",
}

_log = logging.getLogger("kvguard")


def backend_name(device: torch.device) -> str:
    name = os.environ.get("KVGUARD_BACKEND", "").strip().lower() or _DEFAULTS.get(device.type, "reference")
    if name not in BACKENDS:
        raise BadSetting(f"KVGUARD_BACKEND is {name!r}: use one of {', '.join(BACKENDS)}, or leave it unset")
    if name == "cpu" and device.type != "cpu":
        raise BadSetting(f"KVGUARD_BACKEND is 'cpu', which cannot read a cache on {device}")
    return name


def asked_isa() -> str:
    return os.environ.get("KVGUARD_CPU_ISA", "").strip().lower()


def check_variables() -> None:
    """Raises ValueError if KVGUARD_BACKEND or KVGUARD_CPU_ISA could suit no cache."""
    backend_name(torch.device("cpu"))
    if asked_isa() not in ("", *ISAS):
        raise BadSetting(
            f"KVGUARD_CPU_ISA is {asked_isa()!r}: use one of {', '.join(ISAS)}, or leave it unset"
        )


def bind(layout: Layout, buffers: Sequence[torch.UntypedStorage], threads: int | None) -> Backend:
    device = buffers[0].device
    name, isa = backend_name(device), asked_isa()
    failure, all_shapes = self_test_failure(name, device, isa, False), False
    if name == "triton" and not failure:
        from kvguard.kernels.gpu import needs_all_shapes

        all_shapes = needs_all_shapes(layout, buffers)
        failure = self_test_failure(name, device, isa, all_shapes)
    if failure:
        return _FailedBackend(name, failure)
    return _new_backend(name, isa, all_shapes, threads, layout, buffers)


@cache
def self_test_failure(name: str, device: torch.device, isa: str, all_shapes: bool) -> str | None:
    """Runs the self-test once a process, and returns its failure. Raises for a bad setting or a full GPU."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise CheckSkipped(
            Reason.GRAPH_CAPTURE, "a pool cannot be bound while a CUDA graph is being captured"
        )
    try:
        make = partial(_new_backend, name, isa, all_shapes, 1)
        problem = self_test(make, device, 13 if name == "cpu" else 1, all_shapes)
    except (BadSetting, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem is None:
        return None
    fix = _FIXES[name]
    if name == "cpu" and not find_spec("kvguard.kernels._native"):
        fix = "Python found kvguard's source, with no build: install it, and start outside its checkout"
    failure = f"the {name} backend failed its self-test on {device} ({problem}): {fix}"
    _log.error("%s. Until then every check there is unverified.", failure)
    return failure


def _new_backend(
    name: str,
    isa: str,
    all_shapes: bool,
    threads: int | None,
    layout: Layout,
    buffers: Sequence[torch.UntypedStorage],
) -> Backend:
    # The imports are lazy, so that each backend works without what the other needs: csrc's build, or Triton.
    if name == "cpu":
        from kvguard.kernels.cpu import CpuBackend

        return CpuBackend(layout, buffers, threads, isa)
    if name == "triton":
        from kvguard.kernels.gpu import TritonBackend

        return TritonBackend(layout, buffers, all_shapes)
    return ReferenceBackend(layout, buffers)


class _FailedBackend:
    def __init__(self, name: str, failure: str) -> None:
        self.name, self.failure = name, failure

    def start(self, *_: object) -> NoReturn:
        raise CheckSkipped(Reason.SELF_TEST_FAILED, self.failure)

    read_ahead = locate = zero = scrub = start
