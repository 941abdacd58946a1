"""Provides the Triton backend. Without a GPU it runs slowly on host tensors, under TRITON_INTERPRET=1."""

from kvguard.kernels.gpu.backend import TritonBackend
from kvguard.kernels.gpu.load_shapes import needs_all_shapes

__all__ = ["TritonBackend", "needs_all_shapes"]
