"""Hooks each scheduler, worker and connector as vLLM makes it, or reports why the server is not guarded.

The decision rests only on the configuration and on vLLM's release, so every process takes the same one.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from kvguard import server_status
from kvguard.events import report_crash
from kvguard.integrations.common.error_boundary import give_up
from kvguard.integrations.common.hook_table import Row, UnhookableError
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.plugin import UnguardedError
from kvguard.integrations.common.settings import GuardSettings, read_variables
from kvguard.integrations.vllm import front_end
from kvguard.integrations.vllm.hook_table import TABLE
from kvguard.integrations.vllm.settings import read_settings, with_identity

_CONFIG = "EngineArgs.create_engine_config"
_rank: Any = None  # vLLM gives a connector no way to reach its worker


@cache
def hook_classes() -> None:
    """The rest of the table is checked later, since only vLLM may choose when a worker's modules load."""
    read_variables()
    server_status.make_folder()
    # So that our lines have vLLM's format, level and destination.
    logging.getLogger("kvguard").parent = logging.getLogger("vllm")
    wrappers: dict[str, Callable[..., Any]] = {
        _CONFIG: _create_engine_config,
        "EngineCore._initialize_kv_caches": _initialize_kv_caches,
        "EngineCoreProc._send_engine_dead": _send_engine_dead,
        "Scheduler.get_kv_connector": _get_kv_connector,
        "WorkerWrapperBase.init_device": _init_device,
        "KVConnectorFactory.create_connector": _create_connector,
    }
    patcher = Patcher(TABLE, give_up)
    try:
        TABLE.check(wrappers)
        with patcher.all_or_nothing():
            for key, wrapper in wrappers.items():
                patcher.wrap(resolve_name(TABLE.wrapped[key].owner), key, wrapper)
    except Exception as error:
        give_up(error)
        with suppress(Exception):  # the connector's configuration may have `required`, or the collector
            patcher.wrap(resolve_name(TABLE.wrapped[_CONFIG].owner), _CONFIG, _give_up_by_config, error)


def _give_up_by_config(error: Exception, original: Original) -> Any:
    give_up(error, _given_settings(config := original()))
    return config


def _create_engine_config(original: Original) -> Any:
    _given_settings(config := original())
    front_end.hook()
    return config


def _initialize_kv_caches(original: Original, engine: Any, config: Any) -> Any:
    if config.kv_transfer_config is None and config.parallel_config.world_size > 1:
        _attach(config, False, lambda settings: _ours("scheduler_hooks").aggregate_ranks(engine, settings))
    return original()


def _send_engine_dead(original: Original) -> Any:
    report_crash(sys.exc_info()[1])
    return original()


def _get_kv_connector(original: Original, scheduler: Any) -> Any:
    """An engine asks for the connector as soon as its scheduler is made, whether or not there is one."""

    def hook(settings: GuardSettings) -> Any:
        TABLE.warn_if_untested()
        return _ours("scheduler_hooks").SchedulerHooks(scheduler, settings)

    if not hasattr(scheduler, "kvguard"):
        scheduler.kvguard = _attach(scheduler.vllm_config, False, hook)
    return original()


def _init_device(original: Original, wrapper: Any) -> None:
    """A worker makes its connector only after it has compiled the model, too late for token flags."""
    global _rank
    original()
    _rank = _attach(wrapper.vllm_config, True, lambda own: _ours("worker").hook_worker(wrapper.worker, own))


def _create_connector(original: Original, config: Any, role: Any, cache_config: Any) -> Any:
    """The factory makes only the outermost connector."""
    _let_offloading_take_our_settings()
    connector = original()
    if role.name == "WORKER" and _rank:
        _attach(config, True, lambda _: _ours("connector").ConnectorHooks(connector, cache_config, _rank))
    return connector


def _let_offloading_take_our_settings() -> None:
    """From 0.36, that connector refuses every key of its configuration that is not listed here."""
    with suppress(ImportError, AttributeError):
        resolve_name("vllm.v1.kv_offload.factory:OffloadingSpecFactory").extra_config_keys |= {"kvguard"}


def _attach(config: Any, is_worker: bool, hook: Callable[[GuardSettings], Any]) -> Any:
    """Returns what `hook` does, or None if this server cannot be guarded."""
    settings = _given_settings(config)
    try:
        TABLE.check(None if is_worker else {row.key for row in TABLE.rows if _scheduler_can_judge(row)})
        introspect, *_ = map(_ours, ("introspect", "scheduler_hooks", "worker", "connector"))
        if why := introspect.why_unhookable(config, bool(settings.sidecar)):
            raise UnhookableError(why)
        ranks = introspect.ranks() if is_worker else {}
        return hook(with_identity(settings, introspect.server_spec(config), ranks))
    except Exception as error:
        give_up(error, settings)
        return None


def _scheduler_can_judge(row: Row) -> bool:
    """Under Ray the scheduler's machine may have no GPU, and so fail to import what the workers can."""
    try:
        resolve_name(row.owner)
    except Exception:
        return not row.owner.startswith("vllm.v1.worker.")
    return True


def _given_settings(config: Any) -> GuardSettings:
    try:
        return read_settings(vars(config.kv_transfer_config) if config.kv_transfer_config else {})
    except ValueError as error:
        raise UnguardedError(f"kvguard: {error}") from None


def _ours(module: str) -> Any:
    """These import vLLM, which must be checked first."""
    return import_module(f"{__package__}.{module}")
