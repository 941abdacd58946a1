"""SGLang's own pool classes, made on a CPU. When the walk fails on a new release, see `formats.py`."""

from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.layers.quantization import fp4_kv_cache_quant_method as fp4
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel

from kvguard import Receiver, Sender
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.sglang import formats
from kvguard.integrations.sglang.formats import Shard, describe_cache
from tests.walk import subclasses

KNOWN_IN_PART = (
    "DeepSeekV4TokenToKVPool DeepSeekV4SingleKVPool DeepSeekV4UniformFP8KVPool DeepSeekV4IndexerPool "
    "Ernie5_5TokenToKVPool _LayerSubsetDSATokenToKVPool QSATokenToKVPool SdsaTokenToKVPool "
    "MiniMaxSparseKVPool MiniMaxM3Nvfp4KVPool MiniMaxM3Nvfp4MainKVPool MiniMaxM3Nvfp4IndexKPool "
    "MHATokenToKOnlyPool UnlimitedOCRV2KVPool"
)
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def sizes(page_size, dtype):
    return {
        "size": 4 * page_size,
        "page_size": page_size,
        "dtype": dtype,
        "device": "cpu",
        "enable_memory_saver": False,
    }


def mha(kind=pools.MHATokenToKVPool, dtype=BF16, page_size=16, heads=2, **options):
    return kind(**sizes(page_size, dtype), head_num=heads, head_dim=64, layer_num=2, **options)


def mla(kind=pools.MLATokenToKVPool, dtype=BF16, page_size=16, **options):
    return kind(**sizes(page_size, dtype), kv_lora_rank=512, qk_rope_head_dim=64, layer_num=2, **options)


def dsa(dtype=FP8, width=656, **options):
    with get_parallel().override(attn_dcp_size=1):
        return mla(pools.DSATokenToKVPool, dtype, 64, index_head_dim=128, kv_cache_dim=width, **options)


def quantised(method):
    return mha(dtype=torch.float4_e2m1fn_x2, quant_method=method)


