"""Defines a seal, which is what a sender says of a request's blocks, and its bytes as in docs/formats.md."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from itertools import chain, islice
from math import inf
from operator import itemgetter
from struct import Struct
from typing import Annotated, NamedTuple
from zlib import crc32

from pydantic import ConfigDict, Field, ValidationError, model_validator

from kvguard.agents.ranges import Run, to_bounds
from kvguard.agents.verdict import Status
from kvguard.check_types import Reason
from kvguard.events import Identity
from kvguard.events.messages import SEAL_HASH_BYTES
from kvguard.events.record import MAX_LABEL_LENGTH, Count, Label, Record, first_problem
from kvguard.layout import KINDS, Layer, Layout
from kvguard.layout.arguments import MAX_TOKENS
from kvguard.layout.model import MAX_FIELDS, MAX_HEADS, MAX_LAYERS
from kvguard.pool import Digest

VERSION = 1
MAX_SEAL_BYTES = 4 << 20
MAX_SEALS = 1024  # for one request
MAX_GROUPS = 256
MAX_RANGES = 1 << 14
MAX_SCALES = 64  # of one layer
MAX_KEYS = 128
TAG_BITS = 1, 2, 4, 8, 16, 24, 32
_MAGIC = b"KVGS"
_PREAMBLE = Struct("<4sHII")  # magic, version, length of the seal, length of the manifest
_CHECKSUM_BYTES = 4


class SealedPart(NamedTuple):
    """A seal describes a field so, with nothing about where it lies in memory."""

    name: Label
    format: Label
    row_bytes: Count
    first_head: Count
    num_heads: Count

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)


PackedScale = Annotated[str, Field(pattern=rf"^([0-9a-f]{{8}}){{0,{MAX_SCALES}}}$")]  # float32 in hexadecimal
Shape = Annotated[tuple[SealedPart, ...], Field(min_length=1, max_length=MAX_FIELDS)]


def layer_shape(layer: Layer) -> Shape:
    parts = (SealedPart(f.part, f.kind.name, f.row_bytes, f.head_offset, len(f.heads)) for f in layer.fields)
    return tuple(sorted(parts))


class Packing(NamedTuple):
    block_size: int
    tokens_per_row: int
    opaque_order: str | None


def packing(layout: Layout) -> Packing:
    """Opaque bytes compare only if their axes lie in the same order, such as "head row element"."""
    fields = (field for layer in layout.layers for field in layer.fields if field.kind.name == "opaque")
    by_stride = (sorted(field.axes, key=lambda axis: -axis.stride) for field in fields)
    orders = sorted({" ".join(axis.role for axis in axes if axis.size > 1) for axes in by_stride})
    return Packing(layout.block_size, layout.tokens_per_row, ", ".join(orders)[:MAX_LABEL_LENGTH] or None)


class NonFinite(Record):
    """The sender's own scan found these counts, this first bad place, and these ranges that hold one."""

    nan: Count
    inf: Count
    layer: Label
    token: Count
    head: Count
    ranges: Annotated[tuple[Count, ...], Field(max_length=MAX_RANGES)]


