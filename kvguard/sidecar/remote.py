"""A worker's pool as the agents see it: read piece by piece into staging, and vouched for afterwards."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from kvguard.agents.ranges import pieces, spans_of
from kvguard.kernels import Job
from kvguard.layout import Layout
from kvguard.layout.strips import Strips
from kvguard.pool import Digest, Finding, KVPool, Report
from kvguard.sidecar.link import Link
from kvguard.sidecar.notices import Pool
from kvguard.sidecar.staging import Slot

_AHEAD = 2  # one piece is read while another is scanned
_MAX_RUNS = 1 << 13  # of one piece, unless a single block has more


class RemotePool(KVPool):
    def __init__(self, layout: Layout, described: Pool, link: Link) -> None:
        self._described, self._link, strips = described, link, Strips(layout)
        staged, self._copies = strips.fitted(link.staging.slot_bytes)
        self._block_bytes = strips.block_bytes
        self._piece = max(1, min(staged.num_blocks, _MAX_RUNS // len(self._copies)))
        self._staged = [
            KVPool(staged, [slot.memory.untyped_storage()], threads=1) for slot in link.staging.slots
        ]
        super().__init__(layout, (), lazy=True)

    def start(self, jobs: Sequence[Job], background: bool = False) -> Callable[[], list[Report]]:
        return partial(self._reports, jobs) if jobs else list

    def _check_memory(self) -> None:
        """That is the worker's, and its notice has been checked."""

    def _reports(self, jobs: Sequence[Job]) -> list[Report]:
        link, size = self._link, self.layout.block_size
        places = [_places(job.bounds, size) for job in jobs]
        blocks = {job.blocks[place] for job, own in zip(jobs, places, strict=True) for place in own}
        with link.reading(blocks, sum(map(len, places)) * self._block_bytes):
            return [self._merged(job, self._scans(job, own)) for job, own in zip(jobs, places, strict=True)]

    def _scans(self, job: Job, places: list[int]) -> Iterator[tuple[list[int], Report]]:
        """Each piece's report, after which of the job's ranges its own ranges are from."""
        size, table = self.layout.block_size, array("q", bytes(8 * len(job.blocks)))
        waiting = deque(places[first : first + self._piece] for first in range(0, len(places), self._piece))
        reading: deque[tuple[Slot, list[int]]] = deque()
        while waiting or reading:
            while waiting and len(reading) < _AHEAD and (not reading or self._link.staging.free_slots()):
                piece = waiting.popleft()
                reading.append((self._read([job.blocks[place] for place in piece]), piece))
            slot, piece = reading.popleft()
            self._link.wait_for(slot)
            for staged, place in enumerate(piece):
                table[place] = staged
            bounds, owners = pieces(job.bounds, (piece[0] * size, (piece[-1] + 1) * size))
            (report,) = self._staged[slot.number].start([job._replace(blocks=table, bounds=bounds)])()
            findings = [replace(each, block=job.blocks[piece[each.block]]) for each in report.findings]
            yield owners, replace(report, findings=findings)

    def _merged(self, job: Job, scans: Iterator[tuple[list[int], Report]]) -> Report:
        heads, findings, scanned, unscanned = len(self.layout.heads), list[Finding](), 0, 0
        by_range = torch.zeros(heads, len(job.bounds) // 2, dtype=torch.int64)
        by_layer = torch.zeros(len(job.layers) * heads, dtype=torch.int64)
        for owners, report in scans:
            findings += report.findings
            scanned, unscanned = scanned + report.scanned_bytes, unscanned + report.unscanned_bytes
            if report.digest:
                ranges, layers = (
                    torch.frombuffer(bytearray(own), dtype=torch.int64) for own in report.digest
                )
                by_range[:, owners[0] : owners[-1] + 1] += ranges.view(heads, -1)
                by_layer += layers
        order = {layer.name: index for index, layer in enumerate(self.layout.layers)}
        findings.sort(key=lambda each: order[each.layer])
        digest = Digest(by_range.numpy().tobytes(), by_layer.numpy().tobytes()) if job.digest else None
        return Report(findings, digest, scanned, unscanned, self._coverage(job.layers)[2])

    def _read(self, blocks: list[int]) -> Slot:
        pool, source, offsets = self._described, list[tuple[int, int, int]](), list[int]()
        for buffer, at, stride, target, length in self._copies:
            at += pool.buffers[buffer][0]
            source += [(at + block * stride, length, pool.device) for block in blocks]
            offsets += range(target, target + len(blocks) * length, length)
        return self._link.read(source, pool.memory, offsets)


def _places(bounds: Sequence[int], size: int) -> list[int]:
    """In a block table."""
    spans = (range(start // size, -(-stop // size)) for start, stop in spans_of(bounds))
    return list(dict.fromkeys(place for span in spans for place in span))
