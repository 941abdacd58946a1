"""Seal: what a sender says of the blocks that it offers. docs/formats.md defines its bytes."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from struct import Struct
from zlib import crc32

from pydantic import ValidationError

from kvguard.agents.manifest import Manifest
from kvguard.agents.verdict import Status
from kvguard.events import Identity
from kvguard.events.record import first_problem
from kvguard.layout import KINDS
from kvguard.pool import Digest

VERSION = 1
MAX_SEAL_BYTES = 4 << 20
MAX_SEALS = 1024  # for one request
_MAGIC = b"KVGS"
_PREAMBLE = Struct("<4sHII")  # magic, version, length of the seal, length of the manifest
_CHECKSUM_BYTES = 4


@dataclass(frozen=True, repr=False)
class Seal:
    """Made by `Sender.seal` or `Seal.from_bytes`. It holds no KV values and no token ids."""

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
        """The sender's own NaN result. A seal that is `corrupt` must still be sent: it settles the blame."""
        if any(group.non_finite for group in self._manifest.groups):
            return "corrupt"
        return "unverified" if self.reason else "ok"

    @property
    def reason(self) -> str | None:
        """Why the sender scanned nothing, if so."""
        manifest = self._manifest
        if manifest.failure or not manifest.num_tokens:
            return manifest.failure or "empty"
        formats = {part.format for group in manifest.groups for shape in group.shapes for part in shape}
        return None if any(name in KINDS and KINDS[name].scanned for name in formats) else "opaque"

    def __repr__(self) -> str:
        return f"Seal(id={self.id!r}, worker={self.sender.worker!r}, tokens={self.num_tokens}, {self.status})"

    def to_bytes(self) -> bytes:
        manifest = self._manifest.model_dump_json(exclude_none=True).encode()
        rest = b"".join([manifest, *(table for digest in self._digests for table in digest)])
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
        text, tables = _unwrapped(bytes(data))
        try:
            manifest = Manifest.model_validate_json(text)
        except ValidationError as error:
            raise ValueError(f"the seal's manifest is invalid: {first_problem(error)}") from None
        digests, at = [], 0
        for group in manifest.groups:
            middle = at + 8 * len(group.heads) * group.num_ranges
            end = middle + 8 * len(group.heads) * len(group.layers)
            digests.append(Digest(tables[at:middle], tables[middle:end]))
            at = end
        if at != len(tables):
            raise ValueError(f"the seal's manifest calls for {at} bytes of digests, but it has {len(tables)}")
        return cls(manifest, tuple(digests))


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
    """The manifest and the digests."""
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
