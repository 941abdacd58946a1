"""Compares each backend with torch's conversion to float32, on every code of every format."""

import pytest
import torch

from kvguard import KVPool
from kvguard.kernels import Job
from kvguard.layout import KINDS, Axis, Field, Layer, Layout
from tests.caches import DTYPES, INTEGERS, bits, interpreted

FORMATS = {**DTYPES, "e8m0": torch.float8_e8m0fnu}
F32_EDGES = [
    0,
    1,
    0x007FFFFF,
    0x3F800000,
    0x7F007F80,
    0x7F7FFFFF,
    0x7F800000,
    0x7F800001,
    0x7FC00000,
    0x7FFFFFFF,
]


def codes(format):
    dtype = FORMATS[format]
    numbers = torch.arange(256**dtype.itemsize) if dtype.itemsize < 4 else torch.tensor(F32_EDGES)
    if dtype.itemsize == 4:
        numbers = torch.cat([numbers, numbers + 2**31])
    values = numbers.to(INTEGERS[dtype.itemsize])
    return values, values.view(dtype).float()


def in_rows(values):
    """Returns the values as one block, padded with zeros."""
    return torch.nn.functional.pad(values, (0, -len(values) % 1024)).view(1, 16, -1)


def make_pool(blocks, format, device):
    return KVPool.from_tensors(
        {"layer": blocks.contiguous().to(device).view(torch.uint8)}, "block token dim", format
    )


@pytest.mark.parametrize("format", FORMATS)
def test_each_bad_code_is_counted_as_what_it_is_and_no_other_code_is(device, format):
    values, floats = codes(format)
    bad = ~floats.isfinite()
    report = make_pool(values[bad, None, None], format, device).scan(range(int(bad.sum())))
    expected = [(int(each.isnan()), int(each.isinf())) for each in floats[bad]]
    assert expected
    assert [(finding.nan, finding.inf) for finding in report.findings] == expected
    (whole,) = make_pool(in_rows(values), format, device).scan([0]).findings
    assert (whole.nan, whole.inf) == (floats.isnan().sum(), floats.isinf().sum())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("digest", [False, True])
def test_no_finite_code_raises_a_flag(device, format, digest):
    values, floats = codes(format)
    # Had pass one flagged anything, the scan would be skipped as cache_changed when pass two disagreed.
    assert make_pool(in_rows(values[floats.isfinite()]), format, device).scan([0], digest=digest).clean


@pytest.mark.parametrize("format", FORMATS)
def test_each_bad_code_raises_the_flag_on_its_own(device, format):
    values, floats = codes(format)
    bad = values[~floats.isfinite()]
    width = 16 if interpreted() else 83
    rows = values[floats.isfinite()][-1].repeat(len(bad), 1, width)
    rows[range(len(bad)), 0, torch.arange(len(bad)) % width] = bad
    jobs = [Job((block,), (0, 1), (0,), False) for block in range(len(bad))]
    assert all(first.suspects for first in make_pool(rows, format, device)._backend.start(jobs, False)())


@pytest.mark.parametrize("format", ["f32", "f16", "bf16", "fp8_e5m2"])
def test_a_field_may_allow_minus_infinity_and_nothing_else(device, format):
    values = torch.tensor([-torch.inf, torch.inf, torch.nan, torch.nan]).to(DTYPES[format])
    bits(values)[3] = bits(values)[0] + 1  # the NaN next to -Inf
    kind = KINDS[format]
    axes = (Axis("row", 1, 0), Axis("element", 1, kind.width))
    field = Field("scores", kind, 0, 0, kind.width, axes, allow_neg_inf=True)
    pool = KVPool(Layout((Layer("state", (field,)),), 4), [values.to(device).untyped_storage()])
    counts = [[(found.nan, found.inf) for found in pool.scan([block]).findings] for block in range(4)]
    assert counts == [[], [(0, 1)], [(1, 0)], [(1, 0)]]
