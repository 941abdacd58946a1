"""Describes what an engine and its `WorkerGuard` tell each other about a request."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from kvguard.agents.blame import local_finding
from kvguard.agents.fingerprint import FIRST_MEDIA_TOKEN
from kvguard.agents.health.loads import Store
from kvguard.agents.reporter import OtherIds, Reporter, drills, incident_reference, note_other_ids
from kvguard.agents.verdict import Action, Verdict
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.integrations.common.envelope import Envelope

__all__ = [
    "FIRST_MEDIA_TOKEN",
    "Action",
    "Audit",
    "ByGroup",
    "Decision",
    "Filled",
    "NewBlocks",
    "OtherIds",
    "PrefixHit",
    "Request",
    "Running",
    "SealAddress",
    "Seed",
    "Source",
    "Tables",
    "Verdict",
    "drills",
    "note_other_ids",
    "packed_ids",
    "report_lost_media",
    "report_victim",
]

Tables = Sequence[Sequence[int]]  # a block table for each cache group, from token 0
ByGroup = dict[int, list[int]]  # blocks by cache group
NewBlocks = Mapping[int, Sequence[int]]  # likewise. With separate pools, they may be `DeviceIds`.
Source = Literal["transfer", "cache", "own"]  # the cache's are prefix hits and loads from a store
# Why a request is stopped. The last three stop none: `verdict` says that a doubt about the request was right,
# `sender` that its sender computes wrongly, so that any cached block may be wrong, and `media` that its
# sender had an image or a sound for it, from token `compare_at` on, which this server was not given.
Cause = Literal["corrupt", "engine", "nan", "audit", "unverified", "doubt", "verdict", "sender", "media"]


def packed_ids(token_ids: Sequence[int]) -> "array[int]":
    """This takes half the time of `array("q", token_ids)`."""
    return array("q", struct.pack(f"{len(token_ids)}q", *token_ids))


class SealAddress(NamedTuple):
    """Says where a sender's side channel is, and what the transfer is called there."""

    endpoint: str
    transfer_id: str


class Request(NamedTuple):
    request_id: str
    tables: Tables
    num_tokens: int  # that are in the cache once it is prefilled, or once its transfer or load is over
    token_ids: Sequence[int] | None = None
    # What else decides its KV, such as its adapter. Only the names that both sides have are compared.
    keys: Mapping[str, str] = {}
    draw: float = 0  # for `Controls.skips`
    # Only a transfer or a load has these.
    starts: Sequence[int] = ()  # for each cache group, the first token that arrives
    envelope: Envelope = Envelope()
    is_envelope_clients: bool = False  # it came with the request, so a client may have made it
    seal_address: SealAddress | None = None  # in the place of an envelope
    sender_tokens: int = 0  # how many the sender holds, if that is more than it sealed
    several_prompts: bool = False  # the client's request had other prompts too
    has_first_token: bool = False  # the sender sampled it
    store: Store | None = None
    content_keys: Sequence[Sequence[int]] = ()  # with a store: 64 bits for each block that has any
    earlier_keys: Sequence[Sequence[int]] = ()  # likewise, as version 1 of the stored digests has them
    has_other_writer: bool = False  # another request has just computed some of the blocks that it loads
    may_doubt: bool = True  # this worker can compute some of its tokens again
    is_last_try: bool = False  # it cannot be computed again as a whole
    is_drill: bool = False  # one of the blocks that arrive is to be damaged

    @property
    def shared_draw(self) -> float:
        """A receiver goes by its sender's draw, so that both check the same requests."""
        return self.draw if self.envelope.draw is None else self.envelope.draw


class Filled(NamedTuple):
    """These blocks of a request have become full. All lie in one cache group."""

    request_id: str
    group: int
    blocks: Sequence[int]
    content_keys: Sequence[int] = ()  # one for each, if a store may take them
    keys: Mapping[str, str] = {}  # as in a `Request`
    is_read: bool = True  # if not, this only says that a store may hold a version of which we have no digest
    on_nan: Action | None = "continue"  # an audit's request has none, since it gets its NaN from another
    # A seal in this step reads all of the blocks, and a transfer's verify may have read the first so many.
    place: int | None = None  # of the first block, in the request's table
    received: int = 0


