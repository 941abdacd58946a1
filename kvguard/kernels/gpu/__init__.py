"""Provides the Triton backend. Without a GPU it runs slowly on host tensors, under TRITON_INTERPRET=1."""

from kvguard.kernels.gpu.backend import TritonBackend

__all__ = ["TritonBackend"]
