"""Runs one suite on every backend. It needs nothing but torch, triton and pytest."""

import os

import pytest
import torch

from tests.arm import emulated

KERNELS = ["cpu-portable", "cpu-avx2", "cpu-avx512", "cpu-neon", "triton"]


def select(name, monkeypatch):
    backend, _, isa = name.partition("-")
    if isa == "neon" and "ARM_DRIVER" in os.environ:  # as in `make test-arm`
        monkeypatch.setattr("kvguard.kernels.cpu._native", emulated)
    elif isa and isa not in pytest.importorskip("kvguard.kernels._native", reason="csrc is not built").isas():
        pytest.skip(f"this CPU has no {isa}")
    monkeypatch.setenv("KVGUARD_BACKEND", backend)
    monkeypatch.setenv("KVGUARD_CPU_ISA", isa)
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


@pytest.fixture(params=[pytest.param("reference", id="plain-torch"), *KERNELS])
def device(request, monkeypatch):
    """Selects each backend in turn, and gives the device for its tensors."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernel_device(request, monkeypatch):
    """Selects each backend but the reference, for tests that compare with the reference."""
    return select(request.param, monkeypatch)


@pytest.fixture
def triton_device(monkeypatch):
    return select("triton", monkeypatch)


@pytest.fixture(params=KERNELS[:-1])
def cpu_loop(request, monkeypatch):
    select(request.param, monkeypatch)
