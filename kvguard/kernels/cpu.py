"""The CPU backend calls the native loops of `csrc`."""

import ctypes
from collections.abc import Callable, Sequence

import torch

from kvguard.kernels import _native
from kvguard.kernels.backend import FirstPass, Hit, Job, read_now, read_unless_revoked, scrub_now
from kvguard.kernels.keys import head_weights
from kvguard.kernels.views import zero_blocks
from kvguard.layout import Field, Layer, Layout
from kvguard.variables import BadSetting

# Memory bandwidth, not cores, is the limit beyond this.
_MAX_DEFAULT_THREADS = 8


def chosen_isa(asked: str) -> str:
    isas = _native.isas()
    isa = asked or isas[0]
    if isa not in isas:
        raise BadSetting(f"KVGUARD_CPU_ISA is {isa!r}, but this processor runs only {', '.join(isas)}")
    return isa


class CpuBackend:
    name = "cpu"

    def __init__(
        self, layout: Layout, buffers: Sequence[torch.UntypedStorage], threads: int | None, isa: str
    ) -> None:
        self._layout = layout
        self._buffers = buffers  # the plan has only their addresses
        self._threads = threads
        layers = [[self._field(layout, layer, field) for field in layer.fields] for layer in layout.layers]
        self._plan = _native.Plan(layers, layout.num_blocks, chosen_isa(isa))

    def start(self, jobs: Sequence[Job], background: bool) -> Callable[[], list[FirstPass]]:
        # A caller that waits has left torch's threads idle, so as many of ours take no core from the
        # engine. In the background they would.
        threads = self._threads or (1 if background else min(torch.get_num_threads(), _MAX_DEFAULT_THREADS))

        def read(job: Job) -> FirstPass:
            revoked = ctypes.addressof(job.access.revoked) if job.access else 0
            return FirstPass(*self._plan.scan(*job[:4], job.positions, threads, revoked))

        return lambda: [read_unless_revoked(job, read) if job.access else read(job) for job in jobs]

    def locate(self, job: Job) -> list[Hit]:
        # Pass one is several times as fast, and the blocks of one step are mostly clean.
        suspects, _, _ = self._plan.scan(job.blocks, job.bounds, job.layers, False, (), 1, 0)
        return list(map(Hit._make, self._plan.locate(job.blocks, job.bounds, suspects)))

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        zero_blocks(self._layout, self._buffers, blocks, first_row)

    read_ahead = read_now
    scrub = scrub_now

    def _field(self, layout: Layout, layer: Layer, field: Field) -> _native.Field:
        kind = field.kind
        width = kind.width if kind.scanned else 0
        return _native.Field(
            self._buffers[field.buffer].data_ptr() + field.offset,
            field.block_stride,
            _native.Kind(width, kind.mask, kind.nan_first, kind.nan_last, kind.inf, field.allow_neg_inf),
            field.head_offset - layout.heads.start,
            field.along("head"),
            field.along("row"),
            field.along("element"),
            head_weights(layer, field),
        )
