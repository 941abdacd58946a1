"""Compares a request with its seals: it plans the reads, and says where the digests differ."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from kvguard.agents import blame
from kvguard.agents.audit.tolerance import MAX_SAMPLES
from kvguard.agents.blame import HeadResult
from kvguard.agents.execution import Check, Jobs, ReadBytes, bytes_read, clean_reports
from kvguard.agents.fingerprint import Content, Fingerprint
from kvguard.agents.partials import other_stages_sums
from kvguard.agents.ranges import (
    Span,
    count_rows,
    cut_at,
    find_range,
    gaps,
    pieces,
    seal_runs,
    to_bounds,
    to_spans,
)
from kvguard.agents.scales import impossible_scales, scales_mismatch
from kvguard.agents.seal import Seal, SealedGroup
from kvguard.agents.shards import Mismatch, Overlap, Shard
from kvguard.agents.suffix_tags import rows_to_compare, tags_match
from kvguard.agents.verdict import EMPTY, Doubt, Policy, Verdict, bad_block_fields, unless_not_covered
from kvguard.check_types import CheckType, Reason
from kvguard.events.messages import ZEROED
from kvguard.kernels import FirstPass, Job
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.pool import Digest, Report, RequestSlots

# Honest seals have each layer read once. This keeps made-up ones from costing much more.
_MAX_READS_OF_A_LAYER = 4

_OTHER_COUNT = Reason.TOKENS_NOT_SEALED, "the seal is for another number of tokens"
_NOT_SEALED = Reason.TOKENS_NOT_SEALED, "the sender did not seal some tokens that this side holds"
_PARTIAL_PAGE = Reason.PARTIAL_PAGE, "an opaque block that is only partly filled cannot be compared"
_REPLACED = Reason.BAD_SEAL, "the bytes match only a seal that its sender has since replaced"
_OTHER_KEY = "the bytes are intact, but the sender has another key file, so its prompt cannot be compared"


class Read(NamedTuple):
    job: Job
    digest: Digest
    last_rows: tuple[int, Digest] | None = None  # the first that the engine writes again, and their digest


class Verified(NamedTuple):
    """A verdict that is not corrupt keeps this, for `Receiver.recheck` to compare with."""

    shards: Sequence[Shard]
    slots: Sequence[RequestSlots]
    reads: Sequence[Sequence[Read]]  # of each pool


@dataclass(eq=False, kw_only=True)
class VerifyCheck(Check[Verdict]):
    """A receiver's verify and a sender's recheck are this check."""

    type: CheckType
    shards: Sequence[Shard]
    slots: Sequence[RequestSlots]  # one for each shard
    seals: Sequence[Seal]
    policy: Policy = field(default_factory=Policy)
    zero: bool = False
    partials: Sequence[Seal] = ()
    not_covered: str | None = None
    bad_seal: str | None = None
    fingerprint: Fingerprint | None = None
    content: Content = field(default_factory=Content)
    sender_tokens: int = 0
    lease_over: bool = False
    is_whole_prompt: bool = False  # `content` has all its ids, so a seal for more is of another prompt
    several_prompts: bool = False  # the client's request had other prompts too
    rewrites_last_token: bool = False  # the engine does, so a recheck must leave that token out
    takes_first_token: bool = False  # from the sender, which sampled it from all of its cache
    may_doubt: bool = False  # the engine can compute some of the tokens again
    is_unsigned: bool = False  # a client may have made the seals
    other_content: Mismatch | None = None  # that is known without comparing the seals
    left_out: tuple[Reason, str] | None = None  # why the request has rows that are not among its slots

    def jobs(self) -> Jobs:
        self._plans = [
            _PoolPlan(*pair, self.seals, self.bad_seal) for pair in zip(self.shards, self.slots, strict=True)
        ]
        self._reads = any(each.bounds for each in self.slots)
        self._mismatch = self._match_seals() if self._reads else None
        # A whole prompt's content is compared after the read, since a difference may be only a doubt.
        if self._reads and (self._mismatch or not self.is_whole_prompt):
            self._mismatch = self._match_content() or self._mismatch
        if self._mismatch:
            return []
        self.scales = self.fingerprint.read_scales() if self.fingerprint and self._reads else dict
        self._work = [
            (plan.slots.pool, plan.jobs(self.partials, self.rewrites_last_token)) for plan in self._plans
        ]
        return self._work

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        if self._mismatch or not self._reads or self._not_covered():
            return None
        if self.takes_first_token and any(seal.status == "corrupt" for seal in self.seals):
            return None
        reports = clean_reports(self._work, answers)
        if not (reports and all(map(_PoolPlan.is_intact, self._plans, reports))):
            return None
        if (self.is_whole_prompt and self._match_content()) or self._compare_scales() or self._lacks_a_key():
            return None
        return bytes_read(report for plan in self._plans for report in plan.counted)

    @property
    def verified(self) -> Verified:
        return Verified(self.shards, self.slots, [plan.reads for plan in self._plans])

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        is_late = self._reads and self.is_whole_prompt and not self._mismatch
        other_content = self._match_content() if is_late else None
        doubt = other_content and not self.is_unsigned and self._doubt(other_content)
        if verdict := self._mismatch or (not doubt and other_content) or self._compare_scales():
            blocks = [each.used_blocks for each in self.slots]
        else:
            by_pool = list(map(_PoolPlan.verdict, self._plans, reports))
            verdict, blocks = blame.worst([each for each, _ in by_pool]), [own for _, own in by_pool]
        if verdict.status != "corrupt" and self.takes_first_token:
            verdict = blame.unless_sender_had_nan(verdict, self.seals)
        if verdict.status != "corrupt" and doubt:
            return doubt.verdict(Reason.INCONCLUSIVE)
        if verdict.status == "ok" and self._lacks_a_key():
            verdict = replace(verdict, status="unverified", reason=Reason.BAD_SEAL, detail=_OTHER_KEY)
        if verdict.status != "corrupt" and self.left_out:
            verdict = replace(verdict, status="unverified", reason=self.left_out[0], detail=self.left_out[1])
        if verdict.status != "corrupt":
            return replace(unless_not_covered(verdict, self._not_covered()), _check=self.verified)
        ids = self.content.token_ids
        is_longer = ids is not None and any(seal.num_tokens > len(ids) for seal in self.seals)
        verdict = blame.final_blame(self.type, verdict, self.seals, self.lease_over, is_longer)
        if self.several_prompts:
            verdict = blame.allow_for_several_prompts(verdict)
        bad = (
            (s.pool.layout.group, block) for s, own in zip(self.slots, blocks, strict=True) for block in own
        )
        verdict = replace(verdict, **bad_block_fields(bad))
        return blame.without_unsigned_seals(verdict) if self.is_unsigned else verdict

    def repair(self, verdict: Verdict, in_background: bool) -> Verdict:
        return zero_rejected(verdict, self.slots, in_background) if self.zero else verdict

    def _not_covered(self) -> str | None:
        theirs = (seal._manifest.not_covered for seal in self.seals)
        return self.not_covered or next(filter(None, theirs), None)

    def _match_content(self) -> Verdict | None:
        if self.other_content:
            return blame.config_mismatch(self.other_content, None)
        hashes, ids = dict[int, str | None](), self.content.token_ids
        for seal in self.seals:
            mismatch = self.fingerprint.mismatch(seal, self.content, hashes) if self.fingerprint else None
            if self.is_whole_prompt and ids and seal.num_tokens > len(ids):
                mismatch = mismatch or Mismatch("token_ids", "this is the KV of another, longer prompt")
            if mismatch:
                return blame.config_mismatch(mismatch, seal)
        return None

    def _lacks_a_key(self) -> bool:
        fingerprint = self.fingerprint
        return bool(fingerprint and any(fingerprint.lacks_key_for(seal, self.content) for seal in self.seals))

    def _doubt(self, finding: Verdict) -> Doubt | None:
        """Takes the last rows, since an adapter may begin to act only late in a prompt."""
        if not (self.may_doubt and self.fingerprint and finding.differs in ("weights", "lora")):
            return None
        if not (differences := self.fingerprint.unsettled(self.seals, self.content)):
            return None
        rows = {}
        for pool, table, bounds, *_ in self.slots:
            if bounds and not pool.layout.is_state:
                last = range(max(bounds[-2], bounds[-1] - MAX_SAMPLES), bounds[-1])
                rows[pool] = {row: table[row // pool.layout.block_size] for row in last}
        blocks = ((each.pool.layout.group, block) for each in self.slots for block in each.used_blocks)
        settled = partial(self.fingerprint.settle, differences)
        return Doubt(self.type, replace(finding, **bad_block_fields(blocks)), rows, settled, of_identity=True)

    def _match_seals(self) -> Verdict | None:
        """Gives each plan its seals. Returns a finding in their layouts or lengths, if there is one."""
        tokens = self.slots[0].tokens
        for seal in self.seals:
            for plan in self._plans:
                if mismatch := plan.add_seal(seal):
                    return blame.config_mismatch(mismatch, seal)
        computed = max((seal.num_tokens for seal in self.seals), default=tokens)
        if tokens > (computed := max(computed, self.sender_tokens)):
            detail = f"{tokens} tokens were taken as received, but the sender computed at most {computed}"
            return blame.config_mismatch(Mismatch("num_tokens", detail), self.seals[0])
        return None

    def _compare_scales(self) -> Verdict | None:
        if not self.fingerprint:
            return None
        if (scales := self.scales()) and (mismatch := impossible_scales(scales)):
            return blame.config_mismatch(mismatch, None)
        for seal, group, *_ in (each for plan in self._plans for each in plan.sealed):
            if group.scales and (mismatch := scales_mismatch(group, scales)):
                return blame.config_mismatch(mismatch, seal)
        return None


def zero_rejected(verdict: Verdict, slots: Sequence[RequestSlots], in_background: bool) -> Verdict:
    """Zeroes the bad blocks of a request that will not be used, but not the receiver's own prefix."""
    if verdict.action == "continue":
        return verdict
    for pool, table, bounds, *_ in slots:
        if blocks := verdict.bad_blocks_by_group.get(pool.layout.group):
            place, row = divmod(bounds[0], pool.layout.block_size)
            pool.zero_from(blocks, row if blocks[0] == table[place] else 0, in_background)
    return replace(verdict, detail=verdict.detail + ZEROED) if verdict.bad_blocks else verdict


