import subprocess
import sys

import pytest
import torch

import kvguard
from kvguard import KVPool
from tests.caches import DIMS, Paged, request


def zeros(*shape, dtype=torch.bfloat16):
    return {"layers.0": torch.zeros(shape or (2, 10, 16, 2, 8), dtype=dtype)}


@pytest.mark.parametrize(
    ("blocks", "tokens", "cause"),
    [
        ([3, 10], None, "block id 10 is out of range.*0 to 9"),
        ([-1], None, "block id -1 is out of range"),
        ([2**70], None, "out of range"),
        (torch.ones(10, dtype=torch.bool), None, "mask of booleans"),
        ([1.0], None, "whole numbers"),
        ([[1, 2]], None, "flat sequence"),
        (None, None, "block ids"),
        ([1, 2], 33, "33 tokens do not fit in 2 blocks of 16"),
        ([1], -1, "num_tokens must be at least 0"),
        ([1], 1.5, "num_tokens must be a whole number"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(blocks, tokens, cause):
    with pytest.raises(ValueError, match=cause):
        KVPool.from_tensors(zeros(), DIMS).scan(blocks, tokens)


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        (zeros(dtype=torch.uint8), {}, "'layers.0' is uint8.*pass format="),
        (zeros(dtype=torch.int8), {"format": "fp8"}, "ambiguous"),
        (zeros(dtype=torch.uint8), {"format": "fp9"}, "unknown format 'fp9'"),
        (zeros(dtype=torch.int32), {}, "int32, which is no cache format"),
        (zeros(), {"format": "fp8_e5m2"}, "bfloat16, which is not the format"),
        (zeros(2, 4, 16, 2, 7, dtype=torch.uint8), {"format": "bf16"}, "cannot hold bf16"),
        (zeros(), {"dims": "block token dim"}, "has 5 axes.*dims names 3"),
        (zeros(), {"dims": "block kv token head dim"}, "kv axis size 10"),
        (zeros(), {"dims": "kv block token heads dim"}, "unknown axis 'heads'"),
        (zeros(), {"dims": "kv block token dim dim"}, "twice"),
        (zeros(), {"dims": "kv block head dim"}, "no 'token' axis"),
        (zeros(), {"dims": None}, "dims must"),
        (zeros(), {"head_offset": -1}, "head_offset"),
        (zeros(2, 0, 16, 2, 8), {}, "no blocks"),
        (zeros(2, 4, 16, 2, 0), {}, "is empty"),
        ({}, {}, "at least one"),
        ({"a": 1}, {}, "not a dense tensor"),
        ({"a": [1]}, {}, "not a pair of K and V"),
        ({**zeros(), "b": torch.zeros(2, 9, 16, 2, 8)}, {}, "differ in their number of blocks"),
        ({**zeros(), "b": torch.zeros(2, 10, 8, 2, 8)}, {}, "8 tokens a block"),
    ],
)
def test_a_bad_pool_is_refused_with_its_cause(tensors, options, cause):
    with pytest.raises(ValueError, match=cause):
        KVPool.from_tensors(tensors, **{"dims": DIMS, **options})


def test_an_unknown_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("KVGUARD_BACKEND", "fast")
    with pytest.raises(ValueError, match="KVGUARD_BACKEND is 'fast'"):
        KVPool.from_tensors(zeros(), DIMS)


def test_names_may_be_typed_loosely():
    tensors = zeros(dtype=torch.uint8)
    tensors["layers.0"][0, 1] = 0x80
    assert not KVPool.from_tensors(tensors, " KV, Block, token  head dim\n", " FP8_E4M3FNUZ ").scan([1]).clean


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e4m3fnuz", "fp8_e5m2", "bf16"])
def test_bytes_with_a_format_are_read_as_the_typed_tensor_is(format):
    cache = Paged(request(format=format), [7, 3, 9])
    cache.put(torch.nan, 2, token=17)
    as_bytes = {name: tensor.view(torch.uint8) for name, tensor in cache.tensors.items()}
    assert KVPool.from_tensors(as_bytes, DIMS, format).scan([7, 3, 9], 40, digest=True) == cache.scan()


def test_opaque_bytes_are_reported_as_not_scanned():
    tensors = {"layers.0": torch.full((2, 4, 16, 2, 8), 0xFF, dtype=torch.uint8)}
    report = KVPool.from_tensors(tensors, DIMS, "opaque").scan([1], 10)
    assert (report.scanned_bytes, report.unscanned_bytes) == (0, 10 * 2 * 2 * 8)
    assert (report.findings, report.unscanned) == ([], {"layers.0": ("K", "V")})


def test_the_cache_is_read_in_place_wherever_it_moves():
    tensors = zeros()
    pool = KVPool.from_tensors(tensors, DIMS)
    tensors["layers.0"].share_memory_()[1, 4, 3, 1, 2] = torch.inf
    assert [(found.block, found.inf) for found in pool.scan(torch.arange(10)).findings] == [(4, 1)]


def test_memory_that_shrank_is_an_error_and_no_crash():
    tensors = zeros()
    pool = KVPool.from_tensors(tensors, DIMS)
    tensors["layers.0"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its memory holds 0"):
        pool.scan([9])


@pytest.mark.parametrize("module", ["kvguard", "kvguard.cli", "kvguard.collector"])
def test_importing_loads_nothing_heavy(module):
    code = f"import sys, {module}; print(sorted(sys.modules.keys() & {{'torch', 'nixl', 'numpy'}}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_every_exported_name_exists():
    assert [getattr(kvguard, name).__name__ for name in kvguard.__all__] == kvguard.__all__
