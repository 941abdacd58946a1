"""The CPU backend's formats, on bytes that vLLM's own kernel wrote."""

import pytest
import torch
from vllm.platforms import current_platform

from kvguard import KVPool
from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.vllm.formats import cache_layers
from kvguard.integrations.vllm.specs import LayerSpec, Platform

CASES = [(isa, "auto", dtype) for isa in ("vec", "vec16") for dtype in (torch.float32, torch.bfloat16)]
if torch.cpu._is_avx512_supported():
    CASES += [("vec", "fp8", torch.float8_e4m3fn), ("vec", "fp8_e5m2", torch.float8_e5m2)]
if torch.cpu._is_amx_tile_supported():
    CASES += [("amx", "auto", torch.bfloat16)]


@pytest.mark.parametrize(("isa", "cache_dtype", "stored"), CASES)
def test_a_cache_digests_as_the_keys_and_values_that_went_in(isa, cache_dtype, stored):
    current_platform.import_kernels()
    quantised = cache_dtype != "auto"
    # [kv, token, head, element], in values that every format holds exactly
    kv = 2.0 ** torch.randint(-3, 4, (2, 45, 2, 64), generator=torch.Generator().manual_seed(0))
    cache = torch.zeros(4, 2, 32, 128, dtype=torch.uint8 if quantised else stored)
    halves = cache.view(4, 2, 64, 64).chunk(2, dim=2)
    given = kv.to(torch.bfloat16 if quantised else stored)
    torch.ops._C.cpu_attn_reshape_and_cache(*given, *halves, torch.arange(32, 77), isa, 1.0, 1.0, cache_dtype)

    layer = LayerSpec("a", 0, cache, backend="CPUAttentionBackend", cache_dtype=cache_dtype, isa=isa, heads=2)
    (pool,) = WorkerPools(cache_layers(layer, CacheGroup(32), Platform(), 4), [CacheGroup(32)]).pools
    plain = KVPool.from_tensors({"a": kv.to(stored)[None]}, "block kv token head dim")
    assert pool.scan([1, 2], 45, digest=True) == plain.scan([0], digest=True)
