"""Defines the settings that every engine's integration takes, from its configuration or from KVGUARD_*."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator

from kvguard.events import Settings
from kvguard.events.keys import read_keys
from kvguard.events.record import Label
from kvguard.events.sizes import Size
from kvguard.integrations.common.controls import Controls, Share
from kvguard.kernels.dispatch import check_variables
from kvguard.sidecar.address import events_endpoint, notices_path

_ANY_CASE = BeforeValidator(lambda name: str(name).lower())
PolicyName = Annotated[Literal["observe", "recompute", "fail"], _ANY_CASE]


class GuardSettings(Settings):
    policy: PolicyName = "recompute"
    on_unverified: Annotated[Literal["continue", "recompute", "fail"], _ANY_CASE] = "continue"
    enabled: bool = True
    share: Share = 1
    control_file: str = ""
    required: bool = False
    weights: Label = ""
    seal_timeout: Annotated[float, Field(ge=0, le=60)] = 10
    check_timeout: Annotated[float, Field(gt=0, le=600)] = 10
    sweep_bytes_per_second: Size | None = None
    store_digest_dir: str = ""
    seal_port_offset: Annotated[int, Field(ge=1, le=60_000)] = 1000
    token_flags: bool = False
    logits_guard: bool = True
    flagged_norm: bool = False
    audit: bool = True
    audit_share: Share = 1
    audit_budget: Share = 0.005
    sidecar: bool | str = False

    @field_validator("sidecar", mode="before")
    @classmethod
    def _switch_or_address(cls, value: object) -> bool | str:
        with suppress(ValueError):
            return TypeAdapter(bool).validate_python(value)
        try:
            notices_path(str(value))
        except ValueError:
            raise ValueError("use true, false, the path of a sidecar's socket, or 127.0.0.1:PORT") from None
        return str(value)

    @field_validator("key_file")
    @classmethod
    def _has_keys(cls, path: str) -> str:
        read_keys(path, "agent")
        return path

    @property
    def sidecar_path(self) -> Path:
        return notices_path(self.sidecar if isinstance(self.sidecar, str) else "")

    @property
    def collectors(self) -> str:
        """A server that has been given none tells its sidecar's own."""
        return self.collector or (events_endpoint(self.sidecar_path) if self.sidecar else "")

    @property
    def checks_forward(self) -> bool:
        return self.token_flags or self.logits_guard or self.flagged_norm

    @property
    def gaps(self) -> list[str]:
        """Says how the settings that no control file changes let garbage through."""
        found = {
            "a sidecar has no audit, and stops a stream late: unset KVGUARD_SIDECAR": self.sidecar,
            "NaN in the logits would become text: unset KVGUARD_LOGITS_GUARD": not self.logits_guard,
            "a sender that computes wrongly would not be found: unset KVGUARD_AUDIT": not self.audit,
            "SGLang would run no audit, and vLLM few: unset KVGUARD_AUDIT_BUDGET": not self.audit_budget,
        }
        return [gap for gap, is_open in found.items() if is_open]

    @property
    def controls(self) -> Controls:
        return Controls.model_validate(self.model_dump())


def read_variables() -> GuardSettings:
    """Raises ValueError for a wrong value in any of a server's variables."""
    check_variables()
    return GuardSettings.from_environment()
