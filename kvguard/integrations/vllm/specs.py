"""Holds what `introspect` reads of a vLLM server as plain data, which needs no vLLM to test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ServerSpec:
    connector: str  # the name that was configured, if any
    role: str
    model_name: str
    dp_rank: int
    lease: float = 30  # seconds for which NIXL holds blocks for a pull
    has_drafts: bool = False
    redrafted: int = 0  # how many of the latest tokens a drafter may compute again
    why_no_audits: str | None = None
    dp_size: int = 1  # ranks that step together
    has_micro_batches: bool = False
    shifts_states: bool = False  # before 0.36, with drafts: a cached state is not at the place of its tokens
    num_ranks: int = 1


@dataclass(frozen=True)
class Platform:
    fp8: str = "fp8_e4m3"
    cuda: tuple[int, int] | None = None  # the compute capability, on an NVIDIA GPU
    rocm: bool = False


@dataclass(frozen=True)
class LayerSpec:
    name: str
    group: int
    tensor: torch.Tensor  # [kernel blocks, heads or slots, rows, bytes or elements]
    not_covered: str | None = None  # why it cannot be checked
    backend: str = ""  # as `backends.listed_name` gives it
    cache_dtype: str = "auto"
    model_version: str | None = None
    isa: str | None = None  # of the CPU backend
    heads: int = 1
    has_slots: bool = False  # its second axis is not simply the heads
    shard: int = 0  # its place among the ranks that hold other heads
    kernel_blocks: int = 1  # in one of the scheduler's
    tokens_per_row: int = 1
    scales: Callable[[], Sequence[torch.Tensor]] | None = None  # per tensor
    is_draft: bool = False
    is_as_shaped: bool = True  # AITER's unified backend can shuffle a page and leave its shape as it is
    pages: tuple[int, int] | None = None  # their rows and their stride in bytes, if a block packs several
    state: "StateSpec | None" = None


@dataclass(frozen=True)
class StateSpec:
    """Describes the recurrent state of one layer on one rank."""

    lineage: Sequence[str]  # of the layer's class
    shapes: Sequence[Sequence[int]]
    dtypes: Sequence[torch.dtype]
    alignment: int = 1
    dim_first: bool = True  # a convolution's state is [channel, token]
    conv_kernel: int = 0
    rank: int = 0
    ranks: int = 1  # among which it is sharded
    one_group: bool = False  # all heads of Mamba 2 share one B and one C, which every rank then holds whole
