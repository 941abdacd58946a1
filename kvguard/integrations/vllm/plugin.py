"""vLLM calls `register` in each of its processes, guarded or not."""

import os
from importlib import import_module

from kvguard.integrations.common.plugin import exit_on_refusal, is_attached

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def register() -> None:
    with exit_on_refusal():
        if is_attached():
            prefixes = [each for each in os.environ.get(_RAY_PREFIXES, "").split(",") if each]
            os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*prefixes, "KVGUARD_"]))
            import_module(f"{__package__}.attach").hook_classes()
