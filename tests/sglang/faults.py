"""Damages a server's cache when a request's id asks for it.

An id is `FAULT:VALUE:RANK:anything`. The value is a number, or `donor` for the KV of the last request whose
id began so. The rank may be `all`.

- `source` strikes a prefill server after the forward pass, `sealed` after its last send has begun, and
  `transit` and `state` a decode server on arrival.
  Each spares a request that is tried again, unless `-always` follows.
- `latest` strikes a request's latest token, once it has generated two.
- `cached` strikes the radix cache's copy of the request's prompt, `cached-late` two of its last pages, `host`
  all of HiCache's pages on the host, and `free` the free pages. With `-state` after them, `cached`
  and `host` strike all recurrent states.
- `positions`, `norm` and `mlp` make the model compute wrongly from then on: they add to its positions, and
  multiply the output of its first norm or its second MLP.
- `bug` plants one of `engine_bugs` in SGLang's bookkeeping, or with `none` repairs it.
- `late` has every check answer so many seconds after it began, as on a busy GPU.
- `slow` adds so many seconds to each step.
- With `unretried` in an id, the prefill server aborts the request's retry.
"""

import os
import time
from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.disaggregation.decode import DecodeTransferQueue
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.common import match_kv_cache
from sglang.srt.mem_cache.device_pool_info import DevicePoolInfo
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import get_parallel

from kvguard.kernels.cpu import CpuBackend
from kvguard.pool import KVPool
from kvguard.testing import shifted_positions
from tests.sglang import engine_bugs
from tests.wrapping import wrap

TOKEN = 40  # that a fault strikes, or the last one if there are fewer
_ORDERS = (
    "cached",
    "cached-late",
    "cached-state",
    "host",
    "host-state",
    "free",
    "positions",
    "norm",
    "mlp",
    "bug",
    "late",
    "slow",
    "steps",
    "nothing",
)

_donor, _shifts = [], ExitStack()


def install():
    wrap(Scheduler, "run_batch", _after_forward)
    wrap(Scheduler, "_add_request_to_queue", _on_intake)
    wrap(DecodeTransferQueue, "_commit_transfer_to_req", _on_arrival)
    wrap(Scheduler, "_send_kv", _after_send)
    wrap(Scheduler, "__init__", _after_warm_up)
    wrap(Scheduler, "init_tp_model_worker", _refuse_chunked_prefixes)
    if "UNKNOWN_POOL" in os.environ:
        wrap(MHATokenToKVPool, "__init__", _disguise_pool)
    for target in os.environ.get("BREAK", "").split():  # methods of kvguard's, each with `@RANK` or for all
        name, _, rank = target.partition("@")
        owner, _, method = name.rpartition(".")
        wrap(resolve_name(owner), method, _raise_on, rank)


def _raise_on(rank, original, *arguments, **options):
    if not rank or int(rank) == get_parallel().tp_rank:
        raise ZeroDivisionError
    return original(*arguments, **options)


def _value(req, fault):
    name, value, rank, *_ = (*req.rid.split(":"), "", "")
    is_again = req.retraction_count or "-recompute-" in req.rid
    is_asked = name == f"{fault}-always" or (name == fault and not is_again)
    return value if is_asked and rank in ("all", str(get_parallel().tp_rank)) else None


def _buffers(scheduler):
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    pool = getattr(pool, "full_kv_pool", pool)
    return getattr(pool, "kv_buffer", None) or [*pool.k_buffer, *pool.v_buffer]


def _first_layer(scheduler):
    return scheduler.tp_worker.model_runner.model.model.layers[0]


def _slots(scheduler, req):
    return scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : len(req.origin_input_ids)].long()


def _strike(scheduler, req, value):
    slots = _slots(scheduler, req)
    if value == "donor":
        for buffer, theirs in zip(_buffers(scheduler), _donor, strict=True):
            buffer[slots] = theirs[: len(slots)]
    else:
        _fill(_buffers(scheduler), slots[: TOKEN + 1][-1], value)


def _fill(buffers, slots, value):
    for buffer in buffers[1:]:
        buffer[slots] = float(value)


def _disguise_pool(original, cache, *arguments, **options):
    """The pool seems to be of a class that kvguard has never heard of, which describes only its keys."""
    original(cache, *arguments, **options)
    pages = SimpleNamespace(
        buffers=cache.k_buffer,
        page_size=cache.page_size,
        page_bytes=cache.k_buffer[0][: cache.page_size].nbytes,
    )
    info = DevicePoolInfo(
        pool_name=PoolName.KV,
        indices_from_pool=PoolName.KV,
        layer_ids=cache.model_layer_ids,
        buffer_info=pages,
    )
    described = [info] if os.environ["UNKNOWN_POOL"] == "with pages" else []
    cache.__class__ = type("NewPool", (type(cache),), {"get_device_pool_infos": lambda _: described})


def _after_warm_up(original, scheduler, *arguments, **options):
    original(scheduler, *arguments, **options)
    for page in map(int, os.environ.get("DIRTY_PAGES", "").split()):
        _fill(_buffers(scheduler), page * scheduler.page_size, "nan")