class Running(NamedTuple):
    """A step has just computed a request that has recurrent state."""

    request_id: str
    blocks: Mapping[int, int]  # that have its states, by cache group
    first_tokens: int = 0  # how many the step had, if it was the request's very first


class Seed(NamedTuple):
    """A request's first step goes on from a recurrent state, which the engine copies to another block."""

    request_id: str
    blocks: Mapping[int, tuple[int, int]]  # by cache group: the one that has the state, and that of the copy


class PrefixHit(NamedTuple):
    request_id: str
    blocks: ByGroup
    places: Mapping[int, int] = {}  # of each group's first block in its request, if the rest follow it
    is_drill: bool = False  # one of them is to be damaged, and no other request has any


class Audit(NamedTuple):
    """A request's last tokens up to `num_tokens` are about to be computed again."""

    audit_id: str  # that of the request which computes them
    request_id: str
    tables: Tables
    starts: Sequence[int]  # for each cache group, the first token that is compared
    num_tokens: int
    source: Source
    token_ids: Sequence[int] | None = None  # the worker has those of a transfer already
    store: str | None = None


class Decision(NamedTuple):
    """A check found a request corrupt, doubts it, or rejects it as unverified. One rank decides for all."""

    request_id: str
    action: Action
    message: str  # for the client of a request that fails
    bad_blocks: Sequence[int] = ()
    cause: Cause = "corrupt"
    compare_at: int = 0  # after a doubt, call `WorkerGuard.recomputed` once it has so many tokens again

    @property
    def is_proved(self) -> bool:
        return self.cause not in ("doubt", "unverified")

    @classmethod
    def of(cls, request_id: str, verdict: Verdict) -> "Decision | None":
        if verdict.status == "corrupt":
            return cls.corrupt(request_id, verdict.action, verdict.bad_blocks)
        if verdict.action != "continue":
            return cls.unverified(request_id, verdict.action, verdict.reason, verdict.bad_blocks)
        return None

    @classmethod
    def corrupt(cls, request_id: str, action: Action, bad_blocks: Sequence[int] = ()) -> "Decision":
        incident = incident_reference(request_id)
        message = f"kvguard failed this request, because it met corrupt values (incident {incident})"
        return cls(request_id, action, message, bad_blocks)

    @classmethod
    def nan(cls, request_id: str, action: Action) -> "Decision":
        return cls.corrupt(request_id, action)._replace(cause="nan")

    @classmethod
    def doubt(cls, request_id: str, blocks: Sequence[int], compare_at: int) -> "Decision":
        return cls(request_id, "recompute", "", blocks, "doubt", compare_at)

    @classmethod
    def lacks_media(cls, request_id: str, first_token: int) -> "Decision":
        return cls(request_id, "continue", "", (), "media", first_token)

    @classmethod
    def unverified(
        cls, request_id: str, action: Action, reason: Reason | None, blocks: Sequence[int] = ()
    ) -> "Decision":
        message = f"kvguard failed this request, because its KV cache could not be verified ({reason})"
        return cls(request_id, action, message, blocks, "unverified")


def report_victim(reporter: Reporter, request_id: str, blocks: Sequence[int], action: Action) -> Decision:
    """Gives an incident to a request that uses blocks which a check of another has found bad."""
    detail = "it uses a block that an earlier incident found corrupt"
    found = local_finding(
        CheckType.KEPT_DIGEST, FindingKind.KNOWN_BAD, action=action, detail=detail, bad_blocks=list(blocks)
    )
    reporter.report(CheckType.KEPT_DIGEST, request_id, found)
    return Decision.corrupt(request_id, action, blocks)


def report_lost_media(reporter: Reporter, request_id: str, action: Action) -> Decision:
    detail = "it was preempted, and this server lacks the image or the sound that its sender had for it"
    found = local_finding(
        CheckType.VERIFY, FindingKind.CONFIG_MISMATCH, action=action, differs="media", detail=detail
    )
    reporter.report(CheckType.VERIFY, request_id, found)
    return Decision.corrupt(request_id, action)
