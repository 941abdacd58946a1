"""Follows the pages that SGLang allocates. Their ids are on the device, and are read as late as they can."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.radix_cache import Array, RadixCacheGuard
from kvguard.integrations.common.request import NewBlocks
from kvguard.integrations.sglang.formats import SECOND
from kvguard.integrations.sglang.introspect import allocators, on_host
from kvguard.kernels import DeviceIds

_MAX_UNREAD = 256  # allocations


class Allocations:
    """`scrub` scans pages for stale NaN before a forward pass writes to them."""

    def __init__(
        self,
        scheduler: Any,
        radix: RadixCacheGuard | None,
        scrub: Callable[[NewBlocks], None],
        boundary: ErrorBoundary,
        patcher: Patcher,
    ) -> None:
        self._scheduler = scheduler
        self._page_size = scheduler.page_size
        self._radix = radix
        self._scrub = scrub
        self._boundary = boundary
        self._unread: dict[int, list[Tensor]] = {}  # slots, by cache group
        self.deferred: deque[tuple[int, Callable[[], object]]] = deque()  # each with its step
        # Attention may then read a page of which a later micro-batch writes the rest.
        self._splits_prefills = get_exec().overlap.enable_two_batch_overlap
        self._preparing: tuple[Any, bool] | None = None  # a batch, and whether it writes all its new slots
        for group, allocator in enumerate(allocators(scheduler) if radix or self._page_size > 1 else ()):
            for method in ("alloc", "alloc_extend", "alloc_decode"):
                patcher.wrap(
                    allocator, f"PagedTokenToKVPoolAllocator.{method}", self._allocate, group, allocator
                )
        # A page of one token is written whole before it is read, so its stale bytes cannot matter.
        if self._page_size > 1:
            patcher.wrap(ScheduleBatch, "ScheduleBatch.prepare_for_extend", self._prepare_batch, True)
            patcher.wrap(ScheduleBatch, "ScheduleBatch.prepare_for_decode", self._prepare_batch, False)

    def defer(self, work: Callable[[], object]) -> None:
        """Does the work between the earlier allocations and the later ones, once the latest step is over."""
        self._copy_slots()
        self.deferred.append((self._scheduler.forward_ct, work))

    def computed(self, step: float) -> None:
        while self.deferred and self.deferred[0][0] <= step:
            self.deferred.popleft()[1]()

    def catch_up(self) -> None:
        """Does all that is deferred, and tells of every allocation. It waits for the device."""
        self._copy_slots()
        self.computed(inf)

    def _copy_slots(self) -> None:
        for group in list(self._unread):
            tell = partial(self._tell, group, on_host([torch.cat(self._unread[group])]))
            self.deferred.append((self._scheduler.forward_ct, tell))
            del self._unread[group]

    def _tell(self, group: int, arrays: Callable[[], list[Array]]) -> None:
        assert self._radix
        (slots,) = arrays()
        self._radix.allocated(group, slots[slots % self._page_size == 0] // self._page_size)

    def _prepare_batch(self, is_prefill: bool, original: Original, batch: Any) -> Any:
        """Pages for a transfer or a load are not scrubbed, since those could overtake the zeroing."""
        self._preparing = batch, is_prefill and not self._splits_prefills
        try:
            return original()
        finally:
            self._preparing = None

    def _allocate(self, group: int, allocator: Any, original: Original, swa: Any = None) -> Any:
        before = allocator.available_size() if self._page_size > 1 else None
        slots = original()
        with self._boundary:
            num_pages = 1 if before is None else (before - allocator.available_size()) // self._page_size
            if slots is not None and num_pages:
                # With `swa`, one kernel has allocated in both groups.
                self._note({group: slots, SECOND: swa[1][slots]} if swa else {group: slots}, num_pages)
        return slots

    def _note(self, slots: dict[int, Tensor], num_pages: int) -> None:
        if self._radix:
            for group, own in slots.items():
                self._unread.setdefault(group, []).append(own)
            if max(map(len, self._unread.values())) >= _MAX_UNREAD:
                self._copy_slots()
        if self._preparing:
            batch, writes_all = self._preparing
            count = min(num_pages, len(batch.reqs)) if writes_all else num_pages
            self._scrub({group: self._to_scrub(own, count, writes_all) for group, own in slots.items()})

    def _to_scrub(self, slots: Tensor, count: int, writes_all: bool) -> DeviceIds:
        """Picks so many of the new pages. If all slots are written, those that are partly filled come first.

        A result whose length depended on the slots would make the host wait for them.
        """
        size = self._page_size
        rows = slots % size
        if writes_all:
            rows = 2 * rows + (slots.roll(1 - size) == slots + size - 1)
        firsts = rows.topk(count, largest=False, sorted=False).indices
        return DeviceIds((slots[firsts] // size).long())
