"""Gives a rank its orders before vLLM's runner has the step.

The runner zeroes and copies into newly allocated blocks before it calls any of the connector's hooks, and a
sidecar must hear of a new owner before the first write.
"""

from collections.abc import Callable
from typing import Any

from kvguard.integrations.vllm import internals, runner
from kvguard.integrations.vllm.settings import settings_of

is_installed = False
take: Callable[[Any], None] | None = None  # the worker's connector sets it


def install(worker: Any) -> None:
    global is_installed
    if settings_of(internals.server_of(worker.vllm_config), internals.ranks()).sidecar:
        runner.Runner(worker).wrap("execute_model", _execute_model)
        is_installed = True


def _execute_model(stock: Callable[[Any], Any], step: Any) -> Any:
    if take:
        take(step.kv_connector_metadata)
    return stock(step)
