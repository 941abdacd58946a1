"""The checks of a radix cache's pages, with no engine."""

import random
from array import array

import numpy as np
import pytest
import torch

from kvguard.agents.execution import background
from kvguard.agents.reporter import Reporter
from kvguard.integrations.common import bad_prefixes
from kvguard.integrations.common.bad_prefixes import BadPrefixes
from kvguard.integrations.common.block_checks import PLACES
from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer
from kvguard.integrations.common.content_keys import content_keys
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.radix_cache import Prefix, RadixCacheGuard
from kvguard.integrations.common.rounds import Rounds
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.start import create_guard
from kvguard.integrations.common.stores import Store, StorePlan
from kvguard.kernels.cpu import CpuBackend
from kvguard.pool import Part
from tests.integrations.pair import held_up
from tests.integrations.small_engine import DEVICE

HOST = Store("host", is_shared=False)


class Cache:
    def __init__(self, page_size=1, pages=64, store=None, window=None, device="cpu", **settings):
        torch.manual_seed(0)
        self.kv = torch.randn(2, pages, page_size, 2, 8, device=device)
        self.page_size, self.store = page_size, store
        layers = [CacheLayer(str(n), 0, Part(own, "block token head dim")) for n, own in enumerate(self.kv)]
        pools = WorkerPools(layers, [CacheGroup(page_size, window=window)], separate_pools=True)
        own = GuardSettings(**{"policy": "fail", "sweep_bytes_per_second": 0, **settings})
        self.free, stores = [], StorePlan([store] if store else [])
        self.boundary = ErrorBoundary(own, "worker")
        self.worker = create_guard(pools, own, self.boundary, stores)
        self.guard = RadixCacheGuard(
            self.worker,
            page_size,
            lambda _: np.array(self.free, int),
            own,
            Reporter((), None, None),
        )

    def prefix(self, pages, name="a"):
        return Prefix(name, [np.array(pages)], range(len(pages) * self.page_size))

    def fill(self, pages):
        self.guard.allocated(0, np.array(pages))
        self.guard.cached(self.prefix(pages), 0)
        self.guard.computed(0)
        self.worker.drain()

    def hit(self, pages):
        """Returns the action, and the tokens before the first bad page."""
        self.guard.next_step()
        self.guard.hit(self.prefix(pages), 0, self.store)
        return [(each.decision.action, each.good_tokens) for each in self.guard.rejections()]

    def load(self, source, pages):
        self.kv[:, pages] = source
        self.guard.allocated(0, np.array(pages), is_loaded=True)

    def sweep(self):
        self.guard.computed(0)
        self.worker.drain()


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_changed_page_is_found_at_its_token_and_only_by_those_who_use_it(
    counts, monkeypatch, backend, page_size
):
    monkeypatch.setenv("KVGUARD_BACKEND", backend)
    cache = Cache(page_size, device=DEVICE if backend == "triton" else "cpu")
    cache.fill(pages := [9, 3, 4, 20, 1])
    assert cache.hit(pages) == []
    cache.kv[1, 20, -1, 1, 7] += 1
    assert cache.hit(pages[:3]) == []
    assert cache.hit(pages) == [("fail", 3 * page_size)]
    assert cache.hit(pages) == [("recompute", 3 * page_size)]  # a page that is known to be bad is a miss
    assert counts.by("checks", "kept_digest") == {"ok": 2, "corrupt": 1}


def test_a_prefix_with_more_pages_than_there_are_positions_is_checked_to_its_end(counts):
    pages = random.Random(0).sample(range(1, 4000), 2 * PLACES + 9)
    (cache := Cache(pages=4000)).fill(pages)
    cache.kv[0, pages[PLACES + 5], 0, 0, 0] = torch.nan
    assert cache.hit(pages) == [("fail", PLACES + 5)]
    assert counts.incidents()[0].token == PLACES + 5


