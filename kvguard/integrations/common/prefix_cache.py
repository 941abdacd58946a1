"""Runs in an engine's scheduler, to pick the cached blocks that are checked and to evict the bad ones."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

from kvguard.agents.reporter import Reporter
from kvguard.check_types import CheckType, Reason
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.receipts import CORRUPT, NOTHING_TO_READ, Outcome, ReadBy
from kvguard.integrations.common.request import ByGroup, PrefixHit, report_victim
from kvguard.integrations.common.rounds import POOL_ROUNDS, Rounds, round_bytes
from kvguard.integrations.common.settings import GuardSettings

_NO_KEY_YET = object()  # a block can be full a step before the engine knows its last token
_MAX_VISITS, _MAX_BLOCKS = 2048, 128  # of one round, unless the pool needs more


class PrefixCache(Protocol):
    """An engine's integration shows its scheduler's prefix cache through this."""

    num_blocks: int

    def key(self, block: int) -> object:
        """Returns the block's key in the cache, or None. Each filling of the block gives a new object."""

    def keys(self, blocks: Iterable[int]) -> list[object]:
        """Returns the `key` of each."""

    def idle_group(self, block: int) -> int | None:
        """Returns the cache group of a block that is cached and that no request holds, and otherwise None."""

    def evict(self, blocks: set[int]) -> None:
        """Makes sure that these blocks give no more prefix hits."""


class SweepRound(NamedTuple):
    new: ByGroup  # filled since the sweep last came by
    seen: ByGroup  # unchanged, as far as the scheduler knows


