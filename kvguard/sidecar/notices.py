"""Defines what a worker tells its sidecar, as docs/formats.md does: a line of JSON, then any token ids."""

from array import array
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from kvguard import layout
from kvguard.agents.seal import MAX_KEYS, PackedScale
from kvguard.events import Identity
from kvguard.events.record import Count, Label, Record, parsed
from kvguard.layout.model import MAX_FIELDS, MAX_HEADS, MAX_LAYERS, Role

VERSION = 1
MAX_NOTICE_BYTES = 12 << 20
MAX_POOLS = 64
MAX_BLOCKS = 1 << 24  # of a pool
MAX_TICKETS = 256
MAX_LAYOUT_FIELDS = 1 << 14  # in all of a worker's pools

Ids = Annotated[list[Annotated[int, Field(ge=0, lt=MAX_BLOCKS)]], Field(fail_fast=True)]
Tables = Annotated[list[Ids], Field(max_length=MAX_POOLS, fail_fast=True)]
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
    group: Count
    tokens_per_row: _Size
    null_block: Count | None
    window: _Size | None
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
        layers = tuple(
            layout.Layer(each.name, tuple(map(_FieldSpec.field, each.fields))) for each in self.layers
        )
        own = layout.Layout(
            layers, self.num_blocks, self.group, self.tokens_per_row, self.null_block, self.window
        )
        own.check_fit([size for _, size in self.buffers])
        return own


class _Notice(Record):
    version: Annotated[int, Field(ge=1, le=VERSION)]
    sequence: Count  # of the latest notice about blocks, sent or not. `Hello` and `Here` add none.


class Hello(_Notice):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    type: Literal["hello"] = "hello"
    agent: Identity
    nixl_name: Label
    nixl: Annotated[bytes, Field(repr=False)]
    counter: Count  # the address of `sequence`, as 8 bytes of host memory
    pools: Annotated[list[PoolSpec], Field(min_length=1, max_length=MAX_POOLS, fail_fast=True)]
    model: Label | None = None
    not_covered: Annotated[str, Field(max_length=1024)] | None = None
    whole_block_prefixes: bool = False

    def layouts(self) -> list[layout.Layout]:
        if sum(len(layer.fields) for pool in self.pools for layer in pool.layers) > MAX_LAYOUT_FIELDS:
            raise ValueError(f"its pools have more than {MAX_LAYOUT_FIELDS} fields")
        return [pool.layout() for pool in self.pools]


class Here(_Notice):
    type: Literal["here"]
    # How many of each the worker has made since the last of these, whether or not they arrived.
    offered: Count
    received: Count


class _Request(_Notice):
    request_id: Label
    blocks: Tables
    num_tokens: Count
    keys: Annotated[dict[Label, Label], Field(max_length=MAX_KEYS)] = Field(default_factory=dict)
    kv_scales: dict[Label, PackedScale] | None = None  # as they now are


class Offered(_Request):
    type: Literal["offered"]
    key: Label


class Received(_Request):
    type: Literal["received"]
    tickets: Annotated[list[Label], Field(max_length=MAX_TICKETS, fail_fast=True)]
    start_token: Count | Annotated[list[Count], Field(max_length=MAX_POOLS, fail_fast=True)]
    lease_over: bool
    sender_tokens: Count = 0


class Recycled(_Notice):
    type: Literal["recycled"]
    blocks: Ids


class Released(_Notice):
    type: Literal["released"]
    request_id: Label
    blocks: Tables


Notice = Hello | Here | Offered | Received | Recycled | Released
_NOTICE: TypeAdapter[Notice] = TypeAdapter(Annotated[Notice, Field(discriminator="type")])


def decode(data: bytes) -> tuple[Notice, "array[int] | None"]:
    text, _, ids = data.partition(b"\n")
    return parsed(_NOTICE, text, VERSION), array("q", ids) if ids else None


class Welcome(Record):
    """The sidecar answers `Here` with this."""

    address: Label  # at which other sidecars fetch its seals
    wants_hello: bool
    problem: str = ""  # why it refused the last one
