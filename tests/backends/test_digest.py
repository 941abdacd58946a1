"""Tests each of the digest's promises."""

from hashlib import blake2b
from itertools import permutations

import pytest
import torch

from kvguard import KVPool
from tests.caches import DIMS, Paged, bits, interpreted, request

BLOCKS = [7, 3, 9]


def written_from_the_docs(layer, part, head, token, row):
    """Implements the digest of docs/formats.md in plain Python, sharing no code with the package."""

    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    def u32(number):
        return number.to_bytes(4, "little")

    layer, part = layer.encode(), part.encode()
    label = blake2b(u32(len(layer)) + layer + u32(len(part)) + part + u32(head), digest_size=8).digest()
    row_key = [mix(2 * token + j + 0x6A09E667) | 1 for j in (0, 1)]
    row += bytes(-len(row) % 8)
    x = [
        (int.from_bytes(row[4 * w : 4 * w + 4], "little") + row_key[w % 2] * (mix((w + 1) * 0x9E3779B9) | 1))
        % 2**32
        for w in range(len(row) // 4)
    ]
    weight = int.from_bytes(label, "little") | 1
    return weight * sum(low * high + low + high * 2**32 for low, high in zip(x[::2], x[1::2], strict=True))


# name, first head, tokens, row bytes, total. These pin a wire format: never change one.
GOLDEN = [
    ("layers.0", 0, 1, 8, 0xB5AA6CB9682924AC),
    ("layers.0", 0, 16, 256, 0x4EEDC3477677680E),
    ("model.layers.31.self_attn.attn", 6, 37, 128, 0x1D9D5F5420ED4878),
    ("层.7", 1, 5, 13, 0x3FD2254EF89B7B87),
]


@pytest.mark.parametrize(("name", "first_head", "tokens", "row_bytes", "total"), GOLDEN)
def test_golden_vectors(device, name, first_head, tokens, row_bytes, total):
    values = (
        (torch.arange(2 * tokens * 2 * row_bytes) * 7 % 251).to(torch.uint8).view(2, 1, tokens, 2, row_bytes)
    )
    pool = KVPool.from_tensors({name: values.to(device)}, DIMS, "opaque", first_head)
    assert pool.scan([0], digest=True).digest.total == total
    rows = (
        written_from_the_docs(
            name, part, first_head + head, token, bytes(values[side, 0, token, head].tolist())
        )
        for side, part in enumerate("KV")
        for token in range(tokens)
        for head in range(2)
    )
    assert sum(rows) % 2**64 == total


@pytest.mark.parametrize("row_bytes", [4, 20])
def test_digest_depends_on_every_bit(device, row_bytes):
    flips = torch.zeros(8 * row_bytes + 1, 1, row_bytes, dtype=torch.uint8)
    for bit in range(8 * row_bytes):
        flips[bit, 0, bit // 8] = 1 << bit % 8
    pool = KVPool.from_tensors({"layer": flips.to(device)}, "block token dim", "opaque")
    assert len({pool.scan([block], digest=True).digest.total for block in range(len(flips))}) == len(flips)


def test_digest_depends_on_the_layers_name(device):
    kv = request(layers=2)
    swapped = {"layers.0": kv["layers.1"], "layers.1": kv["layers.0"]}
    assert Paged(swapped, BLOCKS, device=device).total != Paged(kv, BLOCKS, device=device).total


@pytest.mark.parametrize("axis", range(4), ids=["field", "token", "head", "element"])
def test_digest_depends_on_position(device, axis):
    kv = request(layers=1)
    # Elements move by a whole 64-bit lane, which a sum that ignored lanes' places would miss.
    moved = {name: values.roll(4 if axis == 3 else 1, axis) for name, values in kv.items()}
    assert Paged(moved, BLOCKS, device=device).total != Paged(kv, BLOCKS, device=device).total


def test_digest_depends_on_the_global_head(device):
    assert len({Paged(request(), BLOCKS, device=device, head_offset=first).total for first in (0, 4)}) == 2


def test_digest_ignores_block_ids(device):
    assert Paged(request(), BLOCKS, device=device).total == Paged(request(), [0, 12, 1], device=device).total


def test_digest_ignores_block_size(device):
    totals = {Paged(request(), range(40), size, device=device).total for size in (1, 7, 16, 32, 256)}
    assert len(totals) == 1


def test_digest_ignores_the_order_of_layers(device):
    kv = request(layers=5)
    assert (
        Paged(dict(reversed(kv.items())), BLOCKS, device=device).total
        == Paged(kv, BLOCKS, device=device).total
    )


@pytest.mark.parametrize("format", ["f32", "bf16", "fp8_e4m3"])
def test_digest_ignores_physical_order_device_and_backend(device, monkeypatch, format):
    kv = request(layers=4, heads=2, format=format)
    orders = [" ".join(order) for order in permutations(DIMS.split())][:: 37 if interpreted() else 7]
    totals = {Paged(kv, BLOCKS, order=order, device=device).total for order in orders}
    monkeypatch.setenv("KVGUARD_BACKEND", "reference")
    assert totals == {Paged(kv, BLOCKS).total}


def test_digest_ignores_slots_past_the_last_token(device):
    cache = Paged(request(), BLOCKS, device=device)
    before = cache.total
    cache.put(1.0, layer=0, token=40)
    assert cache.total == before


def test_shards_of_heads_and_of_layers_add_up(device):
    kv = request(layers=6)
    shards = [
        Paged({name: kv[name][:, :, first:last] for name in names}, BLOCKS, device=device, head_offset=first)
        for names in (list(kv)[:4], list(kv)[4:])
        for first, last in ((0, 1), (1, 4))
    ]
    assert sum(shard.total for shard in shards) % 2**64 == Paged(kv, BLOCKS, device=device).total


def test_paired_sign_flips_do_not_cancel(device):
    """Each pair leaves a plain sum as it was, and the four leave one weighted by position."""
    kv = {"layers.0": torch.ones(2, 16, 1, 64, dtype=torch.bfloat16)}
    kv["layers.0"][:, :, :, [7, 11]] *= -1
    totals = set()
    for elements in ([], [3, 7], [11, 15], [3, 7, 11, 15]):
        cache = Paged(kv, [0], device=device)
        bits(cache.row(0, token=5))[elements] ^= -0x8000
        totals.add(cache.total)
    assert len(totals) == 4
