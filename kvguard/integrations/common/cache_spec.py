"""Holds what an engine says of its cache groups and their layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from kvguard.layout.model import TokenShard
from kvguard.pool import Part

NULL_BLOCK = 0

LayerScales = Sequence[float | Tensor]


class CacheGroup(NamedTuple):
    """The layers of a cache group share a block table."""

    block_size: int  # in tokens of the request, however they are dealt out among ranks
    block_bytes: int = 0  # on one rank
    window: int | None = None
    transferred: bool = True
    not_covered: str | None = None  # why it cannot be checked
    rewrites: str | None = None  # what writes to its full blocks again, so that they can have no digest
    # A state's block has the state after its last token so far. A ring is one block for a whole request.
    holds: Literal["tokens", "state", "ring"] = "tokens"
    chunk: int | None = None  # of chunked local attention
    token_shard: TokenShard | None = None
    caches_partial: bool = False  # the prefix cache may have a block that is not full

    def first_read(self, num_tokens: int) -> int:
        """Returns the first of so many tokens to which the next one attends."""
        if self.chunk:
            return num_tokens // self.chunk * self.chunk
        return max(num_tokens + 1 - self.window, 0) if self.window else 0

    def place_of_state(self, num_tokens: int) -> int:
        """Returns the place in a table of the block with the state after so many tokens."""
        return max(num_tokens - 1, 0) // self.block_size if self.holds == "state" else 0


class CacheLayer(NamedTuple):
    name: str
    group: int
    part: Part | Mapping[str, Part] | str  # its tensors with dims and format, or why it cannot be checked
    tokens_per_row: int = 1
    scales: Callable[[], LayerScales] | None = None  # gives the per-tensor KV scales that its kernels read
    why_opaque: str | None = None  # if its tensor does not fit its format, or its backend is not known
    # Layers compare only with those of the same variant, such as a drafter's or those with as many heads.
    variant: str = ""
    page_bytes: int = 0  # of a block, if it cannot be checked
    conv: Tensor | None = None  # a convolution's latest inputs, as [block, channel, token]
