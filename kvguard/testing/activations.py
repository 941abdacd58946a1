"""NaN put into a forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def spoiled(module: nn.Module, token: int, value: float = torch.nan) -> Iterator[None]:
    """Meanwhile one element of this token is `value` in the module's first output, [..., token, element].

    It raises ValueError if the module never ran, so that no test passes on a fault that was never made.
    """
    calls = []

    def spoil(_: nn.Module, __: object, output: Any) -> None:
        own = output if isinstance(output, Tensor) else output[0]
        if 0 <= token < own.shape[:-1].numel():
            place = tuple(map(int, torch.unravel_index(torch.tensor(token), own.shape[:-1])))
            own.detach()[place][-1] = value
            calls.append(module)

    with module.register_forward_hook(spoil):
        yield
    if not calls:
        raise ValueError(f"{type(module).__name__} never ran with a token {token}")
