"""Compares a request with its seals: it plans the reads, and says where the digests differ."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kvguard.agents import blame
from kvguard.agents.blame import HeadResult, UnverifiedReason
from kvguard.agents.execution import Check, Jobs
from kvguard.agents.fingerprint import Fingerprint, scales_mismatch
from kvguard.agents.partials import own_share
from kvguard.agents.ranges import blocks_in, count_rows, gaps, pieces, to_spans
from kvguard.agents.seal import Seal, SealedGroup
from kvguard.agents.shards import Mismatch, Overlap, Shard
from kvguard.agents.verdict import EMPTY, Action, Verdict, bad_block_fields, unless_not_covered
from kvguard.check_types import CheckType, Reason
from kvguard.kernels import Job
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.pool import Digest, Report, RequestSlots

# Honest seals have each layer read once. This keeps made-up ones from costing much more.
_MAX_READS_OF_A_LAYER = 4

_OTHER_COUNT = Reason.TOKENS_NOT_SEALED, "the seal is for another number of tokens"
_NOT_SEALED = Reason.TOKENS_NOT_SEALED, "the sender did not seal some tokens that this side holds"
_PARTIAL_PAGE = Reason.PARTIAL_PAGE, "an opaque block that is only partly filled cannot be compared"


@dataclass(eq=False, kw_only=True)
class VerifyCheck(Check[Verdict]):
    """A receiver's verify and both sides' rechecks are this check."""

    type: CheckType
    shards: Sequence[Shard]
    slots: Sequence[RequestSlots]  # one for each shard
    seals: Sequence[Seal]
    action: Action = "continue"  # if the request is corrupt
    partials: Sequence[Seal] = ()
    not_covered: str | None = None
    bad_seal: str | None = None
    fingerprint: Fingerprint | None = None
    token_ids: "array[int] | None" = None
    lease_over: bool = False

    def jobs(self) -> Jobs:
        why = None if self.seals else (Reason.NO_SEAL, "no seal came with the request")
        why = (Reason.BAD_SEAL, self.bad_seal) if self.bad_seal else why
        self._plans = [_PoolPlan(*pair, why) for pair in zip(self.shards, self.slots, strict=True)]
        self._mismatch, fingerprint, hashes = None, self.fingerprint, dict[int, str | None]()
        scales = fingerprint.scales() if fingerprint else {}
        for seal in self.seals if any(each.bounds for each in self.slots) else ():
            mismatch = fingerprint.mismatch(seal, self.token_ids, hashes) if fingerprint else None
            for plan in self._plans:
                mismatch = mismatch or plan.add_seal(seal, scales, self.partials)
            if mismatch:
                self._mismatch = blame.config_mismatch(mismatch, seal)
                return []
        return [(slots.pool, plan.jobs()) for slots, plan in zip(self.slots, self._plans, strict=True)]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        if verdict := self._mismatch:
            blocks = [blocks_in(each.spans, each.blocks, each.pool.layout.block_size) for each in self.slots]
        else:
            by_pool = list(map(_PoolPlan.verdict, self._plans, reports))
            verdict, blocks = blame.worst([each for each, _ in by_pool]), [own for _, own in by_pool]
        if verdict.status != "corrupt":
            return replace(unless_not_covered(verdict, self.not_covered), _check=replace(self))
        is_longer = self.token_ids is not None and any(s.num_tokens > len(self.token_ids) for s in self.seals)
        verdict = blame.final_blame(self.type, verdict, self.seals, self.lease_over, is_longer)
        bad = (
            (s.pool.layout.group, block) for s, own in zip(self.slots, blocks, strict=True) for block in own
        )
        return replace(verdict, action=self.action, **bad_block_fields(bad))

    def finish(self, verdict: Verdict) -> Verdict:
        return verdict


class _PoolPlan:
    """Matches the seals to one pool, and plans the reads that compare it with them."""

    def __init__(self, shard: Shard, slots: RequestSlots, if_uncovered: UnverifiedReason | None) -> None:
        self._shard, self._slots, self._if_uncovered = shard, slots, if_uncovered
        self._comparisons: dict[object, DigestComparison] = {}
        self._to_compare: list[Callable[[], Iterator[HeadResult]]] = []
        self._layers_read = 0

    def add_seal(self, seal: Seal, scales: dict[str, str], partials: Sequence[Seal]) -> Mismatch | None:
        manifest, slots = seal._manifest, self._slots
        if manifest.failure:
            self._if_uncovered = Reason.SENDER_UNVERIFIED, f"the sender could not seal: {manifest.failure!r}"
        for group, digest in zip(manifest.groups, seal._digests, strict=True):
            if group.group != slots.pool.layout.group or not slots.bounds:
                continue
            overlap = self._shard.overlap(*group.geometry)
            if mismatch := overlap.mismatch or (scales_mismatch(group, scales) if overlap.masks else None):
                return mismatch
            if overlap.incomparable:
                self._incomparable("the sender divides a layer into other parts or opaque blocks")
            if manifest.digest_version != DIGEST_VERSION:
                self._incomparable(f"the seal has digest version {manifest.digest_version}")
            elif overlap.masks:
                if not overlap.whole and (
                    share := own_share(group, digest, overlap, partials, slots.bounds[0])
                ):
                    group, digest = share
                    overlap = self._shard.overlap(*group.geometry)
                self._add_group(seal, group, digest, overlap)
        return None

    def jobs(self) -> list[Job]:
        """Returns the comparisons' jobs, and a plain scan of the layers that no seal covers."""
        jobs = [job for each in self._comparisons.values() for job in each.jobs if job.bounds]
        (pool, blocks, bounds, *_), read = self._slots, {layer for job in jobs for layer in job.layers}
        if len(read) < len(pool.all_layers) and bounds:
            jobs.append(Job(blocks, bounds, [each for each in pool.all_layers if each not in read], False))
        return jobs

    def verdict(self, reports: list[Report]) -> tuple[Verdict, list[int]]:
        """Also returns the blocks that must not be used if the request is corrupt, in any group."""
        if not self._slots.bounds and not self._slots.last_is_null:
            return EMPTY, []
        left = iter(reports)
        counted = [report for each in self._comparisons.values() for report in each.take(left)]
        results = [result for compare in self._to_compare for result in compare()]
        return blame.pool_verdict(self._shard, self._slots, [*counted, *left], results, self._if_uncovered)

    def _add_group(self, seal: Seal, group: SealedGroup, digest: Digest, overlap: Overlap) -> None:
        if (key := (overlap.layers, overlap.whole, group.ranges)) not in self._comparisons:
            if self._layers_read >= _MAX_READS_OF_A_LAYER * len(self._slots.pool.all_layers):
                return self._incomparable("the seals cut the same layers in too many different ways")
            self._comparisons[key] = DigestComparison(overlap, group, self._slots)
            self._layers_read += len(overlap.layers)
        self._to_compare.append(partial(self._comparisons[key].compare, seal, group, digest, overlap))

    def _incomparable(self, detail: str) -> None:
        self._if_uncovered = Reason.INCOMPARABLE, detail


