"""From what vLLM says of a layer to its format. These need no vLLM, and cover the backends of GPUs."""

import pytest
import torch

from kvguard import KVPool
from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.vllm.formats import cache_layers
from kvguard.integrations.vllm.specs import LayerSpec, Platform, StateSpec
from tests.formats.encoders import ENCODED
from tests.formats.ranks import logical, pool_of

H100, B200, A100 = (Platform(cuda=capability) for capability in ((9, 0), (10, 0), (8, 0)))
MI300, CPU = Platform("fp8_e4m3fnuz", rocm=True), Platform()


def bound(layers, groups, platform, num_blocks):
    return WorkerPools(
        [own for each in layers for own in cache_layers(each, groups[each.group], platform, num_blocks)],
        groups,
    )


def as_vllm_hands_it_over(name):
    """A pool of healthy bytes from an independent encoder, and the same memory as [B, H, N, C]."""
    encoded = ENCODED[name]
    heads, made = 1 if encoded.one_head else 2, []

    def encode(*parts):
        made.append(encoded.encode(*parts))
        return made[0]

    pool = pool_of(encoded._replace(encode=encode), logical(encoded, 1, heads, 40), [2, 1], 32)
    tensor = made[0].flatten(0, 1) if "token0" in encoded.dims else made[0]
    return pool, tensor.flatten(3), heads


@pytest.mark.parametrize(
    ("name", "backend", "cache_dtype", "platform", "facts"),
    [
        ("kv_rows", "FlashAttention", "auto", H100, {"dtype": torch.float16}),
        ("kv_rows", "AiterFlashAttention", "auto", MI300, {"dtype": torch.float16}),
        ("kv_rows", "RocmAiterUnifiedAttention", "auto", MI300, {"dtype": torch.float16}),
        ("kv_rows", "CompositeAttention", "auto", H100, {"dtype": torch.float16}),
        ("kv_rows_e5m2", "FlashInfer", "fp8_e5m2", H100, {}),
        ("rocm", "RocmAttention", "fp8", MI300, {"has_slots": True}),
        ("rocm_shuffled", "AiterFlashAttention", "auto", MI300, {"has_slots": True}),
        ("cpu_vec", "CPUAttention", "auto", CPU, {"isa": "vec"}),
        ("cpu_amx", "CPUAttention", "auto", CPU, {"isa": "amx", "dtype": torch.bfloat16}),
        ("fp8_per_token_head", "TritonAttention", "fp8_per_token_head", H100, {}),
        ("int8_per_token_head", "TritonAttention", "int8_per_token_head", MI300, {}),
        ("nvfp4", "FlashInfer", "nvfp4", H100, {}),
        ("nvfp4_sm100", "FlashInfer", "nvfp4_4over6", B200, {}),
        ("turboquant_k8v4", "TurboQuantAttention", "turboquant_k8v4", H100, {}),
        ("ultraquant_4bit", "UltraQuantAttention", "ultraquant_4bit", MI300, {}),
        ("fp8_ds_mla", "FlashMLASparse", "fp8_ds_mla", H100, {}),
        ("nvfp4_ds_mla", "FlashMLASparse", "nvfp4_ds_mla", B200, {}),
        ("fp8_ds_mla_v4", "DeepseekV4SparseMLA", "fp8_ds_mla", H100, {}),
        ("fp8_ds_mla_v41", "DeepseekSparseSWA", "nvfp4_ds_mla", H100, {"model_version": "deepseek_v4"}),
        ("indexer_fp8", "DeepseekV32Indexer", "auto", H100, {}),
        ("indexer_fp8_split", "DeepseekV32Indexer", "fp8", H100, {"kernel_blocks": 2}),
    ],
)
def test_each_byte_is_read_as_its_encoder_wrote_it(name, backend, cache_dtype, platform, facts):
    right, tensor, heads = as_vllm_hands_it_over(name)
    facts = {"backend": f"{backend}Backend", "cache_dtype": cache_dtype, "heads": heads, **facts}
    layer = LayerSpec("layers.0", 0, tensor.view(facts.pop("dtype", tensor.dtype)), **facts)
    (pool,) = bound([layer], [CacheGroup(32)], platform, 3).pools
    assert pool.scan([2, 1], 40, digest=True) == right.scan([2, 1], 40, digest=True)
    assert pool.layout.num_blocks == 3


def layer_of(width=256, dtype=torch.uint8, name="a", group=0, backend="FlashAttention", **facts):
    return LayerSpec(
        name, group, torch.zeros(4, 1, 16, width, dtype=dtype), backend=f"{backend}Backend", **facts
    )


