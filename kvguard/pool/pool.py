"""KVPool: an engine's cache, read in place."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from kvguard.kernels import Backend, CacheChanged, FirstPass, Job, bind
from kvguard.layout import Format, Layout
from kvguard.pool.arguments import checked_request, whole_number
from kvguard.pool.batch import Batch, OpenBatch
from kvguard.pool.held import held_by
from kvguard.pool.report import Digest, Finding, Report, findings_of
from kvguard.pool.tensors import Tensors, describe

_address_of = torch.UntypedStorage.data_ptr


class KVPool:
    """Keeps the cache's memory alive and never copies it. Any number of threads may scan at once."""

    def __init__(
        self,
        layout: Layout,
        buffers: Sequence[torch.UntypedStorage],
        threads: int | None = None,
        lazy: bool = False,
    ) -> None:
        self.layout = layout
        self.buffers = tuple(buffers)
        self.all_layers = tuple(range(len(layout.layers)))
        self._threads = None if threads is None else whole_number(threads, "threads", least=1)
        self._all_coverage = self._coverage(self.all_layers)
        self._open, self._addresses = OpenBatch(), list[int]()
        if lazy:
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
        """Binds the layers of one cache group. docs/agents.md explains each argument.

        `dims` names each axis in order: block, token, dim, and optionally head and kv. `format` says what
        uint8 and int8 tensors hold. `head_offset` is this shard's first global KV head.
        """
        layers, num_blocks, buffers = describe(tensors, dims, format, head_offset, state)
        layout = Layout(
            layers,
            num_blocks,
            whole_number(group, "group"),
            0 if state else whole_number(tokens_per_row, "tokens_per_row", least=1),
            None if null_block is None else whole_number(null_block, "null_block"),
            None if window is None else whole_number(window, "window", least=1),
        )
        return cls(layout, buffers, threads, lazy)

    @property
    def backend(self) -> str:
        return self._current().name

    @property
    def lags(self) -> bool:
        """Whether a device does the work. If not, the thread that asks for a result does."""
        return self.backend == "triton"

    def scan(self, blocks: Iterable[int], num_tokens: int | None = None, digest: bool = False) -> Report:
        """Looks for NaN and Inf in the first `num_tokens` slots of the blocks, or in all, in every layer."""
        if num_tokens is None:
            table: Sequence[int] = checked_request(self.layout, blocks, None)[0]
            bounds: Sequence[int] = (0, len(table) * self.layout.block_size) if table else ()
        else:
            table, bounds, *_ = held_by(self.layout, blocks, num_tokens)
        job = Job(table, bounds, self.all_layers, bool(digest))
        return self._report(job, self._current().start((job,), False)()[0])

    def zero(self, blocks: Iterable[int]) -> None:
        """Zeroes whole blocks in every layer, as they must be before they are recomputed.

        It waits even on a GPU, because a transfer into the blocks is on no stream and could overtake it.
        """
        self.zero_from(checked_request(self.layout, blocks, 0)[0], 0, background=False)

    def zero_from(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        """For the agents. The first block keeps its rows before `first_row`."""
        self._current().zero(blocks, first_row, background)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """The non-blocking checks that this thread starts inside share one launch, made at the end."""
        if self._open.batch:
            yield
            return
        self._open.batch = batch = Batch()
        try:
            yield
        finally:
            self._open.batch = None
            batch.launch(lambda jobs: self._current().start(jobs, True))

    def start(self, jobs: Sequence[Job], background: bool = False) -> Callable[[], list[Report]]:
        """For the agents. Returns at once; call the result, once and on any thread, for each job's report."""
        if not jobs:
            return list
        batch = self._open.batch if background else None
        wait = batch.join(jobs) if batch else self._current().start(jobs, background)
        return lambda: list(map(self._report, jobs, wait()))

    def scrub(self, job: Job, zero: bool) -> Callable[[], list[Report]]:
        """For the agents. Like `start`, but the engine may write to the job's whole blocks at once."""
        wait, (scanned, unscanned, parts), rows = (
            self._current().scrub(job, zero),
            self._all_coverage,
            job.bounds[1],
        )
        return lambda: [
            Report(
                findings_of(wait(), self.layout, job.blocks), None, scanned * rows, unscanned * rows, parts
            )
        ]

    def _report(self, job: Job, first: FirstPass) -> Report:
        findings: list[Finding] = []
        if first.suspects:
            hits = self._backend.locate(job._replace(layers=first.suspects))
            if not hits:
                raise CacheChanged("the blocks were written to while they were being scanned")
            findings = findings_of(hits, self.layout, job.blocks)
        whole = len(job.layers) == len(self.all_layers)
        scanned, unscanned, parts = self._all_coverage if whole else self._coverage(job.layers)
        digest = Digest(first.by_range, first.by_layer) if job.digest else None
        bounds = job.bounds
        rows = bounds[1] - bounds[0] if len(bounds) == 2 else sum(bounds[1::2]) - sum(bounds[::2])
        return Report(findings, digest, scanned * rows, unscanned * rows, parts)

    def _coverage(self, indices: Sequence[int]) -> tuple[int, int, Mapping[str, tuple[str, ...]]]:
        """Scanned and unscanned bytes a row, and the unscanned parts."""
        layers = [self.layout.layers[index] for index in indices]
        parts = {layer.name: layer.unscanned_parts for layer in layers if layer.unscanned_parts}
        fields = (field for layer in layers if layer.unscanned_parts for field in layer.fields)
        unscanned = sum(len(field.heads) * field.row_bytes for field in fields if not field.kind.scanned)
        return sum(layer.token_bytes for layer in layers) - unscanned, unscanned, parts

    def _current(self) -> Backend:
        # share_memory_() and resize_() move a tensor's memory, and the kernels hold bare addresses.
        if list(map(_address_of, self.buffers)) != self._addresses:
            self._bind()
        return self._backend

    def _check_memory(self) -> None:
        if len(devices := {str(buffer.device) for buffer in self.buffers}) > 1:
            raise ValueError(
                f"the layers are on {' and '.join(sorted(devices))}: make a pool for each device"
            )
        self.layout.check_fit([buffer.nbytes() for buffer in self.buffers])

    def _bind(self) -> None:
        self._check_memory()
        self._backend = bind(self.layout, self.buffers, self._threads)
        self._addresses = list(map(_address_of, self.buffers))
