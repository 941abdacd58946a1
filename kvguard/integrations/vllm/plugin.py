"""vLLM calls `register` in each of its processes, guarded or not."""

import os
from importlib import import_module

from kvguard.integrations.common.plugin import is_switched_on
from kvguard.integrations.vllm import patches
from kvguard.variables import warn_of_misspelt_variables

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def register() -> None:
    warn_of_misspelt_variables()
    if is_attached := is_switched_on("KVGUARD_ATTACH"):
        prefixes = [each for each in os.environ.get(_RAY_PREFIXES, "").split(",") if each]
        os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*prefixes, "KVGUARD_"]))
    for patch in (
        patches.hook_workers,
        patches.hook_connectors,
        patches.hook_schedulers,
        patches.hook_front_end,
        patches.hear_every_rank,
    ):
        try:
            patch()
        except (ImportError, AttributeError) as error:
            if is_attached:  # our connector's names check this for themselves
                import_module(f"{__package__}.attach").give_up(f"this vLLM cannot be hooked: {error}")
