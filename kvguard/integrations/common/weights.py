"""Fingerprints a model's weights from small samples, as keys that two workers can compare.

Each key's name says how it was made, and only keys of the same name are compared. So another parallel size,
or another way to quantise, leaves a key out of the comparison and never makes it differ.

The fingerprint has three parts:

- `checkpoint` samples each tensor but the experts', as it is loaded and before sharding. A weight update that
  is not from disk drops it.
- `norms` has the live weights of the layers' norms, which every rank holds whole.
- `matrices` has a corner of the live embeddings and attention projections, on the first TP rank.

The live parts are read again after a wake-up or an update. They leave out packed matrices, and do not exist
with dummy or offloaded weights.
"""

import re
from collections.abc import Iterable
from hashlib import blake2b

import torch
from torch import Tensor, nn

_RUNS, _RUN_LENGTH = 3, 64  # of a sample. Each run may cost one read from a disk.
_PLAIN = torch.float32, torch.float16, torch.bfloat16
# Under expert parallelism a rank reads only its own experts.
_EXPERT = re.compile(r"(^|\.)experts\.")
# Every rank holds these whole.
_NORM = re.compile(r"\.(input_layernorm|post_attention_layernorm|ln_[12]|attention_norm|ffn_norm)\.weight$")
# The first rank holds the same top left corner of these at every tensor-parallel size.
_SHARDED = re.compile(r"\.(embed_tokens|wte|qkv_proj|o_proj)\.weight$")


def short_hash(*parts: object) -> str:
    data = (part if isinstance(part, bytes) else str(part).encode(errors="surrogatepass") for part in parts)
    return blake2b(b"\0".join(data), digest_size=8).hexdigest()


def sample(tensor: Tensor) -> bytes:
    """Returns the bytes of a tensor's first, middle and last elements."""
    flat = tensor.detach().reshape(-1)
    last = max(0, len(flat) - _RUN_LENGTH)
    starts = (last * run // (_RUNS - 1) for run in range(_RUNS))
    runs = [flat[start : start + _RUN_LENGTH].contiguous().view(torch.uint8) for start in starts]
    return torch.cat(runs).cpu().numpy().tobytes()


class CheckpointSamples:
    """Takes a checkpoint's tensors as the engine loads them, before it shards or repacks them."""

    def __init__(self) -> None:
        self._samples: dict[str, tuple[str, bytes]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        if not _EXPERT.search(name):
            self._samples[name] = str(tensor.dtype), sample(tensor)

    def keys(self, quantisation: str) -> dict[str, str]:
        """`quantisation` describes how the checkpoint was quantised."""
        return _key("checkpoint", quantisation, self._samples.items())


def live_keys(model: nn.Module, quantisation: str, is_first_rank: bool, kernels: str) -> dict[str, str]:
    """Samples the weights as they now are. `kernels` names whatever may have repacked a matrix."""
    plain = [
        (name.replace(".base_layer.", "."), each.data)  # a server with LoRA wraps its layers so
        for name, each in model.named_parameters()
        if each.dtype in _PLAIN and each.numel()
    ]
    norms = [(name, weight.flatten()[: _RUNS * _RUN_LENGTH]) for name, weight in plain if _NORM.search(name)]
    corners = [
        (name, weight[:8, :32])
        for name, weight in plain
        if is_first_rank and weight.dim() == 2 and _SHARDED.search(name)
    ]
    return _key("norms", quantisation, _read(norms)) | _key(
        "matrices", f"{quantisation} {kernels}", _read(corners)
    )


def _read(named: list[tuple[str, Tensor]]) -> Iterable[tuple[str, tuple[str, bytes]]]:
    return (
        (name, (f"{each.dtype} {tuple(each.shape)}", each.float().cpu().numpy().tobytes()))
        for name, each in named
    )


def _key(kind: str, method: str, samples: Iterable[tuple[str, tuple[str, bytes]]]) -> dict[str, str]:
    if not (ordered := sorted(samples)):
        return {}
    scheme = short_hash(method, *(f"{name} {dtype}" for name, (dtype, _) in ordered))
    return {f"weights/{kind}-{scheme}": short_hash(*(values for _, (_, values) in ordered))}
