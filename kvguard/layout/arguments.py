"""Checks the numbers and block tables that callers pass, before any memory is touched."""

from array import array
from collections.abc import Iterable
from operator import index
from typing import Any

from kvguard.layout.model import Layout

MAX_TOKENS = 1 << 30


def whole_number(value: Any, name: str, least: int = 0) -> int:
    try:
        number = index(value)
    except TypeError:
        raise ValueError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def switch(value: Any, name: str) -> bool:
    """Refuses text, since the "false" of a variable or a file would count as true."""
    if isinstance(value, str | bytes):
        raise ValueError(f"{name} must be True or False, not the text {value!r}")
    return bool(value)


def in_order(values: Any, name: str) -> Any:
    if isinstance(values, set | frozenset):
        raise ValueError(f"{name} must be in the order of the tokens, and a set has no order")
    return values


def block_table(blocks: Any) -> "array[int]":
    """Copies a request's block table, without the -1 with which an engine may pad its end."""
    table = whole_numbers(in_order(blocks, "a block table"), "block ids")
    while table and table[-1] == -1:
        del table[-1]
    return table


def whole_numbers(values: Any, name: str) -> "array[int]":
    """Copies a list, an array or a tensor, so that the caller may go on changing its own."""
    if type(values) is array and values.typecode == "q":
        return values[:]
    try:
        if type(values) is not list:
            values = list(values.tolist() if hasattr(values, "tolist") else values)
        if values and type(values[0]) is bool:
            raise TypeError("this is a mask of booleans")
        return array("q", values)
    except TypeError as error:
        raise ValueError(f"{name} must be a flat sequence of whole numbers: {error}") from None
    except OverflowError:
        raise ValueError(f"one of the {name} is out of range: it does not fit in 64 bits") from None


def block_ids(blocks: Any, num_blocks: int, whose: str) -> "array[int]":
    table = whole_numbers(blocks, "block ids")
    # Read as unsigned, a negative id is huge.
    if table and max(array("Q", table.tobytes())) >= num_blocks:
        bad = next(block for block in table if not 0 <= block < num_blocks)
        raise ValueError(f"block id {bad} is out of range: {whose} has blocks 0 to {num_blocks - 1}")
    return table


def checked_request(
    layout: Layout, blocks: Iterable[int], num_tokens: int | None
) -> tuple["array[int]", int]:
    """Returns the block table and the token count. With no count, the blocks are taken to be full."""
    table = block_ids(blocks, layout.num_blocks, "the pool")
    size = layout.block_size * (layout.tokens_per_row or 1)
    tokens = len(table) * size if num_tokens is None else whole_number(num_tokens, "num_tokens")
    # A row that is not yet complete is not yet written, and a state holds any number of tokens.
    rows = bool(tokens) if layout.is_state else layout.token_to_row(tokens)
    if rows > len(table) * layout.block_size:
        raise ValueError(
            f"{tokens} tokens do not fit in {len(table)} blocks of {size}, which hold {len(table) * size}"
        )
    if tokens > MAX_TOKENS:
        raise ValueError(f"{tokens} tokens are past the limit of {MAX_TOKENS} for one request")
    return table, tokens
