import pytest
import torch

import kvguard
from kvguard import Format, KVPool, Part, Segment
from tests.agents.transfers import outcome
from tests.formats.encoders import ENCODED
from tests.formats.ranks import copied, logical, pool_of

ROWS = "block head token dim"


def transfer(source, target, sent=(3, 1), received=(1, 2), tokens=20):
    seal = kvguard.Sender(source).seal("r", sent, tokens)
    return kvguard.Receiver(target).verify("r", received, tokens, [kvguard.Seal.from_bytes(seal.to_bytes())])


@pytest.mark.parametrize("name", ENCODED)
def test_a_flipped_bit_in_each_field_is_caught(name):
    encoded = ENCODED[name]
    size, kv = max(16, encoded.block_sizes[0]), logical(encoded, 2, 1, 20)
    source = pool_of(encoded, kv, [3, 1], size)
    assert transfer(source, pool_of(encoded, kv, [1, 2], size, fill=0)).status == "ok"
    for part in encoded.parts:
        arrived = copied(kv)
        arrived["layers.1"][part][0, 3, -1] ^= 1
        verdict = transfer(source, pool_of(encoded, arrived, [1, 2], size))
        assert (*outcome(verdict), verdict.layer) == ("corrupt", "transit", [1], "layers.1"), part


@pytest.mark.parametrize(
    "names",
    [
        ("plain", "cpu_vec"),
        ("cpu_amx", "rocm_shuffled"),
        ("sglang_aiter_5d", "plain"),
        ("nvfp4_sm100", "sglang_nvfp4"),
        ("fp8_ds_mla_v41", "fp8_ds_mla_v41_planar"),
        ("indexer_fp8_tiled", "indexer_fp8_split"),
        ("sglang_mxfp8_128", "sglang_mxfp8"),
    ],
)
def test_a_mere_difference_of_layout_or_block_size_is_no_mismatch(names):
    one, other = (ENCODED[name] for name in names)
    kv = logical(one, 2, 1 if one.one_head else 2, 20)
    source = pool_of(one, kv, [3, 1], max(16, one.block_sizes[0]))
    assert transfer(source, pool_of(other, kv, [1, 2], other.block_sizes[-1])).status == "ok"


@pytest.mark.parametrize("other", ["fp8_ds_mla_v41", "fp8_e4m3", "fp8_ds_mla_no_rope:fp8_e4m3fnuz"])
def test_another_format_of_the_same_width_is_a_mismatch(other):
    tensors = {"layer": torch.zeros(4, 1, 16, 528, dtype=torch.uint8)}
    verdict = transfer(
        *(KVPool.from_tensors(tensors, ROWS, format) for format in ("fp8_ds_mla_no_rope", other))
    )
    assert (verdict.blame, verdict.differs) == ("config", "format")


def test_reading_a_deepseek_block_as_plain_fp8_would_be_a_false_alarm():
    encoded = ENCODED["fp8_ds_mla"]
    kv = logical(encoded, 1, 1, 16)
    assert pool_of(encoded, kv, [0], 16).scan([0]).clean
    assert not pool_of(encoded._replace(format="fp8_e4m3"), kv, [0], 16).scan([0]).clean


def test_scores_may_be_minus_infinity_and_values_may_not():
    state = torch.zeros(2, 1, 4, 16)
    state[0, ..., 8:] = state[1, 0, 0, 0] = -torch.inf
    found = KVPool.from_tensors({"layer": state}, ROWS, "compressor_state").scan([0, 1]).findings
    assert [(each.block, each.parts) for each in found] == [(1, ("value",))]


def test_layers_of_one_pool_may_differ_in_format():
    tensors = {
        "attention": torch.zeros(2, 1, 16, 656, dtype=torch.uint8),
        "indexer": Part(torch.zeros(2, 16, 132, dtype=torch.uint8), "block token dim", "indexer_fp8"),
        "unquantised": torch.zeros(2, 1, 16, 576, dtype=torch.bfloat16),
    }
    layers = KVPool.from_tensors(tensors, ROWS, "fp8_ds_mla").layout.layers
    assert [[field.kind.name for field in layer.fields] for layer in layers] == [
        ["fp8_e4m3", "f32", "bf16"],
        ["fp8_e4m3", "f32"],
        ["bf16"],
    ]


def test_opaque_holds_for_the_typed_layers_of_a_mixed_pool_too():
    tensors = {
        "bytes": torch.zeros(1, 1, 4, 8, dtype=torch.uint8),
        "typed": torch.full((1, 1, 4, 8), torch.nan),
    }
    assert KVPool.from_tensors(tensors, ROWS, "opaque").scan([0]).scanned_bytes == 0


def test_an_engines_unknown_name_becomes_opaque():
    assert [kvguard.known_or_opaque(name) for name in ("octave_k3v4", "nvfp4", "fp8")] == [
        "opaque",
        "nvfp4",
        "opaque",
    ]


@pytest.mark.parametrize(
    ("format", "shape", "cause"),
    [
        ("fp8_ds_mla", (2, 1, 16, 584), "cannot hold fp8_ds_mla: its rows are 584 bytes wide, not 656"),
        ("mxfp4_mla", (2, 1, 16, 270), "270 bytes wide, not 17 . n"),
        ("indexer_fp8_tiled", (2, 1, 8, 132), "8 rows, which is no multiple of 16"),
        ("nvfp4", (2, 3, 16, 72), "K's and V's heads on one axis"),
        ("nvfp4:bf16", (2, 2, 16, 72), "values of format 'nvfp4' cannot be bf16"),
        ("cpu_vec", (2, 2, 16, 64), 'pass format="cpu_vec:fp8_e4m3"'),
        ("rocm:bf16", (2, 2, 16, 64), "block kv token head dim"),
        ("octave_k3v4", (2, 2, 16, 64), "unknown format 'octave_k3v4'.*opaque.*fp8_ds_mla"),
        (
            Format([("K", "f16", 8)]),
            (2, 2, 16, 64),
            "does not fit its format: its rows are 64 bytes wide, not 16",
        ),
    ],
)
def test_a_format_that_does_not_fit_is_refused(format, shape, cause):
    with pytest.raises(ValueError, match=cause):
        KVPool.from_tensors({"layer": torch.zeros(shape, dtype=torch.uint8)}, ROWS, format)


def test_a_planar_format_needs_whole_pages():
    token_major = torch.zeros(2, 16, 2, 132, dtype=torch.uint8)
    with pytest.raises(ValueError, match="rows must be contiguous"):
        KVPool.from_tensors({"layer": token_major}, "block token head dim", "indexer_fp8")


@pytest.mark.parametrize(
    ("planes", "cause"),
    [
        ([("K", "f16", 8)], "one list a plane"),
        ([[("K", "f17", 8)]], "unknown format 'f17'"),
        ([[("K", "f16", 0)]], "size above 0"),
        ([[Segment("K", "f16", 8, heads=3)]], "its heads divide"),
        ([[(None, "bytes", 8)]], "not padding"),
    ],
)
def test_a_bad_description_is_refused(planes, cause):
    with pytest.raises(ValueError, match=cause):
        Format(*planes)
