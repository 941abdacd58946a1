"""vLLM calls `register` in each of its processes, guarded or not.

A worker makes its connector only after it has compiled the model, which is too late for token flags.
"""

from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name
from typing import Any


def register() -> None:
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
