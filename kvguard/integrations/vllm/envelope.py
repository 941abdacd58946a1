"""Seals inside `kv_transfer_params`. What arrives there is client input."""

import time
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, StrictStr, ValidationError, model_validator

from kvguard.agents import Seal
from kvguard.events.record import Count, Label, Record, first_problem

KEY = "kvguard"
MAX_SEALS = 256
MAX_CHARACTERS = 2 << 20
MAX_LAYERS = 8192  # in the seals that one rank opens. It bounds the time that made-up ones can take.


class Entry(Record):
    heads: tuple[Count, Count]  # from and before. A rank does not open the seals of other heads.
    seal: StrictStr = ""
    ticket: Label = ""  # in its place, from a rank that has a sidecar

    @model_validator(mode="after")
    def _has_one(self) -> "Entry":
        if not self.seal and not self.ticket:
            raise ValueError("it has neither a seal nor a ticket")
        return self


class Envelope(Record):
    seals: Annotated[tuple[Entry, ...], Field(max_length=MAX_SEALS, fail_fast=True)] = ()
    lease_ends: float | None = None  # Unix time, unless the receiver renews it

    @property
    def lease_over(self) -> bool:
        return self.lease_ends is not None and time.time() > self.lease_ends


def entry_of(seal: Seal, heads: range) -> dict[str, Any]:
    return {"heads": [heads.start, heads.stop], "seal": b64encode(seal.to_bytes()).decode()}


def entry_for(ticket: str, heads: range) -> dict[str, Any]:
    return {"heads": [heads.start, heads.stop], "ticket": ticket}


def envelope_in(params: Mapping[str, Any]) -> Envelope | str:
    """Or why there is none to use. This much is cheap, and keeps a huge one from being sent to every rank."""
    try:
        envelope = Envelope.model_validate({} if params.get(KEY) is None else params[KEY])
    except ValidationError as error:
        return f"kv_transfer_params.{KEY} is malformed: {first_problem(error)}"
    if (size := sum(len(entry.seal) for entry in envelope.seals)) > MAX_CHARACTERS:
        return f"the seals have {size} characters, past the limit of {MAX_CHARACTERS}"
    return envelope


def _entries_of(envelope: Envelope, heads: range) -> Sequence[Entry]:
    own = [entry for entry in envelope.seals if entry.heads[0] < heads.stop and heads.start < entry.heads[1]]
    return own or envelope.seals[:1]


def tickets_of(envelope: Envelope, heads: range) -> list[str]:
    return [entry.ticket for entry in _entries_of(envelope, heads) if entry.ticket]


def seals_of(envelope: Envelope, heads: range) -> list[Seal]:
    own = (entry.seal for entry in _entries_of(envelope, heads) if entry.seal)
    seals = [Seal.from_bytes(b64decode(seal, validate=True)) for seal in own]
    if len({seal.num_tokens for seal in seals}) > 1:
        raise ValueError("the seals are of different requests")
    if sum(len(group.layers) for seal in seals for group in seal._manifest.groups) > MAX_LAYERS:
        raise ValueError(f"the seals name more than {MAX_LAYERS} layers")
    return seals