class _Sealed(NamedTuple):
    """This is one group of one seal that covers some of a pool."""

    seal: Seal
    group: SealedGroup
    digest: Digest
    overlap: Overlap

    def row(self, head: int) -> "array[int]":
        return _row(self.digest, head - self.group.heads.start, self.group.num_ranges)


class _PoolPlan:
    """Matches the seals to one pool, and plans the reads that compare it with them."""

    def __init__(
        self, shard: Shard, slots: RequestSlots, seals: Sequence[Seal], bad_seal: str | None
    ) -> None:
        self._shard, self.slots, self.sealed = shard, slots, list[_Sealed]()
        self.reads: list[Read] = []
        self.counted: list[Report] = []  # of the rows that were received
        self._if_uncovered = None if seals else (Reason.NO_SEAL, "no seal came with the request")
        self._failures: list[blame.FailedRank] = []
        if bad_seal:
            self._if_uncovered = Reason.BAD_SEAL, bad_seal
            self._failures.append(blame.FailedRank(self._if_uncovered, None))

    def add_seal(self, seal: Seal) -> Mismatch | None:
        manifest = seal._manifest
        if manifest.failure:
            self._if_uncovered = Reason.SENDER_UNVERIFIED, f"the sender could not seal: {manifest.failure!r}"
            self._failures.append(blame.FailedRank(self._if_uncovered, manifest.failed_pools))
        for group, digest in zip(manifest.groups, seal._digests, strict=True):
            if group.group != self.slots.pool.layout.group or not self.slots.bounds:
                continue
            overlap = self._shard.overlap(*group.geometry)
            if overlap.mismatch:
                return overlap.mismatch
            if overlap.incomparable:
                detail = "the sender divides a layer into other parts or opaque blocks"
                self._incomparable(detail, None if overlap.masks else group)
            if manifest.digest_version != DIGEST_VERSION:
                self._incomparable(f"the seal has digest version {manifest.digest_version}", group)
            elif overlap.masks:
                self.sealed.append(_Sealed(seal, group, digest, overlap))
        return None

    def jobs(self, partials: Sequence[Seal], rewrites_last_token: bool) -> list[Job]:
        """Returns the comparisons' jobs, and a read of the layers that no seal covers."""
        (pool, blocks, bounds, *_), plans = self.slots, dict[object, RangePlan]()
        self._comparisons: dict[object, DigestComparison] = {}
        self._to_compare: list[tuple[DigestComparison, _Sealed, dict[int, list[int]] | None]] = []
        layers_left = _MAX_READS_OF_A_LAYER * len(pool.all_layers)
        for each in self.sealed:
            group, overlap, others = each.group, each.overlap, None
            cuts = RangePlan.cuts_of(group, self.slots)
            if (plan := plans.get((group.ranges, cuts))) is None and layers_left > 0:
                plan = plans[group.ranges, cuts] = RangePlan(group, self.slots, cuts)
            if plan and not overlap.whole:
                others = other_stages_sums(group, overlap, partials, bounds[0], plan.spans)
            # Sums by layer need the prefix, but only they can clear stages that read different replicas.
            reads_prefix = not overlap.whole and (others is None or any(self._replicas(each)))
            if (key := (overlap.layers, plan, reads_prefix)) not in self._comparisons:
                if not plan or layers_left <= 0:
                    self._incomparable("the seals cut the same layers in too many different ways", group)
                    continue
                self._comparisons[key] = DigestComparison(overlap.layers, plan, self.slots, reads_prefix)
                layers_left -= len(overlap.layers)
            self._to_compare.append((self._comparisons[key], each, others))
        self._jobs = [job for each in self._comparisons.values() for job in each.jobs if job.bounds]
        read = {layer for job in self._jobs for layer in job.layers}
        if len(read) < len(pool.all_layers) and bounds:
            rest = [each for each in pool.all_layers if each not in read]
            self._jobs.append(Job(blocks, _in_ranges(bounds, self.slots.rows), rest, True))
        is_rewritten = rewrites_last_token and not self.slots.pool.layout.is_state
        self._last_rows = self._last_row_jobs() if is_rewritten else {}
        return [*self._jobs, *self._last_rows.values()]

    def _last_row_jobs(self) -> dict[int, Job]:
        """Reads the last token by itself, for each job that has it. An opaque block has no known rows."""
        layout, rows = self.slots.pool.layout, self.slots.rows
        first = rows - 1 - ((rows - 1) % layout.block_size if layout.has_opaque_layers else 0)
        return {
            index: job._replace(bounds=pieces(job.bounds, (first, rows))[0], locate=False)
            for index, job in enumerate(self._jobs)
            if job.locate and job.bounds[-1] > first
        }

    def verdict(self, reports: list[Report]) -> tuple[Verdict, list[int]]:
        """Also returns the blocks that must not be used if the request is corrupt, in any group."""
        if not self.slots.bounds and not self.slots.lacks_blocks:
            return EMPTY, []
        results = self._compare(reports)
        return blame.pool_verdict(self._shard, self.slots, self.counted, results, self._if_uncovered)

    def is_intact(self, reports: list[Report]) -> bool:
        """Says whether clean reports match the seals everywhere. If not, `verdict` may still clear them."""
        results = self._compare(reports)
        if any(result.bad or result.unproven for result in results):
            return False
        return not blame.unverified_reason(self._shard, self.slots, results, self._if_uncovered)

    def _compare(self, reports: list[Report]) -> list[HeadResult]:
        left = iter(reports)
        for comparison in self._comparisons.values():
            comparison.take(left)
        # The other jobs read rows that were not received, only to complete a sum.
        counted = {index: reports[index] for index, job in enumerate(self._jobs) if job.locate}
        last_rows = {
            index: (job.bounds[0], report.digest)
            for (index, job), report in zip(self._last_rows.items(), reports[len(self._jobs) :], strict=True)
            if report.digest
        }
        self.reads = [
            Read(self._jobs[index], report.digest, last_rows.get(index))
            for index, report in counted.items()
            if report.digest
        ]
        results, replaced = list[HeadResult](), self._replaced()
        for comparison, sealed, others in self._to_compare:
            replicas = list(self._replicas(sealed)) if others else ()
            results += comparison.compare(sealed, others, replicas, sealed.seal.id in replaced)
        self.counted = list(counted.values())
        if self._failures:
            return blame.allow_for_failed_ranks(self._shard, results, self._failures)
        return results

    def _replicas(self, sealed: _Sealed) -> Iterator[_Sealed]:
        masks = sealed.overlap.masks.items()
        for other in self.sealed:
            if other is not sealed and any(other.overlap.masks.get(head, 0) & mask for head, mask in masks):
                yield other

    def _replaced(self) -> set[str]:
        """Returns the ids of the seals whose source has sealed the same layers and heads again."""
        by_source = dict[object, list[Seal]]()
        for seal, group, *_ in self.sealed if len(self.sealed) > 1 else ():
            if source := seal._manifest.source:
                by_source.setdefault((source, seal.sender, group.layers, group.heads), []).append(seal)
        latest = ((own, max(seal._manifest.time_ns for seal in own)) for own in by_source.values())
        return {seal.id for own, time in latest for seal in own if seal._manifest.time_ns < time}

    def _incomparable(self, detail: str, unused: SealedGroup | None) -> None:
        self._if_uncovered = Reason.INCOMPARABLE, detail
        if unused:
            held = [(unused.layers[0], unused.heads.start, unused.heads.stop)]
            self._failures.append(blame.FailedRank(self._if_uncovered, held))


