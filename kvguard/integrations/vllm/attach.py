"""Puts the hooks on a scheduler, a worker or its connector, or reports why the server is not guarded.

The decision rests only on the configuration and on vLLM's version, so every process takes the same one.
"""

from importlib import import_module
from typing import Any

from kvguard.events import Settings
from kvguard.integrations.common.error_boundary import report_unguarded_process
from kvguard.integrations.common.plugin import is_switched_on
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm.compat import check_vllm
from kvguard.integrations.vllm.opt_in import is_named_in
from kvguard.integrations.vllm.settings import read_settings

_rank: Any = None  # vLLM gives a connector no way to reach its worker


def to_scheduler(scheduler: Any) -> Any:
    settings = _settings(scheduler.vllm_config, is_worker=False)
    return settings and _ours("scheduler_hooks").SchedulerHooks(scheduler, settings)


def to_worker(worker: Any) -> None:
    global _rank
    if settings := _settings(worker.vllm_config, is_worker=True):
        _rank = _ours("rank").RankGuard(worker.vllm_config, settings)
        _ours("worker").hook_worker(worker, _rank)


def to_connector(connector: Any, config: Any, cache_config: Any) -> None:
    if hasattr(connector, "kvguard"):
        return
    if not (rank := _rank):
        if not (settings := _settings(config, is_worker=True)):
            return
        if settings.checks_forward or settings.sidecar:
            raise ValueError(
                "token_flags, logits_guard, flagged_norm and sidecar need kvguard's plugin, which did not "
                "run: install kvguard with pip, and add it to VLLM_PLUGINS if that is set"
            )
        rank = _ours("rank").RankGuard(config, settings)
    _ours("connector").ConnectorHooks(connector, cache_config, rank)


def give_up(why: str) -> None:
    report_unguarded_process(is_switched_on("KVGUARD_REQUIRED"), why)


def _settings(config: Any, is_worker: bool) -> GuardSettings | None:
    """A server that names our module gets an error, since it has no other way to start."""
    try:
        check_vllm()
        introspect, *_ = map(_ours, ("introspect", "scheduler_hooks", "worker", "connector"))
        Settings.from_environment()  # which every agent reads, whatever the connector's settings say
        settings = read_settings(introspect.server_spec(config), introspect.ranks() if is_worker else {})
        if why := introspect.why_unhookable(config, bool(settings.sidecar)):
            raise ValueError(why)
        return settings
    except Exception as error:
        if is_named_in(config):
            raise
        give_up(str(error))
        return None


def _ours(module: str) -> Any:
    """These import vLLM, which must be checked first."""
    return import_module(f"{__package__}.{module}")
