"""Tiny models with random weights, one for each way in which an engine keeps a cache."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 1}
KINDS = {
    "plain": ("llama", {}),
    "head_norms": ("qwen3", {}),
    "sliding": ("gemma2", {"sliding_window": 48, "query_pre_attn_scalar": 32}),
    "hybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "mamba_n_heads": 4,
            "mamba_d_head": 32,
            "mamba_expand": 1,
            "mamba_d_state": 16,
            "mamba_chunk_size": 32,
        },
    ),
    "delta_net": (
        "qwen3_next",
        {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            **_EXPERTS,
            "num_experts": 2,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "mla": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "head_dim": 64,
            "q_lora_rank": 64,
            "kv_lora_rank": 512,
            "first_k_dense_replace": 4,
            **_EXPERTS,
            "n_routed_experts": 2,
            "initializer_range": 0.05,
        },
    ),
    "short_conv": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"] * 2,
            "block_multiple_of": 64,
            "block_dim": 128,
            "conv_dim": 128,
        },
    ),
    "chunked": (
        "llama4_text",
        {
            "attention_chunk_size": 64,
            "moe_layers": [],
            "interleave_moe_layer_step": 0,
            "intermediate_size_mlp": 128,
        },
    ),
    "shared_kv": (
        "gemma4_text",
        {
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 48,
            "num_kv_shared_layers": 2,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 0,
        },
    ),
}


# Healthy tokens are below these. Each has a channel of its own, and one weight for it that overflows.
BAD_IN_MLP_1, BAD_IN_KEYS_2, BAD_IN_LOGITS = 509, 510, 511


@torch.no_grad()
def plant_overflows(model):
    """A fault in the weights needs no hook, so it is the same in a compiled model."""
    layers, embeddings = model.model.layers, model.model.embed_tokens.weight
    embeddings[:, :3], model.lm_head.weight[BAD_IN_MLP_1:] = 0, 0
    embeddings[BAD_IN_MLP_1:, :3] = 100 * torch.eye(3)
    for layer in layers:
        layer.self_attn.o_proj.weight[:3], layer.mlp.down_proj.weight[:3] = 0, 0
    layers[1].mlp.gate_proj.weight[:, 0], layers[1].mlp.up_proj.weight[:, 0] = 1e30, 1e30
    layers[2].self_attn.k_proj.weight[-1, 1] = model.lm_head.weight[7, 2] = 3e38


def saved(kind, folder, **sizes):
    family, own = KINDS[kind]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**_SIZES, **own, **sizes}))
    if kind == "head_norms":
        plant_overflows(model)
    model.save_pretrained(folder / kind)
    return str(folder / kind)


def eagle_head(folder):
    """Saves an EAGLE head of one layer for the plain model."""
    path = Path(saved("plain", folder, num_hidden_layers=1), "model.safetensors")
    weights = {
        name.removeprefix("model."): own for name, own in load_file(path).items() if ".layers." in name
    }
    del weights["layers.0.input_layernorm.weight"]
    save_file({**weights, "fc.weight": torch.randn(128, 256) / 16}, path)
    return str(path.parent)


def save_tokenizer(folder, texts):
    """Returns the size of its vocabulary. It cuts these texts about as finely as GPT-2's does."""
    words = Tokenizer(models.BPE(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=100, special_tokens=["?"], show_progress=False)
    )
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return words.get_vocab_size()


def saved_with_tokenizer(folder, texts):
    """Saves a GPT-2 with distilgpt2's layers and heads."""
    sizes = {"n_layer": 6, "n_head": 12, "n_embd": 384, "n_inner": 128}
    sizes["vocab_size"] = save_tokenizer(folder / "gpt2", texts)
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt2", **sizes, initializer_range=0.1, bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "gpt2")
    return str(folder / "gpt2")


def tuned(model, folder, **config):
    """Saves a copy in which one matrix has moved or, given `config`, only that has changed."""
    own = AutoModelForCausalLM.from_pretrained(model, **config)
    if not config:
        own.model.layers[1].self_attn.o_proj.weight.data *= 1.5
    own.save_pretrained(folder)
    return str(folder)


def adapter(folder, seed):
    """Saves a LoRA adapter for the keys of the plain model's first layer."""
    random, name = torch.Generator().manual_seed(seed), "base_model.model.model.layers.0.self_attn.k_proj"
    shapes = {f"{name}.lora_A.weight": (8, 128), f"{name}.lora_B.weight": (64, 8)}
    folder.mkdir()
    tensors = {name: torch.randn(shape, generator=random) / 8 for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def story(number, sentences=6):
    """Each sentence has about 17 tokens, and the end makes a small model repeat one from the middle."""
    places = ["Lisbon", "Nairobi", "Osaka", "Quito", "Tromso", "Perth", "Accra"]
    things = ["a red kite", "two old maps", "some warm bread", "a brass key", "a wooden flute"]
    days = [
        f"On day {day} the ferry left {places[3 * day % 7]} with {things[day % 5]} on board."
        for day in range(number, number + sentences)
    ]
    return " ".join([*days, f"On day {number + sentences // 2} the ferry left"])


def saved_with_images(folder):
    """Saves a LLaVA that makes 64 tokens of an image."""
    from transformers import CLIPImageProcessor, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

    save_tokenizer(path := folder / "llava", map(story, range(7)))
    words = PreTrainedTokenizerFast.from_pretrained(path)
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 32, "patch_size": 4, **sizes},
        text_config={"model_type": "llama", **_SIZES},
        image_token_index=words.convert_tokens_to_ids("<image>"),
        image_seq_length=64,
    )
    torch.manual_seed(0)
    LlavaForConditionalGeneration(config).save_pretrained(path)
    weights = load_file(file := path / "model.safetensors")  # whose names vLLM has as Transformers 4 had them
    save_file({name.replace("tower.", "tower.vision_model."): own for name, own in weights.items()}, file)
    images = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    LlavaProcessor(images, words, **options).save_pretrained(path)
    return str(path)
