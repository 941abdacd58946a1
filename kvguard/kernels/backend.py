"""Declares what a backend is asked, and what it answers."""

import ctypes
import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, Protocol

from torch import Tensor

# A cache full of NaN has a finding in every layer and block. An agent's check stops after this many.
MAX_FINDINGS = 1024
_CELLS_AT_ONCE = 4096  # blocks times layers, of one step of pass two


class Access:
    """A check that does not block has this right to touch its slots, until the engine revokes it.

    Whoever reads or writes the slots holds `lock`, and looks at `revoked` first. A long read goes on looking.
    """

    def __init__(self) -> None:
        self.lock, self.revoked = threading.RLock(), ctypes.c_uint8()


class DeviceIds(Sequence[int]):
    """Holds block ids as a row of int64. A scrub reads them on the device, and only a look at them waits."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._ids: list[int] | None = None

    def __len__(self) -> int:
        return self.tensor.shape[0]

    def __getitem__(self, index: Any) -> Any:
        self._ids = self._ids or self.tensor.tolist()
        return self._ids[index]


class Job(NamedTuple):
    """A job is one read of some rows and layers. The pool has checked its arguments."""

    blocks: Sequence[int]  # the block table, from token 0
    bounds: Sequence[int]  # start, stop, start, stop, ...: the token ranges to read, ascending
    layers: Sequence[int]
    digest: bool
    locate: bool = True  # False where only the digest matters
    access: Access | None = None
    # With these, each block is a range, and is digested as if it had this place in a request's table.
    positions: Sequence[int] = ()


class Hit(NamedTuple):
    layer: int
    field: int
    place: int  # in the block table
    nan: int
    inf: int
    token: int  # the first bad one
    head: int  # that token's first bad one, counted within the field


class Located(NamedTuple):
    """Pass two answers with this."""

    hits: Sequence[Hit] = ()
    stop: int | None = None  # the place in the block table at which it stopped, if it had found enough

    @property
    def num_findings(self) -> int:
        return len({(hit.layer, hit.place) for hit in self.hits})


class FirstPass(NamedTuple):
    """Pass one answers with this. The tables are little-endian 64-bit sums, or empty with no digest."""

    suspects: Sequence[int]  # layers for pass two; empty exactly when there was no NaN or Inf
    by_range: bytes  # [head][range]
    by_layer: bytes  # [job's layer][head]
    located: Located | None = None  # from a backend that has the bytes only during pass one


NOT_READ = FirstPass((), b"", b"")

PassOne = Callable[[], list[FirstPass]]  # waits for the answer to each job, or does the work


@dataclass(slots=True)
class Launch:
    """A device runs this pass one by itself, so the host can ask whether it is over."""

    wait: PassOne
    is_done: Callable[[], bool]

    def __call__(self) -> list[FirstPass]:
        return self.wait()


class Backend(Protocol):
    name: str

    def start(self, jobs: Sequence[Job], background: bool) -> PassOne:
        """Starts pass one and returns at once.

        `background` says that the engine goes on computing meanwhile.
        """

    def read_ahead(self, jobs: Sequence[Job]) -> PassOne:
        """Runs pass one ahead of the engine's next work, with no wait for a device."""

    def locate(self, job: Job) -> list[Hit]:
        """Runs pass two, which counts and places the NaN and Inf."""

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        """Zeroes from this row of the first block on. `background` means off the engine's thread."""

    def scrub(self, job: Job, zero: bool) -> PassOne:
        """Runs both passes over whole blocks ahead of the engine's next work, with no wait for a device.

        A block's hits may be merged into its first. With `zero` no NaN or Inf is left, and other bytes of the
        job's blocks may be zeroed too.
        """


def wait_until(condition: Callable[[], object], seconds: float = inf) -> bool:
    """Polls, and so makes no call to a GPU's runtime. It is late by an eighth of the wait, or by 1 ms."""
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) >= seconds:
            return False
        time.sleep(min(waited / 8, 0.001))
    return True


def read_unless_revoked(job: Job, read: Callable[[Job], FirstPass]) -> FirstPass:
    """Runs pass one for a backend that reads on the host, under the job's access."""
    if job.access is None:
        return read(job)
    with job.access.lock:
        return NOT_READ if job.access.revoked else read(job)


def locate_first(locate: Callable[[Job], list[Hit]], job: Job, block_size: int, limit: int) -> Located:
    """Runs pass two on a few blocks at a time, and stops after the block that brings `limit` findings."""
    hits, bounds, end = list[Hit](), job.bounds, -(-job.bounds[-1] // block_size)
    step = max(1, _CELLS_AT_ONCE // len(job.layers))
    for first in range(bounds[0] // block_size, end, step):
        if limit <= 0:
            return Located(hits, first)
        start, size = first * block_size, step * block_size
        within = bounds[
            bisect_right(bounds, start) // 2 * 2 : (bisect_left(bounds, start + size) + 1) // 2 * 2
        ]
        if not within:
            continue
        shifted = [min(max(edge - start, 0), size) for edge in within]
        found = locate(job._replace(blocks=job.blocks[first : first + step], bounds=shifted))
        places = sorted(place for place, _ in {(hit.place, hit.layer) for hit in found})
        last = places[limit - 1] if len(places) > limit else step
        hits += (
            Hit(*h[:2], h.place + first, *h[3:5], h.token + start, h.head) for h in found if h.place <= last
        )
        if places and last < places[-1]:
            return Located(hits, first + last + 1)
        limit -= len(places)
    return Located(hits)


def blocks_with_hits(locate: Callable[[Job], list[Hit]], job: Job, block_size: int) -> list[int]:
    """Says which of a job's whole blocks have NaN or Inf. That spreads, so its last layer settles most."""
    dirty = set[int]()
    for layers in filter(None, (job.layers[-1:], job.layers[:-1])):
        left, step = [each for each in job.blocks if each not in dirty], max(1, _CELLS_AT_ONCE // len(layers))
        for some in (left[first : first + step] for first in range(0, len(left), step)):
            part = Job(some, (0, len(some) * block_size), layers, False, access=job.access)
            dirty.update(some[hit.place] for hit in locate(part))
    return [each for each in job.blocks if each in dirty]


def read_now(backend: Backend, jobs: Sequence[Job]) -> PassOne:
    """Implements `read_ahead` for a backend that works on the caller's thread."""
    answers = backend.start(jobs, False)()
    return Launch(lambda: answers, lambda: True)


def scrub_now(backend: Backend, job: Job, zero: bool) -> PassOne:
    """Implements `scrub` for a backend that works on the caller's thread."""
    (first,) = backend.start([job], False)()
    if first.suspects:
        size = job.bounds[-1] // len(job.blocks)
        found = locate_first(backend.locate, job._replace(layers=first.suspects), size, MAX_FINDINGS)
        first = first._replace(located=found)
        if zero:
            rest = () if found.stop is None else job.blocks[found.stop :]
            backend.zero([*{job.blocks[hit.place] for hit in found.hits}, *rest], 0, False)
    return Launch(lambda: [first], lambda: True)