def test_under_observe_each_later_hit_on_a_bad_page_gets_an_incident(counts):
    (cache := Cache(policy="observe")).fill([1, 2])
    cache.kv[0, 2] += 1
    for _ in range(3):
        cache.hit([1, 2])
        cache.worker.drain()
    assert [each.kind for each in counts.incidents()] == ["late_write", "known_bad", "known_bad"]


@pytest.mark.parametrize("is_damaged", [True, False])
def test_a_doubted_load_is_settled_by_its_recomputation(counts, is_damaged):
    (cache := Cache(store=Store("service"))).fill([1, 2])
    stored = cache.kv[:, [1, 2]] * 1.001
    stored[0, 1] *= -1 if is_damaged else 1
    cache.load(stored, [3, 4])
    assert (cache.hit([3, 4]), counts.incidents()) == ([("recompute", 0)], [])
    cache.worker.recomputed("a", [[1, 2]])
    assert [each.kind for each in counts.incidents()] == (["bad_reload"] if is_damaged else [])
    assert cache.hit([3, 4]) == ([("recompute", 0)] if is_damaged else [])


def test_nan_in_the_page_of_the_padding_is_zeroed_and_is_no_finding(counts):
    (cache := Cache()).kv[:, 0] = torch.nan
    cache.worker.sweep(SweepRound({}, {}))
    cache.worker.drain()
    assert (counts.incidents(), bool(cache.kv.isfinite().all())) == ([], True)


def test_a_page_is_digested_only_once_its_step_is_over(counts):
    cache = Cache()
    cache.guard.cached(cache.prefix([1, 2]), step=5)
    cache.guard.computed(4)
    assert cache.hit([1, 2]) == []
    cache.kv[:, 2] += 1
    cache.guard.computed(5)
    assert cache.hit([1, 2]) == []
    assert counts.by("checks", "kept_digest") == {"unverified": 1, "ok": 1}


def test_a_page_that_is_allocated_again_under_a_slow_check_is_no_alarm(counts):
    (cache := Cache(policy="observe")).fill([1, 2])
    with held_up():
        cache.hit([1, 2])
        cache.guard.allocated(0, np.array([2]))
        cache.kv[:, 2] = torch.nan
    cache.worker.drain()
    assert counts.by("unverified", "kept_digest") == {"cache_changed": 1}
    assert not counts.incidents()


def test_an_allocation_that_is_told_late_is_asked_for_before_a_difference_counts(counts):
    (cache := Cache(policy="observe")).fill([1, 2])
    cache.guard.hears_late(lambda: cache.guard.allocated(0, np.array([2])), lambda work: work())
    with held_up():
        cache.hit([1, 2])
        cache.kv[:, 2] += 1
    cache.worker.drain()
    assert (counts.by("unverified", "kept_digest"), counts.incidents()) == ({"cache_changed": 1}, [])


def test_a_page_that_is_filled_with_nan_is_a_finding_and_then_a_miss(counts):
    cache = Cache()
    cache.kv[0, 2, 0, 0, 0] = torch.inf
    cache.fill([1, 2, 3])
    assert [(each.kind, each.blame) for each in counts.incidents()] == [("non_finite", "worker")]
    assert cache.hit([1, 2, 3]) == [("recompute", 1)]


def test_a_hit_on_a_page_whose_digest_is_under_way_waits_for_what_that_finds(counts):
    cache = Cache()
    cache.kv[0, 2, 0, 0, 0] = torch.nan
    with held_up():
        cache.guard.cached(cache.prefix([1, 2]), 0)
        cache.guard.computed(0)
        cache.guard.next_step()
        cache.guard.hit(cache.prefix([1, 2]), 0, None)
    assert [each.good_tokens for each in cache.guard.rejections()] == [1]
    assert len(counts.incidents()) == 1