def hybrid(ranks):
    shape = Mamba2StateShape.create(
        tp_world_size=ranks,
        intermediate_size=64,
        n_groups=2,
        num_heads=4,
        head_dim=16,
        state_size=8,
        conv_kernel=4,
        conv_shard_groups=[16, 16, 64],
    )
    params = Mamba2CacheParams(
        shape=shape, layers=[0, 2], dtype=Mamba2StateDType(conv=BF16, temporal=torch.float32)
    )
    states = pools.MambaPool(
        size=3, spec_state_size=3, cache_params=params, mamba_layer_ids=[0, 2], device="cpu"
    )
    own = {"head_num": 2 // ranks, "head_dim": 32, "full_attention_layer_ids": [1], "mamba_pool": states}
    return pools.HybridLinearKVPool(**sizes(16, BF16), **own)


def bound(pool, shard=Shard()):  # noqa: B008
    return WorkerPools(*describe_cache(pool, shard), separate_pools=True)


def test_every_pool_class_is_mapped_or_listed_with_a_reason():
    found = [each for each in subclasses("sglang", "KVCache") if ".hardware_backend." not in each.module]
    listed = {*formats.READERS, *formats.CONTAINERS, *formats.UNSUPPORTED, *KNOWN_IN_PART.split()}
    assert len(found) > 30
    assert {each.name for each in found} ^ listed == {"KVCache"}


def test_every_way_to_quantise_a_pool_is_mapped():
    names = {each.imported().name for each in subclasses("sglang", "KVCacheQuantMethodBase")}
    assert names == {"unquantized", "cpu_fp8_e4m3", *formats._FP4_SCALES}


def test_a_pool_of_another_class_is_not_covered():
    pool = type("NPUMHATokenToKVPool", (pools.MHATokenToKVPool,), {})
    with pytest.raises(ValueError, match="NPUMHATokenToKVPool is not covered: it describes no pages"):
        describe_cache(mha(pool), Shard())


def row(buffer, *within):
    """Gives the bytes of token 5 of page 2 in the second layer."""
    return lambda pool: getattr(pool, buffer)[1][2 * pool.page_size + 5].view(torch.uint8)[within]


def index_byte(place):
    return lambda pool: pool.index_key_cache.buffer[1][2, place]


# Each has a pool, a byte of one token, a value that makes it NaN, and the part that has it.
CASES = {
    "bf16": (mha, row("v_buffer", 1, slice(2, 4)), 0xFF, "V"),
    "pages of one token": (
        lambda: mha(page_size=1),
        lambda pool: pool.k_buffer[1][2].view(torch.uint8),
        0xFF,
        "K",
    ),
    "head-major": (
        lambda: mha(kv_cache_layout="hnd"),
        lambda p: p.k_buffer[1][2, 1, 5].view(torch.uint8),
        0xFF,
        "K",
    ),
    "e4m3": (lambda: mha(dtype=FP8), row("k_buffer", 1, 3), 0x7F, "K"),
    "e4m3fnuz": (lambda: mha(dtype=torch.float8_e4m3fnuz), row("k_buffer", 1, 3), 0x80, "K"),
    "e5m2": (lambda: mha(dtype=torch.float8_e5m2), row("k_buffer", 1, 3), 0x7D, "K"),
    "mxfp8": (lambda: mha(pools.MHATokenToKVPoolMXFP8, FP8), row("v_scale_buffer", 1, 1), 0xFF, "V_scale"),
    "mxfp8 interleaved": (
        lambda: mha(pools.MHATokenToKVPoolMXFP8, FP8, 128),
        lambda pool: pool.k_scale_buffer[1].view(torch.uint8)[2, 1, 5, 0, 1],
        0xFF,
        "K_scale",
    ),
    "mxfp4": (lambda: quantised(fp4.FP4MXBlock16KVCacheMethod()), row("k_scale_buffer", 6), 0xFF, "K_scale"),
    "fp4 with e4m3": (
        lambda: quantised(fp4.FP4E4M3Block16KVCacheMethod()),
        row("v_scale_buffer", 1, 2),
        0x7F,
        "V_scale",
    ),
    "mla": (mla, row("kv_buffer", 0, slice(1100, 1102)), 0xFF, "KV"),
    "mla in fp8": (lambda: mla(dtype=FP8), row("kv_buffer", 0, 570), 0x7F, "KV"),
    "mla in fp4": (
        lambda: mla(pools.MLATokenToKVPoolFP4, torch.float4_e2m1fn_x2),
        row("kv_scale_buffer", 3),
        0xFF,
        "scale",
    ),
    "sparse mla": (dsa, row("kv_buffer", 0, slice(512, 516)), 0xFF, "scale"),
    "indexer": (lambda: dsa(BF16, 576), index_byte(slice(64 * 128 + 20, 64 * 128 + 24)), 0xFF, "index_scale"),
    "fp4 indexer": (lambda: dsa(use_fp4_indexer=True), index_byte(64 * 64 + 21), 0xFF, "index_scale"),
}


@pytest.mark.parametrize("name", CASES)
def test_nan_is_found_in_its_token_and_part(name):
    make, find, value, part = CASES[name]
    cache = bound(pool := make())
    (own,) = cache.pools
    assert cache.not_covered is None
    assert own.scan(range(5)).clean
    find(pool).fill_(value)
    (found,) = own.scan(range(5)).findings
    assert (found.layer[:8], found.parts) == ("layers.1", (part,))
    assert found.token == 2 * pool.page_size + 5 * (pool.page_size > 1)


@pytest.mark.parametrize("name", CASES)
def test_every_byte_that_sglang_allocates_for_a_page_is_read(name):
    (own,) = bound(pool := CASES[name][0]()).pools
    tensors = [
        each
        for owner in (pool, getattr(pool, "index_key_cache", SimpleNamespace()))
        for field, value in vars(owner).items()
        if field.endswith("buffer") and isinstance(value, list)
        for each in value
    ]
    assert own.layout.block_bytes * own.layout.num_blocks == sum(each.nbytes for each in tensors)


def test_a_layer_that_takes_anothers_top_k_has_no_indexer():
    (own,) = bound(dsa(skip_topk_layers=[False, True])).pools
    assert [each.name for each in own.layout.layers] == ["layers.0", "layers.0.indexer", "layers.1"]


def test_a_window_has_a_pool_of_its_own_and_its_layers_numbers():
    ids = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": [1]}
    pool = SWAKVPool(**sizes(16, BF16), size_swa=32, head_num=2, head_dim=32, **ids)
    full, window = (each.layout for each in bound(pool, Shard(window=20)).pools)
    assert ([each.name for each in window.layers], window.window, window.num_blocks) == (
        ["layers.0", "layers.2"],
        20,
        3,
    )
    assert (full.window, full.num_blocks) == (None, 5)


@pytest.mark.parametrize(
    ("kv_heads", "first_heads"), [(8, [0, 2, 4, 6]), (4, [0, 1, 2, 3]), (2, [0, 0, 1, 1])]
)
def test_each_rank_has_its_own_heads_or_its_neighbours(kv_heads, first_heads):
    pool = mha(heads=max(1, kv_heads // 4))
    assert [bound(pool, Shard(rank, 4, [kv_heads])).heads.start for rank in range(4)] == first_heads


@pytest.mark.parametrize("fault", [None, "conv", "temporal"])
def test_a_state_compares_between_one_rank_and_two(fault):
    whole, half = hybrid(1), hybrid(2)
    (conv,), temporal = whole.mamba_pool.mamba_cache.conv, whole.mamba_pool.mamba_cache.temporal
    for tensor in (conv, temporal):
        tensor.normal_()
    theirs, ours = bound(whole, Shard(0, 1, (2, 2))), bound(half, Shard(1, 2, (2, 2)))
    seal = Sender(theirs.pools).seal("a", theirs.tables([[1], [2]], 9), 9)
    own = half.mamba_pool.mamba_cache
    own.conv[0][:, 3] = torch.cat([each.chunk(2, 1)[1] for each in conv[:, 2].split([16, 16, 64], 1)], 1)
    own.temporal[:, 3] = temporal[:, 2, 2:]
    if fault:
        (own.conv[0] if fault == "conv" else own.temporal)[1, 3, -1] += 1
    verdict = Receiver(ours.pools).verify("a", ours.tables([[1], [3]], 9), 9, seals=[seal])
    assert (verdict.status, verdict.layer) == (("corrupt", "layers.2.state") if fault else ("ok", None))


@patch.multiple(
    "sglang.srt.mem_cache.deepseek_v4_memory_pool",
    get_exec=lambda: MagicMock(features=SimpleNamespace(enable_encoder_swa_bounded_replay=False)),
    get_spec=lambda: SimpleNamespace(speculative_algorithm=None),
)
def deepseek_v4(ratios=(0, 4, 128), **options):
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=2,
        swa_size=512,
        c4_size=256,
        c128_size=8,
        c4_state_pool_size=64,
        c128_state_pool_size=512,
        page_size=256,
        swa_page_size=256,
        dtype=FP8,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=3,
        device="cpu",
        enable_memory_saver=False,
        compression_ratios=list(ratios),
        **options,
    )


def qsa():
    index = {"qsa_index_kv_heads": 1, "qsa_index_head_dim": 32, "qsa_compress_ratio": 4, "qsa_token_topk": 8}
    own = {"head_num": 2, "head_dim": 32, "full_attention_layer_ids": [1], "mamba_pool": hybrid(1).mamba_pool}
    return QSATokenToKVPool(**sizes(16, BF16), **own, **index, num_request_slots=2)


def minimax():
    own = {"head_num": 2, "head_dim": 32, "idx_head_dim": 32, "dense_layer_ids": [0], "sparse_layer_ids": [1]}
    return pools.MiniMaxSparseKVPool(**sizes(16, BF16), **own, start_layer=0, end_layer=2)


@pytest.mark.parametrize(
    ("make", "page_2"),
    [
        (deepseek_v4, lambda pool: pool.c4_kv_pool.kv_buffer[0][2]),
        (deepseek_v4, lambda pool: pool.c128_kv_pool.kv_buffer[0][2]),
        (deepseek_v4, lambda pool: pool.c4_indexer_kv_pool.index_k_with_scale_buffer[0][2]),
        (qsa, lambda pool: pool.qsa_compressed_k_buffer_pool[0][8]),
        (qsa, lambda pool: pool.full_kv_pool.k_buffer[0][32]),
        (minimax, lambda pool: pool.main_pool.k_buffer[1][32]),
    ],
)
def test_a_pool_that_is_known_in_part_has_its_pages_compared_and_is_never_ok(make, page_2):
    cache = bound(pool := make(), Shard(num_pages=5))
    tokens = 2 * pool.page_size + 3
    tables = cache.tables([[1, 2, 3], [1]][: 1 + hasattr(pool, "mamba_pool")], tokens)
    seal = Sender(cache.pools).seal("a", tables, tokens)
    receiver = Receiver(cache.pools)
    assert receiver.verify("a", tables, tokens, seals=[seal]).status == "ok"
    page_2(pool).view(-1)[7] += 1
    assert receiver.verify("a", tables, tokens, seals=[seal]).bad_blocks == [2]
    assert type(pool).__name__ in cache.not_covered


def test_every_tensor_of_a_states_slot_is_compared():
    history = torch.zeros(4, 3, dtype=torch.int64)
    sibling = SimpleNamespace(iter_transfer_state_entries=lambda: [("ple_ngram", history, None, 7)])
    (pool := hybrid(1)).mamba_pool.register_slot_state(sibling)
    tables = (cache := bound(pool)).tables([[1], [2]], 9)
    seal = Sender(cache.pools).seal("a", tables, 9)
    history[2, 1] = 5
    assert Receiver(cache.pools).verify("a", tables, 9, seals=[seal]).status == "corrupt"
    assert cache.not_covered is None


def test_a_buffer_with_several_pages_for_each_of_the_allocators_is_left_out():
    layers, _ = describe_cache(
        deepseek_v4((0, 2, 2), kv_source_layers=[1], full_size=1024), Shard(num_pages=5)
    )
    assert [each.name for each in layers] == ["layers.1.deepseek_v4_c2", "rest"]


def test_states_beside_windows_are_named_as_not_covered():
    ids = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": [1]}
    pool = SWAKVPool(**sizes(16, BF16), size_swa=32, head_num=2, head_dim=32, **ids)
    assert "recurrent state" in bound(pool, Shard(window=20, has_state=True)).not_covered
