"""This paged attention masks the unwritten tail of its last block by adding -Inf.

It is right while the tail holds finite bytes, as fresh memory mostly does. But NaN - Inf is NaN, and so is
0 * NaN: the fix replaces both the scores and the values.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kvguard import KVPool
from kvguard.testing import Poison, assert_ignores_poison

Attention = Callable[[Tensor, Tensor, list[int], int], Tensor]


def broken(query: Tensor, cache: Tensor, blocks: list[int], tokens: int) -> Tensor:
    keys, values = cache[:, blocks].flatten(1, 2)
    bias = torch.where(torch.arange(len(keys)) < tokens, 0, -torch.inf)
    return (keys @ query + bias).softmax(0) @ values


def fixed(query: Tensor, cache: Tensor, blocks: list[int], tokens: int) -> Tensor:
    keys, values = cache[:, blocks].flatten(1, 2)
    written = torch.arange(len(keys)) < tokens
    weights = torch.where(written, keys @ query, -torch.inf).softmax(0)
    return weights @ torch.where(written[:, None], values, 0)


def check(attention: Attention) -> None:
    def scenario(poison: Poison) -> Tensor:
        torch.manual_seed(0)
        cache, blocks, tokens = torch.randn(2, 8, 16, 32), [5, 2], 21
        poison.unwritten(KVPool.from_tensors({"layer": cache}, "kv block token dim"), [(blocks, tokens)])
        return attention(torch.randn(32), cache, blocks, tokens)

    assert_ignores_poison(scenario)


if __name__ == "__main__":
    check(fixed)
    print("fixed: passes")
    try:
        check(broken)
    except AssertionError as error:
        print(f"broken: {error}")
