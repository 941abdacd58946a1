"""Follows the pages that SGLang allocates. Their ids are on the device, and are read as late as they can."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import CacheGuard, WorkerGuard
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.radix_cache import Array
from kvguard.integrations.common.sidecar_guard import SidecarGuard
from kvguard.integrations.sglang.formats import SECOND
from kvguard.integrations.sglang.introspect import allocators, on_host
from kvguard.kernels import DeviceIds

_MAX_UNREAD = 256  # allocations


class Allocations:
    """`tell` hears of the pages and slots of these groups. `guard` scrubs pages before a step writes them."""

    def __init__(
        self,
        scheduler: Any,
        groups: Sequence[CacheGroup],
        tell: Callable[[int, Array], None] | None,
        guard: WorkerGuard,
        boundary: ErrorBoundary,
        patcher: Patcher,
    ) -> None:
        self._scheduler = scheduler
        self._page_size = scheduler.page_size
        self._sizes = [1 if group.holds == "state" else self._page_size for group in groups]  # of a page
        self._listeners = [tell] if tell else []
        if isinstance(guard, SidecarGuard):
            self._listeners.append(guard.reallocated)
            guard.hears_late(self.catch_up)
        self._guard = guard
        self._boundary = boundary
        self._unread: dict[int, list[Tensor]] = {}  # slots, by cache group
        self.deferred: deque[tuple[int, Callable[[], object]]] = deque()  # each with its step
        # Attention may then read a page of which a later micro-batch writes the rest.
        self._splits_prefills = get_exec().overlap.enable_two_batch_overlap
        self._preparing: tuple[Any, bool] | None = None  # a batch, and whether it writes all its new slots
        # A page of one token is written whole before it is read, so its stale bytes cannot matter.
        scrubs = self._page_size > 1 and isinstance(guard, CacheGuard)
        for group, (spec, allocator) in enumerate(zip(groups, allocators(scheduler), strict=False)):
            if spec.holds == "state" and self._listeners:
                patcher.wrap(allocator, "MambaSlotAllocator.alloc", self._allocate_states)
            elif spec.holds == "tokens" and (self._listeners or scrubs):
                for method in ("alloc", "alloc_extend", "alloc_decode"):
                    name = f"PagedTokenToKVPoolAllocator.{method}"
                    patcher.wrap(allocator, name, self._allocate, group, allocator)
        if scrubs:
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
        (slots,), size = arrays(), self._sizes[group]
        for tell in self._listeners:
            tell(group, slots[slots % size == 0] // size)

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
                has_both = swa and len(self._sizes) > SECOND
                self._note({group: slots, SECOND: swa[1][slots]} if has_both else {group: slots}, num_pages)
        return slots

    def _allocate_states(self, original: Original) -> Any:
        slots = original()
        if slots is not None:
            with self._boundary:
                self._keep_unread({SECOND: slots})
        return slots

    def _keep_unread(self, slots: dict[int, Tensor]) -> None:
        for group, own in slots.items():
            self._unread.setdefault(group, []).append(own)
        if max(map(len, self._unread.values())) >= _MAX_UNREAD:
            self._copy_slots()

    def _note(self, slots: dict[int, Tensor], num_pages: int) -> None:
        if self._listeners:
            self._keep_unread(slots)
        if self._preparing:
            batch, writes_all = self._preparing
            count = min(num_pages, len(batch.reqs)) if writes_all else num_pages
            pages = {group: self._to_scrub(own, count, writes_all) for group, own in slots.items()}
            self._guard.allocated(pages, ())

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
