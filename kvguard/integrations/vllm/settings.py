"""The connector's settings, from `kv_connector_extra_config` and from KVGUARD_*."""

from typing import Annotated, Any

from pydantic import ByteSize, Field, ValidationError

from kvguard.agents.verdict import action_on_corrupt
from kvguard.events import Identity, Settings
from kvguard.events.record import Label, first_problem, label_of
from kvguard.events.settings import collector_endpoints
from kvguard.integrations.vllm.facts import Server

KEY = "kvguard"
_ENVIRONMENT_ONLY = {"evidence_max_bytes", "key_file", "tp_rank", "pp_rank", "dp_rank"}


class ConnectorSettings(Settings):
    weights: Label = ""
    seal_timeout: Annotated[float, Field(ge=0, le=60)] = 10
    check_timeout: Annotated[float, Field(gt=0, le=600)] = 10
    sweep_bytes_per_second: ByteSize = ByteSize(64 << 20)
    token_flags: bool = False
    logits_guard: bool = False
    flagged_norm: bool = False
    sidecar: bool | str = Field(False, union_mode="left_to_right")

    @property
    def reporting(self) -> Identity:
        """Under its sidecar's labels, an engine's heartbeats would hide that sidecar's death."""
        own = self.identity
        return own.model_copy(update={"worker": label_of(f"engine/{own.worker}")}) if self.sidecar else own

    @property
    def checks_steps(self) -> bool:
        return self.token_flags or self.logits_guard or self.flagged_norm

    @property
    def enforces(self) -> bool:
        return action_on_corrupt(self.policy) != "continue"


def settings_of(server: Server, ranks: dict[str, int]) -> ConnectorSettings:
    """Raises for a server that must not start."""
    names = ConnectorSettings.model_fields.keys() - _ENVIRONMENT_ONLY
    example = f'"kv_connector_extra_config": {{"{KEY}": {{"policy": "fail"}}}}'
    given = server.extra_config.get(KEY, {})
    stray = [name for name in server.extra_config if name in names or name.lower().startswith(KEY)]
    if not isinstance(given, dict) or set(stray) - {KEY}:
        found = ", ".join(map(repr, stray))
        raise ValueError(f"kvguard's settings go in one object, as in {example}: check {found}")
    if unknown := given.keys() - names:
        raise ValueError(f"kvguard has no setting {min(unknown)!r}: it has {', '.join(sorted(names))}")
    try:
        settings = ConnectorSettings(**given)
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


def _refuse_contradictions(settings: ConnectorSettings, server: Server) -> None:
    action = action_on_corrupt(settings.policy)
    if settings.sidecar and settings.enforces:
        raise ValueError(
            f"a sidecar only observes, so it cannot have the policy {action!r}: drop one of the two"
        )
    if isinstance(settings.sidecar, str):
        collector_endpoints(settings.sidecar)
    if action not in ("continue", server.load_failure_policy):
        raise ValueError(
            f"kvguard's policy is {action!r}, but vLLM's kv_load_failure_policy is "
            f"{server.load_failure_policy!r}, and that decides what becomes of a rejected request: "
            f'set "kv_load_failure_policy": "{action}" in --kv-transfer-config'
        )
    if server.context_parallel and not server.has_stock_name and "Push" not in server.connector:
        raise ValueError(
            "vLLM lays the cache out for context parallelism only if the connector is named NixlConnector: "
            'set "kv_connector": "NixlConnector", and keep kv_connector_module_path'
        )
