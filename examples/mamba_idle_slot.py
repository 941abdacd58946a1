"""An idle request that never had a prefill decodes from a Mamba layer's conv and SSM slots.

Only a prefill starts a slot from zero. A request that fills an idle place in the batch goes straight to
decoding, and takes over whatever the slot held. The recurrence then keeps a NaN for ever. The fix starts
from zero wherever there is no state yet, by choosing and not by multiplying.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from kvguard.testing import Poison, assert_ignores_poison

Decode = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
CHANNELS, TAPS, STATES = 8, 4, 16


def advance(x: Tensor, window: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    window = torch.cat([window[..., 1:], x[..., None]], -1)
    state = state * torch.linspace(0.5, 0.99, STATES) + silu(window @ torch.linspace(0.1, 1, TAPS))[..., None]
    return state.mean(-1), window, state


def broken(x: Tensor, conv: Tensor, ssm: Tensor, slots: Tensor, has_state: Tensor) -> Tensor:
    y, conv[slots], ssm[slots] = advance(x, conv[slots], ssm[slots])
    return y


def fixed(x: Tensor, conv: Tensor, ssm: Tensor, slots: Tensor, has_state: Tensor) -> Tensor:
    window, state = (torch.where(has_state[:, None, None], each[slots], 0) for each in (conv, ssm))
    y, conv[slots], ssm[slots] = advance(x, window, state)
    return y


def check(decode: Decode) -> None:
    def scenario(poison: Poison) -> tuple[Tensor, Tensor, Tensor]:
        torch.manual_seed(0)
        conv, ssm = poison.empty(4, CHANNELS, TAPS), poison.empty(4, CHANNELS, STATES)
        conv[3], ssm[3] = torch.randn(CHANNELS, TAPS), torch.randn(CHANNELS, STATES)  # as after a prefill
        slots = torch.tensor([3, 1])
        y = decode(torch.randn(2, CHANNELS), conv, ssm, slots, torch.tensor([True, False]))
        return y, conv[slots], ssm[slots]

    assert_ignores_poison(scenario)


if __name__ == "__main__":
    check(fixed)
    print("fixed: passes")
    try:
        check(broken)
    except AssertionError as error:
        print(f"broken: {error}")
