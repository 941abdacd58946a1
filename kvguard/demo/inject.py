"""Injects the demo's faults. Each function is one point in a request's life, and acts only on its faults."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from kvguard.demo.model import BLOCK_SIZE, PagedModel
from kvguard.demo.scenarios import OTHER_USERS_PROMPT, PROMPT

_TOKEN = 37


@contextmanager
def forward_pass(model: PagedModel, fault: str) -> Iterator[None]:
    """One activation of one token turns to NaN halfway up the model, or the worker has another KV scale."""

    def inject_nan(_: Any, args: tuple[torch.Tensor, ...], kwargs: dict[str, Any]) -> None:
        if fault == "nan_at_source":
            args[0][kwargs["position_ids"] == _TOKEN, 0] = torch.nan

    layers, model.scale = model.network.model.layers, 4.0 if fault == "other_meaning" else 1.0
    with layers[len(layers) // 2].register_forward_pre_hook(inject_nan, with_kwargs=True):
        yield


def before_seal(model: PagedModel, fault: str, blocks: Sequence[int]) -> None:
    """A prefix cache whose keys collide gives a request blocks that were computed for another."""
    if fault == "wrong_content":
        model.prefill(model.encode(OTHER_USERS_PROMPT), blocks, only=blocks[2:4])


def stale_blocks(model: PagedModel, fault: str, blocks: Sequence[int]) -> None:
    if fault == "short_transfer":
        model.prefill(model.encode(OTHER_USERS_PROMPT), blocks)
    if fault == "recycled_block":
        model.cache[0][blocks[len(model.encode(PROMPT)) // BLOCK_SIZE + 1], 1, -1] = torch.nan


def late_write(model: PagedModel, fault: str, blocks: Sequence[int]) -> None:
    if fault == "late_write":
        model.prefill(model.encode(OTHER_USERS_PROMPT), blocks, only=blocks[2:4])


def route(fault: str, source: Sequence[int], into: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns the blocks that NIXL is really asked to move."""
    source, into = list(source), list(into)
    if fault == "short_transfer":
        return source[:2], into[:2]
    if fault == "swapped_blocks":
        # Attention does not care for the order of whole blocks. It does for the last, which is partly filled.
        source[2], source[-1] = source[-1], source[2]
    return source, into


def on_arrival(model: PagedModel, fault: str, blocks: Sequence[int]) -> None:
    values = model.cache[len(model.cache) // 4][blocks[_TOKEN // BLOCK_SIZE], 1, _TOKEN % BLOCK_SIZE, -1]
    if fault == "nan_in_transit":
        values[0] = torch.nan
    if fault == "bit_flip":
        # This flips the top bit of the exponent, in the value that grows most by it and stays finite.
        width = values.element_size()
        flipped = values.clone()
        flipped.view(torch.uint8)[width - 1 :: width] ^= 0x40
        chosen = int(flipped.float().abs().nan_to_num(0, 0).argmax())
        values[chosen] = flipped[chosen]
