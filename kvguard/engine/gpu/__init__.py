"""Implements the ops in Triton. They run on the caller's stream, and can be captured in a CUDA graph."""

from kvguard.engine.gpu.checks import audit_ids, audit_logits, flag
from kvguard.engine.gpu.norms import norm
from kvguard.engine.gpu.quantise import nvfp4

__all__ = ["audit_ids", "audit_logits", "flag", "norm", "nvfp4"]
