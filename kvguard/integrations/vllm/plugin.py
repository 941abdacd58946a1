"""vLLM calls `register` in each of its processes, guarded or not.

A worker makes its connector only after it has compiled the model, which is too late for token flags.
"""

import logging
import os
from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from pydantic import TypeAdapter


def register() -> None:
    if _is_asked_to_attach():
        _attach()
    # On a vLLM that has no such hook, the connector says so if the checks were asked for.
    with suppress(ImportError, AttributeError):
        wrapper = resolve_name("vllm.v1.worker.worker_base:WorkerWrapperBase")
        stock = wrapper.init_device

        def init_device(self: Any) -> None:
            stock(self)
            if getattr(self.vllm_config.kv_transfer_config, "kv_connector_module_path", None) == __package__:
                import_module(f"{__package__}.needs").check_vllm()
                for module in ("steps", "early"):
                    import_module(f"{__package__}.{module}").install(self.worker)

        wrapper.init_device = init_device


def _is_asked_to_attach() -> bool:
    try:
        return TypeAdapter(bool).validate_python(os.environ.get("KVGUARD_ATTACH", "").strip() or False)
    except ValueError:
        raise ValueError("KVGUARD_ATTACH must be true or false") from None


def _attach() -> None:
    """Sets the module path where a manifest can add to the environment, but not to a JSON argument."""
    arguments = resolve_name("vllm.engine.arg_utils:EngineArgs")
    stock = arguments.create_engine_config

    def create_engine_config(self: Any, *rest: Any, **options: Any) -> Any:
        transfer = self.kv_transfer_config
        name = getattr(transfer, "kv_connector", None)
        if (
            name in ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
            and not transfer.kv_connector_module_path
        ):
            transfer.kv_connector_module_path = __package__
        elif getattr(transfer, "kv_connector_module_path", None) != __package__:
            logging.getLogger("vllm.kvguard").warning(
                "kvguard: nothing is guarded, because the connector is %r and not vLLM's NixlConnector", name
            )
        return stock(self, *rest, **options)

    arguments.create_engine_config = create_engine_config
