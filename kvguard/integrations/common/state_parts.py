"""Cuts a layer's recurrent state into heads that compare between any two tensor-parallel sizes."""

from math import gcd

from torch import Tensor

from kvguard.pool import Part

# A state is cut into as many heads as divide both this and each of its parts.
_MOST_HEADS = 96


def state_parts(tensors: dict[str, Tensor], rank: int, ranks: int) -> tuple[dict[str, Part], int]:
    """Takes tensors of [block, the axis that ranks share out, ...]. It also returns all ranks' heads."""
    heads = gcd(_MOST_HEADS, *(each.shape[1] * ranks for each in tensors.values()))
    heads = ranks if heads % ranks else heads
    return split_heads(tensors, heads // ranks, rank), heads


def split_heads(tensors: dict[str, Tensor], heads: int, rank: int) -> dict[str, Part]:
    split = {name: each.unflatten(1, (heads, -1)) for name, each in tensors.items()}
    return {
        name: Part(
            each, ["block", "head", *(f"dim{axis}" for axis in range(each.dim() - 2))], None, rank * heads
        )
        for name, each in split.items()
    }
