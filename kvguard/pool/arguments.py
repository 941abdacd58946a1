"""Checks of what callers pass, made before any memory is read."""

from array import array
from collections.abc import Iterable
from operator import index
from typing import Any

from kvguard.layout import Layout

MAX_TOKENS = 1 << 30


def whole_number(value: Any, name: str, least: int = 0) -> int:
    try:
        number = index(value)
    except TypeError:
        raise ValueError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def whole_numbers(values: Any, name: str) -> "array[int]":
    """From a list, an array or a tensor. A copy, so the caller may go on changing its own."""
    try:
        if type(values) is not list:
            values = list(values.tolist() if hasattr(values, "tolist") else values)
        return array("q", values)
    except TypeError as error:
        raise ValueError(f"{name} must be a flat sequence of whole numbers: {error}") from None
    except OverflowError:
        raise ValueError(f"one of the {name} is out of range: it does not fit in 64 bits") from None


def checked_request(
    layout: Layout, blocks: Iterable[int], num_tokens: int | None
) -> tuple["array[int]", int]:
    """The block table and the token count. No count means whole blocks."""
    table = whole_numbers(blocks, "block ids")
    # Read as unsigned, a negative id is huge.
    if table and max(array("Q", table.tobytes())) >= layout.num_blocks:
        bad = next(block for block in table if not 0 <= block < layout.num_blocks)
        raise ValueError(f"block id {bad} is out of range: the pool has blocks 0 to {layout.num_blocks - 1}")
    room = len(table) * layout.block_size
    tokens = room if num_tokens is None else whole_number(num_tokens, "num_tokens")
    if tokens > room:
        raise ValueError(
            f"{tokens} tokens do not fit in {len(table)} blocks of {layout.block_size}, which hold {room}"
        )
    if tokens > MAX_TOKENS:
        raise ValueError(f"{tokens} tokens are past the limit of {MAX_TOKENS} for one request")
    return table, tokens
