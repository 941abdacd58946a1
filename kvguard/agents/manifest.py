"""A seal's header: what was sealed, and how to read its digests. docs/formats.md defines it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Annotated, NamedTuple

from pydantic import Field, model_validator

from kvguard.agents.meaning import MAX_SCALES
from kvguard.agents.ranges import Run, bounds_of
from kvguard.events import Identity
from kvguard.events.record import MAX_LABEL_LENGTH, Count, Label, Record
from kvguard.layout import Layer, Layout
from kvguard.layout.model import MAX_FIELDS, MAX_HEADS, MAX_LAYERS
from kvguard.pool.arguments import MAX_TOKENS

MAX_GROUPS = 256
MAX_RANGES = 1 << 14


class Part(NamedTuple):
    """A field, less everything about where it lies in memory."""

    name: Label
    format: Label
    row_bytes: Count
    first_head: Count
    num_heads: Count

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)


Shape = Annotated[tuple[Part, ...], Field(min_length=1, max_length=MAX_FIELDS)]


def shape_of(layer: Layer) -> Shape:
    parts = (Part(f.part, f.kind.name, f.row_bytes, f.head_offset, len(f.heads)) for f in layer.fields)
    return tuple(sorted(parts))


class Packing(NamedTuple):
    block_size: int
    tokens_per_row: int
    opaque_order: str | None


def packing_of(layout: Layout) -> Packing:
    """Opaque bytes compare only if their axes lie in the same order, such as "head row element"."""
    fields = (field for layer in layout.layers for field in layer.fields if field.kind.name == "opaque")
    by_stride = (sorted(field.axes, key=lambda axis: -axis.stride) for field in fields)
    orders = sorted({" ".join(axis.role for axis in axes if axis.size > 1) for axes in by_stride})
    return Packing(layout.block_size, layout.tokens_per_row, ", ".join(orders)[:MAX_LABEL_LENGTH] or None)


class NonFinite(Record):
    """The sender's own scan: its counts, its first bad place, and every range that holds one."""

    nan: Count
    inf: Count
    layer: Label
    token: Count
    head: Count
    ranges: Annotated[tuple[Count, ...], Field(max_length=MAX_RANGES)]


class Group(Record):
    """Layers of one cache group."""

    group: Count
    block_size: Count
    tokens_per_row: Count = 1
    opaque_order: Label | None = None
    layers: Annotated[tuple[Label, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    shapes: Annotated[tuple[Shape, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    layer_shapes: tuple[Count, ...]
    ranges: Annotated[tuple[Run, ...], Field(max_length=MAX_RANGES)]
    scales: tuple[Annotated[str, Field(pattern=rf"^([0-9a-f]{{8}}){{0,{MAX_SCALES}}}$")], ...] = ()
    non_finite: NonFinite | None = None
    start: Count | None = None  # in a receiver's partial seal: the rows before this are its own

    @cached_property
    def heads(self) -> range:
        parts = [part for shape in self.shapes for part in shape]
        return range(min(part.first_head for part in parts), max(part.heads.stop for part in parts))

    @cached_property
    def num_ranges(self) -> int:
        return sum(run.repeat for run in self.ranges)

    @property
    def packing(self) -> Packing:
        return Packing(self.block_size, self.tokens_per_row, self.opaque_order)

    @property
    def is_opaque(self) -> bool:
        return any(part.format == "opaque" for shape in self.shapes for part in shape)

    @property
    def bounds(self) -> Sequence[int]:
        return bounds_of(self.ranges)

    @model_validator(mode="after")
    def _consistent(self) -> "Group":
        count = len(self.layers)
        if len(set(self.layers)) < count:
            raise ValueError("a layer is named twice")
        if len(self.layer_shapes) != count or max(self.layer_shapes) >= len(self.shapes):
            raise ValueError("the layers and their shapes do not correspond")
        if len(self.scales) not in (0, count):
            raise ValueError("the layers and their scales do not correspond")
        if self.heads.stop > MAX_HEADS or self.num_ranges > MAX_RANGES:
            raise ValueError(f"it is past the limit of {MAX_HEADS} heads or {MAX_RANGES} ranges")
        if any(run.start == run.stop for run in self.ranges):
            raise ValueError("a token range is empty")
        if any(before.stop > after.start for before, after in pairwise(self.ranges)):
            raise ValueError("the token ranges overlap, or are out of order")
        return self


class Manifest(Record):
    id: Label
    sender: Identity
    num_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)]
    digest_version: Count
    groups: Annotated[tuple[Group, ...], Field(max_length=MAX_GROUPS)] = ()
    model: Label | None = None
    token_hash: Label | None = None
    failure: Label | None = None  # why the sender could not seal

    @model_validator(mode="after")
    def _consistent(self) -> "Manifest":
        paged = (group for group in self.groups if group.ranges and group.tokens_per_row)
        if any(group.ranges[-1].stop * group.tokens_per_row > self.num_tokens for group in paged):
            raise ValueError("a token range ends after the last token")
        return self