def test_nan_in_one_page_costs_its_neighbours_in_the_same_read_neither_their_hit_nor_their_records(counts):
    cache = Cache(store=HOST)
    cache.kv[0, 3] = torch.nan
    with held_up():
        cache.guard.cached(cache.prefix([1, 2, 3]), 0)
        cache.guard.computed(0)
        cache.guard.next_step()
        cache.guard.hit(cache.prefix([1, 2]), 0, None)
    background.drain(60)
    assert (cache.guard.rejections(), counts.by("checks", "kept_digest")["ok"]) == ([], 1)
    cache.worker.drain()
    cache.load(cache.kv[:, [1, 2]] + 1, [5, 6])
    assert cache.hit([5, 6]) == [("recompute", 0)]
    assert [each.kind for each in counts.incidents()] == ["non_finite", "bad_reload"]


def test_a_change_whose_pass_two_fails_is_found_by_the_next_read(counts, monkeypatch):
    (cache := Cache()).fill([1, 2])
    cache.kv[0, 2] = torch.nan
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "locate", lambda *_: [])
        cache.hit([1, 2])
    assert (cache.hit([1, 2]), [each.kind for each in counts.incidents()]) == ([("fail", 1)], ["late_write"])


def test_the_sweep_reaches_every_cached_page_and_no_free_one(counts, sweep_clock):
    cache = Cache(pages=400, sweep_bytes_per_second=1 << 20)
    for page in range(1, 400):
        cache.fill([page])
    cache.free = [5]
    cache.kv[:, [5, 399]] += 1
    for _ in range(12):
        sweep_clock.next_round()
        cache.sweep()
    assert [list(each.bad_blocks) for each in counts.incidents()] == [[399]]


def test_a_page_that_the_sweep_finds_bad_names_those_who_still_hold_it(sweep_clock):
    (cache := Cache(page_size=4, sweep_bytes_per_second=1 << 20)).fill([1, 2, 3, 4])
    cache.kv[:, [2, 4]] += 1
    sweep_clock.next_round()
    cache.sweep()
    cache.guard.allocated(0, np.array([4]))
    tables = {"holds it": [1, 2], "shorter": [1], "its next owner": [1, 4]}
    found = cache.guard.holders(cache.prefix(pages, name) for name, pages in tables.items())
    assert found == [("holds it", 2, 4)]
    assert not cache.guard.swept_bad


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_load_is_compared_by_its_content_in_whatever_pages(counts, page_size):
    (cache := Cache(page_size, store=HOST)).fill([1, 2, 3])
    saved = cache.kv[:, [1, 2, 3]]
    cache.load(saved, [9, 7, 8])
    assert cache.hit([9, 7, 8]) == []
    cache.load(saved[:, [0, 2, 1]], [4, 5, 6])
    assert cache.hit([4, 5, 6]) == [("recompute", page_size)]
    assert [(each.kind, each.blame) for each in counts.incidents()] == [("bad_reload", "store")]
    assert counts.by("checks", "store_load") == {"ok": 1, "corrupt": 1}


def test_a_load_whose_pages_are_allocated_again_under_a_slow_check_is_no_alarm(counts):
    (cache := Cache(store=HOST, policy="observe")).fill([1, 2])
    cache.load(cache.kv[:, [1, 2]], [3, 4])
    with held_up():
        cache.hit([3, 4])
        cache.guard.allocated(0, np.array([4]))
        cache.kv[:, 4] += 1
    cache.worker.drain()
    assert counts.by("unverified", "store_load") == {"cache_changed": 1}


def test_the_stored_version_is_not_forgotten_before_a_later_one(counts, monkeypatch):
    monkeypatch.setattr(StorePlan, "capacity", lambda *_: 1024)
    (cache := Cache(pages=700, store=HOST)).fill([1, 2])
    saved = cache.kv[:, [1, 2]]

    def fill_others(name):
        cache.guard.allocated(0, pages := np.arange(10, 610))
        cache.guard.cached(cache.prefix(pages)._replace(namespace=name), 0)
        cache.guard.computed(0)
        cache.worker.drain()

    fill_others("a")
    cache.fill([3, 4])  # the same tokens, with other values
    fill_others("b")
    cache.load(saved, [5, 6])
    assert cache.hit([5, 6]) == []
    assert counts.by("checks", "store_load") == {"ok": 1}


