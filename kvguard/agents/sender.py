"""Seals the blocks that a worker holds for transfer, and rechecks them before they are freed."""

import os
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from math import gcd
from typing import Any, NamedTuple

from kvguard.agents.agent import Agent, Blocks, Pending, Pools
from kvguard.agents.blame import config_mismatch, scan_verdict
from kvguard.agents.execution import Check, Jobs, ReadBytes, bytes_read, clean_reports
from kvguard.agents.fingerprint import Content, ExtraKeys, Fingerprint
from kvguard.agents.ranges import FINE_RANGES, FINEST, Run, pieces, seal_runs, to_bounds, to_runs
from kvguard.agents.reporter import Folder
from kvguard.agents.scales import PackedScales, Scales, by_layer, impossible_scales
from kvguard.agents.seal import Manifest, NonFinite, Seal, SealedGroup, checked_seals, layer_shape, packing
from kvguard.agents.shards import Shard
from kvguard.agents.suffix_tags import TagPlan
from kvguard.agents.verdict import Verdict, unless_blocks_lack, unless_not_covered
from kvguard.agents.verify import VerifyCheck
from kvguard.check_types import CheckType, FindingKind
from kvguard.events import Identity
from kvguard.events.record import to_label
from kvguard.kernels import FirstPass, Job
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.layout import Layout
from kvguard.layout.arguments import switch
from kvguard.pool import Digest, KVPool, Report, RequestSlots


class Sender(Agent):
    """`model` and `kv_scales` say what the bytes mean. They are compared if the receiver has them too.

    `whole_block_prefixes` promises that a receiver's own prefix is whole blocks, which makes a seal cheaper.

    `kv_scales` has each layer's scales by its name, or is a function that returns them. They are read again
    for each check, and one that is not finite and positive is a finding. `not_covered` names what is
    transferred but is in no pool, and then no transfer is ok. `Agent` has the other arguments.
    """

    def __init__(
        self,
        pool: Pools,
        *,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        not_covered: str | None = None,
        whole_block_prefixes: bool = False,
        identity: Identity | None = None,
        collector: str | None = None,
        evidence: Folder | None = None,
    ) -> None:
        super().__init__(pool, (CheckType.SEAL, CheckType.SOURCE_RECHECK), identity, collector, evidence)
        layouts, self._not_covered = [each.layout for each in self._pools], not_covered
        self._fingerprint = Fingerprint(self._pools, model, kv_scales)
        self._layer_sets, self._shards = list(map(LayerSet.split, layouts)), list(map(Shard, layouts))
        self._whole_blocks = switch(whole_block_prefixes, "whole_block_prefixes")
        # Ranks that were given no identity may all have the same one.
        self._source = "identity" if identity else self._pools[0].id

    def seal(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        *,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
    ) -> Seal:
        """Scans and digests the request's first `num_tokens` tokens. Call it after the last write to them.

        Send the seal's bytes with the request, whatever its status. `token_ids` run from token 0.
        `extra_keys` has up to 65,536 strings or bytes, in order, for whatever else decides the KV. A seal
        holds only their hashes, which a receiver cannot compare if it lacks the sender's key file.
        """
        return self._run(request_id, self._seal(blocks, num_tokens, token_ids, extra_keys))

    def seal_async(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        *,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
    ) -> Pending[Seal]:
        """Returns at once. The tokens' slots must stay as they are until the future is done."""
        return self._submit(request_id, self._seal(blocks, num_tokens, token_ids, extra_keys))

    def recheck(self, request_id: str, blocks: Blocks, seal: Seal) -> Verdict:
        """Checks that the blocks are still what was sealed, once they are read and before they are freed."""
        return self._run(request_id, self._recheck(blocks, seal))

    def recheck_async(self, request_id: str, blocks: Blocks, seal: Seal) -> Pending[Verdict]:
        return self._submit(request_id, self._recheck(blocks, seal))

    def _seal(
        self, blocks: Blocks, num_tokens: int, token_ids: Sequence[int] | None, extra_keys: ExtraKeys | None
    ) -> "SealCheck":
        slots = self._slots(blocks, num_tokens)
        plans = seal_plans(self._layer_sets, slots, self._whole_blocks)
        content = Content.checked(token_ids, extra_keys, slots[0].tokens)
        known = self._fingerprint, content, self._not_covered, self._source
        return SealCheck(CheckType.SEAL, self._reporter.identity, slots, plans, *known)

    def _recheck(self, blocks: Blocks, seal: Seal) -> VerifyCheck:
        return VerifyCheck(
            type=CheckType.SOURCE_RECHECK,
            shards=self._shards,
            seals=checked_seals([seal]),
            slots=self._slots(blocks, seal.num_tokens),
            not_covered=self._not_covered,
        )


