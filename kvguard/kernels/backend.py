"""What a backend is asked, and what it answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class Job(NamedTuple):
    """One request's share of a pool. The pool has checked it."""

    blocks: Sequence[int]  # the block table, from token 0
    bounds: Sequence[int]  # start, stop, start, stop, ...: the token ranges to read, ascending
    layers: Sequence[int]
    digest: bool


class FirstPass(NamedTuple):
    """The tables are little-endian 64-bit sums over the layout's heads, and empty without a digest."""

    suspects: Sequence[int]  # layers for pass two; empty exactly when there was no NaN or Inf
    by_range: bytes  # [head][range]
    by_layer: bytes  # [job's layer][head]


class Hit(NamedTuple):
    layer: int
    field: int
    place: int  # in the block table
    nan: int
    inf: int
    token: int  # the first bad one
    head: int  # that token's first bad one, counted within the field


class Backend(Protocol):
    name: str

    def start(self, jobs: Sequence[Job], background: bool) -> Callable[[], list[FirstPass]]:
        """Pass one. Returns at once; calling the result waits for the work, or does it.

        `background` says that the engine goes on computing meanwhile.
        """

    def locate(self, job: Job) -> list[Hit]:
        """Pass two."""
