"""Reads an engine's cache in place, and finds the slots in it that hold a request."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch

from kvguard.check_types import CheckSkipped, Reason
from kvguard.kernels import Backend, FirstPass, Hit, Job, Launch, PassOne, bind
from kvguard.kernels.backend import MAX_FINDINGS, blocks_with_hits, locate_first
from kvguard.layout import Format, Layout
from kvguard.layout.arguments import block_table, checked_request, in_order, switch, whole_number
from kvguard.pool.batch import Batch, OpenBatch
from kvguard.pool.report import Digest, Report, merge_hits
from kvguard.pool.tensors import Tensors, describe, named_parts

_WRITTEN_TO = Reason.CACHE_CHANGED, "the blocks were written to while they were being scanned"
WITHDRAWN = Reason.TIMEOUT, "the engine stopped waiting, and took the blocks back"


class KVPool:
    """A pool keeps the cache's memory alive and never copies it. Any number of threads may scan at once.

    It still works after its tensors' memory moves, as with `share_memory_()`. After `tensor.data = other`,
    every check is unverified until you make a new pool.

    The limits are 4,096 layers, 4,096 heads, 64 parts a layer, names of 256 characters, rows of 16 MiB, and
    2^30 tokens a request.
    """

    def __init__(
        self,
        layout: Layout,
        buffers: Sequence[torch.UntypedStorage],
        threads: int | None = None,
        lazy: bool = False,
        *,
        _tensors: Sequence[torch.Tensor] = (),  # whose memory the buffers are
    ) -> None:
        self.layout = layout
        self.buffers = tuple(buffers)
        self.all_layers = tuple(range(len(layout.layers)))
        self._threads = None if threads is None else whole_number(threads, "threads", least=1)
        self._all_coverage = self._coverage(self.all_layers)
        self.row_bytes = self._all_coverage[:2]  # that are scanned, and that only a digest covers
        self._open, self._addresses = OpenBatch(), list[int]()
        self.id, self._tensors = os.urandom(8).hex(), tuple(_tensors)
        self._places = self._find_places()
        self._is_fixed = False
        if switch(lazy, "lazy"):
            self._check_memory()
        else:
            self._bind()

    @classmethod
    def from_tensors(
        cls,
        tensors: Tensors,
        dims: str | Sequence[str],
        format: str | Format | None = None,
        head_offset: int = 0,
        *,
        group: int = 0,
        null_block: int | None = None,
        window: int | None = None,
        tokens_per_row: int = 1,
        state: bool = False,
        threads: int | None = None,
        lazy: bool = False,
    ) -> "KVPool":
        """Binds the layers of one cache group. Any strides work.

        - `tensors` has a tensor, a (K, V) pair or a dict of parts for each layer. Both sides of a transfer
          need the same names. A list's layers are named `layers.0`, `layers.1` and so on.
        - `dims` names each axis in order: block, token, dim, and optionally head and kv. Number the pieces of
          a split axis from the most significant, as in "block token0 head token1 dim".
        - `format` says what uint8 and int8 tensors hold.
        - `head_offset` is this rank's first global KV head. Ranks that claim the same head are taken for
          replicas, so a swap between them goes unseen.
        - `group` numbers the cache group, where layers have block tables of their own.
        - `null_block` stands in a table for a block that is gone. A request with one is unverified, unless
          `window`, the tokens of a sliding window, explains the gap.
        - `tokens_per_row` is for a compressed cache. Where a token has several rows, count rows as tokens.
        - `state` says that a block is a request's whole recurrent state. Only the last block that is not null
          is read, and `dims` needs no token.
        - `threads` is the most for one scan on a CPU. By default a blocking call has torch's number, up to 8,
          and any other has one.
        - `lazy` loads no kernel until the first scan, for a `SidecarClient`.
        """
        layers, num_blocks, buffers = describe(tensors, dims, format, head_offset, switch(state, "state"))
        layout = Layout(
            layers,
            num_blocks,
            whole_number(group, "group"),
            0 if state else whole_number(tokens_per_row, "tokens_per_row", least=1),
            None if null_block is None else whole_number(null_block, "null_block"),
            None if window is None else whole_number(window, "window", least=1),
        )
        return cls(
            layout, buffers, threads, lazy, _tensors=[part.tensor for *_, part in named_parts(tensors)]
        )

    @property
    def backend(self) -> str:
        return self._current().name

    @property
    def is_async(self) -> bool:
        """Says whether a device or a sidecar does the work, and not the thread that asks for a result."""
        if self._is_fixed:
            return bool(self._current())  # which raises if the memory has moved
        return (self._backend if self._addresses else self._current()).name == "triton"

    @property
    def self_test_failure(self) -> str | None:
        """Says why no check of this pool can run, if its backend gave a wrong result when it was loaded."""
        return getattr(self._current(), "failure", None)

    def with_backend(self, backend: Backend) -> "KVPool":
        """Returns a pool of the same memory for another process to read. It loads no kernel."""
        pool = copy(self)
        pool._backend, pool._addresses, pool._is_fixed = backend, self._read_addresses(), True
        return pool

    def scan(self, blocks: Iterable[int], num_tokens: int | None = None, digest: bool = False) -> Report:
        """Looks for NaN and Inf in the first `num_tokens` slots of the blocks, or in all, in every layer.

        Unlike an agent's check, it raises RuntimeError if it gets no answer.
        """
        if digest is not False and switch(digest, "digest"):
            in_order(blocks, "the blocks of a digest")
        if num_tokens is None:
            table: Sequence[int] = checked_request(self.layout, blocks, None)[0]
            bounds: Sequence[int] = (0, len(table) * self.layout.block_size) if table else ()
        else:
            _, table, bounds, *_ = RequestSlots.find(self, blocks, num_tokens)
        job = Job(table, bounds, self.all_layers, bool(digest))
        (first,) = self._current().start((job,), False)()
        hits = self._backend.locate(job._replace(layers=first.suspects)) if first.suspects else ()
        if first.suspects and not hits:
            raise CheckSkipped(*_WRITTEN_TO)
        return self._report(job, first, hits)

    def zero(self, blocks: Iterable[int]) -> None:
        """Zeroes whole blocks in every layer, as they must be before they are recomputed.

        It waits even on a GPU, because a transfer into the blocks is on no stream and could overtake it.
        """
        self.zero_from(checked_request(self.layout, blocks, 0)[0], 0, background=False)

    def zero_from(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        """Zeroes blocks for the agents. The first block keeps its rows before `first_row`."""
        self._current().zero(blocks, first_row, background)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """The non-blocking checks that this thread starts inside share one launch, made at the end.

        Do not wait for one of them until after the `with`.
        """
        if self._open.batch:
            yield
            return
        self._open.batch = batch = Batch([])
        try:
            yield
        finally:
            self._open.batch = None
            batch.launch(self.pass_one, True)

    def join(self, jobs: list[Job], background: bool) -> tuple[Batch, slice]:
        """Launches jobs, or adds them to this thread's open batch. Returns their place in the batch."""
        if background and jobs and (batch := self._open.batch):
            batch.jobs += jobs
        else:
            batch = Batch(jobs)
            batch.launch(self.pass_one, background)
        return batch, slice(len(batch.jobs) - len(jobs), len(batch.jobs))

    def start(self, jobs: Sequence[Job], background: bool = False) -> Callable[[], list[Report]]:
        """Starts jobs that belong to no check. Call the result, once and on any thread, for their reports."""
        wait = self.pass_one(jobs, background)
        return lambda: self.reports(jobs, wait())

    def pass_one(self, jobs: Sequence[Job], background: bool) -> PassOne:
        wait = self._current().start(jobs, background)
        if isinstance(wait, Launch) or not background:
            return wait
        addresses = self._addresses

        def read() -> list[FirstPass]:
            self._assert_unmoved(addresses)
            return wait()

        return read

    def read_ahead(self, jobs: Sequence[Job]) -> PassOne:
        """Works like `pass_one`, but the engine may write to the slots at once. So no job may `locate`."""
        return self._current().read_ahead(jobs)

    def scrub(self, jobs: Sequence[Job], zero: bool) -> PassOne:
        """Works like `pass_one` for one job, but the engine may write to the job's slots at once."""
        return self._current().scrub(jobs[0], zero)

    def reports(self, jobs: Sequence[Job], answers: Sequence[FirstPass]) -> list[Report]:
        """Runs pass two for each job in which pass one has seen NaN or Inf."""
        found, limit, size = [], MAX_FINDINGS, self.layout.block_size
        for job, first in zip(jobs, answers, strict=True):
            if job.access and job.access.revoked:
                raise CheckSkipped(*WITHDRAWN)
            if not (first.suspects and job.locate):
                found.append(self._report(job, first))
                continue
            locate = partial(self._locate, self._backend, self._addresses)
            suspect = job._replace(layers=first.suspects)
            hits, stop = first.located or locate_first(locate, suspect, size, limit)
            if not hits and stop is None:
                raise CheckSkipped(*_WRITTEN_TO)
            found.append(report := self._report(job, first, hits, stop))
            limit -= len(report.findings)
            if job.positions and report.unlocated:  # they may be other requests' blocks
                report.unlocated = blocks_with_hits(locate, suspect._replace(blocks=report.unlocated), size)
        return found

    def watch_one_tensor(self) -> None:
        """Takes the first tensor's address for all. An engine moves the layers of its cache together."""
        self._tensors = self._tensors[:1]
        self._places = self._places[:1]
        self._addresses = self._addresses[:1]

    def _locate(self, backend: Backend, addresses: list[int], job: Job) -> list[Hit]:
        if job.access is None:
            return backend.locate(job)
        with job.access.lock:
            if job.access.revoked:
                raise CheckSkipped(*WITHDRAWN)
            self._assert_unmoved(addresses)
            return backend.locate(job)

    def _report(
        self, job: Job, first: FirstPass, hits: Sequence[Hit] = (), stop: int | None = None
    ) -> Report:
        if job.positions:
            hits = [each._replace(token=each.token % self.layout.block_size) for each in hits]
        findings = merge_hits(hits, self.layout, job.blocks) if hits else []
        whole = len(job.layers) == len(self.all_layers)
        scanned, unscanned, parts = self._all_coverage if whole else self._coverage(job.layers)
        digest = Digest(first.by_range, first.by_layer) if job.digest else None
        bounds = job.bounds
        is_one_run = len(bounds) == 2 or job.positions
        rows = bounds[-1] - bounds[0] if is_one_run else sum(bounds[1::2]) - sum(bounds[::2])
        report = Report(findings, digest, scanned * rows, unscanned * rows, parts)
        if stop is not None:
            rest = job.blocks[stop : -(-bounds[-1] // self.layout.block_size)]
            # Within a request the null block stands for a gap. It is read only as a table of its own.
            report.unlocated = [b for b in rest if b != self.layout.null_block] if len(bounds) > 2 else rest
        return report

    def _coverage(self, indices: Sequence[int]) -> tuple[int, int, Mapping[str, tuple[str, ...]]]:
        """Returns the scanned and the unscanned bytes of a row, and the unscanned parts."""
        layers = [self.layout.layers[index] for index in indices]
        parts = {layer.name: layer.unscanned_parts for layer in layers if layer.unscanned_parts}
        fields = (field for layer in layers if layer.unscanned_parts for field in layer.fields)
        unscanned = sum(len(field.heads) * field.row_bytes for field in fields if not field.kind.scanned)
        return sum(layer.token_bytes for layer in layers) - unscanned, unscanned, parts

    def _current(self) -> Backend:
        if self._read_addresses() != self._addresses:
            self._bind()
        return self._backend

    def _read_addresses(self) -> list[int]:
        """share_memory_(), resize_() and `tensor.data =` move memory, and the kernels hold bare addresses."""
        if self._tensors:
            return list(map(torch.Tensor.data_ptr, self._tensors))
        return list(map(torch.UntypedStorage.data_ptr, self.buffers))

    def _assert_unmoved(self, addresses: list[int]) -> None:
        if self._read_addresses() != addresses:
            raise CheckSkipped(
                Reason.CACHE_CHANGED, "the cache's memory was moved while the check was waiting"
            )

    def _check_memory(self) -> None:
        if len(devices := {str(buffer.device) for buffer in self.buffers}) > 1:
            raise ValueError(
                f"the layers are on {' and '.join(sorted(devices))}: make a pool for each device"
            )
        self.layout.check_fit([buffer.nbytes() for buffer in self.buffers])

    def _bind(self) -> None:
        self._check_memory()
        if self._is_fixed or self._find_places() != self._places:
            detail = "a tensor has been given other memory since it was bound: make a new pool"
            raise CheckSkipped(Reason.CACHE_CHANGED, detail)
        self._backend = bind(self.layout, self.buffers, self._threads)
        self._addresses = self._read_addresses()

    def _find_places(self) -> list[tuple[int | None, int]]:
        """Returns each tensor's buffer and offset. A buffer that moves takes its tensors along."""
        numbers = {buffer.data_ptr(): number for number, buffer in enumerate(self.buffers)}
        return [(numbers.get(t.untyped_storage().data_ptr()), int(t.storage_offset())) for t in self._tensors]


class RequestSlots(NamedTuple):
    """These are the slots of one pool that a check reads. Every check describes its request so."""

    pool: KVPool
    blocks: Sequence[int]  # the block table, from token 0
    bounds: Sequence[int]  # start, stop, start, stop, ...: the rows that were written, and matter
    rows: int = 0  # the request's, counting those that `bounds` leave out
    tokens: int = 0
    lacks_blocks: bool = False  # a token that matters has the null block, and no window explains that

    @classmethod
    def find(
        cls, pool: KVPool, blocks: Iterable[int], num_tokens: int, start_token: int = 0
    ) -> "RequestSlots":
        """Returns the slots of the tokens from `start_token` on, in the window and outside null blocks."""
        layout = pool.layout
        table, tokens = checked_request(layout, block_table(blocks), num_tokens)
        size, null = layout.block_size, layout.null_block
        if start_token > tokens:
            raise ValueError(f"start_token is {start_token}, past the request's {tokens} tokens")
        if layout.is_state:
            # Earlier states are dropped or stale, and the latest has no position among the tokens.
            latest, wanted = [block for block in table if block != null][-1:], start_token < tokens
            state = (0, size) if latest and wanted else ()
            return cls(pool, latest, state, size * len(latest), tokens, wanted and not latest)
        stop, start = map(layout.token_to_row, (tokens, max(start_token, layout.first_read(tokens))))
        if start >= stop or null is None or null not in table:
            return cls(pool, table, (start, stop) if start < stop else (), stop, tokens)
        bounds, row = list[int](), 0
        for absent, run in groupby(table, null.__eq__):
            first, row = row, row + size * len(list(run))
            if not absent and max(first, start) < min(row, stop):
                bounds += max(first, start), min(row, stop)
        # The next token's window begins one token later, and an engine may already have freed up to there.
        needed = layout.token_to_row(max(start_token, layout.first_read(tokens + 1)))
        gone = null in table[min(needed, stop - 1) // size : -(-stop // size)]
        return cls(pool, table, bounds, stop, tokens, gone)

    @classmethod
    def whole(cls, pool: KVPool, blocks: Sequence[int]) -> "RequestSlots":
        return cls(pool, blocks, (0, len(blocks) * pool.layout.block_size) if blocks else ())

    @property
    def used_blocks(self) -> list[int]:
        """Returns each block that holds one of the slots, once and in the table's order."""
        size = self.pool.layout.block_size
        runs = (self.blocks[start // size : -(-stop // size)] for start, stop in self.spans)
        return list(dict.fromkeys(block for run in runs for block in run))

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(zip(self.bounds[::2], self.bounds[1::2], strict=True))
