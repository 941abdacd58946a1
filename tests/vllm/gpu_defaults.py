"""A vLLM plugin for the tests. It gives a CPU server what vLLM turns on for a GPU, and off for a CPU."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import Mock

from kvguard.integrations.vllm.hook_table import TABLE
from tests.later_release import rename_as_asked
from tests.wrapping import wrap

_CHECKSUM = "vllm.distributed.kv_transfer.kv_checksum"


@cache
def register():
    from vllm.platforms import current_platform
    from vllm.v1.core.sched.scheduler import Scheduler

    wrap(current_platform, "check_and_update_config", _keep_async_scheduling)
    wrap(Scheduler, "schedule", _count_step)
    wrap(Scheduler, "update_from_output", _count_output)
    if find_spec(_CHECKSUM):  # whose kernel runs in Triton's interpreter
        import_module(f"{_CHECKSUM}.checksum").kv_checksum_platform_supported = lambda: True
    if os.environ.get("EXTENSIBLE_CACHE"):
        import_module("tests.vllm.extensible_cache").install()
    if os.environ.get("WITH_LLAVA"):  # whose module imports a part of Pixtral that needs torchvision
        sys.modules["transformers.models.pixtral.image_processing_pixtral"] = Mock()
    rename_as_asked(TABLE)


def _keep_async_scheduling(original, config):
    chosen = config.scheduler_config.async_scheduling
    original(config)
    config.scheduler_config.async_scheduling = chosen
    if os.environ.get("ONLY_TRACED"):  # vLLM's own switch skips the warm-up, and may so trace a batch of one
        config.compilation_config.backend = "eager"


def _count_step(original, scheduler, *arguments, **options):
    """Tells the worker how many steps that compute are in flight, with this one."""
    step = original(scheduler, *arguments, **options)
    scheduler.in_flight = getattr(scheduler, "in_flight", 0) + bool(step.total_num_scheduled_tokens)
    step.in_flight = scheduler.in_flight
    return step


def _count_output(original, scheduler, step, output):
    scheduler.in_flight -= bool(step.total_num_scheduled_tokens)
    return original(scheduler, step, output)
