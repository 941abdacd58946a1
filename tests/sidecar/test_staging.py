"""Copies of blocks in staging, and staging that a late read may still write to."""

import json

import pytest
import torch

from kvguard import KVPool
from kvguard.layout.staging import StagingPlanner
from kvguard.sidecar.staging import Staging
from kvguard.transport import TransferError
from kvguard.transport.peer import Peer
from tests.caches import DIMS, Paged, request
from tests.servers import eventually, frozen
from tests.sidecar.worker import worker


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
    layout, copies = StagingPlanner(pool.layout).plan(len(memory))
    for place, block in enumerate([7, 3, 5, 0]):
        for buffer, source, stride, target, length in copies:
            own = torch.empty(0, dtype=torch.uint8).set_(pool.buffers[buffer])
            memory[target + place * length :][:length] = own[source + block * stride :][:length]
    theirs = pool.scan([7, 3, 5, 0], digest=True)
    ours = KVPool(layout, [memory.untyped_storage()]).scan(range(4), digest=True)
    assert ours.digest == theirs.digest
    assert [(each.layer, each.token, each.nan) for each in ours.findings] == [
        (each.layer, each.token, each.nan) for each in theirs.findings
    ]


def test_a_slot_whose_read_timed_out_is_not_used_until_the_bytes_have_landed(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")  # a one-sided read does not wait for the worker
    staging = Staging(1 << 16, 1 << 30, timeout=60)
    with worker("prefill", f"ipc://{tmp_path}/nobody") as process:
        peer = Peer.model_validate_json(json.dumps(process.call("offer")[0]))
        staging.nixl.connect(peer.agent)

        def read(buffer):
            staging.read(peer.name, peer.descriptors(["layers.0"], [7])[:1], "DRAM", buffer, [0])
            buffer.is_held = False
            buffer.read.wait()

        first, second, *_ = staging.buffers
        read(first)
        staging.timeout = 0.2
        with frozen(process):
            with pytest.raises(TransferError, match="did not answer"):
                read(second)
            assert [buffer.number for buffer in staging.free_buffers()] == [0, 2, 3]
            assert (staging.is_awaited(peer.name), bool(second.memory.any())) == (True, False)
        eventually(lambda: len(staging.free_buffers()) == 4)
        assert torch.equal(second.memory, first.memory)
