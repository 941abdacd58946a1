"""Lets `tests.walk` import vLLM's classes."""

import sys
from functools import partial

from vllm.platforms import current_platform

from tests import walk

# Modules for GPUs import `vllm._C`. That aborts on a CPU that has loaded another build of those ops.
current_platform.import_kernels()
sys.modules.setdefault("vllm._C", None)

subclasses, lineage = partial(walk.subclasses, "vllm"), walk.lineage
