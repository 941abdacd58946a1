"""Defines events as docs/formats.md does. Each is one JSON object in one ZeroMQ message."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from kvguard.events.identity import Identity
from kvguard.events.record import Count, Label, Record, parsed

SCHEMA_VERSION = 1
MAX_MESSAGE_BYTES = 1 << 20
MAX_SERIES = 1024  # of one metric, from one agent
MAX_LISTED = 256  # blocks, places or seals in one event
MAX_DETAIL_LENGTH = 2048
MAX_AMOUNT = 1e30
MAX_RECEIPT_BYTES = 1 << 18  # in one heartbeat
MAX_SEAL_HASHES, MAX_ACCUSED = 4096, 1024  # in one heartbeat
SEAL_HASH_BYTES = 8
ZEROED = "; now zeroed"  # with which a detail may end

Amount = Annotated[float, Field(ge=0, le=MAX_AMOUNT)]
_Labels = Annotated[tuple[Label, ...], Field(fail_fast=True)]
Series = Annotated[list[tuple[_Labels, Amount]], Field(max_length=MAX_SERIES, fail_fast=True)]
HASH_PATTERN = f"[0-9a-f]{{{2 * SEAL_HASH_BYTES}}}"
SealHash = Annotated[str, Field(pattern=f"^{HASH_PATTERN}$")]


class Place(Record):
    layer: Label
    block: Count
    nan: Count
    inf: Count


class Incident(Record):
    """An incident describes one corrupt check. It has no KV values or token ids, which are user content."""

    check: Label
    kind: Label
    blame: Label
    action: Label
    request_id: Label
    reference: Label | None = None  # what a client's error and the worker's log call it
    trace_id: Label | None = None
    other_request_ids: Annotated[tuple[Label, ...], Field(max_length=8)] = ()
    detail: Annotated[str, Field(max_length=MAX_DETAIL_LENGTH)]
    sender: Identity | None = None
    store: Label | None = None
    seal_ids: Annotated[list[Label], Field(max_length=MAX_LISTED)]
    seal_hash: SealHash | None = None  # of the seal that names `sender`
    differs: Label | None = None
    layer: Label | None = None
    token: Count | None = None
    head: Count | None = None
    num_bad_blocks: Count
    bad_blocks: Annotated[list[Count], Field(max_length=MAX_LISTED)]
    places: Annotated[list[Place], Field(max_length=MAX_LISTED)]

    @property
    def has_failed_a_request(self) -> bool:
        return self.action == "fail" and bool(self.request_id)


class _Event(Record):
    version: Annotated[int, Field(ge=1, le=SCHEMA_VERSION)]
    boot: Label  # new each time that a process starts counting from zero
    sequence: Count  # rises with every message of a boot
    time: Amount
    agent: Identity


class About(Record):
    """These describe a process. Unlike its identity, they may change from one boot to the next."""

    version: Label = ""  # kvguard's
    release: Label = ""  # the engine's, or what the operator calls this rollout
    node: Label = ""

    @property
    def versions(self) -> str:
        return ", ".join(filter(None, (self.release, self.version and f"kvguard {self.version}")))


class Recent(Record):
    """This is what an agent did since its last heartbeat. A lost one leaves only less to go by."""

    # Each row has a check, its sender or store, how many were made, and how many of them accuse a worker.
    checks: Annotated[list[tuple[Label, Label, Count, Count]], Field(max_length=MAX_SERIES, fail_fast=True)]
    sizes: Annotated[tuple[Count, ...], Field(max_length=MAX_SERIES, fail_fast=True)] = ()  # each row's bytes
    sealed: Annotated[
        str, Field(pattern=f"^({HASH_PATTERN})*$", max_length=2 * SEAL_HASH_BYTES * MAX_SEAL_HASHES)
    ] = ""
    # The sender and the seal of each transfer that accuses a worker. Its finding may come late, or never.
    accused: Annotated[tuple[tuple[Label, SealHash], ...], Field(max_length=MAX_ACCUSED, fail_fast=True)] = ()


class Heartbeat(_Event):
    """A heartbeat has the totals since the boot, so that a lost message loses no count."""

    type: Literal["heartbeat"] = "heartbeat"
    series: Annotated[dict[Label, Series], Field(max_length=MAX_LISTED)]
    closing: bool = False
    crash: Label = ""  # the class of the exception of which the process dies
    about: About = About()
    recent: Recent | None = None
    receipts: Annotated[str, Field(max_length=MAX_RECEIPT_BYTES)] = ""  # since the last, one on each line
    origin: Label = ""  # shared by the boots that send the same counts to several addresses


class FindingEvent(_Event):
    type: Literal["finding"] = "finding"
    incident: Incident


_MESSAGE: TypeAdapter[Heartbeat | FindingEvent] = TypeAdapter(
    Annotated[Heartbeat | FindingEvent, Field(discriminator="type")]
)


def decode(data: bytes) -> Heartbeat | FindingEvent:
    return parsed(_MESSAGE, data, SCHEMA_VERSION)
