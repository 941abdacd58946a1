"""Checks of what callers pass, made before any memory is read."""

from array import array
from collections.abc import Iterable
from operator import index
from typing import Any

from kvguard.layout import Layout
from kvguard.layout.ids import block_ids

MAX_TOKENS = 1 << 30


def whole_number(value: Any, name: str, least: int = 0) -> int:
    try:
        number = index(value)
    except TypeError:
        raise ValueError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def checked_request(
    layout: Layout, blocks: Iterable[int], num_tokens: int | None
) -> tuple["array[int]", int]:
    """The block table and the token count. No count means whole blocks."""
    table = block_ids(blocks, layout.num_blocks, "the pool")
    size = layout.block_size * (layout.tokens_per_row or 1)
    tokens = len(table) * size if num_tokens is None else whole_number(num_tokens, "num_tokens")
    # A row that is not yet complete is not yet written, and a state holds any number of tokens.
    if (
        (bool(tokens) > len(table))
        if layout.is_state
        else (layout.row_of(tokens) > len(table) * layout.block_size)
    ):
        raise ValueError(
            f"{tokens} tokens do not fit in {len(table)} blocks of {size}, which hold {len(table) * size}"
        )
    if tokens > MAX_TOKENS:
        raise ValueError(f"{tokens} tokens are past the limit of {MAX_TOKENS} for one request")
    return table, tokens
