"""Runs every format through every backend, on bytes from an independent encoder."""

import pytest
import torch

from kvguard import KVPool, Part
from kvguard.kernels import Job
from kvguard.layout.formats import FORMATS
from tests.caches import interpreted
from tests.formats.encoders import ENCODED, NANS
from tests.formats.ranks import logical, pool_of


def digest_of_plain_parts(kv, monkeypatch):
    """Digests the same rows with no format at all: one block, and one tensor for each part."""
    with monkeypatch.context() as patch:
        patch.setenv("KVGUARD_BACKEND", "reference")
        tensors = {
            layer: {name: Part(values[None]) for name, values in parts.items()} for layer, parts in kv.items()
        }
        return KVPool.from_tensors(tensors, "block head token dim", "bytes").scan([0], digest=True).digest


def test_every_named_format_has_an_encoder():
    assert {str(each.format).partition(":")[0] for each in ENCODED.values()} >= FORMATS.keys()


@pytest.mark.parametrize("name", ENCODED)
def test_every_byte_is_where_the_format_says_and_healthy_bytes_are_no_alarm(device, monkeypatch, name):
    encoded = ENCODED[name]
    size, heads = encoded.block_sizes[-1 if len(encoded.block_sizes) < 3 else 1], 1 if encoded.one_head else 2
    rows = 7 if interpreted() else size + 7
    kv = logical(encoded, 1 if interpreted() else 13, heads, rows)
    blocks = range(-(-rows // size), 0, -1)
    report = pool_of(encoded, kv, blocks, size, device=device).scan(blocks, rows, digest=True)
    assert report.clean
    assert report.digest == digest_of_plain_parts(kv, monkeypatch)
    unscanned = {part: size for part, (kind, size) in encoded.parts.items() if kind not in NANS}
    assert set(report.unscanned.get("layers.0", ())) == unscanned.keys()
    assert report.unscanned_bytes == len(kv) * heads * rows * sum(unscanned.values())


@pytest.mark.parametrize("name", ENCODED)
def test_a_nan_in_each_field_is_found_and_placed(device, name):
    encoded = ENCODED[name]
    size, head = encoded.block_sizes[-1], 0 if encoded.one_head else 1
    scanned = [(part, NANS[kind]) for part, (kind, _) in encoded.parts.items() if kind in NANS]
    kv = logical(encoded, 1, head + 1, 16)
    for number, (part, nan) in enumerate(scanned):
        kv["layers.0"][part][head, 4 * number + 1, -len(nan) :] = torch.tensor(nan)
    pool = pool_of(encoded, kv, [2], size, device=device)
    jobs = [Job([2], (4 * number, 4 * number + 4), (0,), True) for number in range(len(scanned))]
    found = [
        [(each.parts, each.token, each.head, each.nan) for each in report.findings]
        for report in pool.start(jobs)()
    ]
    assert found == [[((part,), 4 * number + 1, head, 1)] for number, (part, _) in enumerate(scanned)]