def _refuse_chunked_prefixes(original, scheduler):
    """On a GPU, MLA attends to a long prefix in chunks. A decode server's flashinfer raises at that."""

    def refuse(layer, _, arguments):
        batch = arguments["forward_batch"]
        if batch.forward_mode.is_extend() and not layer.disable_chunked_prefix_cache:
            raise AttributeError("a decode server has no buffers for a chunked prefix")

    original(scheduler)
    if scheduler.server_args.disaggregation_mode == "decode":
        for layer in scheduler.tp_worker.model_runner.model.modules():
            if hasattr(layer, "disable_chunked_prefix_cache"):
                layer.disable_chunked_prefix_cache = False
                layer.register_forward_pre_hook(refuse, with_kwargs=True)


def _start_late(start, seconds, backend, jobs, in_background):
    wait = start(backend, jobs, in_background)
    return (lambda: time.sleep(seconds) or wait()) if in_background else wait


def _after_forward(original, scheduler, batch, *rest):
    result = original(scheduler, batch, *rest)
    for req in batch.reqs if batch.forward_mode.is_extend() else ():
        # After a later chunk, the token might already have been sent.
        if req.prefix_len <= TOKEN < req.extend_end and (value := _value(req, "source")):
            _strike(scheduler, req, value)
        if "unretried-recompute-" in req.rid:
            req.request_finish(FINISH_ABORT())
    for req in batch.reqs:
        if len(req.output_ids) >= 2 and (value := _value(req, "latest")):
            row = scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
            _fill(_buffers(scheduler), row[len(req.origin_input_ids)].long(), value)
    return result


def _after_send(original, scheduler, req, end_idx, *rest, **options):
    if end_idx == len(req.origin_input_ids) and (value := _value(req, "sealed")):
        _strike(scheduler, req, value)
    original(scheduler, req, end_idx, *rest, **options)


def _on_arrival(original, queue, decode_req):
    scheduler, req = queue.scheduler, decode_req.req
    if req.rid.startswith("donor"):
        _donor[:] = [buffer[_slots(scheduler, req)] for buffer in _buffers(scheduler)]
    if value := _value(req, "transit"):
        _strike(scheduler, req, value)
    if value := _value(req, "state"):
        scheduler.req_to_token_pool.mamba_pool.mamba_cache.conv[0][1, req.kv.mamba_pool_idx, 0] = float(value)
    original(queue, decode_req)


def _on_intake(original, scheduler, req, *rest, **options):
    """The request that carries such an order is then cut to one token, so that it meets no fault itself."""
    tree, size = scheduler.tree_cache, scheduler.page_size
    if value := _value(req, "cached"):
        match_kv_cache(req, tree)
        _fill(_buffers(scheduler), tree.prefix_device_indices(req)[TOKEN], value)
    if value := _value(req, "cached-late"):
        match_kv_cache(req, tree)
        _fill(_buffers(scheduler), tree.prefix_device_indices(req)[[-200, -20]], value)
    if value := _value(req, "host"):
        for pool in (each.host_pool for each in tree.cache_controller.mem_pool_host.entries):
            pool.kv_buffer[1, 1, :, 0] = float(value)
    if value := _value(req, "cached-state"):
        scheduler.req_to_token_pool.mamba_pool.mamba_cache.conv[0][1, 1:, :32] = float(value)
    if value := _value(req, "host-state"):
        pools = (each.host_pool for each in tree.cache_controller.mem_pool_host.entries)
        next(pool for pool in pools if hasattr(pool, "conv_buffer")).conv_buffer[0][:, 1] = float(value)
    if value := _value(req, "free"):
        pages = scheduler.token_to_kv_pool_allocator.free_pages[1:]
        _fill(_buffers(scheduler), (pages[:, None] * size + torch.arange(size)).flatten(), value)
    if value := _value(req, "positions"):
        _shifts.close()
        if int(value):
            _shifts.enter_context(shifted_positions(_first_layer(scheduler).self_attn.rotary_emb, int(value)))
    if factor := _value(req, "norm"):
        layer = _first_layer(scheduler)
        norm = getattr(layer, "input_layernorm", None) or layer.operator_norm
        norm.register_forward_hook(lambda _, __, own: float(factor) * own)
    if times := _value(req, "mlp"):
        _shifts.close()
        mlp = scheduler.tp_worker.model_runner.model.model.layers[1].mlp
        _shifts.enter_context(mlp.register_forward_hook(lambda _, __, own: float(times) * own))
    if bug := _value(req, "bug"):
        _shifts.close()
        if bug != "none":
            _shifts.enter_context(getattr(engine_bugs, bug)())
    if seconds := _value(req, "late"):
        _shifts.close()
        if float(seconds):
            late = partial(_start_late, CpuBackend.start, float(seconds))
            _shifts.enter_context(patch.object(CpuBackend, "start", lambda *given: late(*given)))
            _shifts.enter_context(patch.object(KVPool, "is_async", True))
    if seconds := _value(req, "slow"):
        _shifts.close()
        layer = _first_layer(scheduler)
        _shifts.enter_context(layer.register_forward_hook(lambda *_: time.sleep(float(seconds))))
    if req.rid == "crash":
        raise ZeroDivisionError
    if req.rid.startswith("steps:"):
        print("steps so far:", scheduler.forward_ct, flush=True)
    if req.rid.split(":")[0] in _ORDERS:
        req.origin_input_ids = req.origin_input_ids[:1]  # the next stage of a pipeline gets the original
        req.origin_input_ids[0], req.prefix_len, req.skip_radix_cache_insert = 3, 0, True
    original(scheduler, req, *rest, **options)
