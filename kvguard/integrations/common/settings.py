"""Defines the settings that every engine's integration takes, from its configuration or from KVGUARD_*."""

from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator

from kvguard.events import Identity, Settings
from kvguard.events.keys import read_keys
from kvguard.events.record import Label, to_label
from kvguard.events.settings import collector_endpoints
from kvguard.events.sizes import Size
from kvguard.integrations.common.controls import Controls, Share
from kvguard.kernels.dispatch import check_variables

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
        # A bare word is more likely a misspelt switch than a host.
        is_word = str(value).isalnum() and str(value).lower() != "localhost"
        if is_word or len(collector_endpoints(str(value))) != 1:
            raise ValueError("use true, false, or one sidecar's address as HOST:PORT")
        return str(value)

    @field_validator("key_file")
    @classmethod
    def _has_keys(cls, path: str) -> str:
        read_keys(path, "agent")
        return path

    @property
    def engine_identity(self) -> Identity:
        """Labels what the engine reports itself. Its sidecar's labels would hide that sidecar's death."""
        own = self.identity
        return own.model_copy(update={"worker": to_label(f"engine/{own.worker}")}) if self.sidecar else own

    @property
    def checks_forward(self) -> bool:
        return self.token_flags or self.logits_guard or self.flagged_norm

    @property
    def gaps(self) -> list[str]:
        """Says how the settings that no control file changes let garbage through."""
        found = {
            "a sidecar reports a bad transfer, and does not stop it: unset KVGUARD_SIDECAR": self.sidecar,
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