class SuffixTags(Record):
    """These are the tags of `agents/suffix_tags.py`, as [head][row] for every `step`-th row."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    start: Count
    step: Annotated[int, Field(ge=1, le=MAX_TOKENS)]
    count: Count
    bits: Count
    tags: Annotated[bytes, Field(repr=False)]

    @property
    def rows(self) -> range:
        return range(self.start, self.start + self.count * self.step, self.step)

    @property
    def head_bytes(self) -> int:
        return -(-self.count * self.bits // 8)


@lru_cache(maxsize=256)
def are_possible(scales: str) -> bool:
    """Says whether all of these KV scales, as float32 in hexadecimal, are finite and above zero."""
    return all(0 < scale < inf for scale in array("f", bytes.fromhex(scales)))


class SealedGroup(Record):
    """A seal has one of these for the layers of each cache group, and one more for opaque layers."""

    group: Count
    block_size: Count
    tokens_per_row: Count = 1
    opaque_order: Label | None = None
    layers: Annotated[tuple[Label, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    shapes: Annotated[tuple[Shape, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    layer_shapes: tuple[Count, ...]
    ranges: Annotated[tuple[Run, ...], Field(max_length=MAX_RANGES)]
    scales: tuple[PackedScale, ...] = ()
    non_finite: NonFinite | None = None
    start: Count | None = None  # in a receiver's partial seal: the rows before this are its own
    suffix_tags: Annotated[tuple[SuffixTags, ...], Field(max_length=4)] = ()

    @property
    def heads(self) -> range:
        return _heads(self.shapes)

    @property
    def num_ranges(self) -> int:
        return sum(map(itemgetter(2), self.ranges))

    @property
    def geometry(self) -> tuple[tuple[str, ...], tuple[Shape, ...], tuple[int, ...], Packing]:
        """Returns what stays the same from one request to the next."""
        packed = Packing(self.block_size, self.tokens_per_row, self.opaque_order)
        return self.layers, self.shapes, self.layer_shapes, packed

    @property
    def is_opaque(self) -> bool:
        return any(part.format == "opaque" for shape in self.shapes for part in shape)

    @property
    def bounds(self) -> Sequence[int]:
        return to_bounds(self.ranges)

    @model_validator(mode="after")
    def _consistent(self) -> "SealedGroup":
        count = len(self.layers)
        if len(set(self.layers)) < count:
            raise ValueError("a layer is named twice")
        if len(self.layer_shapes) != count or max(self.layer_shapes) >= len(self.shapes):
            raise ValueError("the layers and their shapes do not correspond")
        if len(self.scales) not in (0, count):
            raise ValueError("the layers and their scales do not correspond")
        if self.heads.stop > MAX_HEADS or self.num_ranges > MAX_RANGES:
            raise ValueError(f"it is past the limit of {MAX_HEADS} heads or {MAX_RANGES} ranges")
        stop = 0
        for start, size, repeat in self.ranges:
            if not (size and repeat):
                raise ValueError("a token range is empty")
            if start < stop:
                raise ValueError("the token ranges overlap, or are out of order")
            stop = start + size * repeat
        for table in self.suffix_tags:
            if table.bits not in TAG_BITS or len(table.tags) != len(self.heads) * table.head_bytes:
                raise ValueError("its suffix tags do not fit their rows and heads")
        return self


@lru_cache(maxsize=16)
def _heads(shapes: tuple[Shape, ...]) -> range:
    parts = [part for shape in shapes for part in shape]
    return range(min(part.first_head for part in parts), max(part.heads.stop for part in parts))


class SaltedHashes(Record):
    """These stand for what a client sent. Only who has the same secret can test a guess against them."""

    salt: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    secret_id: Label  # empty where the agents have no key
    hashes: Annotated[tuple[tuple[Label, Label], ...], Field(max_length=MAX_KEYS)]  # each with its name


class Manifest(Record):
    id: Label
    sender: Identity
    num_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)]
    digest_version: Count
    groups: Annotated[tuple[SealedGroup, ...], Field(max_length=MAX_GROUPS)] = ()
    model: Label | None = None
    token_hash: Label | None = None
    failure: Label | None = None  # why the sender could not seal
    failed_pools: Annotated[tuple[tuple[Label, Count, Count], ...], Field(max_length=MAX_GROUPS)] | None = (
        None
    )
    keys: Annotated[tuple[tuple[Label, Label], ...], Field(max_length=MAX_KEYS)] | None = None
    salted: SaltedHashes | None = None
    not_covered: Label | None = None
    lacks_blocks: bool | None = None
    # Of two seals from one source, only the later says what the blocks hold.
    source: Label | None = None
    time_ns: Count = 0

    @model_validator(mode="after")
    def _consistent(self) -> "Manifest":
        for group in self.groups:
            if group.ranges and group.ranges[-1].stop * group.tokens_per_row > self.num_tokens:
                raise ValueError("a token range ends after the last token")
        return self


@dataclass(frozen=True, repr=False)
class Seal:
    """`Sender.seal` or `Seal.from_bytes` makes one. It holds no KV values and no token ids."""

    _manifest: Manifest
    _digests: tuple[Digest, ...] = ()  # one for each of the manifest's groups

    @property
    def id(self) -> str:
        return self._manifest.id

    @property
    def sender(self) -> Identity:
        return self._manifest.sender

    @property
    def num_tokens(self) -> int:
        return self._manifest.num_tokens

    @property
    def status(self) -> Status:
        """Says what the sender's scan found. A `corrupt` seal must still be sent: it settles the blame."""
        if any(
            group.non_finite or not are_possible("".join(group.scales)) for group in self._manifest.groups
        ):
            return "corrupt"
        return "unverified" if self.reason else "ok"

    @property
    def reason(self) -> str | None:
        """Says why the sender's scan does not cover the whole request, if that is so."""
        manifest = self._manifest
        if manifest.failure or not manifest.num_tokens:
            return manifest.failure or Reason.EMPTY
        if manifest.lacks_blocks:
            return Reason.NULL_BLOCK
        formats = {part.format for group in manifest.groups for shape in group.shapes for part in shape}
        if not any(name in KINDS and KINDS[name].scanned for name in formats):
            return Reason.OPAQUE
        return Reason.NOT_COVERED if manifest.not_covered else None

    def __repr__(self) -> str:
        return f"Seal(id={self.id!r}, worker={self.sender.worker!r}, tokens={self.num_tokens}, {self.status})"

    def to_bytes(self) -> bytes:
        return self._wire

    @property
    def _hash(self) -> str:
        """A sender confirms its seals by this, since a client could keep a real seal's id in a false one."""
        return sha256(self._wire).digest()[:SEAL_HASH_BYTES].hex()

    @cached_property
    def _wire(self) -> bytes:
        manifest = self._manifest.model_dump_json(exclude_none=True).encode()
        rest = b"".join([manifest, *chain(*self._digests)])
        body = (
            _PREAMBLE.pack(_MAGIC, VERSION, _PREAMBLE.size + len(rest) + _CHECKSUM_BYTES, len(manifest))
            + rest
        )
        return body + _checksum(body)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "Seal":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ValueError(f"a seal is read from bytes, not from {type(data).__name__}")
        if (size := memoryview(data).nbytes) > MAX_SEAL_BYTES:
            raise ValueError(f"not a seal: {size} bytes are past the limit of {MAX_SEAL_BYTES}")
        text, tables = _unwrapped(wire := bytes(data))
        try:
            manifest = Manifest.model_validate_json(text)
        except ValidationError as error:
            raise ValueError(f"the seal's manifest is invalid: {first_problem(error)}") from None
        digests, at = [], 0
        for group in manifest.groups:
            middle = at + (row := 8 * len(group.heads)) * group.num_ranges
            end = middle + row * len(group.layers)
            digests.append(Digest(tables[at:middle], tables[middle:end]))
            at = end
        if at != len(tables):
            raise ValueError(f"the seal's manifest calls for {at} bytes of digests, but it has {len(tables)}")
        vars(seal := cls(manifest, tuple(digests)))["_wire"] = wire  # a later release's may have more keys
        return seal