class LayerSet:
    """These layers of a pool share one group of a seal, and so one table of digests."""

    def __init__(self, layout: Layout, indices: Sequence[int]) -> None:
        self.indices, layers = tuple(indices), [layout.layers[index] for index in indices]
        self.opaque = any(layer.is_opaque for layer in layers)
        self.heads = range(min(each.heads[0] for each in layers), max(each.heads[-1] for each in layers) + 1)
        shapes = [layer_shape(layer) for layer in layers]
        distinct = {shape: index for index, shape in enumerate(dict.fromkeys(shapes))}
        self.fields: dict[str, Any] = {
            "group": layout.group,
            **packing(layout)._asdict(),
            "layers": tuple(layer.name for layer in layers),
            "shapes": tuple(distinct),
            "layer_shapes": tuple(distinct[shape] for shape in shapes),
        }

    @classmethod
    def split(cls, layout: Layout) -> list["LayerSet"]:
        """Sets the opaque layers apart, since only their whole blocks can be sealed."""
        kinds = ([i for i, each in enumerate(layout.layers) if each.is_opaque == o] for o in (False, True))
        return [cls(layout, indices) for indices in kinds if indices]

    def ranges(self, slots: RequestSlots, fine_ranges: int) -> tuple[Run, ...]:
        bounds, size = list(slots.bounds), slots.pool.layout.block_size
        if not self.opaque:
            runs = seal_runs(slots.rows, FINEST, fine_ranges)
            return runs if bounds == [0, slots.rows] else to_runs(pieces(to_bounds(runs), bounds)[0])
        if bounds:
            bounds[0] -= bounds[0] % size
        return to_runs(pieces(to_bounds(seal_runs(slots.rows - slots.rows % size, size)), bounds)[0])

    def tag_steps(self, layout: Layout, whole_blocks: bool) -> tuple[int, ...]:
        """Returns the steps of the rows at which a receiver's own prefix may end, finest first."""
        if layout.is_state or self.opaque:
            return () if layout.is_state else (layout.block_size,)
        finest = gcd(FINEST, layout.block_size) if whole_blocks else 1
        return (finest, FINEST) if finest < FINEST else (FINEST,)


class GroupPlan(NamedTuple):
    layers: LayerSet
    slots: RequestSlots
    ranges: tuple[Run, ...]
    tag_steps: tuple[int, ...] = ()
    start: int | None = None  # in a partial seal


def seal_plans(
    layer_sets: Sequence[Sequence[LayerSet]],
    slots: Sequence[RequestSlots],
    whole_blocks: bool,
    fine_ranges: int = FINE_RANGES,
) -> list[GroupPlan]:
    """Takes the layer sets and the slots of each pool."""
    return [
        GroupPlan(
            layers, own, layers.ranges(own, fine_ranges), layers.tag_steps(own.pool.layout, whole_blocks)
        )
        for sets, own in zip(layer_sets, slots, strict=True)
        for layers in sets
    ]


@dataclass(eq=False)
class SealCheck(Check[Seal]):
    """Scans and digests a request, for a sender's seal or a receiver's partial one."""

    type: CheckType | None
    identity: Identity
    slots: Sequence[RequestSlots] = ()
    plans: Sequence[GroupPlan] = ()
    fingerprint: Fingerprint | None = None
    content: Content = field(default_factory=Content)
    not_covered: str | None = None
    source: str | None = None

    def jobs(self) -> Jobs:
        self.scales = self.fingerprint.read_scales() if self.fingerprint else dict
        self._time = time.time_ns()
        self._tag_plans: list[TagPlan | None] = []
        self._work: Jobs = []
        cells = [
            len(each.slots.pool.layout.heads) * sum([size * repeat for _, size, repeat in each.ranges])
            for each in self.plans
        ]
        for (layers, (pool, blocks, bounds, *_), ranges, steps, _), own in zip(
            self.plans, cells, strict=True
        ):
            tags = None
            if steps and max([run.size for run in ranges], default=0) > steps[0]:
                tags = TagPlan(ranges, to_bounds(ranges), steps, len(pool.layout.heads) * sum(cells) / own)
            jobs = [
                Job(blocks, each, layers.indices, True)
                for each in (tags.bounds if tags else [to_bounds(ranges)])
            ]
            if (
                layers.opaque
                and bounds
                and (sealed := ranges[-1].stop if ranges else bounds[-2]) < bounds[-1]
            ):
                jobs.append(Job(blocks, (max(sealed, bounds[-2]), bounds[-1]), layers.indices, False))
            self._tag_plans.append(tags)
            self._work.append((pool, jobs))
        return self._work

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        if not (reports := clean_reports(self._work, answers)):
            return None
        self.seals = [self.seal(reports)]
        read = bytes_read(chain(*reports))
        return read if read[0] and self.seals[0].status == "ok" else None

    def seal(self, reports: list[list[Report]]) -> Seal:
        """Any thread may call it, and all get the same seal."""
        if "_seal" not in vars(self):
            vars(self).setdefault("_seal", self._new_seal(reports))
        return vars(self)["_seal"]  # type: ignore[no-any-return]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        seal, scales = self.seal(reports), self.scales()
        by_group = zip(seal._manifest.groups, reports, strict=True)
        scans = [(group.group, report) for group, own in by_group for report in own]
        verdict = scan_verdict(CheckType.SEAL, FindingKind.NON_FINITE, scans)
        if scales and verdict.status != "corrupt" and (mismatch := impossible_scales(scales)):
            verdict = config_mismatch(mismatch, None)
        self.seals = [seal]
        if verdict.status == "corrupt":
            return replace(verdict, seal_ids=[seal.id])
        verdict = unless_blocks_lack(verdict, bool(seal._manifest.lacks_blocks))
        return unless_not_covered(verdict, self.not_covered)

    def finish(self, verdict: Verdict) -> Seal:
        if self.seals:
            return self.seals[0]
        pools = [each.pool for each in self.slots]
        return failed_seal(self.identity, pools, self.slots[0].tokens, str(verdict.reason))

    def _new_seal(self, reports: list[list[Report]]) -> Seal:
        scales, tokens = self.scales(), self.slots[0].tokens
        sealed = [_sealed(*each, scales) for each in zip(self.plans, self._tag_plans, reports, strict=True)]
        manifest = _manifest(
            self.identity,
            tokens,
            groups=[group for group, _ in sealed],
            not_covered=to_label(self.not_covered) if self.not_covered else None,
            lacks_blocks=any(each.lacks_blocks for each in self.slots) or None,
            source=self.source,
            time_ns=self._time,
            **(self.fingerprint.manifest_fields(self.content, tokens) if self.fingerprint else {}),
        )
        return Seal(manifest, tuple(digest for _, digest in sealed))


