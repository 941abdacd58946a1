"""Stands in for the little that keeps offloading, Mooncake and unlike block sizes from running on a CPU."""

import ctypes
import os
from itertools import product

import torch
from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

host_tiers = []  # each is [chunk, layer, byte]


class CopyWorker(OffloadingWorker):
    """Copies with memmove, where vLLM's own has a CUDA kernel. A chunk is one block."""

    def __init__(self, caches, host):
        self._caches, self._host, self._finished = caches, host, []
        host_tiers.append(host)

    def submit_store(self, job_id, device, chunks):
        return self._copy(job_id, device, chunks, lambda here, there, size: ctypes.memmove(there, here, size))

    def submit_load(self, job_id, chunks, device, expedited=False):
        return self._copy(job_id, device, chunks, ctypes.memmove)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Every copy is over when it is submitted."""

    make_compute_wait = wait

    def _copy(self, job_id, device, chunks, move):
        if hasattr(device, "ptrs"):
            copies, first = zip(device.ptrs.tolist(), device.sizes.tolist(), strict=True), 0
            for count, refs in zip(device.group_block_counts, self._caches.group_data_refs, strict=True):
                for ref, chunk in product(refs, chunks.block_ids[first : first + count]):
                    address, size = next(copies)
                    move(address, self._host[chunk, ref.tensor_idx].data_ptr(), size)
                first += count
        else:  # 0.32 gives block ids instead
            for layer, each in enumerate(self._caches.tensors):
                for block, chunk in zip(device.block_ids, chunks.block_ids, strict=True):
                    move(
                        each.tensor[block].data_ptr(),
                        self._host[chunk, layer].data_ptr(),
                        self._host.shape[2],
                    )
        self._finished.append(TransferResult(job_id, True))
        return True


def _get_worker(spec, caches):
    shape = spec.num_chunks, len(caches.tensors), caches.tensors[0].page_size_bytes
    if not isinstance(spec, TieringOffloadingSpec):
        return CopyWorker(caches, torch.zeros(shape, dtype=torch.int8))
    own = {"num_segments": 32} if hasattr(SharedOffloadRegion, "_map_segments") else {}
    sizes = {"kv_bytes_per_chunk": spec.kv_bytes_per_chunk, "cpu_page_size": spec.cpu_page_size_per_worker}
    spec.region = SharedOffloadRegion(spec._engine_id, spec.num_chunks, rank=0, **sizes, **own)
    return CopyWorker(
        caches, spec.region.create_next_worker_view(shape[1] * shape[2]).unflatten(1, shape[1:])
    )


CPUOffloadingSpec.get_worker = _get_worker


def let_mooncake_run():
    """It asks for the current GPU, and its bootstrap server would listen on every interface."""
    if not os.environ.get("WITH_MOONCAKE"):
        return
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as own

    stock = own.MooncakeBootstrapServer
    own.MooncakeBootstrapServer = lambda _, port: stock("127.0.0.1", port)
    torch.accelerator.current_device_index = lambda: 0
    type(current_platform).set_device = classmethod(lambda *_: None)


def convert_block_size(worker, ratio, arrivals, convert=True):
    """vLLM's own takes a page for rows of tokens. The CPU backend's has K as [element, token], and then V."""
    for cache in worker.device_kv_caches.values():
        _, heads, size, width = cache.shape
        for _, blocks, _ in arrivals:
            k, v = cache[blocks].view(len(blocks), ratio, heads, 2, -1).unbind(3)
            k = k.unflatten(-1, (width // 2, -1)).permute(0, 2, 3, 1, 4)
            cache[blocks] = torch.stack([k.flatten(2), v.transpose(1, 2).flatten(2)], 2).view(
                -1, heads, size, width
            )
