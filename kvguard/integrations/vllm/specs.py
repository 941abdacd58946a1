"""Holds what `introspect` reads of a vLLM server as plain data, which needs no vLLM to test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class ServerSpec:
    connector: str  # the name that was configured, if any
    has_vllm_name: bool
    extra_config: Mapping[str, Any]  # of the connector that has kvguard's settings
    names_our_module: bool
    role: str
    model_name: str
    dp_rank: int
    context_parallel: bool
    lease: float = 30  # seconds for which NIXL holds blocks for a pull
    has_drafts: bool = False


@dataclass(frozen=True)
class Platform:
    fp8: str = "fp8_e4m3"
    cuda: tuple[int, int] | None = None  # the compute capability, on an NVIDIA GPU


@dataclass(frozen=True)
class LayerSpec:
    name: str
    group: int
    tensor: torch.Tensor  # [kernel blocks, heads or slots, rows, bytes or elements]
    not_covered: str | None = None  # why it cannot be checked
    is_mla: bool = False  # a row is one token's latent
    backend: str = ""  # its class
    cache_dtype: str = "auto"
    model_version: str | None = None
    isa: str | None = None  # of the CPU backend
    heads: int = 1
    has_slots: bool = False  # its second axis is not simply the heads
    shard: int = 0  # its place among the ranks that hold other heads
    kernel_blocks: int = 1  # in one of the scheduler's
    tokens_per_row: int = 1
    scales: Callable[[], Sequence[torch.Tensor]] | None = None  # per tensor
