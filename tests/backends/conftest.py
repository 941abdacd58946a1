"""One suite for every backend. It needs nothing but torch and pytest."""

import pytest

from kvguard.kernels import _native

KERNELS = ["cpu-portable", "cpu-avx2", "cpu-avx512"]


def select(name, monkeypatch):
    backend, _, isa = name.partition("-")
    if isa and isa not in _native.isas():
        pytest.skip(f"this processor has no {isa}")
    monkeypatch.setenv("KVGUARD_BACKEND", backend)
    monkeypatch.setenv("KVGUARD_CPU_ISA", isa)
    return "cpu"


@pytest.fixture(params=["reference", *KERNELS])
def device(request, monkeypatch):
    """Selects each backend in turn, and gives the device for its tensors."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernel_device(request, monkeypatch):
    """The same, for tests that compare with the reference."""
    return select(request.param, monkeypatch)
