"""Reads what decides a request's KV besides its tokens, as keys that both sides of a transfer compare."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kvguard.events.record import to_label
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.model_config import stored_quantisation
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.request import FIRST_MEDIA_TOKEN
from kvguard.integrations.common.weights import CheckpointSamples, live_keys, sample, short_hash
from kvguard.integrations.vllm import introspect

_MAX_ADAPTERS = 4096
_ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"
_ADAPTER_SAMPLES, _SAMPLE_BYTES = 32, 1024
_CONTENT_HASH = re.compile("(content:)?[0-9a-f]{64,}")

log = logging.getLogger("kvguard")


class RequestKeys:
    """Runs in the scheduler."""

    def __init__(self, model_config: Any) -> None:
        # vLLM's hash of an image also covers the model's path, and may change with a release.
        hasher = getattr(model_config.multimodal_config, "mm_hasher_algorithm", "")
        self._media = f"media/{short_hash(introspect.VERSION, model_config.model, hasher)}"

    def of(self, request: Any) -> dict[str, str]:
        keys = adapter_key(request)
        if request.mm_features:
            keys[FIRST_MEDIA_TOKEN] = str(min(each.mm_position.offset for each in request.mm_features))
        # With its caches off, vLLM numbers the items in the place of hashing them.
        hashes = [each.mm_hash or each.identifier for each in request.mm_features]
        # Dynamo gives a decode worker made-up embeddings in the place of the prefill worker's images.
        has_embeds = any(name.endswith("_embeds") for each in request.mm_features for name in each.data or ())
        if hashes and not has_embeds and all(map(_CONTENT_HASH.fullmatch, hashes)):
            keys[self._media] = short_hash(*hashes)
        if request.prompt_embeds is not None:
            keys[f"prompt_embeds/{request.prompt_embeds.dtype}"] = short_hash(sample(request.prompt_embeds))
        return keys


def adapter_key(request: Any) -> dict[str, str]:
    return {"lora": to_label(request.lora_request.lora_name) if request.lora_request else ""}


def identity(request: Any) -> str:
    """Names what a request's blocks may be shared by, besides their tokens and media."""
    return repr((adapter_key(request)["lora"], request.cache_salt or ""))


def with_media(request: Any, token_ids: Sequence[int], start: int) -> Any:
    """Takes the ids from `start` on, and mixes each image or sound into its first placeholder."""
    if not request.mm_features:
        return token_ids
    ids = np.array(token_ids, np.int64)
    for feature in request.mm_features:
        if 0 <= (place := feature.mm_position.offset - start) < len(ids):
            ids[place] ^= int(short_hash(feature.identifier), 16) >> 1
    return ids