def test_a_hit_is_not_ok_if_a_page_that_it_left_to_another_in_its_step_is_bad(counts):
    (cache := Cache()).fill([1, 2, 3])
    cache.kv[:, 1] += 1
    cache.guard.next_step()
    with held_up():
        for name, pages in {"a": [1, 2], "b": [1, 2, 3]}.items():
            cache.guard.hit(cache.prefix(pages, name), 0, None)
    assert [each.decision.request_id for each in cache.guard.rejections()] == ["a", "b"]
    assert counts.by("checks", "kept_digest") == {"corrupt": 1, "unverified": 1}


def test_a_bad_page_behind_the_window_stops_no_request(counts):
    (cache := Cache(window=2)).fill([1, 2, 3, 4])
    cache.kv[:, 2] += 1
    assert cache.hit([1, 2, 3, 4]) == []
    assert cache.hit([1, 2, 3]) == [("fail", 1)]


def test_a_version_that_filled_while_checks_were_off_is_no_alarm(counts):
    (cache := Cache(store=HOST)).fill([1, 2])
    on = cache.guard.controls
    cache.guard.controls = on.model_copy(update={"enabled": False})
    cache.fill([3, 4])
    cache.guard.controls = on
    cache.load(cache.kv[:, [3, 4]], [5, 6])
    assert cache.hit([5, 6]) == [("recompute", 0)]
    assert (counts.by("unverified", "store_load"), counts.incidents()) == ({"other_writer": 1}, [])


def test_a_content_key_is_stable_and_covers_all_before_it():
    keys = content_keys([5, 6, 7, 8, 9], "", 2).tolist()
    assert keys == [0xCDC485CC6E0C9FA0, 0x633D7DA424A59A63]  # they are stored
    assert content_keys([6, 5, 7, 8], "", 2)[1] != keys[1] != content_keys([5, 6, 7, 8], "a", 2)[1]


def test_only_requests_with_a_bad_prefix_move_and_they_move_again_if_it_goes_bad_again():
    (bad := BadPrefixes()).add("", array("q", [1, 2, 3]))
    assert [bad.suffix(*each) for each in [("", [1, 2]), ("", [1, 2, 4]), ("other", [1, 2, 3])]] == [""] * 3
    first = bad.suffix("", [1, 2, 3, 4])
    assert first == bad.suffix("", [1, 2, 3]) != ""
    assert bad.suffix(first, [1, 2, 3]) == ""
    bad.add(first, [1, 2, 3])
    assert bad.suffix("", [1, 2, 3]) == first + bad.suffix(first, [1, 2, 3]) != first


def test_past_the_limit_of_bad_prefixes_every_request_moves_once(monkeypatch):
    monkeypatch.setattr(bad_prefixes, "MAX_PREFIXES", 4)
    bad = BadPrefixes()
    for token in range(5):
        bad.add("", [token])
    moved = bad.suffix("", [0])
    assert moved == bad.suffix("", [99]) != ""
    assert bad.suffix(moved, [0]) == ""


def test_a_page_is_scrubbed_although_the_windows_smaller_pool_has_no_such_page():
    full, window = torch.zeros(64, 4, 2, 8), torch.zeros(8, 4, 2, 8)
    layers = [
        CacheLayer(str(n), n, Part(own, "block token head dim")) for n, own in enumerate((full, window))
    ]
    pools = WorkerPools(layers, [CacheGroup(4), CacheGroup(4, window=8)], separate_pools=True)
    guard = create_guard(
        pools, settings := GuardSettings(policy="recompute"), ErrorBoundary(settings, "worker")
    )
    full[40] = torch.nan
    guard.allocated({0: [40], 1: [3]}, ())
    assert not full.isnan().any()


def test_a_healthy_sweep_does_not_ask_the_device_for_its_free_pages(counts):
    cache = Cache(sweep_bytes_per_second=1 << 20)
    cache.guard._free_pages = None
    cache.fill([3, 4])
    for _ in range(3):
        cache.guard._rounds = Rounds()
        cache.sweep()
    assert counts.by("checks", "kept_digest").keys() == {"ok"}
