"""Makes a model compute finite and wrong KV, which only the audit sees. Each fault ends with its `with`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor


def changed_weights(
    weights: Iterable[Tensor], share: float = 0.05, rank: int = 8, seed: int = 0
) -> AbstractContextManager[None]:
    """Adds to each matrix a random one of this rank, whose norm is `share` of its own, as an adapter does."""
    source = torch.Generator().manual_seed(seed)

    def change(weight: Tensor) -> None:
        left, right = (torch.randn(size, rank, generator=source, device="cpu") for size in weight.shape)
        added = (left @ right.T).to(weight.device)
        weight.copy_(weight + added * (share * weight.float().norm() / added.norm()))

    return _changed(weights, change)


def lost_shards(weights: Iterable[Tensor], lost: int = 1, shards: int = 8) -> AbstractContextManager[None]:
    """Takes the matrices [..., output, input] of row-parallel layers, and zeroes the last shards' inputs.

    One of eight is a rank whose part of the sum is lost. All but one is an all-reduce that was dropped.
    """
    return _changed(weights, lambda own: own[..., own.shape[-1] * (shards - lost) // shards :].zero_())


def other_rope_theta(frequencies: Tensor, factor: float = 10) -> AbstractContextManager[None]:
    """Makes a rotary embedding's inverse frequencies those of a theta `factor` times as large."""
    exponents = torch.arange(len(frequencies), device=frequencies.device) / len(frequencies)
    return _changed([frequencies], lambda own: own.mul_(factor**-exponents))


@contextmanager
def shifted_positions(rotary: torch.nn.Module, tokens: int) -> Iterator[None]:
    """Adds to the positions that a rotary embedding is given, which are its only tensor of integers."""
    calls = []

    def shift(value: object) -> object:
        if not isinstance(value, Tensor) or value.is_floating_point():
            return value
        calls.append(rotary)
        return value + tokens

    def hook(_: object, given: tuple[object, ...], named: dict[str, object]) -> tuple[object, object]:
        return tuple(map(shift, given)), {name: shift(value) for name, value in named.items()}

    with rotary.register_forward_pre_hook(hook, with_kwargs=True):  # type: ignore[arg-type]
        yield
    if not calls:
        raise ValueError(f"{type(rotary).__name__} was never given positions")


@contextmanager
def _changed(tensors: Iterable[Tensor], change: Callable[[Tensor], object]) -> Iterator[None]:
    saved = [(each.detach(), each.detach().clone()) for each in tensors]
    try:
        for own, _ in saved:
            change(own)
        if all(torch.equal(own, before) for own, before in saved):
            raise ValueError("this fault changes no value")
        yield
    finally:
        for own, before in saved:
            own.copy_(before)
