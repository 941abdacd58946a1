"""Defines the field model. Every cache format is data for it, and the kernels know nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from kvguard.layout.kinds import Kind

Role = Literal["head", "row", "element"]

MAX_LAYERS = 4096
MAX_FIELDS = 64
MAX_HEADS = 4096
MAX_ROW_BYTES = 1 << 24
MAX_BLOCK_ROWS = 1 << 24
MAX_NAME_LENGTH = 256


class Axis(NamedTuple):
    role: Role
    size: int
    stride: int  # bytes


@dataclass(frozen=True)
class Field:
    """A field is elements of one kind, at `buffer + offset + block * block_stride + sum(index * stride)`.

    A row is one token of one head. Axes that repeat a role combine like digits, the most significant
    first, which is how tiles and shuffles are told. Nothing need be aligned.
    """

    part: str  # "K", "V", ...: the same on both sides of a transfer, wherever each keeps it
    kind: Kind
    buffer: int
    offset: int
    block_stride: int
    axes: tuple[Axis, ...]
    head_offset: int = 0  # the global number of the first head
    allow_neg_inf: bool = False

    def along(self, role: Role) -> list[tuple[int, int]]:
        return [(axis.size, axis.stride) for axis in self.axes if axis.role == role]

    def count(self, role: Role) -> int:
        return prod(size for size, _ in self.along(role))

    @property
    def heads(self) -> range:
        return range(self.head_offset, self.head_offset + self.count("head"))

    @property
    def row_bytes(self) -> int:
        return self.count("element") * self.kind.width

    def end(self, num_blocks: int) -> int:
        """Returns the offset just past the last byte."""
        within = sum((axis.size - 1) * axis.stride for axis in self.axes)
        return self.offset + (num_blocks - 1) * self.block_stride + within + self.kind.width


@dataclass(frozen=True)
class Layer:
    name: str
    fields: tuple[Field, ...]

    @cached_property
    def heads(self) -> tuple[int, ...]:
        return tuple(sorted({head for field in self.fields for head in field.heads}))

    @cached_property
    def token_bytes(self) -> int:
        return sum(field.count("head") * field.row_bytes for field in self.fields)

    @cached_property
    def unscanned_parts(self) -> tuple[str, ...]:
        return tuple(field.part for field in self.fields if not field.kind.scanned)

    @cached_property
    def is_opaque(self) -> bool:
        return any(field.kind.name == "opaque" for field in self.fields)


class TokenShard(NamedTuple):
    """Context parallelism deals a request's tokens out among `size` ranks, `interleave` at a time."""

    rank: int
    size: int
    interleave: int

    def count(self, tokens: int) -> int:
        """Returns how many of the first so many tokens this rank holds."""
        rounds, rest = divmod(tokens, self.size * self.interleave)
        return rounds * self.interleave + min(max(rest - self.rank * self.interleave, 0), self.interleave)

    def token(self, index: int) -> int:
        rounds, rest = divmod(index, self.interleave)
        return (rounds * self.size + self.rank) * self.interleave + rest


