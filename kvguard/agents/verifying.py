"""A comparison of a request with its seals, in every cache group."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvguard.agents.agent import Check, Work
from kvguard.agents.hearing import Hearing, Side
from kvguard.agents.meaning import Meaning, token_hash
from kvguard.agents.overlap import Mismatch
from kvguard.agents.ranges import blocks_of, spans_of
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict, combined
from kvguard.events.tally import CheckType
from kvguard.evidence import Sample
from kvguard.pool import Report
from kvguard.pool.held import Held


class Request(NamedTuple):
    sides: Sequence[Side]
    held: Sequence[Held]  # in each
    seals: Sequence[Seal]
    partials: Sequence[Seal] = ()


class Verifying(Check[Verdict]):
    """`if_corrupt` says what such a verdict means to the agent that asked."""

    def __init__(
        self,
        type: CheckType,
        request: Request,
        if_corrupt: Callable[[Verdict], Verdict],
        meaning: Meaning | None = None,
        ids: "array[int] | None" = None,
    ) -> None:
        self.type, self._request, self._if_corrupt = type, request, if_corrupt
        self._meaning, self._ids = meaning, ids
        self._settled: Verdict | None = None

    def jobs(self) -> Work:
        sides, held, seals, partials = self._request
        excuse = None if seals else ("no_seal", "no seal came with the request")
        self._hearings = [Hearing(side, own, excuse) for side, own in zip(sides, held, strict=True)]
        scales = self._meaning.scales() if self._meaning else {}
        hashes = {count: token_hash(self._ids, count) for count in {seal.num_tokens for seal in seals}}
        for seal in seals if any(own.bounds for own in held) else ():
            mismatch = self._other_request(seal, hashes[seal.num_tokens])
            for hearing in self._hearings:
                mismatch = mismatch or hearing.admit(seal, scales, partials)
            if mismatch:
                self._settled = self._misconfigured(seal, mismatch)
                return []
        return [(side.pool, hearing.jobs()) for side, hearing in zip(sides, self._hearings, strict=True)]

    def conclude(self, reports: list[list[Report]]) -> tuple[Verdict, Verdict]:
        verdict = self._settled or combined(list(map(Hearing.verdict, self._hearings, reports)))
        verdict = (
            self._if_corrupt(verdict)
            if verdict.status == "corrupt"
            else replace(verdict, _request=self._request)
        )
        return verdict, verdict

    def give_up(self, verdict: Verdict) -> Verdict:
        return verdict

    def evidence(self) -> tuple[list[Sample], Sequence[Seal]]:
        sides, held, seals, _ = self._request
        return [
            Sample(side.pool, own.blocks, own.bounds) for side, own in zip(sides, held, strict=True)
        ], seals

    def _other_request(self, seal: Seal, own_hash: str | None) -> Mismatch | None:
        there, here = seal._manifest.model, self._meaning and self._meaning.model
        if there and here and there != here:
            return Mismatch("model", f"the model is {there!r} on the sender and {here!r} here")
        if own_hash and seal._manifest.token_hash not in (None, own_hash):
            return Mismatch("token_ids", "the seal is for other token ids: this is the KV of another prompt")
        return None

    def _misconfigured(self, seal: Seal, mismatch: Mismatch) -> Verdict:
        blocks = [
            block
            for pool, table, bounds in self.evidence()[0]
            for block in blocks_of(spans_of(bounds), table, pool.layout.block_size)
        ]
        return Verdict(
            status="corrupt",
            kind="config_mismatch",
            blame="config",
            bad_blocks=blocks,
            sender=seal.sender,
            seal_ids=[seal.id],
            **mismatch._asdict(),
        )
