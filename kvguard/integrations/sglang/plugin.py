"""SGLang calls `register` in each of its processes, guarded or not."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from kvguard.integrations.common.plugin import is_switched_on, missing_names
from kvguard.variables import warn_of_misspelt_variables

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_REGISTRY = "sglang.srt.plugins.hook_registry"


def register() -> None:
    warn_of_misspelt_variables()
    try:
        if is_switched_on("KVGUARD_ATTACH"):
            _hook_scheduler()
    except Exception as error:  # SGLang would only log it, and start without us
        raise SystemExit(str(error)) from error


def _hook_scheduler() -> None:
    is_switched_on("KVGUARD_REQUIRED")  # raises for a bad value
    if missing := missing_names({_SCHEDULER: "", f"{_REGISTRY}:HookRegistry": "register"}):
        _give_up(f"this SGLang lacks {', '.join(missing)}")
        return
    registry = resolve_name(_REGISTRY)
    target = f"{_SCHEDULER.replace(':', '.')}.__init__"
    registry.HookRegistry.register(target, _start_scheduler, registry.HookType.AROUND)


def _start_scheduler(original: Callable[..., None], scheduler: Any, *arguments: Any, **options: Any) -> None:
    """Puts all other hooks in place, or none if a target is missing. SGLang would start with only some."""
    try:
        _ours("compat").check_sglang()
        hooks = _ours("hooks").Hooks(scheduler)
    except Exception as error:
        _give_up(str(error))
        original(scheduler, *arguments, **options)
        return
    original(scheduler, *arguments, **options)
    hooks.start()


def _give_up(why: str) -> None:
    boundary = import_module("kvguard.integrations.common.error_boundary")
    boundary.report_unguarded_process(is_switched_on("KVGUARD_REQUIRED"), why)


def _ours(module: str) -> Any:
    """These import SGLang's private parts, which must be checked first."""
    return import_module(f"{__package__}.{module}")
