"""Receiver: verifies what a worker was sent."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kvguard.agents.agent import Agent, Blocks, Folder, Pools, Starts
from kvguard.agents.checks import RECHECK, TRANSFER_REASONS, VERIFY
from kvguard.agents.hearing import Side
from kvguard.agents.meaning import Meaning, Scales, checked_token_ids
from kvguard.agents.pending import Pending
from kvguard.agents.ranges import pieces, runs_of
from kvguard.agents.seal import Seal, checked_seals
from kvguard.agents.sealing import Layers, Sealing, Share
from kvguard.agents.verdict import Action, Verdict, action_on_corrupt
from kvguard.agents.verifying import Request, Verifying
from kvguard.events import Identity, Settings


class Receiver(Agent):
    """`policy` (observe, recompute or fail) sets `Verdict.action`. A receiver never writes to the cache."""

    def __init__(
        self,
        pool: Pools,
        *,
        policy: str | None = None,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        not_covered: str | None = None,
        identity: Identity | None = None,
        collector: str | None = None,
        evidence: Folder | None = None,
    ) -> None:
        self._action = action_on_corrupt(Settings.from_environment().policy if policy is None else policy)
        super().__init__(pool, (VERIFY, RECHECK), identity, collector, evidence)
        self._meaning = Meaning([each.layout for each in self._pools], model, kv_scales)
        self._not_covered = not_covered
        self._sides = [Side(each) for each in self._pools]

    def verify(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        seals: Iterable[Seal] | None = (),
        *,
        start_token: Starts = 0,
        token_ids: Sequence[int] | None = None,
        partials: Iterable[Seal] = (),
        bad_seal: str | None = None,
        lease_over: bool = False,
    ) -> Verdict:
        """Scans the tokens from `start_token` on, and compares them with each sending rank's seal.

        `blocks` is the request's whole block table, from token 0.
        """
        return self._run(
            request_id,
            self._verifying(
                blocks, num_tokens, seals, start_token, token_ids, partials, bad_seal, lease_over
            ),
        )

    def verify_async(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        seals: Iterable[Seal] | None = (),
        *,
        start_token: Starts = 0,
        token_ids: Sequence[int] | None = None,
        partials: Iterable[Seal] = (),
        bad_seal: str | None = None,
        lease_over: bool = False,
    ) -> Pending[Verdict]:
        """Returns at once. The tokens' slots must stay as they are until the future is done."""
        return self._submit(
            request_id,
            self._verifying(
                blocks, num_tokens, seals, start_token, token_ids, partials, bad_seal, lease_over
            ),
        )

    def recheck(self, request_id: str, verdict: Verdict) -> Verdict:
        """Whether what `verify` passed with this verdict is still the same, just before its first use."""
        return self._run(request_id, self._rechecking(verdict))

    def recheck_async(self, request_id: str, verdict: Verdict) -> Pending[Verdict]:
        return self._submit(request_id, self._rechecking(verdict))

    def partial(
        self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], *, start_token: int = 0
    ) -> Seal:
        """This rank's part of each digest that sums over other ranks' layers too, for their `verify`."""
        return self._run("", self._partial(blocks, num_tokens, seals, start_token))

    def partial_async(
        self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], *, start_token: int = 0
    ) -> Pending[Seal]:
        return self._submit("", self._partial(blocks, num_tokens, seals, start_token))

    def abandon(self, request_id: str, reason: str = "transfer_failed", detail: str = "") -> Verdict:
        """Instead of `verify`, for a transfer that never completed. No policy lets such a request go on."""
        if reason not in TRANSFER_REASONS:
            raise ValueError(f"unknown reason {reason!r}: use one of {', '.join(TRANSFER_REASONS)}")
        action: Action = "recompute" if self._action == "recompute" else "fail"
        verdict = Verdict(status="unverified", reason=reason, detail=detail or reason, action=action)
        self._reporter.report(VERIFY, request_id, verdict, 0)
        return verdict

    def _verifying(
        self,
        blocks: Blocks,
        num_tokens: int,
        seals: Iterable[Seal] | None,
        start_token: Starts,
        token_ids: Sequence[int] | None,
        partials: Iterable[Seal],
        bad_seal: str | None,
        lease_over: bool,
    ) -> Verifying:
        held = self._held(blocks, num_tokens, start_token)
        request = Request(
            self._sides, held, checked_seals(seals), checked_seals(partials), self._not_covered, bad_seal
        )
        ids = checked_token_ids(token_ids, held[0].tokens)

        def if_corrupt(found: Verdict) -> Verdict:
            if lease_over and found.blame == "transit":
                doubt = (
                    "it was read after the sender's lease was due to end, so the source may have been reused"
                )
                found = replace(found, blame="unknown", detail=f"{found.detail}; {doubt}")
            return replace(found, action=self._action)

        return Verifying(VERIFY, request, if_corrupt, self._meaning, ids)

    def _rechecking(self, verdict: Verdict) -> Verifying:
        if not isinstance(verdict, Verdict) or verdict.status == "corrupt":
            raise ValueError("recheck takes a verdict of this receiver's verify that is not corrupt")
        request = verdict._request
        if request is not None and request.sides is not self._sides:
            raise ValueError("that verdict is another agent's")

        def if_corrupt(found: Verdict) -> Verdict:
            return replace(found, kind="late_write", blame="receiver", sender=None, action=self._action)

        return Verifying(RECHECK, request or Request((), (), ()), if_corrupt)

    def _partial(self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], start_token: int) -> Sealing:
        held, shares = self._held(blocks, num_tokens, start_token), {}
        for group in (group for seal in checked_seals(seals) for group in seal._manifest.groups):
            for side, own in zip(self._sides, held, strict=True):
                if (
                    group.group != side.pool.layout.group
                    or (overlap := side.overlap_with(group)).whole
                    or not overlap.masks
                ):
                    continue
                touched = dict.fromkeys(pieces(group.bounds, own.bounds)[1])
                spans = [
                    group.bounds[2 * i : 2 * i + 2] for i in touched if group.bounds[2 * i + 1] <= own.rows
                ]
                ranges = runs_of([edge for span in spans for edge in span])
                shares[group.group, overlap.layers] = Share(
                    Layers(side.pool, overlap.layers), own, ranges, own.bounds[0] if own.bounds else own.rows
                )
        return Sealing(None, self._reporter.identity, list(shares.values()), held[0].tokens)
