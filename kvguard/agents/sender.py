"""Seals the blocks that a worker holds for transfer, and rechecks them before they are freed."""

import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvguard.agents.blame import scan_verdict
from kvguard.agents.execution import Agent, Blocks, Check, Jobs, Pending, Pools
from kvguard.agents.fingerprint import Fingerprint, Scales, checked_token_ids, token_hash
from kvguard.agents.ranges import Run, pieces, seal_runs, to_bounds, to_runs
from kvguard.agents.reporter import Folder
from kvguard.agents.seal import Manifest, NonFinite, Seal, SealedGroup, checked_seals, layer_shape, packing
from kvguard.agents.shards import Shard
from kvguard.agents.verdict import Verdict, unless_not_covered
from kvguard.agents.verify import VerifyCheck
from kvguard.check_types import CheckType, FindingKind
from kvguard.events import Identity
from kvguard.kernels import Job
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.layout import Layout
from kvguard.pool import Digest, Finding, Report, RequestSlots


class Sender(Agent):
    """`model` and `kv_scales` say what the bytes mean. They are compared if the receiver has them too."""

    def __init__(
        self,
        pool: Pools,
        *,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        not_covered: str | None = None,
        identity: Identity | None = None,
        collector: str | None = None,
        evidence: Folder | None = None,
    ) -> None:
        super().__init__(pool, (CheckType.SEAL, CheckType.SOURCE_RECHECK), identity, collector, evidence)
        layouts, self._not_covered = [each.layout for each in self._pools], not_covered
        self._fingerprint = Fingerprint(layouts, model, kv_scales)
        self._layer_sets, self._shards = list(map(LayerSet.split, layouts)), list(map(Shard, layouts))

    def seal(
        self, request_id: str, blocks: Blocks, num_tokens: int, *, token_ids: Sequence[int] | None = None
    ) -> Seal:
        """Scans and digests the request's first `num_tokens` tokens. Call it after the last write to them."""
        return self._run(request_id, self._seal(blocks, num_tokens, token_ids))

    def seal_async(
        self, request_id: str, blocks: Blocks, num_tokens: int, *, token_ids: Sequence[int] | None = None
    ) -> Pending[Seal]:
        """Returns at once. The tokens' slots must stay as they are until the future is done."""
        return self._submit(request_id, self._seal(blocks, num_tokens, token_ids))

    def recheck(self, request_id: str, blocks: Blocks, seal: Seal) -> Verdict:
        """Checks that the blocks are still what was sealed, once they are read and before they are freed."""
        return self._run(request_id, self._recheck(blocks, seal))

    def recheck_async(self, request_id: str, blocks: Blocks, seal: Seal) -> Pending[Verdict]:
        return self._submit(request_id, self._recheck(blocks, seal))

    def _seal(self, blocks: Blocks, num_tokens: int, token_ids: Sequence[int] | None) -> "SealCheck":
        slots = self._slots(blocks, num_tokens)
        ids, pairs = checked_token_ids(token_ids, slots[0].tokens), zip(self._layer_sets, slots, strict=True)
        plans = [GroupPlan(layers, own, layers.ranges(own)) for each, own in pairs for layers in each]
        known = self._fingerprint, ids, self._not_covered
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

    def ranges(self, slots: RequestSlots) -> tuple[Run, ...]:
        bounds, size = list(slots.bounds), slots.pool.layout.block_size
        if not self.opaque:
            runs = seal_runs(slots.rows)
            return runs if bounds == [0, slots.rows] else to_runs(pieces(to_bounds(runs), bounds)[0])
        if bounds:
            bounds[0] -= bounds[0] % size
        return to_runs(pieces(to_bounds(seal_runs(slots.rows - slots.rows % size, size)), bounds)[0])


class GroupPlan(NamedTuple):
    layers: LayerSet
    slots: RequestSlots
    ranges: tuple[Run, ...]
    start: int | None = None  # in a partial seal


