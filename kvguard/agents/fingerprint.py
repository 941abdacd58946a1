"""Records and compares what gives a cache's bytes their meaning: the model, the KV scales and the tokens."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from kvguard.agents.seal import MAX_SCALES, Seal, SealedGroup
from kvguard.agents.shards import Mismatch
from kvguard.events.record import MAX_LABEL_LENGTH
from kvguard.layout import Layout
from kvguard.layout.arguments import whole_numbers

Scales = Mapping[str, float | Sequence[float]]


class Fingerprint:
    def __init__(
        self, layouts: Sequence[Layout], model: str | None, kv_scales: Scales | Callable[[], Scales] | None
    ) -> None:
        if model is not None and not (isinstance(model, str) and 1 <= len(model) <= MAX_LABEL_LENGTH):
            raise ValueError(f"model must be text of 1 to {MAX_LABEL_LENGTH} characters, not {model!r}")
        self.model = model
        self._layers = {layer.name for layout in layouts for layer in layout.layers}
        self._scales = kv_scales
        self.scales()

    def scales(self) -> dict[str, str]:
        """Reads each layer's scales as float32 in hexadecimal. An engine may calibrate them late."""
        scales = self._scales() if callable(self._scales) else self._scales
        if scales is None:
            return {}
        if not isinstance(scales, Mapping):
            raise ValueError("kv_scales must map a layer's name to its scales")
        if unknown := scales.keys() - self._layers:
            raise ValueError(f"kv_scales names {min(unknown, key=str)!r}, which is no layer of the pool")
        return {layer: _packed(layer, values) for layer, values in scales.items()}

    def mismatch(
        self, seal: Seal, ids: "array[int] | None", hashes: dict[int, str | None]
    ) -> Mismatch | None:
        """Compares the model and the tokens. `hashes` keeps this request's token hashes for the next seal."""
        there, here, count = seal._manifest.model, self.model, seal.num_tokens
        if there and here and there != here:
            return Mismatch("model", f"the model is {there!r} on the sender and {here!r} here")
        hashes[count] = hashes.get(count) or token_hash(ids, count)
        if hashes[count] and seal._manifest.token_hash not in (None, hashes[count]):
            return Mismatch("token_ids", "the seal is for other token ids: this is the KV of another prompt")
        return None


def scales_mismatch(group: SealedGroup, own: dict[str, str]) -> Mismatch | None:
    for layer, sent in zip(group.layers, group.scales, strict=False):
        if sent and own.get(layer, sent) != sent:
            there, here = _readable(sent), _readable(own[layer])
            detail = f"the KV scales of layer {layer!r} are {there} on the sender and {here} here"
            return Mismatch("kv_scales", detail, layer)
    return None


def _packed(layer: str, values: Any) -> str:
    values = values.tolist() if hasattr(values, "tolist") else values
    try:
        floats = array("f", values if isinstance(values, list | tuple) else [values])
    except TypeError as error:
        raise ValueError(f"the KV scales of layer {layer!r} must be numbers: {error}") from None
    if not 1 <= len(floats) <= MAX_SCALES:
        raise ValueError(f"layer {layer!r} needs 1 to {MAX_SCALES} KV scales, not {len(floats)}")
    return floats.tobytes().hex()


def _readable(packed: str) -> str:
    return ", ".join(f"{scale:.9g}" for scale in array("f", bytes.fromhex(packed)))


def checked_token_ids(token_ids: Sequence[int] | None, num_tokens: int) -> "array[int] | None":
    """Copies the ids. There may be more of them than tokens in the cache."""
    if token_ids is None:
        return None
    ids = whole_numbers(token_ids, "token_ids")
    if len(ids) < num_tokens:
        raise ValueError(f"token_ids has {len(ids)} ids for {num_tokens} tokens")
    return ids


def token_hash(ids: "array[int] | None", num_tokens: int) -> str | None:
    if ids is None or len(ids) < num_tokens:
        return None
    return blake2b(ids[:num_tokens], digest_size=16).hexdigest()
