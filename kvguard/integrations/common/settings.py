"""Defines the settings that every engine's integration takes, from its configuration or from KVGUARD_*."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field

from kvguard.events import Identity, Settings
from kvguard.events.keys import read_keys
from kvguard.events.record import Label, to_label
from kvguard.events.settings import collector_endpoints
from kvguard.events.sizes import Size
from kvguard.integrations.common.controls import Controls, Share


class GuardSettings(Settings):
    enabled: bool = True
    share: Share = 1
    control_file: str = ""
    required: bool = False
    weights: Label = ""
    seal_timeout: Annotated[float, Field(ge=0, le=60)] = 10
    check_timeout: Annotated[float, Field(gt=0, le=600)] = 10
    sweep_bytes_per_second: Size = ByteSize(64 << 20)
    prefix_hit_bytes_per_step: Size = ByteSize(64 << 20)
    store_digest_dir: str = ""
    store_digests: Annotated[int, Field(ge=1024, le=1 << 26)] = 1 << 20
    lossy_store: bool = False
    seal_port_offset: Annotated[int, Field(ge=1, le=60_000)] = 1000
    token_flags: bool = False
    logits_guard: bool = False
    flagged_norm: bool = False
    audit: bool = True
    audit_share: Share = 1
    audit_budget: Share = 0.005
    audit_policy: Annotated[
        Literal["observe", "recompute", "fail"], BeforeValidator(lambda name: str(name).strip().lower())
    ] = "observe"
    sidecar: bool | str = Field(False, union_mode="left_to_right")

    @property
    def engine_identity(self) -> Identity:
        """Labels what the engine reports itself. Its sidecar's labels would hide that sidecar's death."""
        own = self.identity
        return own.model_copy(update={"worker": to_label(f"engine/{own.worker}")}) if self.sidecar else own

    @property
    def checks_forward(self) -> bool:
        return self.token_flags or self.logits_guard or self.flagged_norm

    @property
    def controls(self) -> Controls:
        return Controls.model_validate(self.model_dump())

    def refuse_controls(self, controls: Controls) -> None:
        if (action := next((each for each in controls.actions if each != "continue"), None)) and self.sidecar:
            raise ValueError(
                f"a sidecar only observes, so it cannot have the policy {action!r}: drop one of them"
            )

    def refuse_contradictions(self) -> None:
        self.refuse_controls(self.controls)
        if self.audit_policy != "observe" and (self.sidecar or not self.audit):
            why = "a sidecar cannot audit" if self.sidecar else "audit is off"
            raise ValueError(f"audit_policy is {self.audit_policy!r}, but {why}: drop one of them")
        read_keys(self.key_file, "agent")
        if isinstance(self.sidecar, str):
            collector_endpoints(self.sidecar)
