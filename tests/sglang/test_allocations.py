"""When kvguard reads the ids of SGLang's pages, which on a GPU is a wait for the step in flight."""

import random
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.sglang.allocations import Allocations


def allocations_that_tell(told, page_size=1, splits_prefills=False):
    allocator = SimpleNamespace(state=None)
    scheduler = SimpleNamespace(page_size=page_size, forward_ct=7, token_to_kv_pool_allocator=allocator)
    guard = SimpleNamespace(allocated=lambda pages, to_load: told.append(pages))
    settings = SimpleNamespace(overlap=SimpleNamespace(enable_two_batch_overlap=splits_prefills))
    with patch("kvguard.integrations.sglang.allocations.get_exec", lambda: settings):
        return Allocations(
            scheduler,
            [CacheGroup(page_size)],
            lambda group, pages: told.append(pages.tolist()),
            guard,
            nullcontext(),
            SimpleNamespace(wrap=lambda *_: None),
        )


def scrubbed(slots, num_pages, num_requests, is_prefill, **options):
    allocations = allocations_that_tell(told := [], 4, **options)
    batch = SimpleNamespace(reqs=[None] * num_requests)
    allocations._prepare_batch(is_prefill, lambda: allocations._note({0: slots}, num_pages), batch)
    (pages,) = told
    return pages[0]


@pytest.mark.parametrize("is_read_sooner", [False, True])
def test_cached_pages_are_read_after_their_step_and_in_order_with_the_allocations(is_read_sooner):
    allocations = allocations_that_tell(told := [])
    allocations._note({0: torch.tensor([3, 4])}, 2)
    allocations.defer(lambda: told.append("cached"))
    allocations._note({0: torch.tensor([3])}, 1)
    allocations.computed(6)
    assert told == []
    if not is_read_sooner:
        allocations.computed(7)
        assert told == [[3, 4], "cached"]
    allocations.catch_up()
    assert told == [[3, 4], "cached", [3]]


@pytest.mark.parametrize(("splits_prefills", "pages"), [(False, [2]), (True, [1, 2])])
def test_a_page_that_a_prefill_fills_is_scrubbed_only_if_it_may_be_read_half_written(splits_prefills, pages):
    assert sorted(scrubbed(torch.arange(4, 10), 2, 1, True, splits_prefills=splits_prefills)) == pages


@pytest.mark.parametrize("seed", range(20))
def test_every_new_page_that_is_partly_filled_is_scrubbed_and_no_page_in_use(seed):
    source = random.Random(seed)
    free, slots, new, partly_filled = source.sample(range(1, 99), 98), [], set(), set()
    for _ in range(num_requests := source.randint(1, 6)):
        start, count = source.randrange(4), source.randint(1, 14)
        table = [free.pop() for _ in range(-(-(start + count) // 4))]
        slots += [4 * table[token // 4] + token % 4 for token in range(start, start + count)]
        new |= set(table[bool(start) :])
        partly_filled |= new & {table[-1]} if (start + count) % 4 else set()
    assert partly_filled <= set(scrubbed(torch.tensor(slots), len(new), num_requests, True)) <= new
    assert set(scrubbed(torch.tensor(slots), len(new), num_requests, False)) == new


@pytest.mark.parametrize("is_prefill", [False, True])
def test_the_host_does_not_look_at_the_pages_that_it_has_scrubbed(is_prefill):
    """A tensor on this device has no values, so any look at them raises."""
    assert len(scrubbed(torch.arange(4, 10, device="meta"), 2, 2, is_prefill)) == 2
