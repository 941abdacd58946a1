"""Copies of blocks in staging, and batches that are read in pieces."""

import ctypes
import random

import pytest
import torch

from kvguard import KVPool
from kvguard.kernels import Job, bind
from kvguard.layout.staging import StagingPlanner
from kvguard.sidecar.checker import _described, _packed
from kvguard.sidecar.copies import BlockCopies
from kvguard.sidecar.notices import PackedJob, PoolSpec
from kvguard.sidecar.remote_pool import RemoteJob, RemotePool
from tests.caches import DIMS, Paged, request


def layers_in_one_tensor():
    memory = torch.randn(2, 9, 4, 3, 16, 40)  # kv, block, head, layer, token, and a padded row
    layers = {f"layers.{index}": memory[:, :, :, index, :, 2:34] for index in range(3)}
    return KVPool.from_tensors(layers, "kv block head token dim")


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda order=order: Paged(request(48), [7, 3, 5], order=order).pool
            for order in (
                DIMS,
                "block head token kv dim",
                "head kv block dim token",
                "dim token head kv block",
            )
        ),
        layers_in_one_tensor,
        lambda: KVPool.from_tensors(
            {"a": torch.randint(255, (9, 16, 656), dtype=torch.uint8)}, "block token dim", "fp8_ds_mla"
        ),
    ],
)
def test_a_copy_has_the_digest_and_the_findings_of_its_source(make):
    pool, memory = make(), torch.zeros(1 << 20, dtype=torch.uint8)
    layout, copies, _ = StagingPlanner(pool.layout).plan(4)
    for place, block in enumerate([7, 3, 5, 0]):
        for buffer, source, stride, target, length, _ in copies:
            own = torch.empty(0, dtype=torch.uint8).set_(pool.buffers[buffer])
            memory[target + place * length :][:length] = own[source + block * stride :][:length]
    theirs = pool.scan([7, 3, 5, 0], digest=True)
    ours = KVPool(layout, [memory.untyped_storage()]).scan(range(4), digest=True)
    assert ours.digest == theirs.digest
    assert [(each.layer, each.token, each.nan) for each in ours.findings] == [
        (each.layer, each.token, each.nan) for each in theirs.findings
    ]


@pytest.mark.parametrize("seed", range(20))
def test_the_pieces_of_a_job_add_up_to_its_one_read(seed):
    """Jobs have gaps, some of the layers, blocks that follow each other, copied blocks and NaN."""
    rng, size = random.Random(seed), random.Random(seed).choice([1, 16])
    memory = torch.randn(3, 2, 40, size, 2, 8, generator=torch.Generator().manual_seed(seed))
    memory.view(-1)[rng.sample(range(memory.numel()), 8)] = torch.nan
    pool = KVPool.from_tensors([list(layer) for layer in memory], "block token head dim")
    blocks = rng.choice([rng.sample(range(40), 30), [*range(20, 35), *range(15)]])
    bounds = sorted(rng.sample(range(30 * size + 1), 8))
    job = Job(blocks, bounds, tuple(sorted(rng.sample(range(3), rng.randint(1, 3)))), True)
    (whole,) = pool.pass_one([job], False)()
    hits = pool._backend.locate(job)

    copies = BlockCopies(pool)
    copied = {block: copies.take(block) for block in rng.sample(blocks, 3)}
    memory[:, :, list(copied)] = 7
    remote = RemotePool(pool.layout, PoolSpec.model_validate(_described(pool)), 4 * pool.layout.block_bytes)
    staging = torch.zeros(remote.staging_bytes, dtype=torch.uint8)
    backend = bind(remote.staged, [staging.untyped_storage()], 1)
    own = RemoteJob(remote, PackedJob(_packed(blocks), _packed(bounds), b"", job.layers, True, True), copied)
    for piece in own.pieces():
        wanted = own.blocks[piece.start : piece.stop]
        (sources, _), targets = remote.descriptors(wanted, job.layers, piece.copy, staging.data_ptr())
        for (source, length, _), (target, *_) in zip(sources.tolist(), targets.tolist(), strict=True):
            ctypes.memmove(target, source, length)
        own.add(*own.scan(piece, backend))
    result = own.result()
    assert (result.by_range, result.by_layer) == (whole.by_range, whole.by_layer)
    assert sorted(result.hits) == sorted(hits)
