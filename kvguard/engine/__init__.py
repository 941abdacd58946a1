"""These checks run inside the forward pass. They need only torch, and Triton on a GPU."""

from kvguard.engine.flags import TokenFlags
from kvguard.engine.logits import LogitsGuard
from kvguard.engine.ops import nvfp4_quant, rms_norm, rms_norm_dynamic, rms_norm_static_fp8

__all__ = ["LogitsGuard", "TokenFlags", "nvfp4_quant", "rms_norm", "rms_norm_dynamic", "rms_norm_static_fp8"]
