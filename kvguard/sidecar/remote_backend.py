"""Scans a worker's pool from the sidecar: it reads blocks into staging, and then checks for reuse."""

import threading
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

import torch

from kvguard.agents.ranges import pieces, to_spans
from kvguard.check_types import CheckSkipped, Reason
from kvguard.kernels import FirstPass, Hit, Job, Located, bind
from kvguard.kernels.backend import MAX_FINDINGS, locate_first, read_now, scrub_now
from kvguard.layout import Layout
from kvguard.layout.staging import StagingPlanner
from kvguard.sidecar.notices import Hello, PoolSpec
from kvguard.sidecar.staging import Staging, StagingBuffer
from kvguard.transport.agent import Run
from kvguard.transport.peer import Memory
from kvguard.transport.read import TransferError

_AHEAD = 2  # one piece is read while another is scanned
_MAX_RUNS = 1 << 13  # of one piece, unless a single block has more
_UNREADABLE = (
    "its memory cannot be read. Unless it has died, the sidecar needs an RDMA device or, for host memory, "
    "the worker's process namespace and user, or else --allow-tcp"
)


class BlockEpochs:
    """Records which of a worker's notices last reallocated each block."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._heard = 0  # the latest sequence number
        self._lost = 0  # the latest that never came, or could not be read
        self._epochs = array("q")
        self.messages = 0

    def record(self, sequence: int, is_new: bool, recycled: list[int] | None = None) -> None:
        """Takes note of a message. `is_new` is false for one that only repeats the latest number."""
        with self._changed:
            if sequence - is_new > self._heard:
                self._lost = sequence - is_new
            if recycled:
                self._epochs.frombytes(bytes(8 * max(0, max(recycled) + 1 - len(self._epochs))))
                for block in recycled:
                    self._epochs[block] = sequence
            self._heard, self.messages = max(self._heard, sequence), self.messages + 1
            self._changed.notify_all()

    def assert_unchanged(self, blocks: Iterable[int], since: int, until: int = 0, timeout: float = 0) -> None:
        """Waits for notice `until`, and raises if one after `since` was lost or reused a block."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._heard >= until, timeout):
                raise CheckSkipped(Reason.TIMEOUT, "the worker's latest notices did not arrive")
            if self._lost > since:
                raise CheckSkipped(
                    Reason.NOTICE_LOST, "a notice was lost, so the blocks may have been reused"
                )
            if any(block < len(self._epochs) and self._epochs[block] > since for block in blocks):
                detail = "the blocks had a new owner before they had all been read"
                raise CheckSkipped(Reason.BLOCKS_REUSED, detail)


class WorkerMemory:
    """Reads one worker's memory over NIXL."""

    def __init__(self, staging: Staging, hello: Hello, epochs: BlockEpochs) -> None:
        self.staging, self._hello, self._epochs = staging, hello, epochs
        self.problem = ""  # with the latest read
        self._messages_at_problem = 0
        self.begin_check(0)
        staging.nixl.connect(hello.nixl)
        # So that a sidecar that cannot read says so before the first request.
        with suppress(CheckSkipped), self.reading((), 0):
            for pool in hello.pools:
                self.read([(pool.buffers[0][0], 1, pool.device)], pool.memory, [0]).wait()

    def begin_check(self, sequence: int, is_optional: bool = False) -> None:
        """Says which notice the next reads are for."""
        self._sequence, self._is_optional = sequence, is_optional

    @contextmanager
    def reading(self, blocks: Collection[int], size: int) -> Iterator[None]:
        """Raises `CheckSkipped` unless what is read inside still belongs to the checked request."""
        self._epochs.assert_unchanged(blocks, self._sequence)
        if self.staging.is_awaited(self._hello.nixl_name):
            raise CheckSkipped(Reason.TIMEOUT, "the worker has still not answered an earlier read")
        # UCX keeps a socket of each try to reach a dead process. A live one soon sends another message.
        if self.problem and self._epochs.messages == self._messages_at_problem:
            raise CheckSkipped(Reason.PEER_LOST, "the worker has been silent since a read failed")
        self.staging.spend(size, self._is_optional)
        try:
            if self.problem:  # NIXL drops a peer at its first failure
                self.disconnect()
                with suppress(ValueError):
                    self.staging.nixl.connect(self._hello.nixl)
            yield
            # A worker counts a notice before it writes, so this covers every write that the reads could see.
            (counter := self.read([(self._hello.counter, 8, 0)], "DRAM", [0])).wait()
            self.problem = ""
        except TransferError as error:
            self.problem = "" if error.reason == Reason.TIMEOUT else _UNREADABLE
            self._messages_at_problem = self._epochs.messages
            raise CheckSkipped(Reason(error.reason), str(error)) from None
        finally:
            for each in self.staging.buffers:
                each.is_held = False
        if blocks:
            latest = int(counter.memory[:8].view(torch.int64))
            self._epochs.assert_unchanged(blocks, self._sequence, latest, self.staging.timeout)

    def read(self, source: list[Run], memory: Memory, offsets: list[int]) -> StagingBuffer:
        if not (free := self.staging.free_buffers()):
            detail = "reads that timed out may still write to all of the staging memory"
            raise CheckSkipped(Reason.OVERLOADED, detail)
        self.staging.read(self._hello.nixl_name, source, memory, free[0], offsets)
        return free[0]

    def disconnect(self) -> None:
        self.staging.nixl.forget(self._hello.nixl_name)


