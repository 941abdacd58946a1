"""Tests each way in which the Triton kernels load a field."""

import random
from dataclasses import replace
from itertools import product

import pytest
import torch

from kvguard import KVPool
from kvguard.kernels import Job, selftest
from kvguard.kernels.gpu import abi
from kvguard.kernels.gpu.load_shapes import load_shape
from kvguard.layout import KINDS, Field, Layer, Layout
from kvguard.layout.reordered import dense
from tests.backends.test_agreement import random_field

STRIDED, TRANSPOSED = abi.STRIDED.value, abi.TRANSPOSED.value
# Each has a kind, an order, the sizes of its heads, rows and elements, and the shape that it must get.
FIELDS = {
    "ROCm's K": ("bf16", "H D/8 N D%8", (2, 16, 80), (16, 128, 1, STRIDED)),
    "ROCm's V": ("bf16", "H D N", (2, 16, 66), (2, 128, 1, TRANSPOSED)),
    "ROCm's V in fp8": ("fp8_e4m3fnuz", "H D N", (1, 24, 133), (1, 128, 1, TRANSPOSED)),
    "ROCm's shuffled V": ("f16", "H N/8 D N%8", (1, 32, 64), (2, 128, 1, TRANSPOSED)),
    "blocks of 8, transposed": ("fp8_e5m2", "D H N", (2, 8, 20), (1, 128, 1, TRANSPOSED)),
    "heads of 64 bytes": ("fp8_e4m3", "N H D", (9, 16, 48), (16, 128, 2, STRIDED)),
    "heads of 32 bytes": ("bf16", "H D/8 N D%8", (5, 16, 16), (16, 128, 4, STRIDED)),
    "NVFP4's scales": ("fp8_e4m3", "H N D", (11, 16, 12), (4, 64, 8, abi.GENERAL.value)),
    "NVFP4's swizzled scales": ("fp8_e4m3", "H N/4 D N%4", (7, 16, 8), (1, 32, 4, abi.GENERAL.value)),
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_shape_gives_the_references_answers_for_ranges_that_cut_its_loads(triton_device, monkeypatch, name):
    kind, order, (heads, rows, elements), shape = FIELDS[name]
    width = KINDS[kind].width
    page = heads * rows * elements * width
    field = Field("K", KINDS[kind], 0, 0, page, dense(order, width, H=heads, N=rows, D=elements))
    assert load_shape(field, 0, True) == shape
    source = torch.Generator().manual_seed(0)
    memory = torch.randint(1, 0x7C, (4 * page,), dtype=torch.uint8, generator=source)
    memory[2 * page - width : 2 * page] = 0x80 if "fnuz" in kind else 0xFF  # in the last row of block 1
    layout, buffers = Layout((Layer("layers.0", (field,)),), 4), [memory.to(triton_device).untyped_storage()]
    bounds = (3, 5, 5, rows + 1, rows + 2, 2 * rows - 1), (2 * rows - 1, 2 * rows + 3)
    jobs = [Job([3, 1, 0], own, (0,), True) for own in bounds]
    reports = KVPool(layout, buffers).start(jobs)()
    assert [report.clean for report in reports] == [True, False]
    monkeypatch.setenv("KVGUARD_BACKEND", "reference")
    assert reports == KVPool(layout, buffers).start(jobs)()


def offsets(field, role, step=1):
    digits = product(*(range(0, size * stride, stride) for size, stride in field.along(role)))
    return list(map(sum, digits))[::step]


def test_every_load_is_aligned_to_its_size():
    """The interpreter does not mind a load that is not, and a GPU stops."""
    rng, seen = random.Random(0), set()
    for _ in range(4000):
        kind, axes, span = random_field(rng, rng.choice([1, 4, 8, 16, 24]))
        field = Field("K", kind, 0, 0, -(-span // (unit := rng.choice([1, 8, 16, 16]))) * unit, axes)
        field, address = (
            replace(field, allow_neg_inf=rng.random() < 0.1),
            rng.choice([64, 64, 64, 66, 68, 72]),
        )
        seen.add(shape := load_shape(field, address, True))
        tokens = abi.TOKEN_RUN.value if shape.order == TRANSPOSED else 1
        starts = offsets(field, "element", max(shape.load // kind.width, 1))
        each = address, field.block_stride, *offsets(field, "head"), *offsets(field, "row", tokens), *starts
        assert not any(offset % (shape.load * tokens) for offset in each), field
    assert seen == set(abi.LOAD_SHAPES)


@pytest.mark.parametrize("all_shapes", [False, True])
def test_the_self_test_has_a_field_for_each_shape(all_shapes):
    fields = selftest._fields(selftest._BASIC + selftest._FURTHER * all_shapes, 0)
    shapes = {load_shape(field, field.offset, all_shapes) for field in fields}
    assert shapes == set(abi.LOAD_SHAPES if all_shapes else abi.BASIC_SHAPES)
