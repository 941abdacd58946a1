"""Binds a kept digest to what its block means, as docs/formats.md says.

The low 64 bits are the block's digest, XORed with a tag of the format and the KV scales. Above them are a
hash of the tokens up to the block's end and one of the extra keys, each zero where the caller gave none.
"""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Literal

from kvguard.agents.fingerprint import Content
from kvguard.agents.scales import PackedScales, by_layer
from kvguard.agents.seal import layer_shape
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.layout import Layout

LOW = 2**64 - 1
_MAGIC, _FORMAT, _SCALES = 0x6B7667 << 40, 0xFFFF << 24, 0xFFFFFF
_TOKENS, _KEYS = LOW << 64, LOW << 128

Difference = Literal["bytes", "format", "kv_scales", "token_ids", "extra_keys"]


def format_tag(layout: Layout) -> int:
    parts = sorted({part[:3] for layer in layout.layers for part in layer_shape(layer)})
    text = " ".join([str(layout.tokens_per_row), *(f"{name} {kind} {size}" for name, kind, size in parts)])
    return _MAGIC | _hash(text.encode(), 2) << 24


def scales_tag(layout: Layout, scales: PackedScales) -> int:
    own = "".join(by_layer(scales, sorted(layout.layer_names))) if scales else ""
    return _hash(own.encode(), 3) if own else 0


def geometry_tag(layout: Layout) -> int:
    """Only pools with the same tag have comparable digests of a block."""
    facts = DIGEST_VERSION, layout.group, layout.block_size, layout.heads, format_tag(layout)
    return _hash(" ".join([*map(str, facts), *(layer.name for layer in layout.layers)]).encode(), 8)


def model_tag(keys: Mapping[str, str]) -> int:
    """Hashes the names and the values apart, since only keys that were made alike can be compared."""
    names = sorted(keys)
    return _hash("\0".join(names).encode(), 4) << 32 | _hash(
        "\0".join(map(keys.__getitem__, names)).encode(), 4
    )


def models_differ(one: int, other: int) -> bool:
    return one >> 32 == other >> 32 and one != other


def content_bits(layout: Layout, content: Content, start_token: int, num_blocks: int) -> Sequence[int]:
    """Returns the high bits for each block of a table that begins at `start_token`, if there are any."""
    keys = _hash("".join(content.keys.values()).encode(), 8) << 128 if content.keys else 0
    if (ids := content.token_ids) is None:
        return [keys] * num_blocks if keys else ()
    if layout.is_state:
        return [keys | _hash(ids.tobytes(), 8) << 64] * num_blocks
    size = layout.block_size * layout.tokens_per_row
    if start_token % size:
        raise ValueError(f"start_token must be the start of a block of {size} tokens, not {start_token}")
    if len(ids) < (stop := start_token + num_blocks * size):
        raise ValueError(
            f"token_ids has {len(ids)} ids, but the blocks end at token {stop}: give all from token 0"
        )
    running, bits = blake2b(ids[:start_token], digest_size=8), []
    for first in range(start_token, stop, size):
        running.update(ids[first : first + size])
        bits.append(keys | (int.from_bytes(running.digest(), "little") or 1) << 64)
    return bits


def difference(kept: int, total: int, tag: int, asked: int) -> Difference | None:
    """Compares a kept digest with a block's `total`, its pool's `tag`, and the content that is asked for."""
    # A digest of version 1 has no tag.
    if theirs := (kept ^ total) & LOW:
        if theirs & ~(_FORMAT | _SCALES) != _MAGIC:
            return "bytes"
        if (theirs ^ tag) & _FORMAT:
            return "format"
        if _differ(theirs, tag, _SCALES):
            return "kv_scales"
    if _differ(kept, asked, _TOKENS):
        return "token_ids"
    return "extra_keys" if _differ(kept, asked, _KEYS) else None


def completed(kept: int, asked: int) -> int:
    """Adds the content that is asked for, where the kept digest names none of its own."""
    return kept & LOW | (kept & _TOKENS or asked & _TOKENS) | (kept & _KEYS or asked & _KEYS)


def _differ(one: int, other: int, mask: int) -> bool:
    return bool(one & mask and other & mask and (one ^ other) & mask)


def _hash(data: bytes, size: int) -> int:
    return int.from_bytes(blake2b(data, digest_size=size).digest(), "little") or 1
