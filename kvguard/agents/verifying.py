"""One call of `Receiver.verify`: from seals to jobs, and from their reports to witnesses."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvguard.agents.judgement import Judge, Request, Witness
from kvguard.agents.manifest import Group
from kvguard.agents.meaning import Meaning, readable_scales, token_hash
from kvguard.agents.overlap import Mismatch, Overlap
from kvguard.agents.ranges import blocks_of
from kvguard.agents.reading import Reading
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Action, Verdict
from kvguard.kernels import Job
from kvguard.kernels.keys import DIGEST_VERSION
from kvguard.layout import Layout
from kvguard.pool import Digest, Report

# Honest seals have each layer read once. This keeps made-up ones from costing much more.
_MAX_READS_OF_A_LAYER = 4


class Side(NamedTuple):
    """What stays the same from one request to the next."""

    layout: Layout
    meaning: Meaning
    judge: Judge
    overlap_with: Callable[[Group], Overlap]
    action: Action


class _Source(NamedTuple):
    seal: Seal
    group: Group
    digest: Digest
    overlap: Overlap
    reading: Reading


class Verifying:
    def __init__(self, side: Side, request: Request, seals: Sequence[Seal], ids: "array[int] | None") -> None:
        self._side, self._request, self._seals, self._ids = side, request, seals, ids
        self._readings: dict[object, Reading] = {}
        self._sources: list[_Source] = []
        self._excuse = None if seals else ("no_seal", "no seal came with the request")
        self._settled: Verdict | None = None

    def jobs(self) -> list[Job]:
        blocks, start, stop = self._request
        if start == stop:
            self._settled = Verdict(status="unverified", reason="empty", detail="there was nothing to check")
            return []
        scales = self._side.meaning.scales()
        hashes = {count: token_hash(self._ids, count) for count in {seal.num_tokens for seal in self._seals}}
        for seal in self._seals:
            if mismatch := self._other_request(seal, hashes[seal.num_tokens]) or self._admit(seal, scales):
                self._settled = self._misconfigured(seal, mismatch)
                return []
        jobs = [job for reading in self._readings.values() for job in reading.jobs if job.bounds]
        read = {layer for job in jobs for layer in job.layers}
        if len(read) < len(self._side.layout.layers):
            rest = [layer for layer in range(len(self._side.layout.layers)) if layer not in read]
            jobs.append(Job(blocks, (start, stop), rest, False))
        return jobs

    def conclude(self, reports: list[Report]) -> tuple[Verdict, Verdict]:
        verdict = self._settled or self._judged(reports)
        if verdict.status == "corrupt":
            verdict = replace(verdict, action=self._side.action)
        return verdict, verdict

    def give_up(self, verdict: Verdict) -> Verdict:
        return verdict

    def _judged(self, reports: list[Report]) -> Verdict:
        left = iter(reports)
        counted = [report for reading in self._readings.values() for report in reading.take(left)]
        witnesses = [
            Witness(seal, group, says)
            for seal, group, digest, overlap, reading in self._sources
            for says in reading.compare(overlap, group, digest, self._side.layout.heads)
        ]
        return self._side.judge.verdict(self._request, [*counted, *left], witnesses, self._excuse)

    def _other_request(self, seal: Seal, own_hash: str | None) -> Mismatch | None:
        there, here = seal._manifest.model, self._side.meaning.model
        if there and here and there != here:
            return Mismatch("model", f"the model is {there!r} on the sender and {here!r} here")
        if own_hash and seal._manifest.token_hash not in (None, own_hash):
            return Mismatch("token_ids", "the seal is for other token ids: this is the KV of another prompt")
        return None

    def _admit(self, seal: Seal, scales: dict[str, str]) -> Mismatch | None:
        manifest, layout = seal._manifest, self._side.layout
        if manifest.failure:
            self._excuse = "sender_unverified", f"the sender could not seal: {manifest.failure!r}"
        for group, digest in zip(manifest.groups, seal._digests, strict=True):
            if group.group != layout.group:
                continue
            overlap = self._side.overlap_with(group)
            if mismatch := overlap.mismatch or (_other_scales(group, scales) if overlap.masks else None):
                return mismatch
            key = overlap.layers, overlap.whole, group.ranges
            layers_read = sum(len(reading.jobs[0].layers) for reading in self._readings.values())
            too_many = key not in self._readings and layers_read >= _MAX_READS_OF_A_LAYER * len(layout.layers)
            if overlap.unlike:
                self._excuse = "incomparable", "the sender divides a layer into other parts or opaque blocks"
            if manifest.digest_version != DIGEST_VERSION:
                self._excuse = "incomparable", f"the seal has digest version {manifest.digest_version}"
            elif too_many:
                self._excuse = "incomparable", "the seals cut the same layers in too many different ways"
            elif overlap.masks:
                if key not in self._readings:
                    self._readings[key] = Reading(overlap, group, *self._request)
                self._sources.append(_Source(seal, group, digest, overlap, self._readings[key]))
        return None

    def _misconfigured(self, seal: Seal, mismatch: Mismatch) -> Verdict:
        blocks, start, stop = self._request
        return Verdict(
            status="corrupt",
            kind="config_mismatch",
            blame="config",
            bad_blocks=blocks_of([(start, stop)], blocks, self._side.layout.block_size),
            sender=seal.sender,
            seal_ids=[seal.id],
            **mismatch._asdict(),
        )


def _other_scales(group: Group, own: dict[str, str]) -> Mismatch | None:
    for layer, sent in zip(group.layers, group.scales, strict=False):
        if sent and own.get(layer, sent) != sent:
            there, here = readable_scales(sent), readable_scales(own[layer])
            detail = f"the KV scales of layer {layer!r} are {there} on the sender and {here} here"
            return Mismatch("kv_scales", detail, layer)
    return None
