"""Reads kvguard's settings from `kv_connector_extra_config`, and from the environment."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from kvguard.events.settings import wrong_value
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm.specs import ServerSpec
from kvguard.variables import did_you_mean

KEY = "kvguard"
_ENVIRONMENT_ONLY = {"evidence_max_bytes", "key_file", "tp_rank", "pp_rank", "dp_rank"}


def connector_configs(transfer: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields a `KVTransferConfig`'s fields, and then those of each connector inside it."""
    yield transfer
    children = (transfer.get("kv_connector_extra_config") or {}).get("connectors")
    for child in children if isinstance(children, list) else ():
        yield from connector_configs(child) if isinstance(child, Mapping) else ()


def read_settings(transfer: Mapping[str, Any]) -> GuardSettings:
    """Takes a `KVTransferConfig`'s fields. Raises ValueError for a server that must not start."""
    given = _given(transfer)
    names = GuardSettings.model_fields.keys() - _ENVIRONMENT_ONLY
    if unknown := given.keys() - names:
        fix = did_you_mean(min(unknown).lower().removeprefix("kvguard_"), sorted(names))
        raise ValueError(f"kvguard has no setting {min(unknown)!r}: {fix}")
    try:
        return GuardSettings(**given)
    except ValidationError as error:
        raise wrong_value(error, {name: f"{KEY}.{name}" for name in given}) from None


def with_identity(settings: GuardSettings, server: ServerSpec, ranks: dict[str, int]) -> GuardSettings:
    labels = {"model_name": settings.model_name or server.model_name, "role": settings.role or server.role}
    first_rank = {"dp_rank": server.dp_rank, "tp_rank": 0, "pp_rank": 0}
    return settings.model_copy(update=labels | first_rank | ranks)


def _given(transfer: Mapping[str, Any]) -> dict[str, Any]:
    extras = (each.get("kv_connector_extra_config") or {} for each in connector_configs(transfer))
    ours = [
        (name, value) for extra in extras for name, value in extra.items() if name.lower().startswith(KEY)
    ]
    for name, value in ours:
        if name != KEY or not isinstance(value, dict):
            example = f'"kv_connector_extra_config": {{"{KEY}": {{"policy": "fail"}}}}'
            raise ValueError(f"kvguard's settings go in one object, as in {example}: check {name!r}")
    return ours[0][1] if ours else {}
