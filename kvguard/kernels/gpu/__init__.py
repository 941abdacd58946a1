"""The Triton backend. Without a GPU it runs under TRITON_INTERPRET=1, slowly, on tensors in host memory."""

from kvguard.kernels.gpu.backend import TritonBackend

__all__ = ["TritonBackend"]
