"""Compares each kernel with the reference, over seeded random fields, strides and ranges."""

import random
from itertools import pairwise
from math import prod

import pytest
import torch

from kvguard import KVPool
from kvguard.kernels import DeviceIds, Job
from kvguard.layout import KINDS, Axis, Field, Layer, Layout
from tests.caches import DIMS, DTYPES, Paged, bits, interpreted, request


def split(rng, role, size):
    """Returns one axis, or two digits as in a tiled layout."""
    inner = rng.choice([digit for digit in (1, 2, 4, 8, 16) if size % digit == 0])
    return [(role, size // inner), (role, inner)] if rng.random() < 0.4 else [(role, size)]


def random_field(rng, rows):
    """Returns a field's kind, its axes and the bytes that a block of it spans."""
    kind = rng.choice(list(KINDS.values()))
    elements = rng.choice([1, 2, 3, 4, 7, 8, 16, 24, 40, 51, 64, 80, 128, 300])
    digits = [
        *split(rng, "head", rng.choice([1, 2, 3])),
        *split(rng, "row", rows),
        *split(rng, "element", elements),
    ]
    order = list(range(len(digits)))
    rng.shuffle(order)
    innermost = rng.choice(["element", "element", "row", None])
    last = [max(i for i, (role, _) in enumerate(digits) if role == innermost)] if innermost else []
    if innermost == "element" and rng.random() < 0.5:  # rows right behind the elements' last digit
        last.append(max(i for i, (role, _) in enumerate(digits) if role == "row"))
    strides, span = {}, kind.width
    for index in last + [i for i in order if i not in last]:
        strides[index] = span
        span = span * digits[index][1] + rng.choice([0] * 7 + [1, 6])
    return kind, tuple(Axis(role, size, strides[i]) for i, (role, size) in enumerate(digits)), span


def random_layout(rng):
    rows, blocks = rng.choice([1, 3, 16, 16, 32, 48, 160][: 4 if interpreted() else None]), rng.randint(1, 5)
    shapes = [[random_field(rng, rows) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 2))]
    layers, sizes = [], []
    for number in range(rng.choice([1, 2, 4, 5, 9, 14][: 2 if interpreted() else None])):
        shape = shapes[0] if rng.random() < 0.8 else rng.choice(shapes)
        page, offset, fields = sum(span for *_, span in shape), rng.choice([0, 0, 1, 2]), []
        for part, (kind, axes, span) in enumerate(shape):
            fields.append(
                Field(f"part{part}", kind, number, offset, page, axes, 2 + part, allow_neg_inf=part == 2)
            )
            offset += span
        layers.append(Layer(f"layers.{number}", tuple(fields)))
        # The buffer has no byte to spare, so that a sanitizer sees any read past the end.
        sizes.append(max(field.end(blocks) for field in fields))
    return Layout(tuple(layers), blocks), sizes


def random_job(rng, layout):
    blocks = [rng.randrange(layout.num_blocks) for _ in range(rng.randint(1, 4))]
    capacity = len(blocks) * layout.block_size
    cuts = sorted(
        {
            0,
            rng.choice([capacity, rng.randint(1, capacity)]),
            *rng.sample(range(capacity), min(capacity, rng.randint(0, 3))),
        }
    )
    bounds = [edge for i in range(len(cuts) - 1) if rng.random() < 0.85 for edge in cuts[i : i + 2]]
    layers = [index for index in range(len(layout.layers)) if rng.random() < 0.9]
    if rng.random() < 0.2:
        edges = range(0, capacity + 1, layout.block_size)
        bounds = [edge for pair in pairwise(edges) for edge in pair]
        return Job(blocks, bounds, layers, True, positions=[rng.choice([0, 1, 1023]) for _ in blocks])
    return Job(blocks, bounds, layers, rng.random() < 0.7)


# The last two seeds draw large layouts, which take Triton's interpreter a minute.
@pytest.mark.parametrize(
    "seed", [0, 1, 3, 5, 6, 7, *(pytest.param(n, marks=pytest.mark.long) for n in (2, 4))]
)
def test_kernels_agree_with_the_reference_on_any_field(kernel_device, monkeypatch, seed):
    rng, source = random.Random(seed), torch.Generator().manual_seed(seed)
    outcomes = set()
    for attempt in range(40):
        if attempt >= (5 if interpreted() else 12) and len(outcomes) == 2:
            break
        layout, sizes = random_layout(rng)
        # These bytes are finite in every format at any alignment. A few are then overwritten.
        memory = [torch.randint(1, 0x7C, (size,), dtype=torch.uint8, generator=source) for size in sizes]
        for _ in range(rng.choice([0, 3, 30])):
            each = rng.choice(memory)
            at = rng.randrange(len(each))
            each[at : at + rng.randint(1, 4)] = rng.choice([0xFF, 0x80, 0x7C, 0xFC])
        buffers = [each.to(kernel_device).untyped_storage() for each in memory]
        jobs = [random_job(rng, layout) for _ in range(2)]
        reports = KVPool(layout, buffers).start(jobs)()
        with monkeypatch.context() as patch:
            patch.setenv("KVGUARD_BACKEND", "reference")
            assert reports == KVPool(layout, buffers).start(jobs)(), (layout, jobs)
        outcomes |= {report.clean for report in reports}
    assert outcomes == {True, False}


@pytest.mark.parametrize("format", DTYPES)
def test_findings_are_where_the_faults_were_put_in_any_axis_order(device, format):
    rng = random.Random(format)
    for _ in range(2 if interpreted() else 6):
        block_size, heads, dim = rng.choice([1, 5, 16, 32]), rng.randint(1, 3), rng.choice([1, 8, 33, 64])
        tokens = rng.randint(1, 3 * block_size)
        order = " ".join(rng.sample(DIMS.split(), 5))
        kv = request(tokens, 5, heads, dim, format)
        cache = Paged(kv, rng.sample(range(6), 3), block_size, order, device=device, head_offset=4)
        assert cache.scan().clean, "slots past the last token hold NaN, and are no finding"

        layer, token, head, side = (
            rng.randrange(5),
            rng.randrange(tokens),
            rng.randrange(heads),
            rng.randrange(2),
        )
        cache.put(torch.nan, layer, token, head, side, rng.randrange(dim))
        (found,) = cache.scan().findings
        assert (found.layer, found.block) == (f"layers.{layer}", cache.blocks[token // block_size])
        assert (found.nan, found.inf, found.token, found.head, found.parts) == (
            1,
            0,
            token,
            4 + head,
            ("KV"[side],),
        )


@pytest.mark.parametrize("order", ["block token dim", "block dim token"])
@pytest.mark.parametrize("shape", [(16, 24), (2, 7), (3, 4)])
@pytest.mark.parametrize("format", ["bf16", "fp8_e4m3"])
def test_no_element_is_overlooked(device, format, shape, order):
    cells = prod(shape)
    blocks = torch.zeros(cells, cells).fill_diagonal_(torch.nan).view(cells, *shape).to(DTYPES[format])
    blocks = (blocks if order.endswith("dim") else blocks.transpose(1, 2)).contiguous().to(device)
    pool = KVPool.from_tensors({"layer": blocks}, order)
    jobs = [Job((block,), (0, shape[0]), (0,), block % 2 == 0) for block in range(cells)]
    assert all(first.suspects for first in pool._backend.start(jobs[:: 7 if interpreted() else 1], False)())
    some = range(0, cells, 7 if interpreted() else 1)
    assert [found.token % shape[0] for found in pool.scan(some).findings] == [
        cell // shape[1] for cell in some
    ]


def test_counts_and_first_place_cover_both_k_and_v(device):
    cache = Paged(request(), [7, 3, 9], device=device)
    cache.put(torch.nan, 1, token=20, head=0, kv=0)
    cache.put(torch.inf, 1, token=18, head=3, kv=0)
    cache.put(-torch.inf, 1, token=18, head=2, kv=1)
    cache.put(torch.nan, 3, token=39)
    found = [(f.layer, f.block, f.nan, f.inf, f.token, f.head, f.parts) for f in cache.scan().findings]
    assert found == [("layers.1", 3, 1, 2, 18, 2, ("K", "V")), ("layers.3", 9, 1, 0, 39, 0, ("K",))]


@pytest.mark.parametrize("order", [DIMS, "head block dim kv token"])
@pytest.mark.parametrize("format", ["f32", "fp8_e4m3"])
def test_zeroing_touches_only_the_named_blocks(device, format, order):
    cache = Paged(request(layers=2, heads=5, dim=19, format=format), [0, 1, 2], order=order, device=device)
    expected = {name: bits(tensor).clone() for name, tensor in cache.tensors.items()}
    cache.pool.zero([1, 3])
    for name, tensor in cache.tensors.items():
        expected[name][:, [1, 3]] = 0
        assert torch.equal(bits(tensor), expected[name])


@pytest.mark.parametrize("zero", [False, True])
def test_a_scrub_counts_each_blocks_faults_and_leaves_none_if_it_may_zero(device, zero):
    cache = Paged(request(tokens=64, layers=2, heads=5), [3, 0, 2, 1], device=device)
    cache.put(torch.nan, layer=1, token=3, head=4, kv=1)
    cache.put(torch.inf, layer=1, token=9)
    cache.put(torch.nan, layer=0, token=47, head=2)
    cache.put(torch.nan, layer=0, token=48)  # in a block that is not named
    before = {name: bits(tensor).clone() for name, tensor in cache.tensors.items()}
    on_device = zero and cache.pool.is_async
    blocks = DeviceIds(torch.tensor([3, 0, 2], device=device)) if on_device else [3, 0, 2]
    job = Job(blocks, (0, 48), (0, 1), False)
    (report,) = cache.pool.reports([job], cache.pool.scrub([job], zero)())
    found = [(f.layer, f.block, f.nan, f.inf, f.token, f.head) for f in report.findings]
    assert found == [("layers.0", 2, 1, 0, 47, 2), ("layers.1", 3, 1, 1, 3, 4)]
    assert cache.pool.scan([3, 0, 2]).clean == zero
    untouched = [0, 1, 4] if zero else slice(None)
    for name, tensor in cache.tensors.items():
        assert torch.equal(bits(tensor)[:, untouched], before[name][:, untouched])


def test_addresses_past_4_gib_are_reached(device):
    """Only the pages that are touched take host memory."""
    stride = (1 << 31) + 4096
    memory = torch.empty(2 * stride + 256, dtype=torch.uint8, device=device).as_strided(
        (3, 4, 64), (stride, 64, 1)
    )
    memory.zero_()[2, 3, 63] = 0x7F
    pool = KVPool.from_tensors({"layer": memory}, "block token dim", "fp8_e4m3")
    assert [(found.block, found.token) for found in pool.scan([1, 2, 0]).findings] == [(2, 7)]