def _adapter_keys(path: str) -> dict[str, str]:
    """Samples an adapter's file, since one name may stand for other adapters on other servers."""
    for file in (Path(path, name) for name in _ADAPTER_FILES):
        if file.is_file():
            size, samples = file.stat().st_size, []
            with file.open("rb") as opened:
                for part in range(1, _ADAPTER_SAMPLES + 1):
                    opened.seek(max(0, size * part // _ADAPTER_SAMPLES - _SAMPLE_BYTES))
                    samples.append(opened.read(_SAMPLE_BYTES))
            return {f"lora/{file.name}": short_hash(*samples)}
    return {}


class WeightsFingerprint:
    """Runs in a worker. It samples the checkpoint as it is loaded, and the live weights after each change."""

    def __init__(self, worker: Any, patcher: Patcher, boundary: ErrorBoundary) -> None:
        self._patcher = patcher
        self._worker, self._boundary, self._seconds = worker, boundary, 0.0
        self._checkpoint: CheckpointSamples | None = None
        self._keys: dict[str, str] | None = None
        self._adapters: dict[str, dict[str, str]] = {}  # by name, as each was last loaded
        self._is_loading, self._is_dummy = False, introspect.has_dummy_weights(worker.vllm_config)
        patcher.wrap(worker, "Worker.load_model", self._load_model)
        patcher.wrap(worker, "Worker.reload_weights", self._reload_weights)
        patcher.wrap(worker, "Worker.update_weights", self._update)
        patcher.wrap(worker, "Worker.finish_weight_update", self._update)
        patcher.wrap(worker, "Worker.wake_up", self._wake_up)

    def keys(self, adapter: str = "") -> dict[str, str]:
        """Reads the weights again if they may have changed. Call it only while the engine serves requests."""
        if self._keys is None:
            self._keys = {}
            self._boundary.attempt(None, self._read)
        return self._keys | self._adapters.get(adapter, {})

    def _read(self) -> None:
        began, config = time.perf_counter(), self._worker.vllm_config.model_config
        stored = stored_quantisation(config)
        keys = self._checkpoint.keys(stored) if self._checkpoint else {}
        is_first, kernels = introspect.ranks()["tp_rank"] == 0, introspect.kernels()
        if not self._is_dummy and not introspect.prefetches_weights(self._worker.vllm_config):
            model = self._worker.model_runner.get_model()
            keys |= live_keys(model, f"{config.quantization} {stored}", is_first, kernels)
        seconds, self._seconds, self._keys = self._seconds + time.perf_counter() - began, 0.0, keys
        if keys:
            named = ", ".join(
                f"{name.partition('/')[2].partition('-')[0]} {value}" for name, value in keys.items()
            )
            log.info("kvguard: fingerprinted the weights in %.3f s: %s", seconds, named)
        else:
            log.warning(
                "kvguard: this rank's weights cannot be fingerprinted: name them with the setting `weights`"
            )

    def _load_model(self, original: Original, load_dummy_weights: bool) -> None:
        self._is_loading = True
        try:
            with self._patcher.temporarily() as patcher:
                loader = import_module("vllm.model_executor.model_loader.base_loader")
                patcher.wrap(loader, "base_loader.initialize_model", self._initialize_model, patcher)
                original()
        finally:
            self._is_loading = False
        if manager := getattr(self._worker.model_runner, "lora_manager", None):
            self._patcher.wrap(manager, "WorkerLoRAManager._load_adapter", self._load_adapter)
        if not load_dummy_weights:  # a rank that joins by elastic EP gets its weights later
            self.keys()

    def _initialize_model(self, patcher: Patcher, original: Original) -> Any:
        """Only the first model is watched. A drafter comes later."""
        patcher.unwrap_all()
        if hasattr(model := original(), "load_weights"):
            self._checkpoint = CheckpointSamples()
            self._patcher.wrap(model, "AutoWeightsLoader.load_weights", self._load_weights)
        return model

    def _reload_weights(self, original: Original, weights_iterator: Any) -> Any:
        """A checkpoint on disk is sampled as at start-up, since a kernel may have packed the live weights."""
        self._keys, self._is_dummy, self._is_loading = None, False, weights_iterator is None
        self._checkpoint = CheckpointSamples() if self._is_loading else None
        try:
            return original()
        finally:
            self._is_loading = False

    def _load_adapter(self, original: Original, lora: Any) -> Any:
        loaded = original()
        self._adapters.pop(name := to_label(lora.lora_name), None)
        with suppress(OSError):
            self._adapters[name] = _adapter_keys(lora.lora_path)
        if len(self._adapters) > _MAX_ADAPTERS:
            del self._adapters[next(iter(self._adapters))]
        return loaded

    def _load_weights(self, original: Original, weights: Any) -> Any:
        if self._is_loading and weights is not None:  # a model may call this parameter otherwise
            return original(weights=self._sampled(weights))
        return self._update(original)

    def _sampled(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for each in weights:
            if self._checkpoint:
                began = time.perf_counter()
                try:
                    self._checkpoint.add(*each)
                except Exception as error:  # some loaders give objects that only stand for tensors
                    self._checkpoint = None
                    log.info("kvguard: the checkpoint cannot be sampled, so only live weights are: %r", error)
                self._seconds += time.perf_counter() - began
            yield each

    def _update(self, original: Original) -> Any:
        """An update may be partial, or may bypass `load_weights`. After one, the checkpoint is no guide."""
        self._keys, self._checkpoint, self._is_dummy = None, None, False
        return original()

    def _wake_up(self, original: Original, tags: object) -> Any:
        self._keys = None
        return original()
