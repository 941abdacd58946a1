"""Computes the digest's keys, as docs/formats.md defines them. They are a wire format: never change them."""

from hashlib import blake2b

from kvguard.layout import Field, Layer

DIGEST_VERSION = 1
WORD_KEY_STEP = 0x9E3779B9
ROW_KEY_START = 0x6A09E667


def head_weights(layer: Layer, field: Field) -> list[int]:
    """Returns an odd 64-bit weight for each head of the field."""
    names = [text.encode() for text in (layer.name, field.part)]
    prefix = b"".join(len(name).to_bytes(4, "little") + name for name in names)
    hashes = (blake2b(prefix + head.to_bytes(4, "little"), digest_size=8) for head in field.heads)
    return [int.from_bytes(each.digest(), "little") | 1 for each in hashes]


def as_int64(number: int) -> int:
    return number - (number >> 63 << 64)
