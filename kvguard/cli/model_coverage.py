"""Says from a model's configuration alone what kvguard would cover of its cache in vLLM."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from kvguard.model_config import Config, text_config


class Coverage(NamedTuple):
    cache: str
    state: Literal["scanned", "only digested", "not covered", "unknown"]  # what is scanned is digested too
    note: str = ""


_FULL = Coverage("attention", "scanned")
_WINDOW = Coverage("sliding-window attention", "scanned")
_CHUNKED = Coverage("chunked local attention", "scanned")
_MLA = Coverage("MLA", "scanned")
_STATE = Coverage("recurrent state", "scanned")
_INDEXER = Coverage("a sparse indexer", "scanned", "only digested on ROCm")
_COMPRESSED = Coverage("compressed rows and their compressor's state", "scanned")
_RING = Coverage("a ring of the latest tokens", "only digested")
_DRAFTS = Coverage("draft layers", "scanned", "if speculative decoding is on")
_CROSS = Coverage("cross-attention", "not covered", "no transfer is ok")

_LAYER_TYPES = {
    **dict.fromkeys(
        ("attention", "full_attention", "global_attention", "indexed_attention", "deepseek_sparse_attention"),
        _FULL,
    ),
    **dict.fromkeys(("sliding_attention", "local_attention"), _WINDOW),
    "chunked_attention": _CHUNKED,
    **dict.fromkeys(("mamba", "mamba2", "linear_attention", "conv", "hybrid"), _STATE),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), _COMPRESSED),
    **dict.fromkeys(("mlp", "moe"), None),
}
_STATE_KEYS = (
    "mamba_d_state",
    "ssm_state_size",
    "state_size",
    "linear_attn_config",
    "linear_conv_kernel_dim",
    "conv_L_cache",
)
_DRAFT_KEYS = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"
# These families have backends or states of their own.
_OWN_CACHES = {
    **dict.fromkeys(
        ("minimax_m3", "step5", "inkling", "dots3_note"),
        Coverage("the model's own caches", "only digested", "only whole blocks are compared"),
    ),
    **dict.fromkeys(
        ("qwen4_exp", "zaya", "nemotron_shortcut"),
        Coverage("the model's own state", "not covered", "no transfer is ok"),
    ),
}


def coverage(config: Config) -> list[Coverage]:
    text = text_config(config)
    layers = Counter(_layers(text))
    rows = [
        each._replace(cache=f"{each.cache}, {count} layers") if count > 1 else each
        for each, count in layers.items()
    ]
    rows += [each for each in _other_caches(text) if each not in layers]
    return rows + [each for family, each in _OWN_CACHES.items() if config["model_type"].startswith(family)]


def _layers(config: Config) -> Iterator[Coverage]:
    full = _MLA if config.get("kv_lora_rank") else _FULL
    if isinstance(types := config.get("layer_types") or config.get("layers_block_type"), list):
        for name in map(str, types):
            own = _LAYER_TYPES.get(
                name, Coverage(f"layers of type {name!r}", "unknown", "see the server's start-up line")
            )
            yield from [full if own is _FULL else own] if own else []
            yield from [full] if name == "hybrid" else []
    elif config.get("attention_chunk_size"):
        yield from (full, _CHUNKED)
    elif any(
        config.get(name) for name in ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads")
    ):
        yield full
        if config.get("sliding_window") and config.get("use_sliding_window", True):
            yield _WINDOW
    elif not any(map(config.get, _STATE_KEYS)):
        yield Coverage("its layers", "unknown", "the configuration names no attention heads and no state")


def _other_caches(config: Config) -> Iterator[Coverage]:
    present = {
        _STATE: any(map(config.get, _STATE_KEYS)),
        _COMPRESSED: config.get("compress_ratios") or config.get("compress_rates"),
        _INDEXER: config.get("index_topk") or config.get("dsa_config"),
        _RING: config.get("index_kpool") not in (None, 1)
        or str(config.get("model_type")).startswith("deepseek_v41"),
        _DRAFTS: any(map(config.get, _DRAFT_KEYS)),
        _CROSS: config.get("is_encoder_decoder") or config.get("cross_attention_layers"),
    }
    return (each for each, is_present in present.items() if is_present)