def checked_seals(seals: Iterable[Seal] | None) -> list[Seal]:
    if seals is None:
        return []
    if not isinstance(seals, Iterable) or isinstance(seals, bytes | str):
        raise ValueError(
            f"seals must be a list of Seal, one from each sending rank, not {type(seals).__name__}"
        )
    listed = list(islice(seals, MAX_SEALS + 1))
    if len(listed) > MAX_SEALS:
        raise ValueError(f"there are more than {MAX_SEALS} seals")
    for seal in listed:
        if not isinstance(seal, Seal):
            raise ValueError(f"{type(seal).__name__} is not a Seal: bytes go through Seal.from_bytes")
    return listed


def _checksum(body: bytes) -> bytes:
    # A seal that was damaged on its own way must not be taken for a damaged cache.
    return crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


def _unwrapped(data: bytes) -> tuple[bytes, bytes]:
    """Checks a seal's frame, and returns its manifest and its digests."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ValueError(f"not a seal: it does not start with {_MAGIC.decode()}")
    if len(data) < _PREAMBLE.size + _CHECKSUM_BYTES:
        raise ValueError(f"the seal is cut short: it has only {len(data)} bytes")
    _, version, length, manifest_length = _PREAMBLE.unpack_from(data)
    if version != VERSION:
        raise ValueError(f"the seal is in format version {version}, not {VERSION}: upgrade kvguard here")
    if len(data) < length:
        raise ValueError(f"the seal is cut short: it has {len(data)} of its {length} bytes")
    if len(data) > length:
        raise ValueError(f"the seal is {length} bytes long, but {len(data) - length} more follow it")
    body = data[:-_CHECKSUM_BYTES]
    if _checksum(body) != data[-_CHECKSUM_BYTES:]:
        raise ValueError("the seal is damaged: its checksum does not match")
    return body[_PREAMBLE.size : _PREAMBLE.size + manifest_length], body[_PREAMBLE.size + manifest_length :]
