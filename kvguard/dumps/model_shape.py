"""Finds the sizes of a model's KV, for a store's file that names the model and records no shape."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvguard.model_config import Config, read_config, text_config

_RECURRENT = "linear_attention", "mamba", "conv"


class ModelShape(NamedTuple):
    name: str
    layers: list[int]  # those that have K and V
    parts: int  # 2 for K and V, and 1 for MLA
    heads: int
    head_size: int
    is_plain: bool  # all those layers have one kind of cache
    state: "StateShape | None" = None


class StateShape(NamedTuple):
    layers: list[int]
    heads: int
    head_size: int  # the elements of one head's matrix
    conv_size: int  # the elements of the convolution's inputs
    dtype: str  # of the matrix


FindModel = Callable[[str], ModelShape | None]


def shape_of_model(model: str, name: str = "") -> ModelShape:
    config = text_config(read_config(model))
    layers = _size(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    query_heads = _size(config, "num_attention_heads", "n_head", "n_heads")
    if not layers or not query_heads:
        raise ValueError(f"the configuration of {model!r} gives no number of layers or of attention heads")
    types = _layer_types(config, layers)
    with_kv = [number for number, kind in enumerate(types) if "attention" in kind and kind not in _RECURRENT]
    is_plain = len({types[number] for number in with_kv}) == 1
    state = _state_shape(config, [number for number, kind in enumerate(types) if kind in _RECURRENT])
    if rank := _size(config, "kv_lora_rank"):
        return ModelShape(
            name or model, with_kv, 1, 1, rank + _size(config, "qk_rope_head_dim"), is_plain, state
        )
    heads = 1 if config.get("multi_query") else _size(config, "num_key_value_heads") or query_heads
    size = _size(config, "head_dim") or _size(config, "hidden_size", "n_embd", "d_model") // query_heads
    is_plain &= _size(config, "v_head_dim") in (0, size) and size > 0
    return ModelShape(name or model, with_kv, 2, heads, max(size, 1), is_plain, state)


def _layer_types(config: Config, count: int) -> list[str]:
    if types := config.get("layer_types") or config.get("layers_block_type"):
        return list(map(str, types))
    if pattern := config.get("hybrid_override_pattern"):
        return [{"M": "mamba", "*": "attention"}.get(letter, "mlp") for letter in str(pattern)]
    if every := _size(config, "full_attention_interval"):
        return [
            "linear_attention" if (number + 1) % every else "attention" for number in range(min(count, 4096))
        ]
    return ["attention"] * min(count, 4096)


def _state_shape(config: Config, layers: list[int]) -> StateShape | None:
    """Knows gated delta nets, Mamba 2 and short convolutions."""
    dtype = str(config.get("mamba_ssm_dtype") or "float32")
    if not layers or dtype not in ("float32", "bfloat16", "float16"):
        return None
    if kernel := _size(config, "conv_L_cache"):
        return StateShape(layers, 0, 0, _size(config, "hidden_size") * (kernel - 1), dtype)
    heads = _size(config, "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
    size = _size(config, "linear_value_head_dim", "mamba_d_head", "mamba_head_dim")
    state_size = _size(config, "linear_key_head_dim", "mamba_d_state", "ssm_state_size")
    groups = _size(config, "linear_num_key_heads", "mamba_n_groups", "n_groups")
    kernel = _size(config, "linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel")
    conv_size = (heads * size + 2 * groups * state_size) * (kernel - 1)
    return StateShape(layers, heads, size * state_size, conv_size, dtype) if conv_size > 0 else None


def find_on_this_machine(written: str) -> ModelShape | None:
    """A store writes each "/" of a model's name or path as "-". Nothing is downloaded for a file's name."""
    for name, folder in _candidates(written.replace("-SEP-", "-").replace("/", "-")):
        with suppress(ValueError, OSError):
            return shape_of_model(str(folder), name)
    return None


def _candidates(written: str) -> Iterator[tuple[str, Path]]:
    start = Path("/") if written.startswith("-") else Path()
    yield from ((str(folder), folder) for folder in _folders(start, written.strip("-").split("-")))
    with suppress(ImportError):  # without it, no model has been downloaded
        from huggingface_hub import try_to_load_from_cache

        pieces = written.split("-")
        for cut in range(len(pieces)):
            name = f"{'-'.join(pieces[:cut])}/{'-'.join(pieces[cut:])}".removeprefix("/")
            with suppress(ValueError):
                if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
                    yield name, Path(config)


def _folders(parent: Path, pieces: list[str]) -> Iterator[Path]:
    if not pieces:
        yield parent
    for cut in range(1, len(pieces) + 1):
        name = "-".join(pieces[:cut])
        with suppress(OSError):
            if name and (parent / name).is_dir():
                yield from _folders(parent / name, pieces[cut:])


def _size(config: Config, *names: str) -> int:
    """Returns the first of these that the configuration has, or 0."""
    name = next((name for name in names if config.get(name)), None)
    if name and (type(config[name]) is not int or config[name] < 0):
        raise ValueError(f"{name} in the model's configuration is {config[name]!r}, and not a whole number")
    return int(config[name]) if name else 0
