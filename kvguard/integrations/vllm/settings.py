"""Reads kvguard's settings from `kv_connector_extra_config`, and from the environment."""

from typing import Any

from pydantic import ValidationError

from kvguard.events.record import first_problem
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm.specs import ServerSpec
from kvguard.variables import did_you_mean

KEY = "kvguard"
_ENVIRONMENT_ONLY = {"evidence_max_bytes", "key_file", "tp_rank", "pp_rank", "dp_rank"}


def read_settings(server: ServerSpec, ranks: dict[str, int]) -> GuardSettings:
    """Raises for a server that must not start."""
    names = GuardSettings.model_fields.keys() - _ENVIRONMENT_ONLY
    example = f'"kv_connector_extra_config": {{"{KEY}": {{"policy": "fail"}}}}'
    given = server.extra_config.get(KEY, {})
    theirs = () if server.names_our_module else names  # another connector may have settings of the same names
    stray = [
        name
        for name in server.extra_config
        if (name in names and name not in theirs) or name.lower().startswith(KEY)
    ]
    if not isinstance(given, dict) or set(stray) - {KEY}:
        found = ", ".join(map(repr, stray))
        raise ValueError(f"kvguard's settings go in one object, as in {example}: check {found}")
    if unknown := given.keys() - names:
        fix = did_you_mean(min(unknown).lower().removeprefix("kvguard_"), sorted(names))
        raise ValueError(f"kvguard has no setting {min(unknown)!r}: {fix}")
    try:
        settings = GuardSettings(**given)
    except ValidationError as error:
        name, _, problem = first_problem(error).partition(":")
        raise ValueError(
            f"{f'{KEY}.{name}' if name in given else f'KVGUARD_{name.upper()}'}:{problem}"
        ) from None
    _refuse_contradictions(settings, server)
    own: dict[str, Any] = {
        "model_name": settings.model_name or server.model_name,
        "role": settings.role or server.role,
    }
    return settings.model_copy(update={**own, "dp_rank": server.dp_rank, "tp_rank": 0, "pp_rank": 0, **ranks})


def _refuse_contradictions(settings: GuardSettings, server: ServerSpec) -> None:
    settings.refuse_contradictions()
    if server.context_parallel and server.connector == "KVGuardConnector" and not server.has_vllm_name:
        raise ValueError(
            "vLLM lays the cache out for context parallelism only if the connector is named NixlConnector: "
            'set "kv_connector": "NixlConnector", and keep kv_connector_module_path'
        )