def failed_seal(identity: Identity, pools: Sequence[KVPool], num_tokens: int, reason: str) -> Seal:
    """Says which layers and heads a rank could not seal, so that no replica's seal is taken for its own."""
    layouts = (pool.layout for pool in pools)
    own = [(each.layers[0].name, each.heads.start, each.heads.stop) for each in layouts]
    return Seal(_manifest(identity, num_tokens, failure=reason, failed_pools=own))


def _manifest(identity: Identity, num_tokens: int, **rest: Any) -> Manifest:
    own: dict[str, Any] = {"id": os.urandom(16).hex(), "sender": identity, "num_tokens": num_tokens}
    return Manifest(**own, digest_version=DIGEST_VERSION, **rest)


def _sealed(
    plan: GroupPlan, tag_plan: TagPlan | None, reports: list[Report], scales: PackedScales
) -> tuple[SealedGroup, Digest]:
    layout, layers, digests = (
        plan.slots.pool.layout,
        plan.layers,
        [each.digest for each in reports if each.digest],
    )
    digests = [_only_heads(each, layout.heads, layers.heads) for each in digests]
    digest, tags = tag_plan.finish(digests, len(layers.heads)) if tag_plan else (digests[0], ())
    is_clean = not any(each.findings or each.unlocated for each in reports)
    return SealedGroup(
        **layers.fields,
        ranges=plan.ranges,
        start=plan.start,
        scales=by_layer(scales, layers.fields["layers"]) if scales else (),
        non_finite=None if is_clean else _non_finite(reports, layout, to_bounds(plan.ranges)),
        suffix_tags=tags,
    ), digest


def _only_heads(digest: Digest, heads: range, some: range) -> Digest:
    """Leaves out the heads that only the pool's other layers have."""
    if some == heads:
        return digest
    first, last = (8 * (head - heads.start) for head in (some.start, some.stop))
    ranges, rows = len(digest.by_range) // len(heads) // 8, range(0, len(digest.by_layer), 8 * len(heads))
    by_layer = b"".join(digest.by_layer[row + first : row + last] for row in rows)
    return Digest(digest.by_range[first * ranges : last * ranges], by_layer)


def _non_finite(reports: list[Report], layout: Layout, bounds: Sequence[int]) -> NonFinite:
    order = {layer.name: index for index, layer in enumerate(layout.layers)}
    findings = [finding for report in reports for finding in report.findings]
    size, first = layout.block_size, min(findings, key=lambda each: (order[each.layer], each.token))
    starts, stops, rows = bounds[::2], bounds[1::2], {layout.token_to_row(each.token) for each in findings}
    # A finding places only the first bad token of its block, so the block's later ranges are suspect too.
    ranges = {
        index
        for row in rows
        for index in range(bisect_right(stops, row), bisect_left(starts, row - row % size + size))
    }
    if any(report.unlocated for report in reports):
        ranges.update(range(bisect_right(stops, max(rows)), len(stops)))
    nan, inf = sum(each.nan for each in findings), sum(each.inf for each in findings)
    place: dict[str, Any] = {"layer": first.layer, "token": first.token, "head": first.head}
    return NonFinite(nan=nan, inf=inf, ranges=tuple(sorted(ranges)), **place)
