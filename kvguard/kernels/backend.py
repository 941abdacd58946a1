"""Declares what a backend is asked, and what it answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class BadSetting(ValueError):
    """The environment asks for a backend that cannot run here."""


class Job(NamedTuple):
    """A job is one read of some rows and layers. The pool has checked its arguments."""

    blocks: Sequence[int]  # the block table, from token 0
    bounds: Sequence[int]  # start, stop, start, stop, ...: the token ranges to read, ascending
    layers: Sequence[int]
    digest: bool


class FirstPass(NamedTuple):
    """Pass one answers with this. The tables are little-endian 64-bit sums, or empty with no digest."""

    suspects: Sequence[int]  # layers for pass two; empty exactly when there was no NaN or Inf
    by_range: bytes  # [head][range]
    by_layer: bytes  # [job's layer][head]
    hits: Sequence["Hit"] | None = None  # pass two's, from a backend that has the bytes only during pass one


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
        """Starts pass one and returns at once. Calling the result waits for the work, or does it.

        `background` says that the engine goes on computing meanwhile.
        """

    def locate(self, job: Job) -> list[Hit]:
        """Runs pass two, which counts and places the NaN and Inf."""

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        """Zeroes from this row of the first block on. `background` means off the engine's thread."""

    def scrub(self, job: Job, zero: bool) -> Callable[[], list[Hit]]:
        """Runs both passes over whole blocks ahead of the engine's next work, with no wait for a device.

        A block's hits may be merged into its first. With `zero` no NaN or Inf is left, and the other bytes of
        a block that had one may be zeroed too.
        """


def scrub_now(backend: Backend, job: Job, zero: bool) -> Callable[[], list[Hit]]:
    """Implements `scrub` for a backend that works on the caller's thread."""
    (first,) = backend.start([job], False)()
    hits = backend.locate(job._replace(layers=first.suspects)) if first.suspects else []
    if zero and hits:
        backend.zero(list({job.blocks[hit.place] for hit in hits}), 0, False)
    return lambda: hits
