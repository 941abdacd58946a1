"""Builds the fields of formats in which a block's bytes are not where the tensor's shape says."""

from dataclasses import replace
from math import prod

from kvguard.layout.dims import Page
from kvguard.layout.kinds import KINDS, Kind
from kvguard.layout.model import Axis, Field, Role
from kvguard.layout.segments import Format, contiguous_row_bytes

_ROLES: dict[str, Role] = {"H": "head", "N": "row", "D": "element"}


def dense(order: str, width: int, **sizes: int) -> tuple[Axis, ...]:
    """Parses a dense array's shape, such as "D/8 N D%8": heads, rows and elements, outermost first."""
    axes, stride = list[Axis](), width
    for term in reversed(order.split()):
        whole, digit = sizes[term[0]], int(term[2:] or 1)
        if whole % digit:
            raise ValueError(f"it has {whole} {_ROLES[term[0]]}s, which is no multiple of {digit}")
        size = digit if term[1:2] == "%" else whole // digit
        axes.insert(0, Axis(_ROLES[term[0]], size, stride))
        stride *= size
    return tuple(axes)


def _check_contiguous(what: str, width: int, *axes: Axis) -> None:
    for axis in reversed(axes):
        if axis.size > 1 and axis.stride != width:
            raise ValueError(f"{what} must be contiguous")
        width *= axis.size


def _field(page: Page, part: str, kind: Kind, offset: int, axes: tuple[Axis, ...]) -> Field:
    axes = (*page.rows[:-1], *axes)
    return Field(part, kind, page.buffer, page.offset + offset, page.block_stride, axes, page.head_offset)


def kv_per_head(page: Page, kind: Kind, k_order: str, v_order: str) -> list[Field]:
    """Describes [B, H, N, 2D], where each head holds all of its K and then all of its V."""
    width, rows = contiguous_row_bytes(page), page.rows[-1]
    if page.to_v is not None or width % (2 * kind.width):
        raise ValueError("each row must be as wide as K and V together, with no kv axis")
    _check_contiguous("a head's rows", width, rows)
    sizes = {"N": rows.size, "D": width // 2 // kind.width}
    return [
        _field(page, part, kind, offset, (*page.heads, *dense(order, kind.width, **sizes)))
        for part, offset, order in (("K", 0, k_order), ("V", rows.size * width // 2, v_order))
    ]


def kv_per_block(page: Page, kind: Kind, k_order: str, v_order: str) -> list[Field]:
    """Describes [B, 2, N, H, D]. In the orders, x is as many elements as fill 16 bytes."""
    width, rows = contiguous_row_bytes(page), page.rows[-1]
    if page.to_v is None or width % kind.width:
        raise ValueError('it needs the dims "block kv token head dim"')
    _check_contiguous("a block's tokens and heads", width, rows, *page.heads)
    sizes = {"H": prod(axis.size for axis in page.heads), "N": rows.size, "D": width // kind.width}
    x = str(16 // kind.width)
    return [
        _field(page, part, kind, offset, dense(order.replace("x", x), kind.width, **sizes))
        for part, offset, order in (("K", 0, k_order), ("V", page.to_v, v_order))
    ]


def nvfp4(page: Page, v_scale_order: str) -> list[Field]:
    """Describes [B, 2H, N, 9D/16]: all heads' K, their scales, and then V likewise."""
    width, rows, both = contiguous_row_bytes(page), page.rows[-1], prod(axis.size for axis in page.heads)
    if page.to_v is not None or both % 2 or width % 9:
        raise ValueError(
            "it needs K's and V's heads on one axis, and rows that are a multiple of 9 bytes wide"
        )
    _check_contiguous("a block's heads and tokens", width, *page.heads, rows)
    fields, offset = [], 0
    for part, kind, size, order in (
        ("K", "e2m1", width // 9 * 8, "H N D"),
        ("K_scale", "fp8_e4m3", width // 9, "H N D"),
        ("V", "e2m1", width // 9 * 8, "H N D"),
        ("V_scale", "fp8_e4m3", width // 9, v_scale_order),
    ):
        axes = dense(order, 1, H=both // 2, N=rows.size, D=size)
        fields.append(_field(page, part, KINDS[kind], offset, axes))
        offset += both // 2 * rows.size * size
    return fields


def tiled(page: Page, format: Format, order: str) -> list[Field]:
    """Describes a planar format whose first field has its plane to itself, in tiles."""
    first, *rest = format.fields(page)
    tiles = dense(order, first.kind.width, N=page.rows[-1].size, D=first.count("element"))
    return [replace(first, axes=(*page.heads, *page.rows[:-1], *tiles)), *rest]
