"""Compares received blocks with the digests that their own verify took, so it needs no seal."""

from itertools import chain

import numpy as np

from kvguard.agents.blame import local_finding, mismatch_place
from kvguard.agents.execution import Check, Jobs, ReadBytes, bytes_read, clean_reports
from kvguard.agents.ranges import Span, blocks_in, pieces, to_spans
from kvguard.agents.verdict import Policy, Verdict, bad_block_fields, coverage_fields, place_fields
from kvguard.agents.verify import Read, Verified, zero_rejected
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.kernels import FirstPass, Job
from kvguard.pool import Digest, Report

_NOT_KEPT = Verdict(
    status="unverified", reason=Reason.NOT_KEPT, detail="that verdict has no digests to compare with"
)


class Recheck(Check[Verdict]):
    """Blocks that have not changed keep their status. A verify that has simply passed has no verdict."""

    type = CheckType.RECHECK

    def __init__(self, earlier: Verdict | Verified, policy: Policy, zero: bool) -> None:
        self.policy = policy
        self.zero = zero
        self._earlier = earlier if isinstance(earlier, Verdict) else None
        verified = earlier if isinstance(earlier, Verified) else earlier._check or Verified((), (), ())
        self.slots = verified.slots
        self._reads = [list(filter(None, map(_without_last_rows, own))) for own in verified.reads]

    def jobs(self) -> Jobs:
        return [(s.pool, [job for job, _ in own]) for s, own in zip(self.slots, self._reads, strict=True)]

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        if self._earlier or not (reports := clean_reports(self.jobs(), answers)):
            return None
        every = list(chain(*reports))
        is_same = [report.digest for report in every] == [before for _, before in chain(*self._reads)]
        return bytes_read(every) if is_same else None

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        every, bad, place = [report for own in reports for report in own], list[tuple[int, int]](), None
        for slots, reads, own in zip(self.slots, self._reads, reports, strict=True):
            layout, spans = slots.pool.layout, list[Span]()
            for (job, before), report in zip(reads, own, strict=True):
                if report.digest and report.digest != before:
                    changed, head, layer = _changes(job, before, report.digest, layout.heads)
                    place = place or mismatch_place(
                        layout, changed[0], head, layer, "those that were verified"
                    )
                    spans += changed
            bad += ((layout.group, block) for block in blocks_in(spans, slots.blocks, layout.block_size))
        if place is None:
            earlier = self._earlier or Verdict(status="ok", **coverage_fields(every))
            return earlier if self.slots or earlier.reason is Reason.EMPTY else _NOT_KEPT
        if findings := [finding for report in every for finding in report.findings]:
            place = place_fields(findings)
        fields = place | bad_block_fields(bad) | coverage_fields(every)
        return local_finding(CheckType.RECHECK, FindingKind.LATE_WRITE, **fields)

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        return zero_rejected(verdict, self.slots, in_background) if self.zero else verdict


def _without_last_rows(read: Read) -> tuple[Job, Digest] | None:
    """Digests are sums, so the rows that the engine writes again can be taken out of them."""
    job, digest, last_rows = read
    if not last_rows:
        return job, digest
    first, last = last_rows
    if not (bounds := pieces(job.bounds, (0, first))[0]):
        return None
    ranges = np.frombuffer(digest.by_range, np.uint64).reshape(-1, len(job.bounds) // 2).copy()
    taken_out = np.frombuffer(last.by_range, np.uint64).reshape(len(ranges), -1)
    ranges[:, -taken_out.shape[1] :] -= taken_out
    layers = np.frombuffer(digest.by_layer, np.uint64) - np.frombuffer(last.by_layer, np.uint64)
    return job._replace(bounds=bounds), Digest(ranges[:, : len(bounds) // 2].tobytes(), layers.tobytes())


def _changes(job: Job, before: Digest, now: Digest, heads: range) -> tuple[list[Span], int, int | None]:
    """Returns the spans that differ, the first one's first head, and the first layer that differs."""
    by_range, by_layer = (
        [
            cell
            for cell, (a, b) in enumerate(zip(*(memoryview(t).cast("Q") for t in pair), strict=True))
            if a != b
        ]
        for pair in zip(before, now, strict=True)
    )
    spans = to_spans(job.bounds)
    places = sorted((cell % len(spans), cell // len(spans)) for cell in by_range) or [(0, 0)]
    layer = min((job.layers[cell // len(heads)] for cell in by_layer), default=None)
    return [spans[index] for index, _ in places], heads[places[0][1]], layer
