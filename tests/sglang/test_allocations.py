"""When kvguard reads the ids of SGLang's pages, which on a GPU is a wait for the step in flight."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from kvguard.integrations.sglang.allocations import Allocations


def allocations_that_tell(told, page_size=1, splits_prefills=False):
    allocator = SimpleNamespace(page_size=page_size)
    radix = SimpleNamespace(allocated=lambda group, pages: told.append(pages.tolist()))
    patcher = SimpleNamespace(wrap=lambda *_: None)
    return Allocations([allocator], radix, told.append, splits_prefills, nullcontext(), patcher)


@pytest.mark.parametrize("is_read_sooner", [False, True])
def test_cached_pages_are_read_after_their_step_and_in_order_with_the_allocations(is_read_sooner):
    allocations = allocations_that_tell(told := [])
    allocations._note(0, torch.tensor([3, 4]), None)
    allocations.defer(7, lambda: told.append("cached"))
    allocations._note(0, torch.tensor([3]), None)
    allocations.computed(6)
    assert told == []
    if not is_read_sooner:
        allocations.computed(7)
        assert told == [[3, 4], "cached"]
    allocations.read()
    assert told == [[3, 4], "cached", [3]]


@pytest.mark.parametrize(("splits_prefills", "scrubbed"), [(False, [2]), (True, [1, 2])])
def test_a_page_that_a_prefill_fills_is_scrubbed_only_if_it_may_be_read_half_written(
    splits_prefills, scrubbed
):
    allocations = allocations_that_tell(told := [], 4, splits_prefills)
    allocations._prepare_batch("prepare_for_extend", lambda: allocations._note(0, torch.arange(4, 10), None))
    assert told == [[1, 2], {0: scrubbed}]
