"""What a backend is asked, and what it answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class BadSetting(ValueError):
    """The environment asks for a backend that cannot run here."""


class CheckSkipped(RuntimeError):
    """A scan gave no answer, for a reason that is no bug. Agents report it as unverified."""

    reason: str


class SelfTestFailed(CheckSkipped):
    reason = "self_test_failed"


class GraphCapture(CheckSkipped):
    reason = "graph_capture"


class DeviceTimeout(CheckSkipped):
    reason = "device_timeout"


class CacheChanged(CheckSkipped):
    """Pass one met a NaN or an Inf that pass two did not: something wrote to the blocks during the scan."""

    reason = "cache_changed"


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

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        """From this row of the first block on. `background` says that this is not the engine's thread."""

    def scrub(self, job: Job, zero: bool) -> Callable[[], list[Hit]]:
        """Both passes over whole blocks, ahead of whatever the engine does next, with no wait for a device.

        A block's hits may be merged into its first. With `zero` no NaN or Inf is left, and the other bytes of
        a block that had one may be zeroed too.
        """


def scrub_now(backend: Backend, job: Job, zero: bool) -> Callable[[], list[Hit]]:
    """For a backend that works on the caller's thread."""
    (first,) = backend.start([job], False)()
    hits = backend.locate(job._replace(layers=first.suspects)) if first.suspects else []
    if zero and hits:
        backend.zero(list({job.blocks[hit.place] for hit in hits}), 0, False)
    return lambda: hits
