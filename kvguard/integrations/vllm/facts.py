"""What the connector knows of a vLLM server, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

NULL_BLOCK = 0

Tables = Sequence[Sequence[int]]  # a block table for each cache group


@dataclass(frozen=True)
class Server:
    connector: str  # the name that was configured
    has_stock_name: bool
    extra_config: Mapping[str, Any]
    load_failure_policy: str
    role: str
    model_name: str
    dp_rank: int
    context_parallel: bool


@dataclass(frozen=True)
class Group:
    block_size: int
    block_bytes: int = 0  # on one rank
    window: int | None = None
    transferred: bool = True
    obstacle: str | None = None  # why it cannot be checked


@dataclass(frozen=True)
class Platform:
    fp8: str = "fp8_e4m3"
    cuda: tuple[int, int] | None = None  # the compute capability, on an NVIDIA GPU


@dataclass(frozen=True)
class Layer:
    name: str
    group: int
    tensor: torch.Tensor  # [kernel blocks, heads or slots, rows, bytes or elements]
    obstacle: str | None = None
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
    scales: Callable[[], Sequence[float]] | None = None  # per tensor


class Prompt(NamedTuple):
    request_id: str
    params: Mapping[str, Any]  # kv_transfer_params, which is client input
    tokens: int
    token_ids: Sequence[int] | None
