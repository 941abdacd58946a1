"""Which rows of a block table hold a request."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from kvguard.layout import Layout
from kvguard.pool.arguments import checked_request


class Held(NamedTuple):
    blocks: Sequence[int]
    bounds: Sequence[int]  # start, stop, start, stop, ...: the rows that were written, and matter
    rows: int  # the request's, counting those that `bounds` leave out
    tokens: int
    last_is_null: bool = False  # no window explains that


def held_by(layout: Layout, blocks: Iterable[int], num_tokens: int, start_token: int = 0) -> Held:
    table, tokens = checked_request(layout, blocks, num_tokens)
    size, null = layout.block_size, layout.null_block
    if start_token > tokens:
        raise ValueError(f"start_token is {start_token}, past the request's {tokens} tokens")
    if layout.is_state:
        # Earlier states are dropped or stale, and the latest has no position among the tokens.
        latest = [block for block in table if block != null][-1:]
        wanted = start_token < tokens
        return Held(
            latest, (0, size) if latest and wanted else (), size * len(latest), tokens, wanted and not latest
        )
    stop = tokens // layout.tokens_per_row
    start = max(start_token, tokens - (layout.window or tokens)) // layout.tokens_per_row
    if start >= stop or null is None or null not in table:
        return Held(table, (start, stop) if start < stop else (), stop, tokens)
    bounds, row = list[int](), 0
    for absent, run in groupby(table, null.__eq__):
        first, row = row, row + size * len(list(run))
        if not absent and max(first, start) < min(row, stop):
            bounds += max(first, start), min(row, stop)
    return Held(table, bounds, stop, tokens, table[(stop - 1) // size] == null)
