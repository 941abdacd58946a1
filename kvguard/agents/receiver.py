"""Verifies the blocks that a worker has received."""

from collections.abc import Callable, Iterable, Sequence

from kvguard.agents.agent import Agent, Blocks, Pending, Pools, Starts
from kvguard.agents.fingerprint import Content, ExtraKeys, Fingerprint
from kvguard.agents.ranges import to_runs
from kvguard.agents.recheck import Recheck
from kvguard.agents.reporter import Folder
from kvguard.agents.scales import Scales
from kvguard.agents.seal import Seal, checked_seals
from kvguard.agents.sender import GroupPlan, LayerSet, SealCheck
from kvguard.agents.shards import Shard
from kvguard.agents.verdict import Action, Policy, Verdict
from kvguard.agents.verify import RangePlan, VerifyCheck
from kvguard.check_types import TRANSFER_REASONS, CheckType, Reason
from kvguard.events import Identity
from kvguard.layout.arguments import switch, whole_number


class Receiver(Agent):
    """`policy` and `on_unverified` set `Verdict.action`.

    With `zero`, it zeroes the bad blocks of a corrupt request that it rejects. Otherwise it never writes.

    That spares its own prefix. With an `on_unverified` that rejects, `bad_blocks` has all of the request's.
    `model`, `kv_scales` and `not_covered` are as in `Sender`, and `Agent` has the other arguments.

    The two sides may differ in block size, order of axes, device and parallel sizes. Replicas of a head need
    not be bit-identical, so a match with any one is enough.
    """

    def __init__(
        self,
        pool: Pools,
        *,
        policy: str | None = None,
        on_unverified: str | None = None,
        zero: bool = False,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        not_covered: str | None = None,
        identity: Identity | None = None,
        collector: str | None = None,
        evidence: Folder | None = None,
    ) -> None:
        self._policy, self._zero = Policy.named(policy, on_unverified), switch(zero, "zero")
        super().__init__(pool, (CheckType.VERIFY, CheckType.RECHECK), identity, collector, evidence)
        self._fingerprint, self._not_covered = Fingerprint(self._pools, model, kv_scales), not_covered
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
        extra_keys: ExtraKeys | None = None,
        partials: Iterable[Seal] = (),
        bad_seal: str | None = None,
        lease_over: bool = False,
        sender_tokens: int = 0,
    ) -> Verdict:
        """Scans the tokens from `start_token` on, and compares them with up to 1,024 sending ranks' seals.

        - `start_token` is the length of a prefix that this side computed itself, or a list with one for each
          pool. The prefix need not be bit-identical to the sender's.
        - `token_ids` and `extra_keys` are compared if the sender gave them too.
        - `partials` has what `partial` returned on every rank.
        - `bad_seal` says why a seal that arrived could not be read.
        - `lease_over` says that the sender may have freed the blocks before they were read, so a mismatch is
          not blamed on transit.
        - `sender_tokens` is how many the sender holds, if that is more than it sealed. A larger `num_tokens`
          is a finding.

        A prefix that is not bit-identical gives `prefix_differs` if the seal has no suffix tags, or if it
        ends inside a block against `whole_block_prefixes`. So it does if this rank has only some of a seal's
        layers, and either has no `partials` or differs in a range in which the senders' replicas differ too.
        """
        request = blocks, num_tokens, start_token, token_ids, extra_keys
        return self._run(
            request_id, self._verify(*request, seals, partials, bad_seal, lease_over, sender_tokens)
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
        extra_keys: ExtraKeys | None = None,
        partials: Iterable[Seal] = (),
        bad_seal: str | None = None,
        lease_over: bool = False,
        sender_tokens: int = 0,
    ) -> Pending[Verdict]:
        """Returns at once. The tokens' slots must stay as they are until the future is done."""
        request = blocks, num_tokens, start_token, token_ids, extra_keys
        return self._submit(
            request_id, self._verify(*request, seals, partials, bad_seal, lease_over, sender_tokens)
        )

    def recheck(self, request_id: str, verdict: Verdict) -> Verdict:
        """Checks that what `verify` passed with this verdict is still the same, just before its first use."""
        return self._run(request_id, self._recheck(verdict))

    def recheck_async(self, request_id: str, verdict: Verdict) -> Pending[Verdict]:
        return self._submit(request_id, self._recheck(verdict))

    def partial(
        self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], *, start_token: int = 0
    ) -> Seal:
        """Returns this rank's part of each digest that sums over other ranks too, for their `verify`.

        A seal's digest of a range is summed over its layers. So without this second read, a pipeline stage
        can check a whole request, but cannot locate a fault or leave out a prefix.
        """
        return self._run("", self._partial(blocks, num_tokens, seals, start_token))

    def partial_async(
        self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], *, start_token: int = 0
    ) -> Pending[Seal]:
        return self._submit("", self._partial(blocks, num_tokens, seals, start_token))

    def abandon(self, request_id: str, reason: str = "transfer_failed", detail: str = "") -> Verdict:
        """Replaces `verify` for a transfer that never completed. No policy lets the request go on."""
        if reason not in TRANSFER_REASONS:
            raise ValueError(f"unknown reason {reason!r}: use one of {', '.join(TRANSFER_REASONS)}")
        wanted = (
            self._policy.on_corrupt
            if self._policy.on_unverified == "continue"
            else self._policy.on_unverified
        )
        action: Action = "recompute" if wanted == "recompute" else "fail"
        verdict = Verdict(status="unverified", reason=Reason(reason), detail=detail or reason, action=action)
        self._reporter.report(CheckType.VERIFY, request_id, verdict)
        return verdict

    def _verify(
        self,
        blocks: Blocks,
        num_tokens: int,
        start_token: Starts,
        token_ids: Sequence[int] | None,
        extra_keys: ExtraKeys | None,
        seals: Iterable[Seal] | None,
        partials: Iterable[Seal],
        bad_seal: str | None,
        lease_over: bool,
        sender_tokens: int,
    ) -> VerifyCheck:
        return VerifyCheck(
            type=CheckType.VERIFY,
            shards=self._shards,
            slots=(slots := self._slots(blocks, num_tokens, start_token)),
            seals=checked_seals(seals),
            partials=checked_seals(partials),
            content=Content.checked(token_ids, extra_keys, slots[0].tokens),
            fingerprint=self._fingerprint,
            policy=self._policy,
            zero=self._zero,
            not_covered=self._not_covered,
            bad_seal=bad_seal,
            lease_over=switch(lease_over, "lease_over"),
            sender_tokens=whole_number(sender_tokens, "sender_tokens"),
        )

    def _recheck(self, verdict: Verdict) -> Recheck:
        if not isinstance(verdict, Verdict) or verdict.status == "corrupt":
            raise ValueError("recheck takes a verdict of this receiver's verify that is not corrupt")
        if verdict._check and verdict._check.shards is not self._shards:
            raise ValueError("that verdict is another agent's")
        return Recheck(verdict, self._policy, self._zero)

    def _partial(self, blocks: Blocks, num_tokens: int, seals: Iterable[Seal], start_token: int) -> SealCheck:
        slots, plans = self._slots(blocks, num_tokens, start_token), {}
        for group in (group for seal in checked_seals(seals) for group in seal._manifest.groups):
            for shard, own in zip(self._shards, slots, strict=True):
                if group.group != own.pool.layout.group or not own.bounds:
                    continue
                if (overlap := shard.overlap(*group.geometry)).masks and overlap.even and not overlap.whole:
                    spans = RangePlan(group, own, RangePlan.cuts_of(group, own)).spans
                    ranges = to_runs([edge for span in sorted(spans) for edge in span])
                    layers = LayerSet(own.pool.layout, overlap.layers)
                    plans[group.group, overlap.layers] = GroupPlan(layers, own, ranges, start=own.bounds[0])
        return SealCheck(None, self._reporter.identity, slots, list(plans.values()))
