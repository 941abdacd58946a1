import pytest
import torch

from kvguard import KVPool
from tests.caches import DIMS


@pytest.mark.parametrize("layers", [1, 9])
def test_answers_ignore_the_thread_count(cpu_loop, layers):
    """The pool is large enough for several threads to be started."""
    blocks = 600 // layers
    values = torch.randn(2, blocks, 16, 8, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    tensors = {f"layers.{layer}": values.roll(layer, 1) for layer in range(layers)}
    tensors["layers.0"][1, 5, 3, 2, 1] = torch.nan
    tensors[f"layers.{layers - 1}"][0, blocks - 1, 0, 0, 0] = torch.inf
    one, *others = (
        KVPool.from_tensors(tensors, DIMS, threads=threads).scan(range(blocks), 16 * blocks - 7, digest=True)
        for threads in (1, 2, 3, 16)
    )
    assert [finding.block for finding in one.findings] == [5, blocks - 1]
    assert others == [one] * 3
