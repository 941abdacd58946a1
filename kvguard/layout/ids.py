"""Lists of ids from a caller, checked before any memory is touched."""

from array import array
from typing import Any


def whole_numbers(values: Any, name: str) -> "array[int]":
    """From a list, an array or a tensor. A copy, so the caller may go on changing its own."""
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
