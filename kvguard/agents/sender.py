"""Sender: seals what a worker offers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvguard.agents.agent import Agent, Blocks, Folder, Pools
from kvguard.agents.checks import SEAL, SOURCE
from kvguard.agents.hearing import Side
from kvguard.agents.meaning import Meaning, Scales, checked_token_ids
from kvguard.agents.pending import Pending
from kvguard.agents.seal import Seal, checked_seals
from kvguard.agents.sealing import Layers, Sealing, Share
from kvguard.agents.verdict import Verdict
from kvguard.agents.verifying import Request, Verifying
from kvguard.events import Identity


class Sender(Agent):
    """`model` and `kv_scales` say what the bytes mean. They are compared if the receiver has them too."""

    def __init__(
        self,
        pool: Pools,
        *,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        not_covered: str | None = None,
        identity: Identity | None = None,
        collector: str | None = None,
        evidence: Folder | None = None,
    ) -> None:
        super().__init__(pool, (SEAL, SOURCE), identity, collector, evidence)
        self._meaning = Meaning([each.layout for each in self._pools], model, kv_scales)
        self._not_covered = not_covered
        self._layers = [Layers.of(each) for each in self._pools]
        self._sides = [Side(each) for each in self._pools]

    def seal(
        self, request_id: str, blocks: Blocks, num_tokens: int, *, token_ids: Sequence[int] | None = None
    ) -> Seal:
        """Scans and digests the request's first `num_tokens` tokens. Call it after the last write to them."""
        return self._run(request_id, self._sealing(blocks, num_tokens, token_ids))

    def seal_async(
        self, request_id: str, blocks: Blocks, num_tokens: int, *, token_ids: Sequence[int] | None = None
    ) -> Pending[Seal]:
        """Returns at once. The tokens' slots must stay as they are until the future is done."""
        return self._submit(request_id, self._sealing(blocks, num_tokens, token_ids))

    def recheck(self, request_id: str, blocks: Blocks, seal: Seal) -> Verdict:
        """Whether the blocks are still what was sealed, once they are read and before they are freed."""
        return self._run(request_id, self._rechecking(blocks, seal))

    def recheck_async(self, request_id: str, blocks: Blocks, seal: Seal) -> Pending[Verdict]:
        return self._submit(request_id, self._rechecking(blocks, seal))

    def _sealing(self, blocks: Blocks, num_tokens: int, token_ids: Sequence[int] | None) -> Sealing:
        held = self._held(blocks, num_tokens)
        ids = checked_token_ids(token_ids, held[0].tokens)
        pairs = zip(self._layers, held, strict=True)
        shares = [Share(layers, own, layers.ranges(own)) for each, own in pairs for layers in each]
        return Sealing(
            SEAL, self._reporter.identity, shares, held[0].tokens, self._meaning, ids, self._not_covered
        )

    def _rechecking(self, blocks: Blocks, seal: Seal) -> Verifying:
        seals = checked_seals([seal])

        def if_corrupt(verdict: Verdict) -> Verdict:
            unchanged = verdict.kind == "non_finite" and verdict.blame != "transit"
            kind = "non_finite" if unchanged else "source_changed"
            return replace(verdict, kind=kind, blame="sender", sender=None, seal_ids=[seal.id])

        request = Request(self._sides, self._held(blocks, seal.num_tokens), seals, (), self._not_covered)
        return Verifying(SOURCE, request, if_corrupt)
