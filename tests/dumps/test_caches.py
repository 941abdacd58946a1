"""Caches that Transformers and mlx-lm have filled: a place is right, or is only an index."""

import pytest
import torch
import transformers

SMALL = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 32, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}


@torch.no_grad()
def filled(config, cache=None):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model(torch.arange(100)[None], past_key_values=cache, use_cache=True).past_key_values


def places(report, file):
    return [(each["layer"], each["token"], each["head"]) for each in report("scan", file)[1]["findings"]]


@pytest.mark.parametrize("is_static", [False, True])
def test_a_windows_tokens_count_from_the_requests_start(report, tmp_path, is_static):
    config = transformers.Gemma3TextConfig(
        sliding_window=32, layer_types=["sliding_attention", "full_attention"], **SMALL
    )
    cache = filled(config, transformers.StaticCache(config, 100) if is_static else None)
    torch.save(cache, tmp_path / "good")
    for layer in cache.layers:
        layer.values[0, 1, -10, 5] = torch.nan
    torch.save(cache, tmp_path / "bad")
    assert places(report, tmp_path / "bad") == [("layers.0", 90, 1), ("layers.1", 90, 1)]
    assert report("diff", tmp_path / "good", tmp_path / "bad")[1]["first"]["token"] == 90
    assert [report("scan", tmp_path / "bad", "--tokens", count)[0] for count in (90, 91)] == [0, 1]


def test_a_recurrent_state_has_no_token(report, tmp_path):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "mlp_only_layers": [0, 1]}
    cache = filled(
        transformers.Qwen3NextConfig(layer_types=["linear_attention", "full_attention"], **sizes, **SMALL)
    )
    cache.layers[0].recurrent_states[0][0, 2, 9, 5] = torch.nan
    torch.save(cache, tmp_path / "x.pt")
    assert places(report, tmp_path / "x.pt") == [("layers.0.recurrent_states.0", None, None)]


def test_diff_applies_the_scales_of_an_fp8_cache(report, tmp_path):
    def changes(a, b):
        return [each["how"] for each in report("diff", tmp_path / a, tmp_path / b)[1]["changes"]]

    config = transformers.LlamaConfig(**SMALL)
    torch.save(filled(config), tmp_path / "plain")
    torch.save(cache := filled(config, transformers.QuantizedCache("fp8", config)), tmp_path / "fp8")
    cache.layers[1]._quantized_keys[1].mul_(2)
    torch.save(cache, tmp_path / "doubled")
    assert (changes("plain", "fp8"), changes("fp8", "doubled")[0]) == (["only rounding"], "scaled by 2")


@pytest.mark.parametrize(
    ("keep", "tokens", "step"), [(0, 100, 1), (4, 100, 1), (4, 100, 25), (0, 96, 1), (0, 20, 1)]
)
def test_mlxs_rotating_cache_its_lists_and_its_states(report, tmp_path, keep, tokens, step):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.models import cache

    values, state = mx.ones((1, 2, tokens, 16)), mx.ones((1, 4, 16, 16))
    values[0, 1, tokens - 10, 5] = state[0, 2, 9, 5] = float("nan")
    rotating, recurrent = cache.RotatingKVCache(32, keep), cache.ArraysCache(2)
    for at in range(0, tokens, step):
        rotating.update_and_fetch(mx.ones((1, 2, step, 16)), values[:, :, at : at + step])
    recurrent[0], recurrent[1] = mx.ones((1, 3, 128)), state
    cache.save_prompt_cache(
        str(file := tmp_path / "x.safetensors"), [rotating, recurrent, cache.CacheList(rotating)]
    )
    assert places(report, file) == [
        ("layers.0", tokens - 10, 1),
        ("1.0.1", None, None),
        ("layers.2.0", tokens - 10, 1),
    ]