class DigestComparison:
    """Reads some layers in a seal's ranges. Seals with the same layers and ranges, as under TP, share one."""

    def __init__(self, overlap: Overlap, group: SealedGroup, slots: RequestSlots) -> None:
        usable = bisect_right(group.bounds, slots.rows) // 2
        sealed, self._slots = group.bounds[: 2 * usable], slots
        self._bounds, self._ranges = pieces(sealed, slots.bounds)  # `_ranges` indexes the seal's
        # Rows outside the request's are read only to complete a sum, in a job apart that hides their NaN.
        outside, ranges = pieces(sealed, gaps(slots.bounds, slots.rows))
        needed = set(self._ranges if overlap.whole or not self._ranges else ranges) if ranges else set()
        context = [
            (index, span) for index, span in zip(ranges, to_spans(outside), strict=True) if index in needed
        ]
        self._context = [index for index, _ in context]
        self._reads_all = usable == group.num_ranges and len(context) == len(ranges)
        is_all_sealed = count_rows(self._bounds) == count_rows(slots.bounds)
        self._unsealed = () if is_all_sealed else pieces(gaps(sealed, slots.rows), slots.bounds)[0]
        self.jobs = [
            Job(slots.blocks, self._bounds, overlap.layers, True),
            Job(slots.blocks, self._unsealed, overlap.layers, False),
            Job(slots.blocks, [edge for _, span in context for edge in span], overlap.layers, True),
        ]

    def take(self, reports: Iterator[Report]) -> list[Report]:
        """Takes one report for each job that has anything to read, and returns those that count."""
        sealed, unsealed, context = (next(reports) if job.bounds else None for job in self.jobs)
        self._digests = [report.digest for report in (sealed, context) if report and report.digest]
        return [report for report in (sealed, unsealed) if report]

    def compare(self, seal: Seal, group: SealedGroup, sent: Digest, overlap: Overlap) -> Iterator[HeadResult]:
        by_layer, shortfall = self._reads_all and bool(sent.by_layer), None
        if seal.num_tokens != self._slots.tokens:
            shortfall = _OTHER_COUNT
        elif self._unsealed:
            shortfall = _PARTIAL_PAGE if group.is_opaque else _NOT_SEALED
        for head, mask in overlap.masks.items():
            subject = seal, group, head, mask, self._unsealed, shortfall
            if not self._digests or not (overlap.whole or by_layer):
                yield HeadResult(*subject)
                continue
            differing = self._differing_ranges(group, sent, head) if overlap.whole else set(self._ranges)
            layers = self._differing_layers(group, sent, head, overlap) if differing and by_layer else None
            if not differing or layers == []:
                yield HeadResult(*subject, self._bounds)
                continue
            soft = set(self._context) if overlap.whole or not self._context else differing
            spans = list(zip(self._ranges, to_spans(self._bounds), strict=True))
            bad, unproven = (
                [span for i, span in spans if i in own] for own in (differing - soft, differing & soft)
            )
            yield HeadResult(
                *subject, self._bounds, bad, unproven, layers[0] if layers and not self._context else None
            )

    def _differing_ranges(self, group: SealedGroup, sent: Digest, head: int) -> set[int]:
        row, theirs = (
            head - self._slots.pool.layout.heads.start,
            _row(sent, head - group.heads.start, group.num_ranges),
        )
        own = _row(self._digests[0], row, len(self._ranges))
        if not self._context and own == theirs[self._ranges[0] : self._ranges[-1] + 1]:
            return set()
        sums = dict.fromkeys(self._ranges, 0)
        for ranges, digest in zip((self._ranges, self._context), self._digests, strict=False):
            for index, part in zip(ranges, _row(digest, row, len(ranges)), strict=True):
                sums[index] += part
        return {index for index, total in sums.items() if total % 2**64 != theirs[index]}

    def _differing_layers(self, group: SealedGroup, sent: Digest, head: int, overlap: Overlap) -> list[int]:
        def column(digest: Digest, heads: range) -> Sequence[int]:
            return memoryview(digest.by_layer).cast("Q")[head - heads.start :: len(heads)]

        parts = [column(digest, self._slots.pool.layout.heads) for digest in self._digests]
        theirs = column(sent, group.heads)
        return sorted(
            layer
            for layer, place, *sums in zip(overlap.layers, overlap.places, *parts, strict=True)
            if overlap.masks[head] >> layer & 1 and sum(sums) % 2**64 != theirs[place]
        )


def _row(digest: Digest, row: int, width: int) -> "array[int]":
    return array("Q", digest.by_range[8 * row * width : 8 * (row + 1) * width])