class RemoteBackend:
    """Runs both passes on each piece while it is in staging, and adds the pieces' results up."""

    name = "remote"

    def __init__(self, layout: Layout, spec: PoolSpec, memory: WorkerMemory) -> None:
        self._layout, self._spec, self._memory, planner = layout, spec, memory, StagingPlanner(layout)
        staged, self._copies = planner.plan(memory.staging.buffer_bytes)
        self._block_bytes = planner.block_bytes
        self._piece = max(1, min(staged.num_blocks, _MAX_RUNS // len(self._copies)))
        staged.check_fit([memory.staging.buffer_bytes])
        self._local = [bind(staged, [each.memory.untyped_storage()], 1) for each in memory.staging.buffers]

    def start(self, jobs: Sequence[Job], background: bool) -> Callable[[], list[FirstPass]]:
        return partial(self._run, jobs)

    def locate(self, job: Job) -> list[Hit]:
        return list((self._run([job])[0].located or Located()).hits)

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> NoReturn:
        raise PermissionError("a sidecar never writes to its worker's memory")

    read_ahead = read_now
    scrub = scrub_now

    def _run(self, jobs: Sequence[Job]) -> list[FirstPass]:
        places = [_table_places(job.bounds, self._layout.block_size) for job in jobs]
        blocks = {job.blocks[place] for job, own in zip(jobs, places, strict=True) for place in own}
        with self._memory.reading(blocks, sum(map(len, places)) * self._block_bytes):
            return list(map(self._scan, jobs, places))

    def _scan(self, job: Job, places: list[int]) -> FirstPass:
        size, heads, hits = self._layout.block_size, len(self._layout.heads), list[Hit]()
        suspects, stop, limit = set[int](), None, MAX_FINDINGS
        table = array("q", bytes(8 * len(job.blocks)))  # from a place in the job's table to a staged block
        by_range = torch.zeros(heads, len(job.bounds) // 2 if job.digest else 0, dtype=torch.int64)
        by_layer = torch.zeros(len(job.layers) * heads if job.digest else 0, dtype=torch.int64)
        for buffer, piece in self._read_ahead(job.blocks, places):
            for staged, place in enumerate(piece):
                table[place] = staged
            bounds, indices = pieces(job.bounds, (piece[0] * size, (piece[-1] + 1) * size))
            local, part = self._local[buffer.number], job._replace(blocks=table, bounds=bounds)
            (first,) = local.start([part], False)()
            suspects.update(first.suspects)
            if first.suspects and job.locate and stop is None:
                found = locate_first(local.locate, part._replace(layers=first.suspects), size, limit)
                hits, stop, limit = [*hits, *found.hits], found.stop, limit - found.num_findings
            if job.digest:
                ranges, layers = (torch.frombuffer(bytearray(own), dtype=torch.int64) for own in first[1:3])
                by_range[:, indices[0] : indices[-1] + 1] += ranges.view(heads, -1)
                by_layer += layers
        tables = by_range.numpy().tobytes(), by_layer.numpy().tobytes()
        return FirstPass(sorted(suspects), *tables, Located(hits, stop))

    def _read_ahead(
        self, table: Sequence[int], places: list[int]
    ) -> Iterator[tuple[StagingBuffer, list[int]]]:
        """Yields each piece of the table once it is in a staging buffer."""
        waiting = deque(places[first : first + self._piece] for first in range(0, len(places), self._piece))
        reading: deque[tuple[StagingBuffer, list[int]]] = deque()
        while waiting or reading:
            while waiting and len(reading) < _AHEAD and (not reading or self._memory.staging.free_buffers()):
                piece = waiting.popleft()
                reading.append((self._read([table[place] for place in piece]), piece))
            reading[0][0].wait()
            yield reading.popleft()

    def _read(self, blocks: list[int]) -> StagingBuffer:
        spec, source, offsets = self._spec, list[Run](), list[int]()
        for buffer, at, stride, target, length in self._copies:
            at += spec.buffers[buffer][0]
            source += [(at + block * stride, length, spec.device) for block in blocks]
            offsets += range(target, target + len(blocks) * length, length)
        return self._memory.read(source, spec.memory, offsets)


def _table_places(bounds: Sequence[int], size: int) -> list[int]:
    spans = (range(start // size, -(-stop // size)) for start, stop in to_spans(bounds))
    return list(dict.fromkeys(place for span in spans for place in span))
