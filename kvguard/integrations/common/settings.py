"""Defines the settings that every engine's integration takes, from its configuration or from KVGUARD_*."""

from typing import Annotated

from pydantic import ByteSize, Field

from kvguard.agents.verdict import Action, Policy
from kvguard.events import Identity, Settings
from kvguard.events.record import Label, to_label
from kvguard.events.settings import collector_endpoints


class GuardSettings(Settings):
    weights: Label = ""
    seal_timeout: Annotated[float, Field(ge=0, le=60)] = 10
    check_timeout: Annotated[float, Field(gt=0, le=600)] = 10
    sweep_bytes_per_second: ByteSize = ByteSize(64 << 20)
    token_flags: bool = False
    logits_guard: bool = False
    flagged_norm: bool = False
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
    def action(self) -> Action:
        """Says what becomes of a corrupt request."""
        return Policy.named(self.policy, self.on_unverified).on_corrupt

    @property
    def is_strict(self) -> bool:
        """Says whether an unverified transfer is rejected too."""
        return Policy.named(self.policy, self.on_unverified).on_unverified != "continue"

    @property
    def rejection(self) -> Action:
        """Says what the engine does with each request that its guard rejects, for either cause."""
        on_corrupt, on_unverified = Policy.named(self.policy, self.on_unverified)
        if len({on_corrupt, on_unverified} - {"continue"}) > 1:
            raise ValueError(
                f"the policy is {on_corrupt!r} and on_unverified is {on_unverified!r}, but an engine treats "
                "all rejected requests alike: make them the same"
            )
        return on_unverified if on_corrupt == "continue" else on_corrupt

    @property
    def enforces(self) -> bool:
        return self.action != "continue"

    def refuse_contradictions(self) -> None:
        if self.rejection != "continue" and self.sidecar:
            raise ValueError(
                f"a sidecar only observes, so it cannot have the policy {self.rejection!r}: drop one of them"
            )
        if isinstance(self.sidecar, str):
            collector_endpoints(self.sidecar)