class RangePlan:
    """Says how a request's slots fall in a seal's ranges. Each list of indices is into those ranges."""

    def __init__(self, group: SealedGroup, slots: RequestSlots, cuts: tuple[int, ...]) -> None:
        usable = bisect_right(group.bounds, slots.rows) // 2
        sealed, self.cuts, self.has_all_ranges = group.bounds[: 2 * usable], cuts, usable == group.num_ranges
        self.bounds, self.indices = pieces(sealed, slots.bounds)
        self.cut_bounds = cut_at(self.bounds, cuts) if cuts else self.bounds
        is_all_sealed = count_rows(self.bounds) == count_rows(slots.bounds)
        self.unsealed = () if is_all_sealed else pieces(gaps(sealed, slots.rows), slots.bounds)[0]
        # Of the sealed rows that were not received, the context completes a range that has no tags.
        self.context, self.context_indices, self.prefix = list[int](), list[int](), list[int]()
        outside, indices = pieces(sealed, gaps(slots.bounds, slots.rows))
        shared = set(self.indices[bool(cuts) :]) if indices else ()
        for index, span in zip(indices, to_spans(outside), strict=True) if self.indices else ():
            (self.context if index in shared else self.prefix).extend(span)
            self.context_indices += [index] if index in shared else []

    @staticmethod
    def cuts_of(group: SealedGroup, slots: RequestSlots) -> tuple[int, ...]:
        """Returns the rows at which to cut the range in which the receiver's prefix ends, given tags."""
        if not group.suffix_tags or (index := find_range(group.bounds, slots.bounds[0])) is None:
            return ()
        start, stop = group.bounds[2 * index : 2 * index + 2]
        is_cut = start < slots.bounds[0] and stop <= slots.bounds[1]
        return rows_to_compare(group.suffix_tags, slots.bounds[0], stop) if is_cut else ()

    @property
    def spans(self) -> list[Span]:
        """Returns the spans whose sums are needed to compare by range, in the order of `DigestComparison`."""
        return to_spans(self.cut_bounds) + to_spans(self.context)


