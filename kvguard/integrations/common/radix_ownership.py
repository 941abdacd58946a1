"""Holds a radix cache's pages and states to the tokens for which they were written. It needs no format."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from kvguard.agents.reporter import Reporter
from kvguard.check_types import FindingKind, Reason
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.content_keys import Array, content_keys
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.ownership import UNKNOWN, UNWRITTEN, WRITTEN, BlockContents, Violation
from kvguard.integrations.common.radix_cache import Prefix, Rejection
from kvguard.integrations.common.request import Action


class RadixOwnership:
    """`sizes` are the pages or slots of each group. With `sees_checkpoints`, `checkpointed` hears of all."""

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        sizes: Sequence[int],
        sees_checkpoints: bool,
        reporter: Reporter,
        boundary: ErrorBoundary,
    ) -> None:
        self._groups = groups
        self.has_every_group = True  # of the engine's. If not, no hit is ok.
        self._page_size = groups[0].block_size
        self._contents = [BlockContents(size, False, reporter, boundary) for size in sizes]
        self._sees_checkpoints = sees_checkpoints
        self._has_checkpoint = np.full(sizes[-1] if sees_checkpoints else 0, False)  # by slot
        self.wrong_pages: deque[tuple[int, Rejection]] = deque()  # that `cached` found, with their steps

    def allocated(self, group: int, pages: Array, is_loaded: bool = False) -> None:
        self._contents[group].states[pages] = UNKNOWN if is_loaded else UNWRITTEN
        if self._sees_checkpoints and self._groups[group].holds == "state":
            self._has_checkpoint[pages] = is_loaded

    def checkpointed(self, slots: Array) -> None:
        """A step has been told to save recurrent states in these slots."""
        self._has_checkpoint[slots] = True

    def cached(self, prefix: Prefix, step: int, action: Action | None) -> None:
        """The radix cache gives a request its own copy of any page that it had. `action` is for a bad one."""
        keys = self._keys(prefix)
        for group, contents in enumerate(self._contents):
            contents.has_missed_events()
            pages = prefix.tables[group]
            states = contents.states[pages]
            is_new = (states != WRITTEN) & (pages != NULL_BLOCK)
            if not prefix.is_text:
                contents.states[pages[is_new]] = UNKNOWN
                continue
            if is_new.any():
                contents.written(pages[is_new], keys[is_new])
                contents.writers[pages[is_new]] = contents.new_writer(prefix.request_id)
                is_skipped = is_new & (states == UNWRITTEN) & ~self._was_computed(prefix, group)
                contents.states[pages[is_skipped]] = UNWRITTEN
            if action and not group:
                found = self._read(group, pages, keys, np.flatnonzero(states == WRITTEN))
                if isinstance(found, Violation) and (rejection := self._reject(prefix, found, action)):
                    self.wrong_pages.append((step, rejection))

    def hit(self, prefix: Prefix, action: Action | None) -> Rejection | None:
        """With no `action`, the checks are turned off."""
        first = self._contents[0]
        if not len(prefix.tables[0]):
            return None
        if not (action and prefix.is_text):
            first.count_as_unverified(Reason.NOT_COVERED if action else Reason.TURNED_OFF)
            return None
        keys, are_known = self._keys(prefix), []
        for group, spec in enumerate(self._groups):
            self._contents[group].has_missed_events()
            pages = prefix.tables[group]
            num_tokens = len(pages) * self._page_size
            if prefix.needs_every_group and not spec.chunk and pages[-1] == NULL_BLOCK:
                missing = Violation(FindingKind.MISSING_BLOCK, group, NULL_BLOCK, num_tokens - 1)
                return self._reject(prefix, missing, action)
            places = np.flatnonzero(pages != NULL_BLOCK)
            places = places[places >= spec.first_read(num_tokens) // self._page_size]
            found = self._read(group, pages, keys, places)
            if isinstance(found, Violation):
                return self._reject(prefix, found, action)
            are_known.append(found)
        if not all(are_known):
            first.count_as_unverified(Reason.NOT_KEPT)
        elif not self.has_every_group:
            first.count_as_unverified(Reason.NOT_COVERED)
        else:
            first.count_as_ok()
        return None

    def _was_computed(self, prefix: Prefix, group: int) -> Array:
        pages = prefix.tables[group]
        if self._sees_checkpoints and self._groups[group].holds == "state":
            return np.asarray(self._has_checkpoint[pages])
        return np.arange(len(pages)) < prefix.computed // self._page_size

    def _read(self, group: int, pages: Array, keys: Array, places: Array) -> Violation | bool:
        return self._contents[group].read(group, pages[places], keys[places], places * self._page_size)

    def _reject(self, prefix: Prefix, violation: Violation, action: Action) -> Rejection | None:
        decision = self._contents[0].report(prefix.request_id, violation, action)
        good_tokens = violation.token - violation.token % self._page_size
        return None if action == "continue" else Rejection(decision, good_tokens)

    def _keys(self, prefix: Prefix) -> Array:
        return content_keys(prefix.token_ids, repr((prefix.namespace, prefix.adapter)), self._page_size)