@dataclass(frozen=True)
class Layout:
    """A layout describes the layers of one cache group, which are those that share a block table."""

    layers: tuple[Layer, ...]
    num_blocks: int
    group: int = 0
    tokens_per_row: int = 1  # more in a compressed cache; 0 where a block is a request's whole state
    null_block: int | None = None  # what a block table holds in the place of a block that is gone
    window: int | None = None  # only a request's last so many tokens are ever read
    chunk: int | None = None  # tokens attend only within their own chunk of so many
    token_shard: TokenShard | None = None

    def __post_init__(self) -> None:
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise ValueError(f"a pool needs 1 to {MAX_LAYERS} layers, not {len(self.layers)}")
        if len({layer.name for layer in self.layers}) < len(self.layers):
            raise ValueError("two layers have the same name")
        if self.num_blocks < 1:
            raise ValueError("the pool has no blocks")
        if self.null_block is not None and not 0 <= self.null_block < self.num_blocks:
            last = self.num_blocks - 1
            raise ValueError(f"null_block is {self.null_block}, but the pool has blocks 0 to {last}")
        for layer in self.layers:
            _check_layer(layer)
            for rows in {field.count("row") for field in layer.fields} - {self.block_size}:
                raise ValueError(
                    f"layer {layer.name!r} has {rows} tokens a block, but layer {self.layers[0].name!r} has "
                    f"{self.block_size}: check dims, or give each block size a pool of its own"
                )

    def check_fit(self, sizes: Sequence[int]) -> None:
        """Raises ValueError unless every field fits in buffers of these sizes."""
        for layer in self.layers:
            for field in layer.fields:
                size = sizes[field.buffer] if field.buffer < len(sizes) else 0
                if (end := field.end(self.num_blocks)) > size:
                    raise ValueError(f"layer {layer.name!r} needs {end} bytes, but its memory holds {size}")

    @cached_property
    def layer_names(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers)

    @cached_property
    def has_opaque_layers(self) -> bool:
        return any(layer.is_opaque for layer in self.layers)

    @cached_property
    def is_state(self) -> bool:
        return self.tokens_per_row == 0

    def row_to_token(self, row: int) -> int:
        return self.token_shard.token(row) if self.token_shard else row * self.tokens_per_row

    def token_to_row(self, token: int) -> int:
        return self.token_shard.count(token) if self.token_shard else token // (self.tokens_per_row or 1)

    def first_read(self, tokens: int) -> int:
        """Returns the first token to which the last of so many attends."""
        if self.chunk:
            return max(tokens - 1, 0) // self.chunk * self.chunk
        return max(tokens - (self.window or tokens), 0)

    @cached_property
    def block_bytes(self) -> int:
        return self.block_size * sum(layer.token_bytes for layer in self.layers)

    @cached_property
    def block_size(self) -> int:
        """Returns the number of rows in a block."""
        return self.layers[0].fields[0].count("row")

    @cached_property
    def heads(self) -> range:
        """Returns the range from the first global head of any field to the last."""
        return range(min(x.heads[0] for x in self.layers), max(x.heads[-1] for x in self.layers) + 1)


def _check_layer(layer: Layer) -> None:
    if not isinstance(layer.name, str) or not 1 <= len(layer.name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a layer's name must be text of 1 to {MAX_NAME_LENGTH} characters: {layer.name!r}")
    where = f"layer {layer.name!r}"
    if not 1 <= len(layer.fields) <= MAX_FIELDS:
        raise ValueError(f"{where} needs 1 to {MAX_FIELDS} fields, not {len(layer.fields)}")
    if len({field.part for field in layer.fields}) < len(layer.fields):
        raise ValueError(f"{where} has two fields for the same part")
    for field in layer.fields:
        if not isinstance(field.part, str) or not 1 <= len(field.part) <= MAX_NAME_LENGTH:
            raise ValueError(
                f"{where} has a part whose name is not text of 1 to {MAX_NAME_LENGTH} characters"
            )
        if any(axis.size < 1 for axis in field.axes):
            raise ValueError(f"{where} is empty: one of its axes has size 0")
        if min(field.buffer, field.offset, field.block_stride, *(axis.stride for axis in field.axes)) < 0:
            raise ValueError(f"{where} has a negative offset or stride")
        if field.head_offset < 0 or field.heads.stop > MAX_HEADS:
            raise ValueError(
                f"{where} holds heads {field.heads.start} to {field.heads.stop - 1}, outside 0 to "
                f"{MAX_HEADS - 1}: check dims and head_offset"
            )
        if field.row_bytes > MAX_ROW_BYTES or field.count("row") > MAX_BLOCK_ROWS:
            raise ValueError(
                f"{where} has blocks of {field.count('row')} rows of {field.row_bytes} bytes, past the limit "
                f"of {MAX_BLOCK_ROWS} rows of {MAX_ROW_BYTES} bytes: check dims"
            )