class DigestComparison:
    """Reads some layers in a seal's ranges. Seals with the same layers and ranges, as under TP, share one."""

    def __init__(
        self, layers: Sequence[int], plan: RangePlan, slots: RequestSlots, reads_prefix: bool
    ) -> None:
        self._plan, self._slots = plan, slots
        self._reads_all = plan.has_all_ranges and (reads_prefix or not plan.prefix)
        self.jobs = [
            Job(slots.blocks, plan.cut_bounds, layers, True),
            Job(slots.blocks, plan.context, layers, True, locate=False),
            Job(slots.blocks, plan.prefix if reads_prefix else (), layers, True, locate=False),
            Job(slots.blocks, plan.unsealed and _in_ranges(plan.unsealed, slots.rows), layers, True),
        ]

    def take(self, reports: Iterator[Report]) -> None:
        """Takes one report for each job that has anything to read."""
        digests = [next(reports).digest if job.bounds else None for job in self.jobs]
        self._digests = list(filter(None, digests[:3]))

    def compare(
        self,
        sealed: _Sealed,
        others: dict[int, list[int]] | None,
        replicas: Sequence[_Sealed],
        is_replaced: bool,
    ) -> Iterator[HeadResult]:
        plan, (seal, group, _, overlap) = self._plan, sealed
        by_range, has_own_rows = overlap.whole or others is not None, bool(plan.context or plan.prefix)
        shortfall = _REPLACED if is_replaced else None
        if seal.num_tokens != self._slots.tokens:
            shortfall = _OTHER_COUNT
        elif plan.unsealed:
            shortfall = _PARTIAL_PAGE if group.is_opaque else _NOT_SEALED
        for head, mask in overlap.masks.items():
            subject = seal, group, head, mask, plan.unsealed, shortfall
            if not self._digests or not (by_range or self._reads_all):
                yield HeadResult(*subject)
                continue
            differing = self._differing_ranges(sealed, head, others) if by_range else set(plan.indices)
            layers = self._differing_layers(sealed, head) if differing and self._reads_all else None
            if not differing or layers == []:
                yield HeadResult(*subject, plan.bounds)
                continue
            soft = set(plan.context_indices) if by_range else differing if has_own_rows else set()
            if has_own_rows or not layers:
                soft |= _disputed(sealed, replicas, head)
            spans = list(zip(plan.indices, to_spans(plan.bounds), strict=True))
            bad, unproven = (
                {span for i, span in spans if i in own} for own in (differing - soft, differing & soft)
            )
            yield HeadResult(
                *subject, plan.bounds, bad, unproven, layers[0] if layers and not has_own_rows else None
            )

    def _differing_ranges(self, sealed: _Sealed, head: int, others: dict[int, list[int]] | None) -> set[int]:
        plan, theirs, row = self._plan, sealed.row(head), head - self._slots.pool.layout.heads.start
        own: Sequence[int] = _row(self._digests[0], row, len(plan.cut_bounds) // 2)
        if plan.context:
            own = [*own, *_row(self._digests[1], row, len(plan.context_indices))]
        if others:
            own = [(ours + added) % 2**64 for ours, added in zip(own, others[head], strict=True)]
        differing, indices, cuts = set[int](), plan.indices, plan.cuts
        if cuts:
            if not tags_match(
                sealed.group.suffix_tags, head - sealed.group.heads.start, cuts, own[: len(cuts)]
            ):
                differing.add(indices[0])
            own, indices = own[len(cuts) :], indices[1:]
        if not indices or (not plan.context and own == theirs[indices[0] : indices[-1] + 1]):
            return differing
        sums = dict.fromkeys(indices, 0)
        for index, part in zip((*indices, *plan.context_indices), own, strict=True):
            sums[index] += part
        return differing | {index for index, total in sums.items() if total % 2**64 != theirs[index]}

    def _differing_layers(self, sealed: _Sealed, head: int) -> list[int]:
        def column(digest: Digest, heads: range) -> Sequence[int]:
            return memoryview(digest.by_layer).cast("Q")[head - heads.start :: len(heads)]

        parts = [column(digest, self._slots.pool.layout.heads) for digest in self._digests]
        theirs, overlap = column(sealed.digest, sealed.group.heads), sealed.overlap
        return sorted(
            layer
            for layer, place, *sums in zip(overlap.layers, overlap.places, *parts, strict=True)
            if overlap.masks[head] >> layer & 1 and sum(sums) % 2**64 != theirs[place]
        )


def _disputed(sealed: _Sealed, replicas: Sequence[_Sealed], head: int) -> set[int]:
    """Returns the ranges in which replicas differ. Stages that read different ones add up to neither."""
    disputed, own = set[int](), sealed.row(head)
    for other in (each for each in replicas if head in each.overlap.masks):
        if (other.group.layers, other.group.ranges) != (sealed.group.layers, sealed.group.ranges):
            return set(range(len(own)))
        disputed.update(index for index, total in enumerate(other.row(head)) if total != own[index])
    return disputed


def _in_ranges(bounds: Sequence[int], rows: int) -> Sequence[int]:
    """Cuts rows that no seal covers as a seal would, so that a recheck can place a late write."""
    return pieces(to_bounds(seal_runs(rows)), bounds)[0]


def _row(digest: Digest, row: int, width: int) -> "array[int]":
    return array("Q", digest.by_range[8 * row * width : 8 * (row + 1) * width])
