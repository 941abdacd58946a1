import numpy as np
import pytest
import torch

from kvguard import KVPool, Watch
from kvguard.agents.work_queue import drain_all
from tests.agents.test_not_blocking import held_up
from tests.agents.transfers import outcome
from tests.caches import DIMS, Paged, bits, request


@pytest.mark.parametrize("zero", [False, True])
def test_dirty_recycled_blocks_are_found_and_zeroed_only_when_asked(zero):
    cache = Paged(request(), [7, 3, 9])  # the last block's tail holds NaN
    clean_block = bits(cache.tensors["layers.0"])[:, 3].clone()
    cache.put(torch.inf, layer=3, token=0)
    watch = Watch(cache.pool, zero=zero)
    verdict = watch.recycled([7, 3, 9])
    assert (*outcome(verdict), verdict.kind) == ("corrupt", "worker", [7, 9], "stale_block")
    assert watch.recycled_async([7, 3, 9]).result().status == ("ok" if zero else "corrupt")
    assert torch.equal(bits(cache.tensors["layers.0"])[:, 3], clean_block)


def test_what_cannot_be_scanned_is_not_ok():
    watch = Watch(Paged(request(), [7, 3, 9], format="opaque").pool)
    assert [watch.recycled(blocks).reason for blocks in ([0], [])] == ["opaque", "empty"]


class TestKeptDigests:
    @pytest.fixture
    def cache(self):
        cache = Paged(request(tokens=96), [1, 2, 3, 4, 5, 6])
        cache.watch = Watch(cache.pool)
        assert cache.watch.keep_async(cache.blocks).result().status == "ok"
        return cache

    def test_a_prefix_hit_is_compared_with_what_was_kept(self, cache):
        assert cache.watch.prefix_hit([3, 1]).status == "ok"
        cache.flip(layer=2, token=40)
        assert outcome(cache.watch.prefix_hit([1, 2, 3])) == ("corrupt", "worker", [3])
        cache.watch.recycled([3])
        assert outcome(cache.watch.prefix_hit([1, 2, 3])) == ("unverified", "not_kept", [])

    def test_a_block_with_nan_is_reported_and_not_kept(self, cache):
        cache.put(torch.nan, layer=0, token=0)
        assert outcome(cache.watch.keep([1, 2])) == ("corrupt", "worker", [1])
        assert [digest is None for digest in cache.watch.digests([1, 2])] == [True, False]

    def test_a_reload_with_no_digest_is_not_ok(self, cache):
        assert cache.watch.reloaded([1], [None]).reason == "not_kept"

    def test_a_sweep_keeps_its_budget_goes_round_and_reports_a_fault_once(self, cache):
        block = cache.pool.layout.block_bytes
        cache.flip(layer=0, token=70)
        verdicts = [cache.watch.sweep(2 * block + 99) for _ in range(6)]
        assert [verdict.scanned_bytes for verdict in verdicts] == [2 * block] * 6
        assert [verdict.bad_blocks for verdict in verdicts] == [[], [], [5], [], [], []]
        assert cache.watch.prefix_hit([5]).status == "corrupt"
        with pytest.raises(ValueError, match="must hold a block"):
            cache.watch.sweep(block - 1)

    @pytest.mark.parametrize("kept_again", [False, True])
    def test_a_block_that_is_rightly_rewritten_during_a_sweep_is_no_alarm(self, cache, kept_again):
        with held_up():
            sweeping = cache.watch.sweep_async(1 << 30)
            cache.watch.forget([2])
            cache.flip(layer=0, token=20)
            cache.flip(layer=0, token=95)
            if kept_again:
                cache.watch.keep([2])
        assert sweeping.result().bad_blocks == [6]

    def test_a_block_that_is_taken_back_while_it_is_digested_is_not_kept(self, cache):
        with held_up():
            keeping = cache.watch.keep_async([2])
            cache.watch.recycled([2])
        assert (keeping.result().reason, cache.watch.digests([2])) == ("cache_changed", [None])

    def test_they_take_under_a_thousandth_of_even_a_small_models_pool(self):
        pool = KVPool.from_tensors(
            {f"{i}": torch.zeros(2, 50, 16, 1, 64, dtype=torch.bfloat16) for i in range(4)}, DIMS
        )
        table = Watch(pool)._watched.tables[pool]
        arrays = [own for own in vars(table).values() if isinstance(own, np.ndarray) and own.strides[0]]
        assert 0 < sum(own.nbytes for own in arrays) <= 50 * pool.layout.block_bytes / 1000


def test_a_block_that_got_a_new_owner_meanwhile_is_neither_reported_nor_zeroed():
    cache = Paged(request(), [7, 3, 9])
    watch = Watch(cache.pool, zero=True)
    with held_up():
        checking = watch.tail_async(cache.blocks, 40)
        watch.forget([9])
        cache.put(1.0, layer=0, token=45)
    assert (checking.result().reason, cache.row(layer=0, token=45)[0]) == ("cache_changed", 1)


def test_groups_in_memory_of_their_own_have_block_ids_of_their_own():
    caches = [Paged(request(tokens=16, seed=group), [3], group=group) for group in (0, 1)]
    watch = Watch([cache.pool for cache in caches])
    assert [watch.keep([3], group=group).status for group in (0, 1)] == ["ok", "ok"]
    caches[0].flip(layer=0, token=0)
    assert watch.sweep(1 << 30).bad_blocks_by_group == {0: [3]}


@pytest.mark.parametrize("zero", [False, True])
def test_a_scrub_is_over_before_the_new_owner_writes(zero, tmp_path):
    cache = Paged(request(), [7, 3, 9])  # the last block's tail holds NaN
    with held_up():
        scrub = Watch(cache.pool, zero=zero, evidence=tmp_path).scrub([3, 9])
        assert cache.pool.scan([9]).clean == zero
        cache.put(torch.nan, layer=0, token=16)
    assert (*outcome(scrub.result()), scrub.result().kind) == ("corrupt", "worker", [9], "stale_block")
    drain_all(60)
    assert not list(tmp_path.iterdir()), "the blocks hold another user's tokens by then"


@pytest.mark.parametrize("last_layer", [39, 20])
def test_clean_blocks_are_kept_after_more_nan_than_a_check_counts(last_layer):
    cache = torch.zeros(40, 80, 4, 1, 8)
    cache[:, :50] = cache[: last_layer + 1, 60] = torch.nan
    watch = Watch(KVPool.from_tensors(list(cache), "block token head dim"))
    assert watch.keep(range(80)).bad_blocks == [*range(50), 60]
    assert watch.prefix_hit([*range(50, 60), *range(61, 80)]).status == "ok"


def test_impossible_scales_name_no_block_that_was_taken_back():
    cache = Paged(request(tokens=32), [7, 3])
    watch = Watch(cache.pool, kv_scales={"layers.0": 0.0})
    with held_up():
        keeping = watch.keep_async([7, 3])
        watch.forget([7])
    assert (keeping.result().kind, keeping.result().bad_blocks) == ("config_mismatch", [3])
