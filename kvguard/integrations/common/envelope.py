"""Packs the ranks' seals into one JSON object that travels with a request. What arrives is client input."""

import hmac
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from pydantic import Field, PrivateAttr, StrictStr, ValidationError, model_validator

from kvguard.agents import Seal
from kvguard.events.record import Count, Label, Record, first_problem

MAX_SEALS = 256
MAX_CHARACTERS = 8 << 20
MAX_LAYERS = 8192  # in the seals that one rank opens. It bounds the time that made-up ones can take.

EntryJson = dict[str, Any]


def seal_entry(seal: Seal, heads: range, secret: bytes = b"") -> EntryJson:
    entry = {"heads": [heads.start, heads.stop], "seal": (text := b64encode(seal.to_bytes()).decode())}
    return entry | {"mac": _mac(text, secret)} if secret else entry


def _mac(seal: str, secret: bytes) -> str:
    return hmac.digest(secret, seal.encode(errors="replace"), "sha256")[:16].hex()


def ticket_entry(ticket: str, heads: range) -> EntryJson:
    return {"heads": [heads.start, heads.stop], "ticket": ticket}


class Entry(Record):
    heads: tuple[Count, Count]  # from and before. A rank does not open the seals of other heads.
    seal: StrictStr = ""
    ticket: Label = ""  # in its place, from a rank that has a sidecar
    mac: Label = ""  # of the seal, where the agents have a key

    @model_validator(mode="after")
    def _has_one(self) -> "Entry":
        if not self.seal and not self.ticket:
            raise ValueError("it has neither a seal nor a ticket")
        return self


class Envelope(Record):
    seals: Annotated[tuple[Entry, ...], Field(max_length=MAX_SEALS, fail_fast=True)] = ()
    lease_ends: float | None = None  # Unix time, unless the receiver renews it
    draw: Annotated[float, Field(ge=0, lt=1)] | None = None  # so that both sides check the same requests
    of_other_prompt: bool = False  # a side channel's answer, in the place of that prompt's seals
    is_spoiled: bool = False  # a sidecar's answer: its worker has found that the request had bad blocks
    _problem: str | None = PrivateAttr(None)

    @classmethod
    def parse(cls, value: object, where: str) -> "Envelope":
        """Keeps only the problem of a malformed or huge envelope, so that no rank is sent the rest."""
        try:
            envelope = cls.model_validate({} if value is None else value)
            if (size := sum(len(entry.seal) for entry in envelope.seals)) <= MAX_CHARACTERS:
                return envelope
            problem = f"the seals have {size} characters, past the limit of {MAX_CHARACTERS}"
        except ValidationError as error:
            problem = f"{where} is malformed: {first_problem(error)}"
        return cls.malformed(problem)

    @classmethod
    def malformed(cls, problem: str) -> "Envelope":
        (envelope := cls())._problem = problem
        return envelope

    @property
    def lease_over(self) -> bool:
        return self.lease_ends is not None and time.time() > self.lease_ends

    def open(self, heads: range) -> tuple[list[Seal], str | None]:
        """Returns the seals of these heads, or none and the reason why they cannot be used."""
        try:
            seals = [
                Seal.from_bytes(b64decode(each.seal, validate=True))
                for each in self._entries(heads)
                if each.seal
            ]
        except ValueError as error:
            return [], str(error)
        if len({seal.num_tokens for seal in seals}) > 1:
            return [], "the seals are of different requests"
        if sum(len(group.layers) for seal in seals for group in seal._manifest.groups) > MAX_LAYERS:
            return [], f"the seals name more than {MAX_LAYERS} layers"
        return seals, self._problem

    def is_signed(self, heads: range, secret: bytes) -> bool:
        """Says whether an agent with this secret has made all the seals of these heads."""
        pairs = ((each.mac, _mac(each.seal, secret)) for each in self._entries(heads))
        return all(hmac.compare_digest(given.encode(), right.encode()) for given, right in pairs)

    def tickets(self, heads: range) -> list[str]:
        return [each.ticket for each in self._entries(heads) if each.ticket]

    def redeemed(self, answers: Sequence[bytes], problem: str | None) -> "Envelope":
        """Puts what the senders' sidecars have answered in the place of the tickets."""
        try:
            others = [
                Envelope.parse(msgspec.json.decode(answer), "a sidecar's envelope") for answer in answers
            ]
        except (msgspec.DecodeError, RecursionError):
            return Envelope.malformed("a sidecar's answer is not JSON")
        seals = tuple(entry for each in (self, *others) for entry in each.seals if entry.seal)
        envelope = self.model_copy(update={"seals": seals, "is_spoiled": any(e.is_spoiled for e in others)})
        envelope._problem = next(filter(None, (each._problem for each in others)), problem)
        return envelope

    def _entries(self, heads: range) -> Sequence[Entry]:
        own = [entry for entry in self.seals if entry.heads[0] < heads.stop and heads.start < entry.heads[1]]
        return own or self.seals[:1]
