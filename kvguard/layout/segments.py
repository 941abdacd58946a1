"""Builds the fields of formats that cut a row into segments: values, scales, RoPE, padding."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from kvguard.layout.dims import Page
from kvguard.layout.kinds import Kind, kind_named
from kvguard.layout.model import Axis, Field


class Segment(NamedTuple):
    """A segment is `size` elements of one kind, or bytes if the kind is packed. With no `part` it is padding.

    A recurrent state that is sharded by head splits evenly into `heads`, from the global `head_offset` on.
    """

    part: str | None
    kind: str
    size: int
    allow_neg_inf: bool = False
    heads: int = 1
    head_offset: int = 0

    @property
    def bytes(self) -> int:
        return self.size * kind_named(self.kind).width


@dataclass(frozen=True, init=False)
class Format:
    """Describes a row as one list of segments for each plane. A segment may be a plain tuple.

    With one plane, a row's segments lie side by side. With more, a block holds the first plane of all its
    rows, then the second, and so on. Give each sharded part of a recurrent state its own segment with
    `heads`, so that it can be compared under heterogeneous TP.
    """

    planes: tuple[tuple[Segment, ...], ...]

    def __init__(self, *planes: Iterable[Segment | tuple[str | None, str, int]]) -> None:
        try:
            built = tuple(tuple(Segment(*segment) for segment in plane) for plane in planes)
        except TypeError:
            raise ValueError(
                "a format takes one list a plane, of segments such as ('K', 'bf16', 128)"
            ) from None
        for segment in (segment for plane in built for segment in plane):
            kind_named(segment.kind)
            numbers = segment.size, segment.heads, segment.head_offset
            whole = all(isinstance(number, int) for number in numbers)
            if not whole or min(segment.size, segment.heads) < 1 or segment.size % segment.heads:
                raise ValueError(f"segment {segment.part!r} needs a whole size above 0 that its heads divide")
        if not any(segment.part for plane in built for segment in plane):
            raise ValueError("a format needs a segment that is not padding")
        object.__setattr__(self, "planes", built)

    @property
    def row_bytes(self) -> int:
        return sum(segment.bytes for plane in self.planes for segment in plane)

    def fields(self, page: Page) -> list[Field]:
        width = contiguous_row_bytes(page)
        if width != self.row_bytes:
            raise ValueError(f"its rows are {width} bytes wide, not {self.row_bytes}")
        # Planes repeat in each of the kernel's blocks, which are the innermost token axis.
        *outer, rows = page.rows
        planar = len(self.planes) > 1
        if planar and rows.size > 1 and rows.stride != width:
            raise ValueError(f"a head's rows must be contiguous, and are {rows.stride} bytes apart")
        fields = []
        for side, start in _kv_offsets(page):
            for plane in self.planes:
                at, plane_bytes = start, sum(segment.bytes for segment in plane)
                own_rows = (*outer, rows._replace(stride=plane_bytes) if planar else rows)
                for segment in plane:
                    if segment.part:
                        fields.append(_field(page, f"{side}{segment.part}", segment, at, own_rows))
                    at += segment.bytes
                start += rows.size * plane_bytes
        return fields


def _field(page: Page, part: str, segment: Segment, offset: int, rows: tuple[Axis, ...]) -> Field:
    kind = kind_named(segment.kind)
    heads = (*page.heads, Axis("head", segment.heads, segment.bytes // segment.heads))
    axes = (*heads, *rows, Axis("element", segment.size // segment.heads, kind.width))
    first_head = page.head_offset + segment.head_offset
    return Field(part, kind, page.buffer, offset, page.block_stride, axes, first_head, segment.allow_neg_inf)


def _kv_offsets(page: Page) -> list[tuple[str, int]]:
    if page.to_v is None:
        return [("", page.offset)]
    return [("K.", page.offset), ("V.", page.offset + page.to_v)]


def contiguous_row_bytes(page: Page) -> int:
    """Returns a row's width. It must be contiguous to be read as anything but the tensor's own items."""
    expected = page.item_size
    for axis in reversed(page.items):
        if axis.size > 1 and axis.stride != expected:
            raise ValueError(f"its dim axis must be contiguous, and has items {axis.stride} bytes apart")
        expected *= axis.size
    return prod(axis.size for axis in page.items) * page.item_size


def plain_fields(page: Page, kind: Kind) -> list[Field]:
    """Returns the fields of a tensor whose elements are all of one kind, and lie where its strides say."""
    elements = page.items
    if kind.width != page.item_size:
        if (width := contiguous_row_bytes(page)) % kind.width:
            raise ValueError(f"its rows are {width} bytes wide, which is no multiple of {kind.width}")
        elements = (Axis("element", width // kind.width, kind.width),)
    axes = (*page.heads, *page.rows, *elements)
    return [
        Field(side[:1] or "KV", kind, page.buffer, start, page.block_stride, axes, page.head_offset)
        for side, start in _kv_offsets(page)
    ]