class PrefixCacheGuard:
    """In each step, call `next_step`, then `filled`, and then `hit`."""

    def __init__(
        self, cache: PrefixCache, groups: Sequence[CacheGroup], settings: GuardSettings, reporter: Reporter
    ) -> None:
        self._cache, self._groups, self._reporter, self._controls = cache, groups, reporter, settings.controls
        self.wants_digests = not why_no_digests(groups)
        pool_bytes = cache.num_blocks * max((group.block_bytes for group in groups), default=0)
        self._sweep_bytes = (
            round_bytes(settings.sweep_bytes_per_second, pool_bytes) if self.wants_digests else 0
        )
        self._swept_to = 0
        self.outcomes: list[Outcome] = []  # of what no rank is to read for a request
        self._rounds, self.step = Rounds(), 0
        # By block.
        self._digested: list[object] = [None] * cache.num_blocks  # the key that it had then
        self._filled_in = [0] * cache.num_blocks  # the step
        self._checked_by = [-1] * cache.num_blocks  # the number of the latest hit that read it
        self._first_hit, self._hitters = 0, list[str]()  # of this step: a number, and each hit's request
        self._reported: dict[int, object] = {}

    def set_controls(self, controls: Controls) -> None:
        self._controls = controls
        if controls.enforces:
            self.found_bad({block for block in self._reported if self._is_reported(block)})
            self._reported.clear()

    def next_step(self) -> None:
        self.step += 1
        if self._hitters:
            self._first_hit, self._hitters = self._first_hit + len(self._hitters), []

    def filled(self, blocks: Sequence[int], step: int | None = None) -> None:
        """The workers take these blocks' digests in this step, or took them in the one that is given."""
        digested, filled_in, step = self._digested, self._filled_in, step or self.step
        for block, key in zip(blocks, self._cache.keys(blocks), strict=True):
            digested[block], filled_in[block] = key or _NO_KEY_YET, step

    def distrust_digests(self) -> None:
        """Call it if the workers may have missed an allocation."""
        self._digested = [None] * len(self._digested)

    def hit(self, request_id: str, blocks: ByGroup, draw: float, rewritten: list[int]) -> PrefixHit | None:
        """Returns all of a prefix hit but the blocks that this step fills or already checks.

        `outcomes` says what is left out, and why. It adds blocks with a doubtful digest to `rewritten`.
        """
        filled_in, checked_by, step, first = self._filled_in, self._checked_by, self.step, self._first_hit
        if (
            self._reported
            and self._controls.enabled
            and (bad := list(filter(self._is_reported, chain(*blocks.values()))))
        ):
            report_victim(self._reporter, request_id, bad, "continue")
            self.outcomes.append((request_id, "prefix_cache", CORRUPT))
            return None
        due, places = ByGroup(), {}
        for group, own in blocks.items():
            if unread := [
                b for b in own if b != NULL_BLOCK and filled_in[b] != step and checked_by[b] < first
            ]:
                due[group], place = unread, own.index(unread[0])
                if own[place + len(unread) - 1] == unread[-1]:
                    places[group] = place
            if len(unread) < len(own):
                self._note_readers(request_id, own)
        if not due or not self.wants_digests:
            result = str(Reason.NOT_COVERED) if due else NOTHING_TO_READ
            self.outcomes.append((request_id, "prefix_cache", result))
            return None
        if reason := self._controls.skips(draw):
            self._reporter.unverified(CheckType.KEPT_DIGEST, reason)
            self.outcomes.append((request_id, "prefix_cache", str(reason)))
            return None
        every, number = [*chain(*due.values())], first + len(self._hitters)
        self._hitters.append(request_id)
        for block, key in zip(every, self._cache.keys(every), strict=True):
            checked_by[block] = number
            if self._digested[block] is not key and not self._renew(block):
                rewritten.append(block)
        return PrefixHit(request_id, due, places)

    def still_cached(self, blocks: Iterable[int], step: int) -> set[int]:
        """Returns the blocks that hold what they held in that step, and that requests may share."""
        return {
            block
            for block in blocks
            if (key := self._cache.key(block)) is not None
            and self._filled_in[block] <= step
            and (self._digested[block] is key or self._digested[block] is _NO_KEY_YET)
        }

    def next_round(self, written: Iterable[int] = ()) -> SweepRound | None:
        """Returns a round for `WorkerGuard.sweep` when one is due. Its blocks are cached and idle.

        It passes over `written`, since an engine may cache a block that this step has yet to copy to.
        """
        if not (self._controls.enabled and self._rounds.begin()):
            return None
        chosen = SweepRound({}, {})
        size, passed_over = self._cache.num_blocks, set(written)
        needed = -(-size // POOL_ROUNDS)
        bytes_left, blocks_left = self._sweep_bytes, max(needed, _MAX_BLOCKS)
        for _ in range(min(size, max(needed, _MAX_VISITS))):
            if bytes_left <= 0 or not blocks_left:
                break
            block, self._swept_to = self._swept_to, (self._swept_to + 1) % size
            if block not in passed_over and (group := self._group_to_sweep(block)) is not None:
                (chosen.seen if self._renew(block) else chosen.new).setdefault(group, []).append(block)
                bytes_left -= self._groups[group].block_bytes
                blocks_left -= 1
        return chosen

    def found_bad(self, blocks: set[int]) -> None:
        """Evicts blocks. Under `observe` they stay, and each request that hits one gets an incident."""
        if self._controls.enforces:
            self.evict(blocks)
        else:
            self._reported.update((block, self._cache.key(block)) for block in blocks)

    def evict(self, blocks: set[int]) -> None:
        self._cache.evict(blocks - {NULL_BLOCK})

    def _note_readers(self, request_id: str, blocks: Sequence[int]) -> None:
        numbers = set(map(self._checked_by.__getitem__, blocks))
        readers = [self._hitters[number - self._first_hit] for number in numbers if number >= self._first_hit]
        if self.step in map(self._filled_in.__getitem__, blocks):
            readers.append("")
        self.outcomes += ((request_id, "prefix_cache", ReadBy(reader)) for reader in readers)

    def _renew(self, block: int) -> bool:
        """Says whether the workers' digest is of the block's present filling. After this step it will be."""
        before, self._digested[block] = self._digested[block], self._cache.key(block)
        return before is self._digested[block] or before is _NO_KEY_YET

    def _is_reported(self, block: int) -> bool:
        return (key := self._cache.key(block)) is not None and key is self._reported.get(block)

    def _group_to_sweep(self, block: int) -> int | None:
        if (group := self._cache.idle_group(block)) is None or self._is_reported(block):
            return None
        spec = self._groups[group]
        may_be_partial = spec.caches_partial and self._digested[block] is not self._cache.key(block)
        return None if may_be_partial else group


def why_no_digests(groups: Sequence[CacheGroup]) -> str | None:
    """With a group that is left out, we cannot tell when a block is written."""
    reasons = (group.not_covered or group.rewrites for group in groups)
    return next((f"the cache has {reason}" for reason in reasons if reason), None)


def prefix_cache_summary(groups: Sequence[CacheGroup]) -> str:
    if why := why_no_digests(groups):
        return f"prefix hits and stored blocks: no digests, because {why}"
    return "prefix hits: read whole"
