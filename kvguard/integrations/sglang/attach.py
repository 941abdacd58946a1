"""Hooks each scheduler as SGLang makes it, or reports why the server is not guarded."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from kvguard import server_status
from kvguard.integrations.common.error_boundary import give_up
from kvguard.integrations.common.settings import read_variables
from kvguard.integrations.sglang.hook_table import TABLE


def hook_scheduler() -> None:
    read_variables()
    server_status.make_folder()
    try:
        TABLE.check(["HookRegistry.register", "HookType.AROUND", "Scheduler.init_tp_model_worker"])
        registry = resolve_name("sglang.srt.plugins.hook_registry")
        target = "sglang.srt.managers.scheduler.Scheduler.__init__"
        registry.HookRegistry.register(target, _start_scheduler, registry.HookType.AROUND)
        target = "sglang.srt.managers.tokenizer_manager.TokenizerManager.__init__"
        registry.HookRegistry.register(target, _start_tokenizer_manager, registry.HookType.AROUND)
    except Exception as error:
        give_up(error)


def _start_tokenizer_manager(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Only the process that serves HTTP has imported that module, and the others need not."""
    original(*arguments, **options)
    with suppress(KeyError, AttributeError):
        server_status.add_route(sys.modules["sglang.srt.entrypoints.http_server"].app)


def _start_scheduler(original: Callable[..., None], scheduler: Any, *arguments: Any, **options: Any) -> None:
    """Puts all other hooks in place, or none. SGLang's own registry would start with only some."""
    hooks = None
    try:
        TABLE.check()
        TABLE.warn_if_untested()
        # That module imports SGLang's private parts, which had to be checked first.
        hooks = import_module(f"{__package__}.hooks").Hooks(scheduler, read_variables())
    except Exception as error:
        give_up(error)
    original(scheduler, *arguments, **options)
    if hooks:
        hooks.start()
