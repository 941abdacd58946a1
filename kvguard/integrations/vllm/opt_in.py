"""Says whether a server has asked for kvguard. Every vLLM process imports this, so it imports little."""

from collections.abc import Iterator, Mapping
from typing import Any

from kvguard.integrations.common.plugin import is_switched_on


def connector_configs(transfer: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields a `KVTransferConfig`'s fields, and then those of each connector inside it."""
    yield transfer
    children = (transfer.get("kv_connector_extra_config") or {}).get("connectors")
    for child in children if isinstance(children, list) else ():
        yield from connector_configs(child) if isinstance(child, Mapping) else ()


def names_our_module(transfer: Mapping[str, Any]) -> bool:
    return transfer.get("kv_connector_module_path") == __package__


def is_named_in(config: Any) -> bool:
    transfer = vars(config.kv_transfer_config) if config.kv_transfer_config else {}
    return any(map(names_our_module, connector_configs(transfer)))


def is_asked_for(config: Any) -> bool:
    return is_switched_on("KVGUARD_ATTACH") or is_named_in(config)
