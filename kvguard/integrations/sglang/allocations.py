"""Follows the pages that SGLang allocates. Their ids are on the device, and are read as late as they can."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from torch import Tensor

from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.radix_cache import Array, RadixCacheGuard
from kvguard.integrations.common.request import ByGroup
from kvguard.integrations.sglang.formats import SECOND
from kvguard.integrations.sglang.introspect import on_host

_MAX_UNREAD = 256  # allocations


class Allocations:
    """`scrub` scans pages for stale NaN before a forward pass writes to them.

    With `splits_prefills`, attention may read a page of which a later micro-batch writes the rest.
    """

    def __init__(
        self,
        allocators: list[Any],
        radix: RadixCacheGuard | None,
        scrub: Callable[[ByGroup], None],
        splits_prefills: bool,
        boundary: ErrorBoundary,
        patcher: Patcher,
    ) -> None:
        self._page_size, self._radix, self._boundary = allocators[0].page_size, radix, boundary
        self._unread: dict[int, list[Tensor]] = {}  # slots, by cache group
        self.deferred: deque[tuple[int, Callable[[], object]]] = deque()  # each with its step
        self._splits_prefills = splits_prefills
        self._scrub, self._preparing = scrub, ""  # which of ScheduleBatch's methods is running
        for group, allocator in enumerate(allocators if radix or self._page_size > 1 else ()):
            for method in ("alloc", "alloc_extend", "alloc_decode"):
                patcher.wrap(
                    allocator, f"PagedTokenToKVPoolAllocator.{method}", self._allocate, group, allocator
                )
        # A page of one token is written whole before it is read, so its stale bytes cannot matter.
        for method in ("prepare_for_extend", "prepare_for_decode") if self._page_size > 1 else ():
            patcher.wrap(ScheduleBatch, f"ScheduleBatch.{method}", self._prepare_batch, method)

    def read(self) -> dict[int, Array]:
        """Tells the radix cache's guard of the pages allocated since the last call. Returns their slots."""
        self.computed(inf)
        found = {}
        while self._unread:
            group, tensors = self._unread.popitem()
            found[group] = (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).cpu().numpy()
            if self._radix:
                self._radix.allocated(group, self._pages_with(found[group], 0))
        return found

    def defer(self, step: int, work: Callable[[], object]) -> None:
        """Does the work between the earlier allocations and the later ones, once this step is over.

        `read` does it sooner.
        """
        while self._unread:
            group, tensors = self._unread.popitem()
            self.deferred.append((step, partial(self._tell, group, on_host([torch.cat(tensors)]))))
        self.deferred.append((step, work))

    def computed(self, step: float) -> None:
        while self.deferred and self.deferred[0][0] <= step:
            self.deferred.popleft()[1]()

    def _tell(self, group: int, slots: Callable[[], list[Array]]) -> None:
        assert self._radix
        self._radix.allocated(group, self._pages_with(slots()[0], 0))

    def _prepare_batch(self, method: str, original: Original) -> Any:
        """Pages for a transfer or a load are not scrubbed, since those could overtake the zeroing."""
        self._preparing = method
        try:
            return original()
        finally:
            self._preparing = ""

    def _allocate(self, group: int, allocator: Any, original: Original, swa: Any = None) -> Any:
        before = allocator.available_size() if self._page_size > 1 else None
        slots = original()
        with self._boundary:
            if slots is not None and (before is None or before != allocator.available_size()):
                self._note(group, slots, swa)
        return slots

    def _note(self, group: int, slots: Tensor, window: tuple[Any, Tensor] | None) -> None:
        if self._preparing or len(self._unread.get(group, ())) >= _MAX_UNREAD:
            self.read()
        self._unread.setdefault(group, []).append(slots)
        if window:  # one kernel has allocated in both groups
            self._unread.setdefault(SECOND, []).append(window[1][slots])
        if not self._preparing:
            return
        if pages := {group: own for group, each in self.read().items() if (own := self._to_scrub(each))}:
            self._scrub(pages)

    def _to_scrub(self, slots: Array) -> list[int]:
        """A prefill writes every slot that it allocates, so only the pages that it does not fill matter."""
        pages = set(self._pages_with(slots, 0).tolist())
        if self._preparing == "prepare_for_extend" and not self._splits_prefills:
            pages.difference_update(self._pages_with(slots, self._page_size - 1).tolist())
        return list(pages)

    def _pages_with(self, slots: Array, row: int) -> Array:
        pages: Array = slots[slots % self._page_size == row] // self._page_size
        return pages
