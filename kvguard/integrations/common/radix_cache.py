"""Checks the pages of a radix cache on one rank: as they are cached, at hits and loads, and in the sweep."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kvguard.agents import Verdict
from kvguard.agents.execution import Op
from kvguard.agents.health.blocks import (
    BAD,
    DIGESTING,
    FILLING,
    KEPT,
    LOADED,
    UNKNOWN,
    Array,
    BlockRead,
    BlockTable,
)
from kvguard.agents.reporter import Reporter
from kvguard.agents.verdict import Policy
from kvguard.check_types import CheckType, Reason
from kvguard.events.receipts import Source
from kvguard.integrations.common.cache_spec import NULL_BLOCK
from kvguard.integrations.common.content_keys import content_keys
from kvguard.integrations.common.guard import CacheGuard
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.receipts import CORRUPT, NOTHING_TO_READ, ReadBy, note_outcome
from kvguard.integrations.common.request import Decision, report_victim
from kvguard.integrations.common.rounds import POOL_ROUNDS, Rounds, round_bytes
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import Store

__all__ = ["Array", "Prefix", "RadixCacheGuard", "Rejection", "radix_cache_summary"]

_MAX_VISITS, _MAX_PAGES = 1 << 16, 4096  # of a round, unless the pool needs more
_NOT_READ = np.uint8(255)


class Prefix(NamedTuple):
    """These are the whole pages with which a request begins, and that the radix cache has."""

    request_id: str
    # For each cache group. That of states has a slot at the last page's place, and null blocks before it.
    tables: Sequence[Array]
    token_ids: Sequence[int] = ()
    namespace: str = ""  # all else by which the cache tells requests apart
    adapter: str = ""  # which the namespace should include
    keys: Mapping[str, str] = {}  # as in a `Request`. Only a store needs them.
    is_text: bool = True  # if not, the cache may rightly share pages whose token ids differ
    needs_every_group: bool = True  # a decode server gets its window and its state from the transfer
    computed: int = sys.maxsize  # the tokens for which steps have been launched
    is_drill: bool = False  # one of the pages of this hit is to be damaged


class Rejection(NamedTuple):
    decision: Decision
    good_tokens: int | None = None  # before the first bad page in the radix cache
    stops_others: bool = False  # the page has only now been found bad, so running requests may use it
    of_all_pages: bool = False  # this worker or a sender has computed wrongly, so no cached page is good


class RadixCacheGuard:
    """Call `allocated` for every page, before any other method that may meet it. One thread calls all."""

    def __init__(
        self,
        guard: CacheGuard,
        page_size: int,
        free_pages: Callable[[int], Array],
        settings: GuardSettings,
        reporter: Reporter,
    ) -> None:
        """`free_pages` takes a cache group. It waits for the device, so only a failure calls it."""
        self._guard = guard
        self._blocks = guard.blocks
        self._checker = guard.blocks.checker
        self._tables = guard.blocks.tables
        self._page_size = page_size
        self._free_pages = free_pages
        self._settings = settings
        self._reporter = reporter
        self.controls = settings.controls
        self._first_hit, self._hitters = 1, list[str]()  # of this step: a number, and each hit's request
        self._rounds = Rounds()
        self._defer: Callable[[Callable[[], None]], None] = lambda work: work()
        # By page: the number of the latest hit that read it.
        self._checked_by = {table: np.full(len(table.states), 0, np.uint32) for _, table in self._tables}
        self._fills: deque[tuple[int, str, list[BlockRead]]] = deque()  # each with its step
        self._awaited: list[tuple[Prefix, Op | Callable[[], Op]]] = []
        self._rejections: list[Rejection] = []
        self.swept_bad: list[Verdict] = []  # until `holders`

    @property
    def has_work(self) -> bool:
        return bool(self._fills) or self._rounds.is_due

    def hears_late(self, catch_up: Callable[[], object], defer: Callable[[Callable[[], None]], None]) -> None:
        """`allocated` may come after the pages are written, if it comes at the latest in `catch_up`.

        `defer` does some work once it has told of the allocations so far.
        """
        self._defer = defer
        for _, table in self._tables:
            table.catch_up = catch_up

    def forget_all(self) -> None:
        for _, table in self._tables:
            table.rewritten(slice(None))

    def allocated(self, group: int, pages: Array, is_loaded: bool = False) -> None:
        for own, table in self._tables:
            if own == group:
                table.rewritten(pages, LOADED if is_loaded else UNKNOWN)

    def cached(self, prefix: Prefix, step: int) -> None:
        """The radix cache has taken these pages. Steps up to this one may still be writing them."""
        reads, keys, model = [], self._content_keys(prefix), self._model(prefix)
        for group, table in self._tables:
            pages = prefix.tables[group]
            if len(places := np.flatnonzero(_states(table, pages) == UNKNOWN)):
                table.rewritten(pages[places], FILLING)
                own = None if keys is None else keys[places]
                reads.append(BlockRead(table, pages[places], places, own, model))
        if reads:
            self._fills.append((step, prefix.request_id, reads))

    def computed(self, step: int) -> None:
        """Every step up to this one is over. It starts the digests that waited for that, and the sweep."""
        with self._checker:
            while self._fills and self._fills[0][0] <= step:
                self._keep(*self._fills.popleft()[1:])
            if self._rounds.begin() and self.controls.enabled:
                self._defer(self._sweep)

    def next_step(self) -> None:
        """From now on, `hit` reads each page again."""
        self._first_hit, self._hitters = self._first_hit + len(self._hitters), []

    def hit(self, prefix: Prefix, draw: float, store: Store | None, may_retry: bool = True) -> None:
        """A request is about to use these pages. Those that a store brings are read in `rejections`."""
        actions = self.controls.actions if may_retry else self.controls.actions.without_retry()
        prefix = self._within_windows(prefix)
        states = [_states(table, prefix.tables[group]) for group, table in self._tables]
        if self.controls.enabled and (bad := self._known_bad(prefix)):
            if self.controls.enforces:
                self._rejections += bad
            else:
                report_victim(self._reporter, prefix.request_id, bad[0].decision.bad_blocks, "continue")
                self._note(prefix, "prefix_cache", CORRUPT)
            return
        reason = self.controls.skips(draw)
        if self._hitters:
            self._note_readers(prefix, ("prefix_cache", "store") if store else ("prefix_cache",))
        self._hitters.append(prefix.request_id)
        if store and (loaded := self._unchecked(prefix, [own == LOADED for own in states])):
            if reason:
                self._reporter.unverified(CheckType.STORE_LOAD, reason)
                self._note(prefix, "store", reason)
            else:
                check = partial(self._check_load, prefix, self._mark(loaded), store, may_retry)
                self._awaited.append((prefix, check))
        elif store:
            self._note(prefix, "store", reason or NOTHING_TO_READ)
        self._check_hit(prefix, states, reason, actions)

    def rejections(self) -> list[Rejection]:
        """Waits for the checks that `hit` began, or leaves a sidecar's to a later call.

        The stores' copies must have ended.
        """
        awaited, self._awaited = self._awaited, []
        with self._checker:
            checks = [(prefix, each() if callable(each) else each) for prefix, each in awaited]
        rejections, self._rejections = self._rejections, []
        if not self.controls.may_reject:
            return rejections
        if not self._guard.runs_ahead:
            self._checker.finish([op for _, op in checks])
        for prefix, op in checks:
            if not op.is_over:
                self._awaited.append((prefix, op))
                continue
            decision = op.verdict and self._guard.decide(prefix.request_id, op.verdict)
            if op.verdict and decision and decision.action != "continue":
                good_tokens = self._first_bad_place(prefix, op.verdict) * self._page_size
                rejections.append(Rejection(decision, good_tokens, stops_others=True))
            elif self.controls.enforces:  # the check that took a digest may have ended only since `hit`
                rejections += self._known_bad(prefix)
        return rejections

    def holders(self, running: Iterable[Prefix]) -> list[tuple[str, int, int]]:
        """Names the requests that attend to a page that the sweep has found bad since the last call.

        Each comes with that page, and the number of tokens before it.
        """
        verdicts, self.swept_bad, found = self.swept_bad, [], []
        for prefix in running:
            held = list[tuple[int, int]]()
            for group, table in self._tables:
                if (layout := table.pool.layout).is_state:  # of which a running request has a copy
                    continue
                bad = [page for each in verdicts for page in each.bad_blocks_by_group.get(layout.group, ())]
                pages = prefix.tables[group]
                places = np.flatnonzero(np.isin(pages, bad) & (table.states[pages] == BAD))
                first = layout.first_read(len(pages) * self._page_size) // self._page_size
                held += ((int(place), int(pages[place])) for place in places[places >= first])
            if held:
                place, page = min(held)
                found.append((prefix.request_id, page, place * self._page_size))
        return found

    def suspect(self, prefix: Prefix, hit_tokens: int) -> None:
        """A request was found corrupt. Its own pages give no hit, and those of its hit are compared.

        Under `observe` a bad page gives incidents, and so needs a check's proof.
        """
        reads, first_own = [], hit_tokens // self._page_size
        for group, table in self._tables:
            if table.pool.layout.is_state:  # no hit reaches a state but through the pages before it
                continue
            pages = prefix.tables[group]
            if self.controls.enforces:
                table.rewritten(pages[first_own:], BAD)
            if len(places := np.flatnonzero(_states(table, pages) == KEPT)):
                reads.append(BlockRead(table, pages[places], places))
        if reads:
            self._checker.add(self._blocks.comparing(reads, policy=self.controls.actions), prefix.request_id)

    def _keep(self, request_id: str, reads: list[BlockRead]) -> None:
        for read in reads:
            read.mark(read.is_in(FILLING), DIGESTING)
        if not self.controls.enabled:
            self._blocks.pass_over(reads)
            return
        self._checker.add(self._blocks.keeping(reads), request_id)
        if self._guard.scans.wants_sample():
            groups = {table: group for group, table in self._tables}
            longer = (read for read in reads if len(read.blocks) > 1)
            self._guard.scans.sample({groups[read.table]: read.blocks[[0, -1]].tolist() for read in longer})

    def _within_windows(self, prefix: Prefix) -> Prefix:
        """Leaves out a window's pages that the request's next token no longer attends to."""
        tables = list(prefix.tables)
        for group, table in self._tables:
            pages = tables[group]
            if first := table.pool.layout.first_read(len(pages) * self._page_size) // self._page_size:
                tables[group] = np.where(np.arange(len(pages)) < first, NULL_BLOCK, pages)
        return prefix._replace(tables=tables)

    def _known_bad(self, prefix: Prefix) -> list[Rejection]:
        """A page that was reported earlier is a miss, under either policy that enforces."""
        found = []
        for group, table in self._tables:
            if (is_bad := _states(table, prefix.tables[group]) == BAD).any():
                found.append((int(is_bad.argmax()), int(prefix.tables[group][is_bad.argmax()])))
        if not found:
            return []
        place, page = min(found)
        return [Rejection(Decision.corrupt(prefix.request_id, "recompute", [page]), place * self._page_size)]

    def _check_hit(self, prefix: Prefix, states: list[Array], skipped: Reason | None, policy: Policy) -> None:
        """Reads every page but those that this step already reads, or that a step is still writing."""
        wanted = [(own <= KEPT) & (own != FILLING) for own in states]
        due, shared = self._unchecked(prefix, wanted), []
        for (group, table), is_wanted in zip(self._tables, wanted, strict=True):
            pages = prefix.tables[group][is_wanted]
            shared.append((table, pages[self._checked_by[table][pages] >= self._first_hit]))
        left_out = Reason.NOT_KEPT if any((own == FILLING).any() for own in states) else None
        if due and not skipped:
            reads = [BlockRead(*each) for each in self._mark(due)]
            if prefix.is_drill:
                self._blocks.damage_hit(prefix.request_id, reads)
            options = {"policy": policy, "not_covered": self._not_covered(prefix), "left_out": left_out}
            check = self._blocks.comparing(reads, shared=shared, **options)
            self._awaited.append((prefix, self._checker.add(check, prefix.request_id, self._note_outcome)))
        elif reason := (skipped if due else None) or left_out:
            self._reporter.unverified(CheckType.KEPT_DIGEST, reason)
            self._note(prefix, "prefix_cache", reason)
        else:
            self._note(prefix, "prefix_cache", NOTHING_TO_READ)

    def _note(self, prefix: Prefix, source: Source, result: str) -> None:
        self._blocks.outcomes.append((prefix.request_id, source, str(result)))

    def _note_readers(self, prefix: Prefix, sources: Sequence[Source]) -> None:
        for group, table in self._tables:
            numbers = self._checked_by[table][prefix.tables[group]]
            for number in np.unique(numbers[numbers >= self._first_hit]).tolist():
                reader = ReadBy(self._hitters[number - self._first_hit])
                self._blocks.outcomes += ((prefix.request_id, source, reader) for source in sources)

    def _note_outcome(self, op: Op) -> None:
        note_outcome(self._blocks.outcomes, op)

    def _check_load(
        self, prefix: Prefix, loaded: list[tuple[BlockTable, Array, Array]], store: Store, may_retry: bool
    ) -> Op:
        """A bad page is a miss, whichever policy enforces."""
        keys = self._content_keys(prefix)
        assert keys is not None
        on_corrupt, on_unverified = self.controls.actions
        policy = Policy("continue" if on_corrupt == "continue" else "recompute", on_unverified)
        model = self._model(prefix)
        reads = [BlockRead(table, pages, places, keys[places], model) for table, pages, places in loaded]
        policy = policy if may_retry else policy.without_retry()
        check = self._blocks.loading(reads, store, model, has_other_writer=False, policy=policy)
        check.not_covered = self._not_covered(prefix)
        return self._checker.add(check, prefix.request_id, self._note_outcome)

    def _not_covered(self, prefix: Prefix) -> str | None:
        """A store may load a state straight into the request's own slot, which its step then changes."""
        states = (prefix.tables[group] for group, table in self._tables if table.pool.layout.is_state)
        lacks_state = prefix.needs_every_group and any(not slots.any() for slots in states)
        return self._blocks.not_covered or ("recurrent state" if lacks_state else None)

    def _unchecked(self, prefix: Prefix, wanted: list[Array]) -> list[tuple[BlockTable, Array, Array]]:
        """Returns the wanted pages and their places, without those that this step already checks."""
        found = []
        for (group, table), is_wanted in zip(self._tables, wanted, strict=True):
            pages = prefix.tables[group]
            if len(places := np.flatnonzero(is_wanted & (self._checked_by[table][pages] < self._first_hit))):
                found.append((table, pages[places], places))
        return found

    def _mark(self, chosen: list[tuple[BlockTable, Array, Array]]) -> list[tuple[BlockTable, Array, Array]]:
        for table, pages, _ in chosen:
            self._checked_by[table][pages] = self._first_hit + len(self._hitters) - 1
        return chosen

    def _sweep(self) -> None:
        swept = [self._next_to_sweep(*each) for each in self._tables]
        if reads := [read for read in swept if read]:
            self._checker.add(self._blocks.comparing(reads), then=self._note_sweep)

    def _note_sweep(self, op: Op) -> None:
        if op.verdict and op.verdict.bad_blocks:
            self.swept_bad.append(op.verdict)

    def _next_to_sweep(self, group: int, table: BlockTable) -> BlockRead | None:
        size, share = table.pool.layout.block_bytes, len(self._tables)
        budget = round_bytes(self._settings.sweep_bytes_per_second, len(table.states) * size * share) / share
        needed = -(-len(table.states) // POOL_ROUNDS)
        most = min(int(-(-budget // size)), max(needed, _MAX_PAGES))
        if not (most and len(pages := table.next_to_sweep(most, max(needed, _MAX_VISITS)))):
            return None
        read = BlockRead(table, pages, table.places[pages])
        read.catch_up = partial(self._forget_free_pages, group, table)
        return read

    def _forget_free_pages(self, group: int, table: BlockTable) -> None:
        """A page that the cache has evicted harms nobody, whatever is written to it."""
        table.catch_up()
        table.rewritten(self._free_pages(group))

    def _first_bad_place(self, prefix: Prefix, verdict: Verdict) -> int:
        bad = verdict.bad_blocks_by_group
        places = (
            np.flatnonzero(np.isin(prefix.tables[group], bad.get(table.pool.layout.group, ())))
            for group, table in self._tables
        )
        return min((int(own[0]) for own in places if len(own)), default=0)

    def _model(self, prefix: Prefix) -> int:
        return self._blocks.model_tag(prefix.keys) if self._blocks.stored else 0

    def _content_keys(self, prefix: Prefix) -> Array | None:
        if not self._blocks.stored:
            return None
        return content_keys(prefix.token_ids, prefix.namespace, self._page_size)


def radix_cache_summary(cache: WorkerPools) -> str:
    has_state = not cache.caches_states and any(pool.layout.is_state for pool in cache.pools)
    why = cache.not_covered or ("recurrent state" if has_state else None)
    return f"prefix hits: read whole, but none is ok, because of {why}" if why else "prefix hits: read whole"


def _states(table: BlockTable, pages: Array) -> Array:
    """A window has the padding page in the place of those that it has given back."""
    return np.where(pages == NULL_BLOCK, _NOT_READ, table.states[pages])
