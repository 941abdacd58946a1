"""Receiver: verifies what a worker was sent."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from itertools import islice

from kvguard.agents.agent import COMMON_REASONS, Agent
from kvguard.agents.judgement import Judge, Request
from kvguard.agents.manifest import Group
from kvguard.agents.meaning import Meaning, Scales, checked_token_ids
from kvguard.agents.overlap import Overlap, masks_of, overlap_of
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Action, Verdict, action_on_corrupt
from kvguard.agents.verifying import Side, Verifying
from kvguard.events import Identity, Settings
from kvguard.events.tally import CheckType
from kvguard.pool import KVPool
from kvguard.pool.arguments import checked_request, whole_number

MAX_SEALS = 1024

_TRANSFER_REASONS = ("timeout", "peer_lost", "transfer_failed")
_SEAL_REASONS = (
    "no_seal",
    "part_not_sealed",
    "tokens_not_sealed",
    "sender_unverified",
    "incomparable",
    "prefix_differs",
)
VERIFY = CheckType(
    "verify",
    (
        ("non_finite", "sender"),
        ("non_finite", "transit"),
        ("non_finite", "unknown"),
        ("digest_mismatch", "sender"),
        ("digest_mismatch", "transit"),
        ("config_mismatch", "config"),
    ),
    (*COMMON_REASONS, *_SEAL_REASONS, *_TRANSFER_REASONS),
)


class Receiver(Agent[Verdict]):
    """`policy` (observe, recompute or fail) sets `Verdict.action`. A receiver never writes to the cache."""

    def __init__(
        self,
        pool: KVPool,
        *,
        policy: str | None = None,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        identity: Identity | None = None,
        collector: str | None = None,
    ) -> None:
        action = action_on_corrupt(Settings.from_environment().policy if policy is None else policy)
        super().__init__(pool, VERIFY, identity, collector)
        layout = pool.layout
        overlaps = lru_cache(maxsize=128)(partial(overlap_of, layout))

        def overlap_with(group: Group) -> Overlap:
            return overlaps(group.layers, group.shapes, group.layer_shapes, group.block_size)

        judge = Judge(layout, masks_of(layout))
        self._side = Side(layout, Meaning(layout, model, kv_scales), judge, overlap_with, action)

    def verify(
        self,
        request_id: str,
        blocks: Iterable[int],
        num_tokens: int,
        seals: Iterable[Seal] | None = (),
        *,
        start_token: int = 0,
        token_ids: Sequence[int] | None = None,
    ) -> Verdict:
        """Scans the tokens from `start_token` on, and compares them with each sending rank's seal.

        `blocks` is the request's whole block table, from token 0.
        """
        return self._run(request_id, self._verifying(blocks, num_tokens, seals, start_token, token_ids))

    def verify_async(
        self,
        request_id: str,
        blocks: Iterable[int],
        num_tokens: int,
        seals: Iterable[Seal] | None = (),
        *,
        start_token: int = 0,
        token_ids: Sequence[int] | None = None,
    ) -> "Future[Verdict]":
        """Returns at once. The tokens' slots must stay as they are until the future is done."""
        return self._submit(request_id, self._verifying(blocks, num_tokens, seals, start_token, token_ids))

    def abandon(self, request_id: str, reason: str = "transfer_failed", detail: str = "") -> Verdict:
        """Instead of `verify`, for a transfer that never completed. No policy lets such a request go on."""
        if reason not in _TRANSFER_REASONS:
            raise ValueError(f"unknown reason {reason!r}: use one of {', '.join(_TRANSFER_REASONS)}")
        action: Action = "recompute" if self._side.action == "recompute" else "fail"
        verdict = Verdict(status="unverified", reason=reason, detail=detail or reason, action=action)
        self._reporter.report(request_id, verdict, 0)
        return verdict

    def _verifying(
        self,
        blocks: Iterable[int],
        num_tokens: int,
        seals: Iterable[Seal] | None,
        start_token: int,
        token_ids: Sequence[int] | None,
    ) -> Verifying:
        table, tokens = checked_request(self._pool.layout, blocks, num_tokens)
        if (start := whole_number(start_token, "start_token")) > tokens:
            raise ValueError(f"start_token is {start}, past the request's {tokens} tokens")
        ids = checked_token_ids(token_ids, tokens)
        return Verifying(self._side, Request(table, start, tokens), _checked_seals(seals), ids)


def _checked_seals(seals: Iterable[Seal] | None) -> list[Seal]:
    if seals is None:
        return []
    if not isinstance(seals, Iterable) or isinstance(seals, bytes | str):
        raise ValueError(
            f"seals must be a list of Seal, one from each sending rank, not {type(seals).__name__}"
        )
    listed = list(islice(seals, MAX_SEALS + 1))
    if len(listed) > MAX_SEALS:
        raise ValueError(f"there are more than {MAX_SEALS} seals")
    for seal in listed:
        if not isinstance(seal, Seal):
            raise ValueError(
                f"seals holds {type(seal).__name__}, not a Seal: bytes go through Seal.from_bytes"
            )
    return listed
