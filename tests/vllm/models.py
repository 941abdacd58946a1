"""Tiny models with random weights, one for each way in which vLLM keeps a cache."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
KINDS = {
    "plain": ("llama", {}),
    "sliding": ("gemma2", {"sliding_window": 48, "query_pre_attn_scalar": 32}),
    "hybrid": ("lfm2", {"conv_dim": 128, "block_dim": 128, "layer_types": ["conv", "full_attention"] * 2}),
}


def saved(kind, folder, **sizes):
    family, own = KINDS[kind]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**_SIZES, **own, **sizes}))
    model.save_pretrained(folder / kind)
    return str(folder / kind)
