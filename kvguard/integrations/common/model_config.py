"""Reads what decides a model's KV from its Transformers configuration, which both engines keep alike."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from kvguard.events.record import to_label
from kvguard.integrations.common.weights import short_hash

_ATTENTION = (
    "num_hidden_layers num_attention_heads num_key_value_heads head_dim sliding_window attention_chunk_size "
    "rope_theta rope_local_base_freq partial_rotary_factor rotary_pct rotary_dim position_embedding_type "
    "alibi query_pre_attn_scalar attention_multiplier attn_logit_softcapping"
)
# A model may add others to its RoPE parameters, such as its rank's number of heads.
_ROPE = (
    "rope_type rope_theta factor partial_rotary_factor original_max_position_embeddings low_freq_factor "
    "high_freq_factor beta_fast beta_slow mscale mscale_all_dim attention_factor short_factor long_factor "
    "alpha truncate mrope_section mrope_interleaved"
)
_MAX_FACTS = 64


def stored_quantisation(model_config: Any) -> str:
    return str(sorted(_flattened(getattr(model_config.hf_config, "quantization_config", None) or {})))


def attention_keys(model_config: Any) -> dict[str, str]:
    """Gives each setting its own key, so that a finding names it and one that a side lacks is left out."""
    facts = {}
    for name in (*_ATTENTION.split(), "rope_parameters"):
        with suppress(AttributeError, RuntimeError):  # Transformers raises the second if layers differ in it
            facts[name] = getattr(model_config.hf_text_config, name)
    rope = _flattened(facts.pop("rope_parameters", None) or {})
    facts |= ((name, value) for name, value in rope if name.rpartition(".")[2] in _ROPE.split())
    texts = [(name, _canonical(value)) for name, value in facts.items() if value is not None]
    return {
        to_label(f"attention/{name}"): text if len(text) < 64 else short_hash(text)
        for name, text in texts[:_MAX_FACTS]
    }


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from (
            _flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]
        )


def _canonical(value: Any) -> str:
    """Makes 10000 and 10000.0 the same."""
    if isinstance(value, list | tuple):
        return " ".join(map(_canonical, value))
    return f"{value:.9g}" if isinstance(value, int | float) else str(value)
