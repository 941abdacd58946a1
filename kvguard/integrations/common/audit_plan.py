"""Chooses which tokens an engine computes again for an audit, and keeps that within a share of its work.

Its choices depend only on the calls that it gets, so ranks that each have a scheduler choose alike.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvguard.agents.audit.tolerance import MAX_SAMPLES, MIN_OWN_AUDITS, MIN_SAMPLES
from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.prefix_cache import why_no_digests
from kvguard.integrations.common.request import Source
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import Store

MAX_TOKENS = (
    2048  # that one audit computes, with the prefix that the cache no longer has, unless one block is more
)
MAX_CACHE_USAGE = 0.9
_FIRST_DEBT = 32  # in tokens, so that a server's first requests run alone
_OWN_EVERY = 4  # audits, once the tolerance is learnt
_STEPS_TO_WAIT = 200  # for KV from elsewhere, before this worker's own takes that turn


class Origin(NamedTuple):
    """A request's tokens from `start` to `stop` came from one source."""

    source: Source
    start: int
    stop: int
    has_state: bool = False  # its blocks still hold the recurrent state after `stop` tokens
    store: str | None = None


class Plan(NamedTuple):
    hit: int  # the tokens that the recomputation takes from the cache
    starts: list[int]  # for each cache group, the first token that is compared
    stop: int


class AuditPlanner:
    """`extra_steps` is what an audit costs besides its tokens, since it breaks a run of decode steps."""

    def __init__(
        self, groups: Sequence[CacheGroup], unit: int, settings: GuardSettings, extra_steps: int
    ) -> None:
        self._groups, self._settings, self._extra_steps = groups, settings, extra_steps
        self._block = -(-MAX_SAMPLES // unit) * unit  # a prefix hit is a multiple of `unit`
        self._random, self._debt, self._mean_step = random.Random(0), float(_FIRST_DEBT), 0.0
        self._audits = self._own_audits = self._waited = self._own_pause = 0

    def step(self, num_tokens: int) -> bool:
        """Counts a step's tokens, and says whether the budget allows an audit."""
        self._mean_step += (num_tokens - self._mean_step) / 16
        self._debt = max(self._debt - num_tokens * self._settings.audit_budget, 0)
        self._waited, self._own_pause = self._waited + (not self._debt), max(self._own_pause - 1, 0)
        return not self._debt

    @property
    def is_due(self) -> bool:
        return not self._debt

    @property
    def wants_own(self) -> bool:
        is_turn = self._own_audits < MIN_OWN_AUDITS or not self._audits % _OWN_EVERY
        return not self._own_pause and (is_turn or self._waited > _STEPS_TO_WAIT)

    def start_before(self, stop: int) -> int:
        """Returns where a recomputation of the last rows before `stop` can begin."""
        return max(stop - MAX_SAMPLES, 0) // self._block * self._block

    def any_of(self, count: int) -> int:
        return self._random.randrange(count)

    def plan(
        self, origin: Origin, hit_for: Callable[[int, int], int | None], is_urgent: bool = False
    ) -> Plan | None:
        """Spends the budget on one block. `hit_for` says how much of a block's prefix is cached."""
        is_own = origin.source == "own"
        fewest = self._block if is_own else MIN_SAMPLES if is_urgent else MAX_SAMPLES
        if origin.stop - origin.start < (1 if origin.has_state else fewest):
            return None
        if not (is_own or is_urgent) and self._random.random() >= self._settings.audit_share:
            return None
        for stop in self._stops(origin):
            hit = hit_for(start := (stop - 1) // self._block * self._block, stop)
            # Over a prefix that the worker computes for the first time, its own block would rightly differ.
            if hit is None or stop - hit > max(MAX_TOKENS, self._block) or (is_own and hit < origin.start):
                continue
            starts = [
                _first_compared(each, origin, max(origin.start, start, hit), stop) for each in self._groups
            ]
            if min(starts) < stop:
                self._debt, self._waited = stop - hit + self._extra_steps * self._mean_step, 0
                self._audits, self._own_audits = self._audits + 1, self._own_audits + is_own
                return Plan(hit, starts, stop)
        # Looking took time too. A decode worker with recurrent state never finds a block of its own.
        if is_own:
            self._own_pause = _STEPS_TO_WAIT
        else:
            self._debt = self._mean_step / 16
        return None

    def _stops(self, origin: Origin) -> Iterator[int]:
        """Offers any whole block, then the last, and then the first, which needs the least of a prefix."""
        if origin.has_state:
            yield origin.stop
        first = (-(-origin.start // self._block) + 1) * self._block
        if stops := range(first, origin.stop + 1, self._block):
            yield from dict.fromkeys([self._random.choice(stops), stops[-1], stops[0]])
        elif not origin.has_state:
            yield origin.stop


def why_no_audits(
    groups: Sequence[CacheGroup], stores: Sequence[Store], settings: GuardSettings
) -> str | None:
    """Returns the reasons that all engines have. Each has others besides."""
    if not settings.audit:
        return "the setting audit is off"
    if settings.sidecar:
        return "it would read the cache in the worker, which has a sidecar"
    if lossy := next((each for each in stores if each.lossy), None):
        return f"{lossy.name} changes KV on purpose"
    return why_no_digests(groups)


def describe_budget(settings: GuardSettings) -> str:
    return f"sampled blocks within {settings.audit_budget:.2%} of the work"


def _first_compared(group: CacheGroup, origin: Origin, start: int, stop: int) -> int:
    """Leaves out the tokens that have left a window, and a state that is no longer there."""
    if group.holds != "tokens":
        return start if origin.has_state and stop == origin.stop else stop
    return min(max(start, group.first_read(origin.stop)), stop)
