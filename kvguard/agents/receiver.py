"""Verifies the blocks that a worker has received."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kvguard.agents.execution import Agent, Blocks, Pending, Pools, Starts
from kvguard.agents.fingerprint import Fingerprint, Scales, checked_token_ids
from kvguard.agents.ranges import pieces, to_runs
from kvguard.agents.reporter import Folder
from kvguard.agents.seal import Seal, checked_seals
from kvguard.agents.sender import GroupPlan, LayerSet, SealCheck
from kvguard.agents.shards import Shard
from kvguard.agents.verdict import Action, Verdict, action_on_corrupt
from kvguard.agents.verify import VerifyCheck
from kvguard.check_types import TRANSFER_REASONS, CheckType, Reason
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
        super().__init__(pool, (CheckType.VERIFY, CheckType.RECHECK), identity, collector, evidence)
        self._fingerprint = Fingerprint([each.layout for each in self._pools], model, kv_scales)
        self._not_covered = not_covered
        self._shards = [Shard(each.layout) for each in self._pools]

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
        check = self._verify(
            blocks, num_tokens, seals, start_token, token_ids, partials, bad_seal, lease_over
        )
        return self._run(request_id, check)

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
        check = self._verify(
            blocks, num_tokens, seals, start_token, token_ids, partials, bad_seal, lease_over
        )
        return self._submit(request_id, check)

    def recheck(self, request_id: str, verdict: Verdict) -> Verdict:
        """Checks that what `verify` passed with this verdict is still the same, just before its first use."""
        return self._run(request_id, self._recheck(verdict))

    def recheck_async(self, request_id: str, verdict: Verdict) -> Pending[Verdict]:
        return self._submit(request_id, self._recheck(verdict))

    def partial(
        self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], *, start_token: int = 0
    ) -> Seal:
        """Returns this rank's part of each digest that sums over other ranks too, for their `verify`."""
        return self._run("", self._partial(blocks, num_tokens, seals, start_token))

    def partial_async(
        self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], *, start_token: int = 0
    ) -> Pending[Seal]:
        return self._submit("", self._partial(blocks, num_tokens, seals, start_token))

    def abandon(self, request_id: str, reason: str = "transfer_failed", detail: str = "") -> Verdict:
        """Replaces `verify` for a transfer that never completed. No policy lets the request go on."""
        if reason not in TRANSFER_REASONS:
            raise ValueError(f"unknown reason {reason!r}: use one of {', '.join(TRANSFER_REASONS)}")
        action: Action = "recompute" if self._action == "recompute" else "fail"
        verdict = Verdict(status="unverified", reason=Reason(reason), detail=detail or reason, action=action)
        self._reporter.report(CheckType.VERIFY, request_id, verdict)
        return verdict

    def _verify(
        self,
        blocks: Blocks,
        num_tokens: int,
        seals: Iterable[Seal] | None,
        start_token: Starts,
        token_ids: Sequence[int] | None,
        partials: Iterable[Seal],
        bad_seal: str | None,
        lease_over: bool,
    ) -> VerifyCheck:
        return VerifyCheck(
            type=CheckType.VERIFY,
            shards=self._shards,
            slots=(slots := self._slots(blocks, num_tokens, start_token)),
            seals=checked_seals(seals),
            partials=checked_seals(partials),
            token_ids=checked_token_ids(token_ids, slots[0].tokens),
            fingerprint=self._fingerprint,
            action=self._action,
            not_covered=self._not_covered,
            bad_seal=bad_seal,
            lease_over=lease_over,
        )

    def _recheck(self, verdict: Verdict) -> VerifyCheck:
        if not isinstance(verdict, Verdict) or verdict.status == "corrupt":
            raise ValueError("recheck takes a verdict of this receiver's verify that is not corrupt")
        check: VerifyCheck | None = verdict._check
        if check is None:
            return VerifyCheck(type=CheckType.RECHECK, shards=(), slots=(), seals=())
        if check.shards is not self._shards:
            raise ValueError("that verdict is another agent's")
        return replace(check, type=CheckType.RECHECK, fingerprint=None, token_ids=None)

    def _partial(self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], start_token: int) -> SealCheck:
        slots, plans = self._slots(blocks, num_tokens, start_token), {}
        for group in (group for seal in checked_seals(seals) for group in seal._manifest.groups):
            for shard, own in zip(self._shards, slots, strict=True):
                if group.group != own.pool.layout.group:
                    continue
                if (overlap := shard.overlap(*group.geometry)).masks and not overlap.whole:
                    spans = (
                        group.bounds[2 * i : 2 * i + 2]
                        for i in dict.fromkeys(pieces(group.bounds, own.bounds)[1])
                    )
                    ranges = to_runs([edge for span in spans if span[1] <= own.rows for edge in span])
                    layers, start = (
                        LayerSet(own.pool.layout, overlap.layers),
                        own.bounds[0] if own.bounds else own.rows,
                    )
                    plans[group.group, overlap.layers] = GroupPlan(layers, own, ranges, start)
        return SealCheck(None, self._reporter.identity, slots, list(plans.values()))
