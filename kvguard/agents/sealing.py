"""From a request's blocks to a seal."""

import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvguard.agents.agent import Check, Work
from kvguard.agents.manifest import Group, Manifest, NonFinite, packing_of, shape_of
from kvguard.agents.meaning import Meaning, token_hash
from kvguard.agents.ranges import Run, bounds_of, pieces, runs_for, runs_of
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict, unless_not_covered, verdict_of_scan
from kvguard.events import Identity
from kvguard.events.tally import CheckType
from kvguard.evidence import Sample
from kvguard.kernels import Job
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.pool import Finding, KVPool, Report
from kvguard.pool.held import Held


class Layers:
    """Some of a pool's layers, which share a table of digests."""

    def __init__(self, pool: KVPool, indices: Sequence[int]) -> None:
        self.pool, self.indices, layout = pool, tuple(indices), pool.layout
        layers = [layout.layers[index] for index in indices]
        self.opaque = any(layer.is_opaque for layer in layers)
        shapes = [shape_of(layer) for layer in layers]
        distinct = {shape: index for index, shape in enumerate(dict.fromkeys(shapes))}
        self.keys: dict[str, Any] = {
            "group": layout.group,
            **packing_of(layout)._asdict(),
            "layers": tuple(layer.name for layer in layers),
            "shapes": tuple(distinct),
            "layer_shapes": tuple(distinct[shape] for shape in shapes),
        }

    @classmethod
    def of(cls, pool: KVPool) -> list["Layers"]:
        """Opaque layers go apart, since only their whole blocks can be sealed."""
        kinds = (
            [i for i, layer in enumerate(pool.layout.layers) if layer.is_opaque == opaque]
            for opaque in (False, True)
        )
        return [cls(pool, indices) for indices in kinds if indices]

    def ranges(self, held: Held) -> tuple[Run, ...]:
        bounds, size = list(held.bounds), self.pool.layout.block_size
        if not self.opaque:
            runs = runs_for(held.rows)
            return runs if bounds == [0, held.rows] else runs_of(pieces(bounds_of(runs), bounds)[0])
        if bounds:
            bounds[0] -= bounds[0] % size
        return runs_of(pieces(bounds_of(runs_for(held.rows - held.rows % size, size)), bounds)[0])


class Share(NamedTuple):
    layers: Layers
    held: Held
    ranges: tuple[Run, ...]
    start: int | None = None  # in a partial seal


class Sealing(Check[Seal]):
    def __init__(
        self,
        type: CheckType | None,
        identity: Identity,
        shares: Sequence[Share],
        tokens: int,
        meaning: Meaning | None = None,
        ids: "array[int] | None" = None,
        not_covered: str | None = None,
    ) -> None:
        self.type, self._identity, self._shares, self._tokens = type, identity, shares, tokens
        self._meaning, self._ids, self._not_covered = meaning, ids, not_covered

    def jobs(self) -> Work:
        self._scales = self._meaning.scales() if self._meaning else {}
        work: Work = []
        for layers, held, ranges, _ in self._shares:
            jobs = [Job(held.blocks, bounds_of(ranges), layers.indices, True)]
            if (
                layers.opaque
                and held.bounds
                and (sealed := ranges[-1].stop if ranges else held.bounds[-2]) < held.bounds[-1]
            ):
                jobs.append(
                    Job(held.blocks, (max(sealed, held.bounds[-2]), held.bounds[-1]), layers.indices, False)
                )
            work.append((layers.pool, jobs))
        return work

    def conclude(self, reports: list[list[Report]]) -> tuple[Seal, Verdict]:
        groups, digests = [], []
        for (layers, _, ranges, start), (report, *rest) in zip(self._shares, reports, strict=True):
            scales = (
                tuple(self._scales.get(name, "") for name in layers.keys["layers"]) if self._scales else ()
            )
            findings = report.findings + [finding for each in rest for finding in each.findings]
            non_finite = _non_finite(findings, layers.pool, bounds_of(ranges)) if findings else None
            groups.append(
                group := Group(
                    **layers.keys, ranges=ranges, start=start, scales=scales, non_finite=non_finite
                )
            )
            assert report.digest is not None
            digests.append(report.digest.of_heads(layers.pool.layout.heads, group.heads))
        model, hashed = self._meaning.model if self._meaning else None, token_hash(self._ids, self._tokens)
        self._seal = Seal(self._manifest(groups=groups, model=model, token_hash=hashed), tuple(digests))
        scans = [(group.group, report) for group, own in zip(groups, reports, strict=True) for report in own]
        verdict = unless_not_covered(verdict_of_scan(scans, "non_finite", "sender"), self._not_covered)
        return self._seal, replace(verdict, seal_ids=[self._seal.id]) if verdict.findings else verdict

    def give_up(self, verdict: Verdict) -> Seal:
        return Seal(self._manifest(failure=verdict.reason))

    def evidence(self) -> tuple[list[Sample], Sequence[Seal]]:
        samples = {
            layers.pool: Sample(layers.pool, held.blocks, held.bounds) for layers, held, *_ in self._shares
        }
        return list(samples.values()), [self._seal]

    def _manifest(self, **rest: Any) -> Manifest:
        own: dict[str, Any] = {"id": os.urandom(16).hex(), "sender": self._identity}
        return Manifest(**own, num_tokens=self._tokens, digest_version=DIGEST_VERSION, **rest)


def _non_finite(findings: list[Finding], pool: KVPool, bounds: Sequence[int]) -> NonFinite:
    # A finding places only the first bad token of its block, so the block's later ranges are suspect too.
    size, first, starts, stops = pool.layout.block_size, findings[0], bounds[::2], bounds[1::2]
    rows = {pool.layout.row_of(each.token) for each in findings}
    ranges = {
        i
        for row in rows
        for i in range(bisect_right(stops, row), bisect_left(starts, row - row % size + size))
    }
    nan, inf = sum(each.nan for each in findings), sum(each.inf for each in findings)
    place: dict[str, Any] = {"layer": first.layer, "token": first.token, "head": first.head}
    return NonFinite(nan=nan, inf=inf, ranges=tuple(sorted(ranges)), **place)
