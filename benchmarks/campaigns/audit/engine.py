"""Runs a transformers model over a paged cache, in each of the ways in which two healthy workers differ."""

from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM

from kvguard import KVPool

BLOCK = 16
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _in_fp8(x):
    """Each token has a scale, as in W8A8."""
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def _in_nvfp4(x):
    """Every 16 values have a scale. A rank's shard may end within them, and is then padded."""
    groups = functional.pad(x, (0, -x.shape[-1] % 16)).unflatten(-1, (-1, 16))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 6
    codes = torch.bucketize(groups.abs() / scale, (_E2M1[1:] + _E2M1[:-1]) / 2)
    return (_E2M1[codes] * scale * groups.sign()).flatten(-2)[..., : x.shape[-1]]


ACTIVATIONS = {"bf16": lambda x: x, "fp8": _in_fp8, "nvfp4": _in_nvfp4}


class Setup(NamedTuple):
    """None of these changes what a worker should compute, and each changes its rounding."""

    tp: int = 1  # each rank's partial sum is rounded before the all-reduce
    chunk: int = 4096
    fused: bool = True  # attention is one kernel, and else three that each round their result
    reads_cache: bool = True  # a chunk attends to its own tokens as the cache has rounded them

    @classmethod
    def drawn(cls, random):
        choose = random.choice
        return cls(choose([1, 2, 4, 8]), choose([48, 100, 256, 4096]), choose([0, 1]), choose([0, 1]))


class Cache:
    def __init__(self, config, dtype, blocks):
        heads = config.num_key_value_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.values = torch.zeros(config.num_hidden_layers, blocks, 2, BLOCK, heads, width, dtype=dtype)

    def pool(self, rank=0, ranks=1):
        heads = self.values.shape[4] // ranks
        own = self.values[:, :, :, :, rank * heads : (rank + 1) * heads]
        return KVPool.from_tensors(list(own), "block kv token head dim", head_offset=rank * heads)


class Engine:
    """Computes in bf16. Like a GPU, it sums a product in float32, which a CPU without bf16 does quickly."""

    def __init__(self, name, activations="bf16"):
        self.is_quantised, self._quantise = activations != "bf16", ACTIVATIONS[activations]
        AttentionInterface.register("kvguard_audit", self._attend)
        self.network = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, attn_implementation="kvguard_audit", experts_implementation="eager"
        ).model.requires_grad_(False)
        self.config, self.layers = self.network.config, self.network.layers
        for weight in self.layers.parameters():
            weight.data = weight.data.float() if weight.dim() > 1 else weight.data
        self._row_parallel = {own.untyped_storage().data_ptr() for own in self.weights("o_proj", "down_proj")}

    def weights(self, *names, layer=None):
        every = (self.layers if layer is None else self.layers[layer]).named_parameters()
        return [own for name, own in every if name.removesuffix(".weight").endswith(names)]

    def prefill(self, ids, cache, table, setup, start=0):
        for first in range(start, len(ids), setup.chunk):
            self.compute(ids, [range(first, min(first + setup.chunk, len(ids)))], cache, table, table, setup)

    def compute(self, ids, spans, cache, read, written, setup):
        """Computes each span as a request of its own, over the prefix in `read`, and all in one batch."""
        positions = torch.tensor([token for span in spans for token in span])
        starts = torch.tensor([span.start for span in spans for _ in span])
        prefix = torch.arange(int(starts.max()))
        together = (starts[:, None] == starts) & (positions[:, None] >= positions)
        self._visible = torch.cat([prefix < starts[:, None], together], 1)
        self._read = torch.tensor(read)[prefix // BLOCK], prefix % BLOCK
        self._written = torch.tensor(written)[positions // BLOCK], positions % BLOCK
        self._cache, self._setup = cache, setup
        with patch.object(functional, "linear", self._linear):
            inputs = {"input_ids": torch.tensor(ids)[positions][None], "position_ids": positions[None]}
            self.network(**inputs, use_cache=False)

    def _linear(self, x, weight, bias=None):
        assert bias is None
        ranks = self._setup.tp if weight.untyped_storage().data_ptr() in self._row_parallel else 1
        shards = zip(x.float().chunk(ranks, -1), weight.chunk(ranks, -1), strict=True)
        return sum((self._quantise(part) @ own.T).bfloat16() for part, own in shards)

    def _attend(self, module, query, key, value, *_, scaling, **__):
        cache, setup = self._cache.values[module.layer_idx], self._setup
        memory, fresh = cache.view(torch.uint8), torch.cat([key, value]).permute(2, 0, 1, 3)
        limit = torch.finfo(cache.dtype).max
        rounded = fresh.clamp(-limit, limit).to(cache.dtype).contiguous()
        prefix = memory[self._read[0], :, self._read[1]].view(cache.dtype).to(key.dtype)
        memory[self._written[0], :, self._written[1]] = rounded.view(torch.uint8)
        own = rounded.to(key.dtype) if setup.reads_cache else fresh
        both = torch.cat([prefix, own]).permute(1, 2, 0, 3).unsqueeze(1)
        keys, values = both.float().repeat_interleave(query.shape[1] // key.shape[1], 2)
        query = query.float()
        if setup.fused:
            mixed = functional.scaled_dot_product_attention(query, keys, values, self._visible, scale=scaling)
        else:
            scores = (query @ keys.transpose(2, 3)).bfloat16() * scaling
            shares = scores.masked_fill(~self._visible, -torch.inf).softmax(-1, torch.float32)
            mixed = shares.bfloat16().float() @ values
        return mixed.bfloat16().transpose(1, 2), None
