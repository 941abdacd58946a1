"""Runs vLLM's extensible KV cache on a CPU. Pages of the host stand in for those that CUDA's driver maps.

To read a part that is not mapped ends the process, as it would on a GPU.
"""

import ctypes
import mmap

import torch
from vllm.config import VllmConfig
from vllm.utils import extensible_tensor
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache

from tests.wrapping import wrap

_libc, _PROT_NONE = ctypes.CDLL(None), 0


class HostDriver:
    def __init__(self):
        self._reserved = []

    def reserve(self, size):
        self._reserved.append(memory := mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        self.unmap(address := ctypes.addressof(ctypes.c_char.from_buffer(memory)), size)
        return address

    def set_access(self, address, size, _):
        assert not _libc.mprotect(
            ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
        )

    def unmap(self, address, size):
        span = ctypes.c_void_p(address), ctypes.c_size_t(size)
        assert not _libc.madvise(*span, mmap.MADV_DONTNEED) | _libc.mprotect(*span, _PROT_NONE)

    def uint8_tensor(self, address, size, _):
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)

    def granularity(self, *_):
        return mmap.PAGESIZE

    def nothing(self, *_):
        """The host has no contexts, and no handles for its pages."""

    ensure_context = create = map = release = free_reserved = nothing


def install():
    driver = HostDriver()
    extensible_tensor.get_vmm_driver = lambda: driver
    torch.accelerator.current_device_index = lambda: 0
    CPUWorker.extensible_kv_cache_unsupported_reason = lambda _: None
    ExtensibleKVCache.committable_blocks = lambda cache: cache.capacity_blocks // 2
    wrap(VllmConfig, "_resolve_extensible_kv_cache", _turn_on)
    wrap(extensible_tensor.ExtensibleTensor, "__init__", _as_if_on_a_gpu)
    wrap(CPUWorker, "compile_or_warm_up_model", _with_half_the_blocks)


def _turn_on(original, config):
    config.cache_config.enable_extensible_kv_cache = True


def _as_if_on_a_gpu(original, tensor, size, device, **options):
    original(tensor, size, "cuda:0", **options)


def _with_half_the_blocks(original, worker):
    """On a GPU, the warm-up measures how much of the reserved capacity there is memory for."""
    return original(worker)._replace(
        num_kv_blocks=worker.model_runner.extensible_kv_cache.capacity_blocks // 2
    )