@pytest.mark.parametrize(
    ("kind", "platform", "layer"),
    [
        ("fp8_e4m3", H100, layer_of(cache_dtype="fp8")),
        ("fp8_e4m3fnuz", MI300, layer_of(backend="TritonAttention", cache_dtype="fp8_e5m2")),
        ("fp8_e4m3", H100, layer_of(576, backend="MLACommon", cache_dtype="fp8")),
        ("bf16", H100, layer_of(576, torch.bfloat16, backend="MLACommon")),
        ("opaque", H100, layer_of(dtype=torch.bfloat16, backend="NeverHeardOf")),
        ("opaque", H100, layer_of(cache_dtype="a_plugins_own")),
        ("opaque", H100, layer_of(255, cache_dtype="fp8")),
        ("opaque", H100, layer_of(528, backend="FlashMLASparse", cache_dtype="fp8_ds_mla")),
        ("f32", H100, layer_of(dtype=torch.float32, backend="Compressor")),
        ("bf16", B200, layer_of(512, torch.bfloat16, backend="DeepseekV4SparseMLA")),
        (
            "fp8_e4m3",
            B200,
            layer_of(512, torch.float8_e4m3fn, backend="DeepseekSparseSWA", cache_dtype="fp8"),
        ),
        (
            "opaque",
            MI300,
            layer_of(dtype=torch.bfloat16, backend="RocmAiterUnifiedAttention", is_as_shaped=False),
        ),
        ("opaque", H100, layer_of(128, torch.bfloat16, backend="DeepseekV32Indexer")),
        ("opaque", A100, layer_of(196, backend="TurboQuantAttention", cache_dtype="turboquant_k8v4")),
        ("opaque", MI300, layer_of(132, backend="DeepseekV32Indexer")),
        ("opaque", MI300, layer_of(backend="RocmAttention", cache_dtype="fp8_e5m2")),
        ("opaque", CPU, layer_of(dtype=torch.bfloat16, backend="CPUAttention", isa="neon")),
    ],
)
def test_the_number_format_follows_the_backend_and_the_device_and_is_never_guessed(kind, platform, layer):
    (pool,) = bound([layer], [CacheGroup(16)], platform, 4).pools
    assert {field.kind.name for field in pool.layout.layers[0].fields} == {kind}


def test_the_summary_says_what_is_scanned_what_is_only_digested_and_what_is_left_out():
    layers = [
        layer_of(dtype=torch.bfloat16, name="full"),
        layer_of(136, name="packed", backend="TritonAttention", cache_dtype="int4_per_token_head"),
        layer_of(name="compressed", backend="Unknown", tokens_per_row=4),
        layer_of(name="state", group=1, not_covered="recurrent state"),
        layer_of(name="never sent", group=2),
    ]
    cache = bound(
        layers,
        [CacheGroup(16), CacheGroup(16, not_covered="recurrent state"), CacheGroup(16, transferred=False)],
        H100,
        4,
    )
    assert cache.summary() == [
        "scanned and digested: 1 layers as kv_rows:bf16, 1 layers as int4_per_token_head",
        "only digested: K and V of 1 layers, opaque pages of 1 layers "
        "(UnknownBackend: kvguard does not know it)",
        "not covered: 1 layers (recurrent state), so no transfer is ok",
    ]
    assert (cache.by_pool(["attention", "state", "unsent"]), cache.overlaid) == (["attention"] * 2, True)


def test_the_summary_says_why_a_known_format_is_only_digested():
    summary = bound([layer_of(255, cache_dtype="fp8")], [CacheGroup(16)], H100, 4).summary()
    assert "255" in summary[1]


def test_groups_of_one_format_can_be_scanned_for_stale_bytes():
    layers = [layer_of(dtype=torch.bfloat16, name=str(group), group=group) for group in range(2)]
    assert not bound(layers, [CacheGroup(16), CacheGroup(16, window=8)], H100, 4).overlaid


@pytest.mark.parametrize(
    ("backend", "kind"), [("DeepseekSparseSWA", "fp8_e4m3fnuz"), ("DeepseekV4SparseMLA", "fp8_e4m3")]
)
def test_on_an_mi300_only_the_window_of_deepseek_v4_has_the_platforms_fp8(backend, kind):
    (pool,) = bound(
        [layer_of(584, backend=backend, cache_dtype="fp8_ds_mla")], [CacheGroup(16)], MI300, 4
    ).pools
    assert pool.layout.layers[0].fields[0].kind.name == kind


def test_slots_of_k_and_v_with_all_heads_in_a_row_digest_as_plain_rows():
    kv = torch.randn(3, 2, 16, 2, 8).half()  # [block, kv, token, head, element]
    layer = LayerSpec("a", 0, kv.flatten(3), backend="RocmSegmentedAttentionBackend", heads=2, has_slots=True)
    (pool,) = bound([layer], [CacheGroup(16)], MI300, 3).pools
    plain = KVPool.from_tensors({"a": kv}, "block kv token head dim")
    assert pool.scan([2, 1], 20, digest=True) == plain.scan([2, 1], 20, digest=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_recurrent_state_of_8_bits_is_not_covered_and_the_guard_still_starts(dtype):
    state = StateSpec(
        ["MambaMixer2"], [(12, 3), (2, 4, 2), (2, 4)], [torch.bfloat16, dtype, torch.float32], conv_kernel=4
    )
    layer = LayerSpec("mixer", 0, torch.zeros(4, 1, 1, 128, dtype=torch.int8), state=state)
    assert "8 bits" in bound([layer], [CacheGroup(16, holds="state")], H100, 4).not_covered
