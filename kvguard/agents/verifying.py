"""A comparison of a request with its seals, in every cache group."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvguard.agents.agent import Check, Work
from kvguard.agents.hearing import Hearing, Side
from kvguard.agents.meaning import Meaning, token_hash
from kvguard.agents.overlap import Mismatch
from kvguard.agents.ranges import blocks_of, spans_of
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Verdict, bad_blocks_of, combined, unless_not_covered
from kvguard.events.tally import CheckType
from kvguard.evidence import Sample
from kvguard.pool import Report
from kvguard.pool.held import Held


class Request(NamedTuple):
    sides: Sequence[Side]
    held: Sequence[Held]  # in each
    seals: Sequence[Seal]
    partials: Sequence[Seal] = ()
    not_covered: str | None = None
    bad_seal: str | None = None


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
        sides, held, seals, partials, _, bad_seal = self._request
        excuse = None if seals else ("no_seal", "no seal came with the request")
        excuse = ("bad_seal", bad_seal) if bad_seal else excuse
        self._hearings = [Hearing(side, own, excuse) for side, own in zip(sides, held, strict=True)]
        scales = self._meaning.scales() if self._meaning else {}
        hashes = {count: token_hash(self._ids, count) for count in {seal.num_tokens for seal in seals}}
        for seal in seals if any(own.bounds for own in held) else ():
            mismatch = self._other_request(seal, hashes[seal.num_tokens])
            for hearing in self._hearings:
                mismatch = mismatch or hearing.admit(seal, scales, partials)
            if mismatch:
                whose: dict[str, Any] = {"sender": seal.sender, "seal_ids": [seal.id], **mismatch._asdict()}
                self._settled = Verdict(status="corrupt", kind="config_mismatch", blame="config", **whose)
                return []
        return [(side.pool, hearing.jobs()) for side, hearing in zip(sides, self._hearings, strict=True)]

    def conclude(self, reports: list[list[Report]]) -> tuple[Verdict, Verdict]:
        sides, held, *_ = self._request
        if verdict := self._settled:
            pairs = zip(sides, held, strict=True)
            blocks = [
                blocks_of(spans_of(own.bounds), own.blocks, side.pool.layout.block_size)
                for side, own in pairs
            ]
        else:
            heard = list(map(Hearing.verdict, self._hearings, reports))
            verdict, blocks = combined([verdict for verdict, _ in heard]), [own for _, own in heard]
        if verdict.blame == "transit" and self._is_of_a_longer_prompt():
            detail = "the seal is for a longer prompt, and its bytes differ from this one's"
            verdict = replace(
                verdict, kind="config_mismatch", blame="config", differs="token_ids", detail=detail
            )
        if verdict.status == "corrupt":
            bad = (
                (side.pool.layout.group, block)
                for side, own in zip(sides, blocks, strict=True)
                for block in own
            )
            verdict = self._if_corrupt(replace(verdict, **bad_blocks_of(bad)))
        else:
            verdict = replace(unless_not_covered(verdict, self._request.not_covered), _request=self._request)
        return verdict, verdict

    def give_up(self, verdict: Verdict) -> Verdict:
        return verdict

    def evidence(self) -> tuple[list[Sample], Sequence[Seal]]:
        sides, held, seals, *_ = self._request
        return [
            Sample(side.pool, own.blocks, own.bounds) for side, own in zip(sides, held, strict=True)
        ], seals

    def _is_of_a_longer_prompt(self) -> bool:
        """Its token hash cannot be compared. While the bytes agree, this prompt is only its beginning."""
        return self._ids is not None and any(seal.num_tokens > len(self._ids) for seal in self._request.seals)

    def _other_request(self, seal: Seal, own_hash: str | None) -> Mismatch | None:
        there, here = seal._manifest.model, self._meaning and self._meaning.model
        if there and here and there != here:
            return Mismatch("model", f"the model is {there!r} on the sender and {here!r} here")
        if own_hash and seal._manifest.token_hash not in (None, own_hash):
            return Mismatch("token_ids", "the seal is for other token ids: this is the KV of another prompt")
        return None
