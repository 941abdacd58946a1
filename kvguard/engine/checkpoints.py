"""Tracks what only the running ops can tell: the checkpoints' order, and which rows belong to which token.

An op's body runs with real shapes whether it is called eagerly, from compiled code or in a graph capture. It
finds its checkpoint by a tensor's address. A name or a number would be a constant of the compiled graph, and
no two layers could then share one.
"""

import re
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

# A layer sorts the tokens by expert before it calls these.
_IN_EXPERT = re.compile(r"(^|\.)(?!shared)(\w*_)?experts?(\.|_|$)")


class Checkpoint(NamedTuple):
    """A kernel flags token `t` by storing 1 to `flags[row[0], t]`."""

    flags: Tensor
    row: Tensor


class LocatedCheckpoint(Checkpoint):
    """Also has the address of its row of flags, so that an op need not ask the tensors at every call."""

    address: int


@dataclass
class CheckpointTrace:
    """Records the order in which one TokenFlags' checkpoints ran, and which of them are unchecked."""

    order: list[int] = field(default_factory=list)  # the rows, as each was first reached
    unchecked: dict[int, str] = field(default_factory=dict)
    # These two say, since the last clear, how few tokens each row has run on, and which have run again.
    fewest_tokens: dict[int, int] = field(default_factory=dict)
    repeated: set[int] = field(default_factory=set)


@dataclass
class ForwardPass:
    """Holds the token count of a model's forward pass, which the model's first checkpoint sets."""

    first: int | None = None
    tokens: int | None = None  # None until that checkpoint runs, which it does not in a graph replay


@dataclass(eq=False)
class CheckpointState:
    name: str
    row: int
    checkpoint: Checkpoint
    trace: CheckpointTrace
    tokens_from: int | ForwardPass  # a number of leading axes, or the forward pass
    is_narrow: bool = False  # narrower than the model's widest norm
    may_fold_heads: bool = (
        True  # False for a norm of the model's whole width, whose further rows are no heads
    )
    is_reached: bool = False
    is_disabled: bool = False
    is_captured: bool = False  # in a CUDA graph, whose replays run no Python

    def __post_init__(self) -> None:
        self.trace.unchecked[self.row] = self.name
        self.flags, index = self.checkpoint
        self.device, self.is_cuda = self.flags.device, self.flags.is_cuda
        self.max_tokens = self.flags.shape[1]
        self.located = LocatedCheckpoint(self.flags, index)
        self.located.address = self.flags.data_ptr() + self.row * self.max_tokens
        _STATES[index.data_ptr()] = self

    def disable(self) -> None:
        """Stops flagging for good. A later shape would fit only by chance, and so fail the wrong request."""
        self.is_disabled, self.trace.unchecked[self.row] = True, self.name


_STATES: dict[int, CheckpointState] = {}


def find_state(index: Tensor) -> CheckpointState | None:
    return _STATES.get(index.data_ptr())


def unregister(states: dict[str, CheckpointState]) -> None:
    for state in states.values():
        del _STATES[state.checkpoint.row.data_ptr()]


def token_major(x: Tensor, state: CheckpointState | None) -> Tensor:
    """Puts tokens before heads, because some models norm their heads as [batch, head, token, element]."""
    if x.dim() != 4 or not state or not isinstance(model := state.tokens_from, ForwardPass):
        return x
    by_sizes = model.first != state.row and x.shape[0] * x.shape[2] == model.tokens != x.shape[0] * x.shape[1]
    return x.transpose(1, 2) if by_sizes or x.stride(1) < x.stride(2) else x


def count_tokens(shape: tuple[int, ...], flags: Tensor, state: CheckpointState | None) -> int | None:
    """Returns how many tokens share a tensor's elements equally and in order, or None to skip flagging."""
    if not state:
        tokens: int | None = shape[0]
    else:
        tokens = shape[0] if state.is_reached and state.tokens_from == 1 else _infer_tokens(shape, state)
    if tokens and tokens > (state.max_tokens if state else flags.shape[1]):
        raise ValueError(f"a tensor has {tokens} tokens, but max_tokens is {flags.shape[1]}: raise that")
    if state and tokens is not None:
        row, fewest = state.row, state.trace.fewest_tokens
        if row in fewest:
            state.trace.repeated.add(row)
        if row not in fewest or tokens < fewest[row]:
            fewest[row] = tokens
        if state.is_cuda and not state.is_captured:
            state.is_captured = torch.cuda.is_current_stream_capturing()
    return tokens


def _infer_tokens(shape: tuple[int, ...], state: CheckpointState) -> int | None:
    if not state.is_reached and not state.is_disabled:
        state.is_reached = True
        state.trace.order.append(state.row)
        del state.trace.unchecked[state.row]
        if isinstance(state.tokens_from, ForwardPass) and _IN_EXPERT.search(state.name):
            state.disable()
    if not isinstance(model := state.tokens_from, ForwardPass):
        return shape[0] if model == 1 else prod(shape[:model])
    if model.first in (None, state.row):
        model.first = state.row
        model.tokens = prod(shape[: -2 if state.is_narrow and len(shape) > 2 else -1])
    folds_heads = state.may_fold_heads and len(shape) == 2 and model.tokens and shape[0] % model.tokens == 0
    if not folds_heads and (model.tokens or -1) not in accumulate(shape[:-1], mul, initial=1):
        state.disable()
    return None if state.is_disabled else model.tokens