@dataclass(eq=False)
class SealCheck(Check[Seal]):
    """Scans and digests a request, for a sender's seal or a receiver's partial one."""

    type: CheckType | None
    identity: Identity
    slots: Sequence[RequestSlots] = ()
    plans: Sequence[GroupPlan] = ()
    fingerprint: Fingerprint | None = None
    token_ids: "array[int] | None" = None
    not_covered: str | None = None

    def jobs(self) -> Jobs:
        self._scales, work = self.fingerprint.scales() if self.fingerprint else {}, []
        for layers, (pool, blocks, bounds, *_), ranges, _ in self.plans:
            jobs = [Job(blocks, to_bounds(ranges), layers.indices, True)]
            if (
                layers.opaque
                and bounds
                and (sealed := ranges[-1].stop if ranges else bounds[-2]) < bounds[-1]
            ):
                jobs.append(Job(blocks, (max(sealed, bounds[-2]), bounds[-1]), layers.indices, False))
            work.append((pool, jobs))
        return work

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        groups, digests = [], []
        for (layers, slots, ranges, start), own in zip(self.plans, reports, strict=True):
            scales = [self._scales.get(name, "") for name in layers.fields["layers"]] if self._scales else ()
            findings = [finding for report in own for finding in report.findings]
            bad = _non_finite(findings, slots.pool.layout, to_bounds(ranges)) if findings else None
            groups.append(
                SealedGroup(**layers.fields, ranges=ranges, start=start, scales=tuple(scales), non_finite=bad)
            )
            assert own[0].digest is not None
            digests.append(_only_heads(own[0].digest, slots.pool.layout.heads, groups[-1].heads))
        model, hashed = (
            self.fingerprint and self.fingerprint.model,
            token_hash(self.token_ids, self.slots[0].tokens),
        )
        seal = Seal(self._manifest(groups=groups, model=model, token_hash=hashed), tuple(digests))
        scans = [(group.group, report) for group, own in zip(groups, reports, strict=True) for report in own]
        verdict = unless_not_covered(
            scan_verdict(CheckType.SEAL, FindingKind.NON_FINITE, scans), self.not_covered
        )
        self.seals = [seal]
        return replace(verdict, seal_ids=[seal.id]) if verdict.findings else verdict

    def finish(self, verdict: Verdict) -> Seal:
        return self.seals[0] if self.seals else Seal(self._manifest(failure=verdict.reason))

    def _manifest(self, **rest: Any) -> Manifest:
        own: dict[str, Any] = {"id": os.urandom(16).hex(), "sender": self.identity}
        return Manifest(**own, num_tokens=self.slots[0].tokens, digest_version=DIGEST_VERSION, **rest)


def _only_heads(digest: Digest, heads: range, some: range) -> Digest:
    """Leaves out the heads that only the pool's other layers have."""
    if some == heads:
        return digest
    first, last = (8 * (head - heads.start) for head in (some.start, some.stop))
    ranges, rows = len(digest.by_range) // len(heads) // 8, range(0, len(digest.by_layer), 8 * len(heads))
    by_layer = b"".join(digest.by_layer[row + first : row + last] for row in rows)
    return Digest(digest.by_range[first * ranges : last * ranges], by_layer)


def _non_finite(findings: list[Finding], layout: Layout, bounds: Sequence[int]) -> NonFinite:
    # A finding places only the first bad token of its block, so the block's later ranges are suspect too.
    size, first, starts, stops = layout.block_size, findings[0], bounds[::2], bounds[1::2]
    ranges = {
        index
        for row in {layout.token_to_row(each.token) for each in findings}
        for index in range(bisect_right(stops, row), bisect_left(starts, row - row % size + size))
    }
    nan, inf = sum(each.nan for each in findings), sum(each.inf for each in findings)
    place: dict[str, Any] = {"layer": first.layer, "token": first.token, "head": first.head}
    return NonFinite(nan=nan, inf=inf, ranges=tuple(sorted(ranges)), **place)
