"""Guards vLLM: see docs/vllm.md. vLLM is imported only when one of these connectors' names is used."""

from importlib import import_module
from typing import Any

# vLLM and Dynamo decide some things by the connector's name, so ours answer to vLLM's own names too.
_CLASSES = {
    "KVGuardConnector": "KVGuardConnector",
    "NixlConnector": "KVGuardConnector",
    "NixlPullConnector": "KVGuardConnector",
    "KVGuardPushConnector": "KVGuardPushConnector",
    "NixlPushConnector": "KVGuardPushConnector",
}


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}: it has {', '.join(_CLASSES)}")
    import_module(f"{__name__}.compat").check_vllm()
    return getattr(import_module(f"{__name__}.named"), _CLASSES[name])
