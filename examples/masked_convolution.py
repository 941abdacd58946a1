"""This causal grouped convolution over a packed batch keeps requests apart with a 0/1 mask.

It is exact for finite input. But 0 * NaN is NaN, so one request's NaN reaches the first tokens of the next.
The fix chooses instead of multiplying.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kvguard.testing import assert_isolated

Convolution = Callable[[Tensor, Tensor, Tensor], Tensor]
TAPS = 3


def windows(x: Tensor, requests: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's latest inputs as [token, tap, group, channel], and which are its own request's."""
    earlier = torch.arange(len(x))[:, None] - torch.arange(TAPS)
    is_own = (earlier >= 0) & (requests[earlier.clamp(min=0)] == requests[:, None])
    return x[earlier.clamp(min=0)], is_own[..., None, None]


def broken(x: Tensor, requests: Tensor, weight: Tensor) -> Tensor:
    inputs, is_own = windows(x, requests)
    return torch.einsum("tkgi,kgio->tgo", inputs * is_own.to(x.dtype), weight)


def fixed(x: Tensor, requests: Tensor, weight: Tensor) -> Tensor:
    inputs, is_own = windows(x, requests)
    return torch.einsum("tkgi,kgio->tgo", torch.where(is_own, inputs, 0), weight)


def check(convolution: Convolution) -> None:
    torch.manual_seed(0)
    requests, weight = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, -1, -1]), torch.randn(TAPS, 2, 4, 4)
    assert_isolated(lambda x: convolution(x, requests, weight), torch.randn(10, 2, 4), requests)


if __name__ == "__main__":
    check(fixed)
    print("fixed: passes")
    try:
        check(broken)
    except AssertionError as error:
        print(f"broken: {error}")
