import pytest
import torch

from kvguard import Watch
from tests.agents.transfers import outcome
from tests.caches import Paged, bits, request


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
