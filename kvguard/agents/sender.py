"""Sender: seals what a worker offers."""

import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from kvguard.agents.agent import COMMON_REASONS, Agent
from kvguard.agents.manifest import Group, Manifest, NonFinite, shape_of
from kvguard.agents.meaning import Meaning, Scales, checked_token_ids, token_hash
from kvguard.agents.ranges import bounds_of, runs_for
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict, verdict_of_scan
from kvguard.events import Identity
from kvguard.events.tally import CheckType
from kvguard.kernels import Job
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.pool import Finding, KVPool, Report
from kvguard.pool.arguments import checked_request

SEAL = CheckType("seal", (("non_finite", "sender"),), (*COMMON_REASONS, "opaque"))


class Sender(Agent[Seal]):
    """`model` and `kv_scales` say what the bytes mean. They are compared if the receiver has them too."""

    def __init__(
        self,
        pool: KVPool,
        *,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        identity: Identity | None = None,
        collector: str | None = None,
    ) -> None:
        super().__init__(pool, SEAL, identity, collector)
        layout = pool.layout
        self._meaning = Meaning(layout, model, kv_scales)
        shapes = [shape_of(layer) for layer in layout.layers]
        distinct = {shape: index for index, shape in enumerate(dict.fromkeys(shapes))}
        self._group: dict[str, Any] = {
            "group": layout.group,
            "block_size": layout.block_size,
            "layers": tuple(layer.name for layer in layout.layers),
            "shapes": tuple(distinct),
            "layer_shapes": tuple(distinct[shape] for shape in shapes),
        }

    def seal(
        self,
        request_id: str,
        blocks: Iterable[int],
        num_tokens: int,
        *,
        token_ids: Sequence[int] | None = None,
    ) -> Seal:
        """Scans and digests the request's first `num_tokens` tokens. Call it after the last write to them."""
        return self._run(request_id, _Sealing(self, blocks, num_tokens, token_ids))

    def seal_async(
        self,
        request_id: str,
        blocks: Iterable[int],
        num_tokens: int,
        *,
        token_ids: Sequence[int] | None = None,
    ) -> "Future[Seal]":
        """Returns at once. The tokens' slots must stay as they are until the future is done."""
        return self._submit(request_id, _Sealing(self, blocks, num_tokens, token_ids))


class _Sealing:
    def __init__(
        self, sender: Sender, blocks: Iterable[int], num_tokens: int, token_ids: Sequence[int] | None
    ) -> None:
        self._sender = sender
        self._blocks, self._tokens = checked_request(sender._pool.layout, blocks, num_tokens)
        self._ids: array[int] | None = checked_token_ids(token_ids, self._tokens)
        self._runs = runs_for(self._tokens)

    def jobs(self) -> list[Job]:
        self._scales = self._sender._meaning.scales()
        return [Job(self._blocks, bounds_of(self._runs), self._sender._pool.all_layers, True)]

    def conclude(self, reports: list[Report]) -> tuple[Seal, Verdict]:
        (report,), template = reports, self._sender._group
        assert report.digest is not None
        scales = tuple(self._scales.get(layer, "") for layer in template["layers"]) if self._scales else ()
        non_finite = self._non_finite(report.findings) if report.findings else None
        group = Group(**template, ranges=self._runs, scales=scales, non_finite=non_finite)
        meaning = {"model": self._sender._meaning.model, "token_hash": token_hash(self._ids, self._tokens)}
        seal = Seal(self._manifest(groups=(group,), **meaning), (report.digest,))
        verdict = verdict_of_scan(report, "non_finite", "sender")
        return seal, replace(verdict, seal_ids=[seal.id]) if non_finite else verdict

    def give_up(self, verdict: Verdict) -> Seal:
        return Seal(self._manifest(failure=verdict.reason))

    def _manifest(self, **rest: Any) -> Manifest:
        own: dict[str, Any] = {"id": os.urandom(16).hex(), "sender": self._sender._reporter.identity}
        return Manifest(**own, num_tokens=self._tokens, digest_version=DIGEST_VERSION, **rest)

    def _non_finite(self, findings: list[Finding]) -> NonFinite:
        # A finding places only the first bad token of its block, so the block's later ranges are suspect too.
        size, bounds, first = self._sender._pool.layout.block_size, bounds_of(self._runs), findings[0]
        spans = {(each.token, each.token - each.token % size + size) for each in findings}
        starts, stops = bounds[::2], bounds[1::2]
        ranges = {
            i for start, stop in spans for i in range(bisect_right(stops, start), bisect_left(starts, stop))
        }
        nan, inf = sum(each.nan for each in findings), sum(each.inf for each in findings)
        place: dict[str, Any] = {"layer": first.layer, "token": first.token, "head": first.head}
        return NonFinite(nan=nan, inf=inf, ranges=tuple(sorted(ranges)), **place)
