"""Tests the digest on hundreds of thousands of faults that are built to cancel."""

import pytest
import torch

from kvguard import KVPool
from kvguard.kernels import Job


@pytest.fixture(autouse=True)
def _any_backend(monkeypatch):
    monkeypatch.setenv("KVGUARD_BACKEND", "reference")


def row_sums(rows):
    """Returns the digest of each row of [token, byte]."""
    pool = KVPool.from_tensors({"layer": rows[None]}, "block token dim", "opaque")
    bounds = [edge for token in range(len(rows)) for edge in (token, token + 1)]
    (report,) = pool.start([Job((0,), bounds, (0,), True)])()
    return torch.frombuffer(bytearray(report.digest.by_range), dtype=torch.int64)


@pytest.mark.parametrize("bit", [0, 15, 31, 32, 63])
@pytest.mark.parametrize("fill", [0x00, 0x3C])
def test_one_bit_flipped_in_two_lanes_of_two_rows_of_constant_data_does_not_cancel(fill, bit):
    """A row key that is only XORed with a lane key lets about one such fault in 13,000 through."""
    rows = torch.full((128, 64), fill, dtype=torch.uint8)
    changes = []
    for lane in range(8):
        flipped = rows.clone()
        flipped[:, 8 * lane + bit // 8] ^= 1 << bit % 8
        changes.append(row_sums(flipped) - row_sums(rows))
    lanes, pairs = torch.combinations(torch.arange(8)), torch.combinations(torch.arange(128))
    one, other = torch.stack(changes)[lanes.T]
    # A bit that was set where its partner was clear changes the sum the other way, so try every sign.
    for in_row in (one + other, one - other):
        first, second = in_row[:, pairs[:, 0]], in_row[:, pairs[:, 1]]
        assert first.numel() > 200_000
        assert (first + second != 0).all()
        assert (first - second != 0).all()


@pytest.mark.parametrize("bit", [0, 31, 63])
def test_the_same_flips_in_two_heads_or_layers_of_constant_data_do_not_cancel(bit):
    """Heads and layers share their row keys, and only their weights tell them apart."""
    clean = torch.zeros(1, 1, 32, 8, dtype=torch.uint8)
    flipped = clean.clone()
    flipped[..., bit // 8] ^= 1 << bit % 8
    sums = []
    for values in (clean, flipped):
        pool = KVPool.from_tensors(
            {f"layers.{i}": values for i in range(32)}, "block token head dim", "opaque"
        )
        sums.append(
            torch.frombuffer(bytearray(pool.scan([0], digest=True).digest.by_layer), dtype=torch.int64)
        )
    changes = sums[1] - sums[0]
    assert len(torch.cat([changes, -changes]).unique()) == 2 * 32 * 32
