"""Saves one real model's cache in each way that people do, with each format's own library."""

from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, StaticCache
from transformers.modeling_outputs import CausalLMOutputWithPast

LAYERS, HEADS, TOKENS, SIZE = 4, 2, 48, 16
CONFIG = LlamaConfig(
    num_hidden_layers=LAYERS,
    num_attention_heads=2 * HEADS,
    num_key_value_heads=HEADS,
    hidden_size=2 * HEADS * SIZE,
    intermediate_size=32,
    vocab_size=1000,
)


@cache
def _computed():
    torch.manual_seed(0)
    with torch.no_grad():
        layers = LlamaForCausalLM(CONFIG)(torch.randperm(1000)[None, :TOKENS]).past_key_values.layers
    return torch.stack([torch.stack([each.keys, each.values]) for each in layers])


def kv(dtype=torch.bfloat16):
    """Returns [layer, kv, batch, head, token, dim]."""
    return _computed().to(dtype, copy=True)


def by_token(own):
    return own[:, :, 0].transpose(2, 3).contiguous()


def paged(own):
    return by_token(own).unflatten(2, (-1, 16))


def filled(own, empty):
    for layer, (k, v) in enumerate(own):
        empty.update(k.clone(), v.clone(), layer)
    return empty


def named(own, k="layers.{}.key", v="layers.{}.value"):
    return {name.format(n): own[n, side].clone() for n in range(LAYERS) for side, name in enumerate((k, v))}


def arrays(own):
    return {name: each.float().numpy() for name, each in named(own, "k{}", "v{}").items()}


def with_ids_and_scales(own, file):
    extras = {"input_ids": torch.arange(TOKENS), "layers.0.k_scale": torch.tensor(0.5)}
    save_file(named(own) | extras | {"attention_mask": torch.full((1, 1, 4, 4), -torch.inf)}, file)


def folder_of_layers(own, folder):
    folder.mkdir()
    for layer, each in enumerate(own):
        torch.save((each[0].clone(), each[1].clone()), folder / f"layer_{layer}.pt")


def mlx_cache(own, file, quantized=False):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.models.cache import KVCache, save_prompt_cache

    layers = [KVCache() for _ in own]
    for layer, each in zip(layers, own.repeat(1, 1, 1, 1, 1, 2) if quantized else own, strict=True):
        layer.update_and_fetch(*(mx.array(side.float().numpy()).astype(mx.bfloat16) for side in each))
    layers = [each.to_quantized(32, 4) for each in layers] if quantized else layers
    save_prompt_cache(str(file), layers, {"model": "tiny"})


def saving(form):
    return lambda own, file: torch.save(form(own), file)


WRITERS = {
    "one tensor.pt": saving(lambda own: own),
    "a list.pt": saving(lambda own: list(paged(own))),
    "a list of views.pt": saving(lambda own: list(by_token(own))),
    "a dict.pt": saving(lambda own: {f"model.layers.{n}.attn": each for n, each in enumerate(paged(own))}),
    "pairs.pt": saving(lambda own: tuple((k, v) for k, v in own)),
    "pairs in a dict.pth": saving(
        lambda own: {"kv": [[k, v] for k, v in own], "ids": torch.arange(9), "n": 1}
    ),
    "two lists.pt": saving(
        lambda own: dict(zip(("k_buffer", "v_buffer"), map(list, by_token(own).unbind(1)), strict=True))
    ),
    "DynamicCache.pt": saving(lambda own: filled(own, DynamicCache())),
    "StaticCache.pt": saving(lambda own: filled(own, StaticCache(CONFIG, TOKENS))),
    "a model's output.pt": saving(
        lambda own: CausalLMOutputWithPast(
            logits=torch.zeros(1, TOKENS, 9), past_key_values=filled(own, DynamicCache())
        )
    ),
    "half.npy": lambda own, file: np.save(file, own.half().numpy()),
    "fortran.npy": lambda own, file: np.save(file, np.asfortranarray(own.double().numpy())),
    "plain.npz": lambda own, file: np.savez(file, **arrays(own), token_ids=np.arange(TOKENS)),
    "compressed.npz": lambda own, file: np.savez_compressed(file, **arrays(own)),
    "ids and scales.safetensors": with_ids_and_scales,
    "mlx.safetensors": mlx_cache,
    "a folder": folder_of_layers,
}


def written(form, own, folder):
    folder.mkdir(exist_ok=True)
    WRITERS[form](own, folder / form)
    return folder / form
