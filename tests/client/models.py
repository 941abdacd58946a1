"""A tiny model that goes on with the probe's sentences, and any Llama as a file for llama.cpp."""

import json
from itertools import pairwise
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvguard.client.prompts import new_prompt

END = "<|endoftext|>"


def saved_talker(folder):
    """Its layers are random, so all of a prompt moves its logits. Its head knows which words may follow."""
    texts = [new_prompt(Random(seed), 50).text for seed in range(20)]
    words = Tokenizer(models.BPE())
    digits, letters = pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.pre_tokenizer, words.decoder = pre_tokenizers.Sequence([digits, letters]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    words.train_from_iterator(texts, trainer)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    own = {"vocab_size": 512, "initializer_range": 0.08, "bos_token_id": 0, "eos_token_id": 0}
    words.add_tokens([f"<{number}>" for number in range(512 - words.get_vocab_size())])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes, **own))
    follows = torch.zeros(512, 512)
    for before, after in (pair for text in texts for pair in pairwise(words.encode(text).ids)):
        follows[after, before] = 1
    digits = torch.tensor([any(map(str.isdigit, words.decode([token]))) for token in range(512)])
    follows[digits | (torch.arange(512) == words.token_to_id("Ġ"))] = 0
    words_used = follows.any(1).nonzero()[:, 0]
    own_channels = torch.arange(len(words_used))  # which say what the last word is, and no layer writes
    with torch.no_grad():
        embeddings, head = model.model.embed_tokens.weight.normal_(), model.lm_head.weight
        embeddings[:, own_channels] = 0
        embeddings[words_used, own_channels] = 24
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[own_channels] = layer.mlp.down_proj.weight[own_channels] = 0
        head *= 3 * follows.any(1, keepdim=True)
        head[:, own_channels] = follows[:, words_used]
    model.save_pretrained(path := folder / "talker")
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END).save_pretrained(path)
    return str(path)


def changed(model, folder, lost_share=0, layer=1, rope_base=None):
    """Saves a copy that has lost a share of one layer's MLP, or that has another RoPE base."""
    folder.mkdir()
    for file in Path(model).glob("*.json"):
        (folder / file.name).write_text(file.read_text())
    weights = load_file(Path(model, "model.safetensors"))
    matrix = weights[f"model.layers.{layer}.mlp.down_proj.weight"]
    matrix[:, : round(lost_share * matrix.shape[1])] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if rope_base:
        config = AutoConfig.from_pretrained(model)
        config.rope_parameters["rope_theta"] = rope_base
        config.save_pretrained(folder)
    return str(folder)


def saved_gguf(model, path):
    import gguf

    config, writer = AutoConfig.from_pretrained(model), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    words = json.loads(Path(model, "tokenizer.json").read_text())
    ids = words["model"]["vocab"] | {each["content"]: each["id"] for each in words["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in words["model"]["merges"]]
    )
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(Path(model, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.dim() > 1 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
