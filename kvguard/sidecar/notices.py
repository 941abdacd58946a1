"""Defines what a worker and its sidecar tell each other, as docs/formats.md does."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

from msgspec import Struct
from pydantic import ConfigDict, Field

from kvguard import layout
from kvguard.check_types import Reason
from kvguard.events import Identity
from kvguard.events.record import Count, Label, Record
from kvguard.kernels import Hit
from kvguard.layout.model import MAX_FIELDS, MAX_HEADS, MAX_LAYERS, Role

VERSION = 2
MAX_NOTICE_BYTES = 128 << 20
MAX_POOLS = 64
MAX_BLOCKS = 1 << 26  # of a pool
MAX_LAYOUT_FIELDS = 1 << 14  # in all of a worker's pools

_Size = Annotated[int, Field(ge=1, lt=2**31)]
_Offset = Annotated[int, Field(ge=0, lt=2**48)]


class _FieldSpec(Record):
    part: Label
    kind: Label
    buffer: Count
    offset: _Offset
    block_stride: _Offset
    axes: Annotated[tuple[tuple[Role, _Size, _Offset], ...], Field(max_length=16, fail_fast=True)]
    head_offset: Annotated[int, Field(ge=0, lt=MAX_HEADS)]
    allow_neg_inf: bool

    def field(self) -> layout.Field:
        axes = tuple(layout.Axis(*axis) for axis in self.axes)
        return layout.Field(**{**dict(self), "kind": layout.kind_named(self.kind), "axes": axes})


class _LayerSpec(Record):
    name: Label
    fields: Annotated[list[_FieldSpec], Field(max_length=MAX_FIELDS, fail_fast=True)]


class PoolSpec(Record):
    layers: Annotated[list[_LayerSpec], Field(max_length=MAX_LAYERS, fail_fast=True)]
    num_blocks: Annotated[int, Field(le=MAX_BLOCKS)]
    memory: Literal["DRAM", "VRAM"]
    device: Count
    buffers: Annotated[list[tuple[Count, Count]], Field(fail_fast=True)]  # address and size

    @staticmethod
    def layout_fields(own: layout.Layout) -> dict[str, Any]:
        keys = asdict(own)
        for field in (field for layer in keys["layers"] for field in layer["fields"]):
            field["kind"] = field["kind"]["name"]
        return keys

    def layout(self) -> layout.Layout:
        """Says only where the bytes lie. What their rows stand for is the worker's concern."""
        layers = tuple(
            layout.Layer(each.name, tuple(map(_FieldSpec.field, each.fields))) for each in self.layers
        )
        own = layout.Layout(layers, self.num_blocks)
        own.check_fit([size for _, size in self.buffers])
        return own


class Hello(Record):
    """A worker's first message is this, as JSON. All other messages are MessagePack."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    version: Annotated[int, Field(ge=VERSION, le=VERSION)]
    agent: Identity
    nixl_name: Label
    nixl: Annotated[bytes, Field(repr=False)]
    pools: Annotated[list[PoolSpec], Field(min_length=1, max_length=MAX_POOLS, fail_fast=True)]

    def layouts(self) -> list[layout.Layout]:
        if sum(len(layer.fields) for pool in self.pools for layer in pool.layers) > MAX_LAYOUT_FIELDS:
            raise ValueError(f"its pools have more than {MAX_LAYOUT_FIELDS} fields")
        return [pool.layout() for pool in self.pools]


class PackedJob(Struct):
    """This is a `Job`. Its bytes are little-endian 64-bit integers."""

    blocks: bytes
    bounds: bytes
    positions: bytes
    layers: tuple[int, ...]
    digest: bool
    locate: bool


class Question(Struct, tag=True):
    """The sidecar answers it within `seconds`, if only with a refusal."""

    number: int
    seconds: float


class Read(Question):
    pool: int
    jobs: list[PackedJob]
    copies: dict[int, int]  # by block: where in host memory a copy lies, which is to be read in its place


class Fetch(Question):
    tickets: list[str]


class Publish(Struct, tag=True):
    key: str
    seal: bytes


class Mismatched(Struct, tag=True):
    """A transfer differs from the seals of these tickets, so their senders are to look again."""

    tickets: list[str]


class Welcome(Struct, tag=True):
    address: str = ""  # at which other sidecars fetch its seals
    scans_released: bool = False
    problem: str = ""  # why it refuses the worker


class Answer(Struct, tag=True):
    number: int


class Scanned(Struct):
    """This is the answer to one job, of both passes."""

    suspects: list[int]
    by_range: bytes
    by_layer: bytes
    hits: list[Hit]


class Scans(Answer):
    jobs: list[Scanned]


class Seals(Answer):
    seals: list[bytes]
    problem: str | None = None


class Refusal(Answer):
    reason: Reason
    detail: str


class Recheck(Struct, tag=True):
    key: str


Notice = Read | Fetch | Publish | Mismatched
Reply = Welcome | Scans | Seals | Refusal | Recheck
