"""Lets SGLang's official wheel serve on a CPU, guarded or not. It replaces only what needs a GPU."""

import multiprocessing
import os
import runpy
import sys
import time

import tests.sglang.absent  # noqa: F401

# isort: split
import sglang.srt.entrypoints.http_server
import sglang.srt.managers.tp_worker
import sglang.srt.model_executor.model_runner
import sglang.srt.models.registry  # noqa: F401
import torch
from prometheus_client import values
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.disaggregation.nixl import transport
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.managers import scheduler
from sglang.srt.mem_cache.pool_host import common, mamba, mha
from sglang.srt.utils import numa_utils

from kvguard.integrations.sglang.hook_table import TABLE
from tests.later_release import rename_as_asked
from tests.wrapping import wrap


def serve(arguments):
    """Runs in a forked process, as `python -m sglang.launch_server` would."""
    from tests.quiet import let_gloo_sleep, let_nixl_sleep
    from tests.sglang import faults

    let_nixl_sleep()
    let_gloo_sleep()
    transport._mem_kind, transport._nixl_device_id = lambda _: "DRAM", lambda _: 0
    numa_utils.init_threads_binding = lambda **_: "0"  # it wants a NUMA node for each rank
    # Data-parallel attention needs these two.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    GroupCoordinator.all_to_all_single = GroupCoordinator._all_to_all_single
    for method in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        wrap(TorchNativeAttnBackend, method, _read_windows_where_they_are_written)
    _let_hicache_run()
    _let_checkpoints_run()
    faults.install()
    if every := os.environ.get("RETRACT_EVERY"):  # SGLang reads its own variables for this as it is imported
        scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, int(every)
    wrap(scheduler.Scheduler, "on_idle", _sleep_when_idle)
    if "--enable-metrics" in arguments:  # The tests have imported this before SGLang could set its folder.
        values.ValueClass = values.MultiProcessValue()
    rename_as_asked(TABLE)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    sys.argv = ["sglang", *arguments]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _sleep_when_idle(original, own):
    """An idle scheduler spins, and here many share a few cores."""
    original(own)
    requests = own.ipc_channels.recv_from_tokenizer  # which only the first rank has
    if requests and own.is_fully_idle():
        requests.poll(100)
    else:
        time.sleep(0.002)


def _read_windows_where_they_are_written(original, backend, query, output, k, v, slots, *rest, **options):
    """This backend reads a window's layers at the slots of the full ones. The audit rightly reports that."""
    if backend.use_sliding_window_kv_pool and options["sliding_window_size"] is not None:
        slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots)
    return original(backend, query, output, k, v, slots, *rest, **options)


def _let_hicache_run():
    def copy(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, destination in zip(src_layers, dst_layers, strict=True):
            destination[dst_indices] = source[src_indices]

    def empty_page(pool):
        return torch.zeros(
            2 * pool.layer_num * pool.page_size * pool.head_num * pool.head_dim, dtype=pool.dtype
        )

    def to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
        for number, layer in enumerate(src_ptrs):
            host = dst_ptrs[number // dst_ptrs[0].shape[1]]
            pages = layer[src_indices].unflatten(0, (-1, page_size))
            host[dst_indices[::page_size] // page_size, number % host.shape[1]] = pages

    def to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
        for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
            layer[dst_indices] = host[src_indices[::page_size] // page_size, layer_id].flatten(0, 1)

    for pool in (mha, mamba):
        pool.transfer_kv_all_layer_direct_lf_pf, pool.transfer_kv_per_layer_direct_pf_lf = to_host, to_device
    mha.transfer_kv_direct, mha.MHATokenToKVPoolHost.get_dummy_flat_data_page = copy, empty_page
    common._cuda_host_register = common._cuda_host_unregister = lambda *_, **__: None


def _let_checkpoints_run():
    """On a GPU a hybrid saves its states in extra slots, and so can overlap its steps."""
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    mamba_hook.supports_mamba_cache_extra_buffer = lambda *_: True
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
