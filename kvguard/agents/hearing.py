"""One pool's share of a comparison: from seals to jobs, and from their reports to witnesses."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from kvguard.agents.judgement import Excuse, Judge, Witness
from kvguard.agents.manifest import Group
from kvguard.agents.meaning import readable_scales
from kvguard.agents.overlap import Mismatch, Overlap, overlap_of
from kvguard.agents.partials import own_share
from kvguard.agents.reading import Reading
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import EMPTY, Verdict
from kvguard.kernels import Job
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.pool import Digest, KVPool, Report
from kvguard.pool.held import Held

# Honest seals have each layer read once. This keeps made-up ones from costing much more.
_MAX_READS_OF_A_LAYER = 4

_OTHER_COUNT = "tokens_not_sealed", "the seal is for another number of tokens"
_NOT_SEALED = "tokens_not_sealed", "the sender did not seal some tokens that this side holds"
_PARTIAL_PAGE = "partial_page", "an opaque block that is only partly filled cannot be compared"


class Side:
    """What stays the same from one request to the next."""

    def __init__(self, pool: KVPool) -> None:
        self.pool, self.judge = pool, Judge(pool.layout)
        self._overlaps = lru_cache(maxsize=128)(partial(overlap_of, pool.layout))

    def overlap_with(self, group: Group) -> Overlap:
        return self._overlaps(group.layers, group.shapes, group.layer_shapes, group.packing)


class _Source(NamedTuple):
    seal: Seal
    group: Group
    digest: Digest
    overlap: Overlap
    reading: Reading


class Hearing:
    def __init__(self, side: Side, held: Held, excuse: Excuse | None) -> None:
        self._side, self._held, self._excuse = side, held, excuse
        self._readings: dict[object, Reading] = {}
        self._sources: list[_Source] = []
        self._layers_read = 0

    def admit(self, seal: Seal, scales: dict[str, str], partials: Sequence[Seal]) -> Mismatch | None:
        manifest, layout = seal._manifest, self._side.pool.layout
        if manifest.failure:
            self._excuse = "sender_unverified", f"the sender could not seal: {manifest.failure!r}"
        for group, digest in zip(manifest.groups, seal._digests, strict=True):
            if group.group != layout.group or not self._held.bounds:
                continue
            overlap = self._side.overlap_with(group)
            if mismatch := overlap.mismatch or (_other_scales(group, scales) if overlap.masks else None):
                return mismatch
            if overlap.unlike:
                self._excuse = "incomparable", "the sender divides a layer into other parts or opaque blocks"
            if manifest.digest_version != DIGEST_VERSION:
                self._excuse = "incomparable", f"the seal has digest version {manifest.digest_version}"
            elif overlap.masks:
                if not overlap.whole and (
                    share := own_share(group, digest, overlap, partials, self._held.bounds[0])
                ):
                    group, digest = share
                    overlap = self._side.overlap_with(group)
                self._hear(seal, group, digest, overlap)
        return None

    def jobs(self) -> list[Job]:
        jobs = [job for reading in self._readings.values() for job in reading.jobs if job.bounds]
        every, read = self._side.pool.all_layers, {layer for job in jobs for layer in job.layers}
        if len(read) < len(every) and self._held.bounds:
            jobs.append(
                Job(self._held.blocks, self._held.bounds, [each for each in every if each not in read], False)
            )
        return jobs

    def verdict(self, reports: list[Report]) -> tuple[Verdict, list[int]]:
        """Also the blocks that must not be used if the request is corrupt, in this group or another."""
        if not self._held.bounds and not self._held.last_is_null:
            return EMPTY, []
        left = iter(reports)
        counted = [report for reading in self._readings.values() for report in reading.take(left)]
        witnesses = [
            Witness(seal, group, says, self._shortfall(seal, group, reading), reading.unsealed)
            for seal, group, digest, overlap, reading in self._sources
            for says in reading.compare(overlap, group, digest, self._side.pool.layout.heads)
        ]
        return self._side.judge.verdict(self._held, [*counted, *left], witnesses, self._excuse)

    def _hear(self, seal: Seal, group: Group, digest: Digest, overlap: Overlap) -> None:
        if (key := (overlap.layers, overlap.whole, group.ranges)) not in self._readings:
            if self._layers_read >= _MAX_READS_OF_A_LAYER * len(self._side.pool.all_layers):
                self._excuse = "incomparable", "the seals cut the same layers in too many different ways"
                return
            self._readings[key] = Reading(overlap, group, self._held)
            self._layers_read += len(overlap.layers)
        self._sources.append(_Source(seal, group, digest, overlap, self._readings[key]))

    def _shortfall(self, seal: Seal, group: Group, reading: Reading) -> Excuse | None:
        if seal.num_tokens != self._held.tokens:
            return _OTHER_COUNT
        if reading.unsealed:
            return _PARTIAL_PAGE if group.is_opaque else _NOT_SEALED
        return None


def _other_scales(group: Group, own: dict[str, str]) -> Mismatch | None:
    for layer, sent in zip(group.layers, group.scales, strict=False):
        if sent and own.get(layer, sent) != sent:
            there, here = readable_scales(sent), readable_scales(own[layer])
            detail = f"the KV scales of layer {layer!r} are {there} on the sender and {here} here"
            return Mismatch("kv_scales", detail, layer)
    return None
