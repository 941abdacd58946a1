"""Reads a model's config.json, without Transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 16 << 20

Config = Mapping[str, Any]


def read_config(model: str) -> Config:
    """Takes a folder, its config.json, or a name on the Hugging Face Hub."""
    if not (path := Path(model).expanduser()).exists():
        path = _downloaded(model)
    if (path := path / "config.json" if path.is_dir() else path).stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is larger than {MAX_CONFIG_BYTES} bytes, and so is no model's config.json")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ValueError(f"{path} is no model's configuration, since it has no model_type")
    return config


def text_config(config: Config) -> Config:
    """Returns the language model's part, which a multimodal model keeps under a key of its own."""
    inner = (config.get(name) for name in ("text_config", "llm_config", "language_config"))
    return next((each for each in inner if isinstance(each, dict)), config)


def _downloaded(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name!r} is no folder, and could not be read from the Hugging Face Hub: {cause}"
        ) from None
