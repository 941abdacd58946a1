"""Implements the smallest engine with a paged KV cache, which a transformers model reads and writes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from kvguard.pool import KVPool

BLOCK_SIZE = 16
NUM_BLOCKS = 32
NEW_TOKENS = 28
_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


class PagedModel:
    def __init__(self, name: str, kv_dtype: str) -> None:
        AttentionInterface.register("kvguard_demo", self._attend)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.network = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="kvguard_demo"
        ).requires_grad_(False)
        self.scale = 1.0  # the scale of K and V in the cache
        config = self.network.config
        shape = (NUM_BLOCKS, 2, BLOCK_SIZE, config.num_key_value_heads, config.head_dim)
        self.cache = [torch.zeros(shape, dtype=_DTYPES[kv_dtype]) for _ in range(config.num_hidden_layers)]
        layers = {f"layers.{index}": layer for index, layer in enumerate(self.cache)}
        self.pool = KVPool.from_tensors(layers, dims="block kv token head dim")

    def encode(self, question: str) -> list[int]:
        chat = [{"role": "user", "content": question}]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def prefill(self, ids: Sequence[int], blocks: Sequence[int], only: Iterable[int] | None = None) -> None:
        """Computes one block in each forward pass, so that a recomputed block gets the very same bits."""
        wanted = set(blocks if only is None else only)
        for start in range(0, len(ids), BLOCK_SIZE):
            if blocks[start // BLOCK_SIZE] in wanted:
                self._forward(ids[start : start + BLOCK_SIZE], start, blocks)

    def generate(self, ids: Sequence[int], blocks: Sequence[int]) -> str:
        """Decodes greedily, from a cache that holds all of `ids` but the last."""
        tokens = list(ids)
        for _ in range(NEW_TOKENS):
            token = int(self._forward(tokens[-1:], len(tokens) - 1, blocks).argmax())
            if token == self.tokenizer.eos_token_id:
                break
            tokens.append(token)
        return str(self.tokenizer.decode(tokens[len(ids) :]))

    @contextmanager
    def cache_restored(self) -> Iterator[None]:
        """Restores the cache on exit to what it was on entry."""
        saved = [layer.clone() for layer in self.cache]
        yield
        for layer, before in zip(self.cache, saved, strict=True):
            layer.copy_(before)

    def scales(self) -> dict[str, float]:
        return {layer.name: self.scale for layer in self.pool.layout.layers}

    def _forward(self, ids: Sequence[int], start: int, blocks: Sequence[int]) -> Any:
        # Like a real kernel, attention reads whole blocks and masks the slots past the last token.
        slots = torch.arange(-(-(start + len(ids)) // BLOCK_SIZE) * BLOCK_SIZE)
        self._new = slots[start : start + len(ids)]
        self._slots = torch.tensor(blocks)[slots // BLOCK_SIZE], slots % BLOCK_SIZE
        self._visible = slots <= self._new[:, None]
        inputs = {"input_ids": torch.tensor([ids]), "position_ids": self._new[None]}
        return self.network(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1]

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
    ) -> tuple[Tensor, None]:
        cache, (blocks, rows) = self.cache[module.layer_idx], self._slots
        # The cache is viewed as bytes, because torch cannot index every fp8 tensor.
        memory = cache.view(torch.uint8)
        fresh = (torch.cat([key, value]) / self.scale).permute(2, 0, 1, 3).contiguous().to(cache.dtype)
        memory[blocks[self._new], :, rows[self._new]] = fresh.view(torch.uint8)
        stored = memory[blocks, :, rows].view(cache.dtype).float() * self.scale
        keys, values = stored.permute(1, 2, 0, 3).unsqueeze(1)
        groups = query.shape[1] // keys.shape[1]
        scores = query @ keys.repeat_interleave(groups, 1).transpose(2, 3) * scaling
        weights = scores.masked_fill(~self._visible, -torch.inf).softmax(-1)
        return (weights @ values.repeat_interleave(groups, 1)).transpose(1, 2), None
