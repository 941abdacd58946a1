"""Defines the connectors that a server can name in the place of setting KVGUARD_ATTACH.

Each is vLLM's own under vLLM's own name, since `MultiConnector` looks its statistics up by that.
"""

from pkgutil import resolve_name
from typing import Any

from kvguard.integrations.vllm import attach, patches, plugin

_HAS_PLUGIN = bool(patches.hook_connectors.cache_info().currsize)
plugin.register()


def _named(name: str, transfer_mode: str) -> type:
    base = resolve_name(f"vllm.distributed.kv_transfer.kv_connector.v1.nixl:{name}")

    def initialise(connector: Any, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        asked = vllm_config.kv_transfer_config.get_from_extra_config("transfer_mode", transfer_mode)
        if transfer_mode == "pull" and asked != "pull":
            raise ValueError('for a transfer_mode other than pull, set "kv_connector": "NixlPushConnector"')
        base.__init__(connector, vllm_config, role, kv_cache_config)
        if role.name == "WORKER" and not _HAS_PLUGIN:  # the factory may already be running, unhooked
            attach.to_connector(connector, vllm_config, kv_cache_config)

    return type(base)(name, (base,), {"__init__": initialise, "__module__": __name__})  # type: ignore[no-any-return]


KVGuardConnector = _named("NixlPullConnector", "pull")
KVGuardPushConnector = _named("NixlPushConnector", "push")
