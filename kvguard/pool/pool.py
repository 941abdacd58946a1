"""KVPool: an engine's cache, read in place."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from kvguard.kernels import FirstPass, Job, bind
from kvguard.kernels.views import bytes_of
from kvguard.layout import Layout
from kvguard.pool.arguments import checked_request, whole_number
from kvguard.pool.report import Digest, Finding, Report, findings_of
from kvguard.pool.tensors import describe

_address_of = torch.UntypedStorage.data_ptr


class CacheChanged(RuntimeError):
    """Pass one met a NaN or an Inf that pass two did not: something wrote to the blocks during the scan."""


class KVPool:
    """Keeps the cache's memory alive and never copies it. Any number of threads may scan at once."""

    def __init__(
        self, layout: Layout, buffers: Sequence[torch.UntypedStorage], threads: int | None = None
    ) -> None:
        self.layout = layout
        self.buffers = tuple(buffers)
        self.all_layers = tuple(range(len(layout.layers)))
        self._threads = None if threads is None else whole_number(threads, "threads", least=1)
        self._all_coverage = self._coverage(self.all_layers)
        self._bind()

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, torch.Tensor],
        dims: str | Sequence[str],
        format: str | None = None,
        head_offset: int = 0,
        *,
        threads: int | None = None,
    ) -> "KVPool":
        """Binds one tensor a layer.

        `dims` names each axis in order: block, token, dim, and optionally head and kv. `format` says what
        uint8 and int8 tensors hold. `head_offset` is this shard's first global KV head. `threads` caps
        the threads of a scan on the CPU.
        """
        return cls(*describe(tensors, dims, format, whole_number(head_offset, "head_offset")), threads)

    @property
    def backend(self) -> str:
        return self._backend.name

    def scan(self, blocks: Iterable[int], num_tokens: int | None = None, digest: bool = False) -> Report:
        """Looks for NaN and Inf in the first `num_tokens` slots of the blocks, or in all, in every layer."""
        table, tokens = checked_request(self.layout, blocks, num_tokens)
        return self.start([Job(table, (0, tokens) if tokens else (), self.all_layers, bool(digest))])()[0]

    def zero(self, blocks: Iterable[int]) -> None:
        """Zeroes whole blocks in every layer, as they must be before they are recomputed."""
        table, _ = checked_request(self.layout, blocks, 0)
        self._follow_storage()
        places = torch.tensor(table, dtype=torch.int64, device=self.buffers[0].device)
        for layer in self.layout.layers:
            for field in layer.fields:
                bytes_of(field, self.buffers[field.buffer], self.layout.num_blocks).index_fill_(0, places, 0)

    def start(self, jobs: Sequence[Job], background: bool = False) -> Callable[[], list[Report]]:
        """For the agents. Returns at once; call the result, on any thread, for a report on each job."""
        self._follow_storage()
        wait = self._backend.start(jobs, background)
        return lambda: list(map(self._report, jobs, wait()))

    def _report(self, job: Job, first: FirstPass) -> Report:
        findings: list[Finding] = []
        if first.suspects:
            hits = self._backend.locate(job._replace(layers=first.suspects))
            if not hits:
                raise CacheChanged("the blocks were written to while they were being scanned")
            findings = findings_of(hits, self.layout, job.blocks)
        whole = len(job.layers) == len(self.all_layers)
        scanned, opaque, parts = self._all_coverage if whole else self._coverage(job.layers)
        tokens = sum(job.bounds[1::2]) - sum(job.bounds[::2])
        digest = Digest(first.by_range, first.by_layer) if job.digest else None
        return Report(findings, digest, scanned * tokens, opaque * tokens, parts)

    def _coverage(self, indices: Sequence[int]) -> tuple[int, int, Mapping[str, tuple[str, ...]]]:
        """Scanned and opaque bytes a token, and the opaque parts."""
        layers = [self.layout.layers[index] for index in indices]
        parts = {layer.name: layer.opaque_parts for layer in layers if layer.opaque_parts}
        fields = (field for layer in layers if layer.opaque_parts for field in layer.fields)
        opaque = sum(len(field.heads) * field.row_bytes for field in fields if not field.kind.scanned)
        return sum(layer.token_bytes for layer in layers) - opaque, opaque, parts

    def _follow_storage(self) -> None:
        # share_memory_() and resize_() move a tensor's memory, and the kernels hold bare addresses.
        if list(map(_address_of, self.buffers)) != self._addresses:
            self._bind()

    def _bind(self) -> None:
        if len(devices := {str(buffer.device) for buffer in self.buffers}) > 1:
            raise ValueError(
                f"the layers are on {' and '.join(sorted(devices))}: make a pool for each device"
            )
        for layer in self.layout.layers:
            for field in layer.fields:
                size = self.buffers[field.buffer].nbytes() if field.buffer < len(self.buffers) else 0
                if (end := field.end(self.layout.num_blocks)) > size:
                    raise ValueError(f"layer {layer.name!r} needs {end} bytes, but its memory holds {size}")
        self._backend = bind(self.layout, self.buffers, self._threads)
        self._addresses = list(map(_address_of, self.buffers))
