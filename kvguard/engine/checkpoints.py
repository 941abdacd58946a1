"""What only the running ops can tell: the order of the checkpoints, and which rows belong to which token.

An op's body runs with real shapes whether it is called eagerly, from compiled code or in a graph capture. It
finds its checkpoint by a tensor's address. A name or a number would be a constant of the compiled graph, and
no two layers could then share one.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from torch import Tensor


class Checkpoint(NamedTuple):
    """A kernel flags token `t` by storing 1 to `flags[row[0], t]`."""

    flags: Tensor
    row: Tensor


@dataclass
class Trail:
    """Of one TokenFlags."""

    order: list[int] = field(default_factory=list)  # the rows, as each was first reached
    unchecked: dict[int, str] = field(default_factory=dict)


@dataclass
class Model:
    """Its first checkpoint says how many tokens a forward pass has."""

    first: int | None = None
    tokens: int | None = None  # None while that has not run, as when its graph is replayed


@dataclass(eq=False)
class Site:
    name: str
    row: int
    checkpoint: Checkpoint
    trail: Trail
    tokens_from: int | Model  # so many leading axes, or the forward pass
    is_narrow: bool = False  # than the model's widest norm
    is_reached: bool = False
    is_lost: bool = False

    def __post_init__(self) -> None:
        self.trail.unchecked[self.row] = self.name
        _SITES[self.checkpoint.row.data_ptr()] = self

    def lose(self) -> None:
        """For good: a later shape that fits would do so by chance, and so fail the wrong request."""
        self.is_lost, self.trail.unchecked[self.row] = True, self.name


_SITES: dict[int, Site] = {}


def site_of(index: Tensor) -> Site | None:
    return _SITES.get(index.data_ptr())


def forget(sites: dict[str, Site]) -> None:
    for site in sites.values():
        del _SITES[site.checkpoint.row.data_ptr()]


def token_major(x: Tensor, site: Site | None) -> Tensor:
    """Some models norm their heads as [batch, head, token, element]."""
    if x.dim() != 4 or not site or not isinstance(model := site.tokens_from, Model):
        return x
    by_sizes = model.first != site.row and x.shape[0] * x.shape[2] == model.tokens != x.shape[0] * x.shape[1]
    return x.transpose(1, 2) if by_sizes or x.stride(1) < x.stride(2) else x


def tokens_in(shape: tuple[int, ...], flags: Tensor, site: Site | None) -> int | None:
    """How many tokens share a tensor's elements equally and in order. None if it must not be flagged."""
    tokens = _tokens_in(shape, site) if site else shape[0]
    if tokens and tokens > flags.shape[1]:
        raise ValueError(f"a tensor has {tokens} tokens, but max_tokens is {flags.shape[1]}: raise that")
    return tokens


def _tokens_in(shape: tuple[int, ...], site: Site) -> int | None:
    if not site.is_reached and not site.is_lost:
        site.is_reached = True
        site.trail.order.append(site.row)
        del site.trail.unchecked[site.row]
    if not isinstance(model := site.tokens_from, Model):
        return shape[0] if model == 1 else prod(shape[:model])
    if model.first in (None, site.row):
        model.first, model.tokens = site.row, prod(shape[: -2 if site.is_narrow and len(shape) > 2 else -1])
    folds_heads = len(shape) == 2 and model.tokens and shape[0] % model.tokens == 0
    if not folds_heads and (model.tokens or -1) not in accumulate(shape[:-1], mul, initial=1):
        site.lose()
    return None if site.is_lost else model.tokens
