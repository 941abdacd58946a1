"""Loaded into a server's workers with --worker-extension-cls. It wraps vLLM's own classes, not kvguard's.

A request is damaged if its id names a fault. With several ranks, only the last one's cache is.
"""

import os
import re
import time
from contextlib import ExitStack, suppress

import numpy as np
import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlBaseConnector, base_worker
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker

from kvguard.agents.execution import background
from kvguard.integrations.common.request import Filled
from kvguard.integrations.vllm import attach
from kvguard.integrations.vllm.hook_table import TABLE
from kvguard.kernels.cpu import CpuBackend
from kvguard.pool import KVPool
from kvguard.testing import shifted_positions
from tests import triton_interpreter
from tests.later_release import rename_as_asked
from tests.quiet import let_gloo_sleep, let_nixl_sleep
from tests.vllm import engine_bugs, older_kernels
from tests.vllm.on_cpu import convert_block_size, host_tiers, let_mooncake_run
from tests.wrapping import wrap

let_nixl_sleep()
let_gloo_sleep()
let_mooncake_run()
older_kernels.install()
triton_interpreter.speed_up()
# Triton's interpreter samples with this, and raises on a row of NaN, for which a GPU gives some index.
np.nanargmax = np.argmax

if os.environ.get("CONVERTS_CPU_BLOCKS"):
    base_worker.NixlBaseConnectorWorker.post_process_device_kv_on_receive = convert_block_size

LAYER = 2
VALUES = "nan", "finite", "foreign"
foreign, new_requests = [], {}  # a block of the request that is named so; block tables by id
shifts, own_tokens = ExitStack(), {}
planted = ExitStack()
for_next_arrival = []  # a router gives vLLM ids of its own
for_all_arrivals = []
workers, tensors, beginning, clock = [], [], [], {"seconds": 0, "steps": 0, "in_flight": 0}


def around(owner):
    return lambda wrapper: wrap(owner, wrapper.__name__, wrapper)


def _with_late_results(stock, backend, jobs, in_background):
    """The results lag as a GPU's do, and each rank's by another time."""
    wait, seconds = stock(backend, jobs, in_background), 0.2 * get_tp_group().rank_in_group
    return (lambda: time.sleep(seconds) or wait()) if in_background else wait


if os.environ.get("LATE_RESULTS"):
    KVPool.is_async = True
    wrap(CpuBackend, "start", _with_late_results)


@torch.inference_mode()
def spoil(blocks, value):
    """With nan, with finite values that are not the right ones, or with a block of another prompt.

    Zero cleans every layer.
    """
    if value in ("zero", "foreign"):
        for layer, other in zip(tensors, foreign or tensors, strict=True):
            layer[blocks] = 0 if value == "zero" else other
    elif get_tp_group().is_last_rank:
        layer = tensors[LAYER % len(tensors)]
        if layer.element_size() == 1:  # fp8, whose top bit is its sign
            layer.view(torch.uint8)[blocks] = (
                0x7F if value == "nan" else layer.view(torch.uint8)[blocks] ^ 0x80
            )
        else:
            layer[blocks] = {"nan": torch.nan, "finite": layer[blocks].flip(1) * -9}[value]


@around(NixlBaseConnector)
def register_kv_caches(stock, connector, caches):
    stock(connector, caches)
    tensors[:] = [tensor for tensor in caches.values() if tensor.shape[2] > 1]  # no recurrent state
    if os.environ.get("DIRTY_WARM_UP"):
        spoil([5], "nan")


@around(Worker)
def execute_model(stock, worker, step):
    beginning[:] = step.scheduled_new_reqs
    new_requests.update((each.req_id, each.block_ids) for each in beginning if "remember" in each.req_id)
    if not tensors:  # it has no NIXL connector
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        tensors[:] = [each.kv_cache for each in layers if torch.is_tensor(getattr(each, "kv_cache", None))]
    if any("crash" in each.req_id for each in beginning):
        raise ZeroDivisionError
    began = time.perf_counter()
    output = stock(worker, step)
    for request in step.scheduled_new_reqs:
        if "latches" in request.req_id:
            spoil_part("ssm", "nan", request.block_ids)
        if "not-reset" in request.req_id:  # as a kernel leaves it that took the request for a running one
            leave_stale_inputs(request.block_ids)
    spoil_own_tokens(step)
    clock["in_flight"] = max(clock["in_flight"], getattr(step, "in_flight", 0))
    if step.total_num_scheduled_tokens:
        clock.update(seconds=clock["seconds"] + time.perf_counter() - began, steps=clock["steps"] + 1)
    return output


@torch.inference_mode()
def spoil_own_tokens(step):
    """A request named `nan-at-token-N` gets NaN there once. That token must be in its first blocks."""
    for request in step.scheduled_new_reqs:
        if (found := re.search(r"nan-at-token-(\d+)", request.req_id)) and request.req_id not in own_tokens:
            own_tokens[request.req_id] = [request.block_ids[0], int(found[1]), request.num_computed_tokens]
    for request_id in own_tokens.keys() & step.num_scheduled_tokens.keys():
        table, token, before = own = own_tokens[request_id]
        own[2] += step.num_scheduled_tokens[request_id]
        if before <= token < own[2]:
            size = workers[0].vllm_config.cache_config.block_size
            if get_pp_group().is_first_rank:
                tensors[1][table[token // size], :, token % size] = torch.nan


@around(NixlBaseConnector)
def wait_for_save(stock, connector):
    for request in beginning:
        if request.sampling_params.max_tokens > 1:  # the decoder's request has the same id
            continue
        if "nan-at-source" in request.req_id:
            spoil([table[1] for table in request.block_ids], "nan")
        if "other-state" in request.req_id:
            reverse_states(request.block_ids)
        if "nan-in-tail" in request.req_id:
            with torch.inference_mode():
                tensors[LAYER][request.block_ids[0][-1], :, -1, -1] = torch.nan  # V of the block's last slot
    beginning.clear()
    stock(connector)


@around(NixlBaseConnector)
def get_transfer_results(stock, connector, finished):
    arriving = dict(connector.connector_worker._recving_metadata)
    results = stock(connector, finished)
    for name in results.finished_recving:
        if name in arriving:
            spoil_if_named(name, arriving[name].local_block_ids)
            spoil_part_if_named(name, arriving[name].local_block_ids)
    return results


@torch.inference_mode()
def spoil_part(part, value, tables):
    """Damages the first value of one kind of cache, in a request's last block that its last layer has."""
    config, groups = workers[0].vllm_config, workers[0].model_runner.kv_cache_config.kv_cache_groups
    modules = config.compilation_config.static_forward_context
    by_layer = {
        name: table for group, table in zip(groups, tables, strict=True) for name in group.layer_names
    }
    wants_state = part in ("conv", "ssm")
    *_, name = (
        name
        for name, module in modules.items()
        if name in by_layer
        and not getattr(module, "kv_sharing_target_layer_name", None)
        and isinstance(module.kv_cache, tuple) == wants_state
    )
    cache = modules[name].kv_cache[part == "ssm"] if wants_state else modules[name].kv_cache
    block = cache[[each for each in by_layer[name] if each][-1]]
    if get_tp_group().is_last_rank and get_pp_group().is_last_rank:
        block[(0,) * block.dim()] = torch.nan if value == "nan" else 77


def leave_stale_inputs(tables):
    groups = workers[0].model_runner.kv_cache_config.kv_cache_groups
    modules = workers[0].vllm_config.compilation_config.static_forward_context
    for group, table in zip(groups, tables, strict=True):
        for cache in (modules[name].kv_cache for name in group.layer_names):
            if isinstance(cache, tuple):
                with torch.inference_mode():
                    cache[0][table[0], 0, 0] = 1


@torch.inference_mode()
def reverse_states(tables):
    """Gives each head of each recurrent state the values of another."""
    groups = workers[0].model_runner.kv_cache_config.kv_cache_groups
    modules = workers[0].vllm_config.compilation_config.static_forward_context
    for group, table in zip(groups, tables, strict=True):
        for cache in (modules[name].kv_cache for name in group.layer_names):
            if isinstance(cache, tuple):
                cache[1][table[0]] = cache[1][table[0]].flip(0)


def spoil_part_if_named(name, tables):
    if found := re.search("(nan|finite)-in-(conv|ssm|last-layer)", name):
        spoil_part(found[2], found[1], tables)


def spoil_if_named(name, tables):
    for value in (*(each for each in VALUES if f"{each}-on-the-way" in name), *for_next_arrival):
        spoil([table[-2] for table in tables if len(table) > 1], value)
    for_next_arrival.clear()
    for value in for_all_arrivals:
        spoil(list(tables[0]), value)


def spoil_arrivals(kind):
    """Damages what any connector's asynchronous load has brought, before the guard hears of it."""

    @around(kind)
    def get_transfer_results(stock, connector, finished):
        results = stock(connector, finished)
        for name in results.finished_recving:
            if request := attach._rank and attach._rank.guard._decode._requests.get(name):
                spoil_if_named(name, request.tables)
                groups = attach._rank.guard._cache._specs
                loaded = [
                    own[: request.num_tokens // g.block_size]
                    for own, g in zip(request.tables, groups, strict=True)
                ]
                spoil_part_if_named(name, loaded)
        return results


spoil_arrivals(getattr(mooncake_connector, "MooncakeBaseConnector", mooncake_connector.MooncakeConnector))
if store := os.environ.get("SPOIL_LOADS_OF"):
    spoil_arrivals(KVConnectorFactory.get_connector_class_by_name(store))


@around(Worker)
def load_model(stock, worker, **options):
    stock(worker, **options)
    workers.append(worker)
    if os.environ.get("UNCALLED_NORM"):
        worker.get_model().spare_norm = torch.nn.LayerNorm(4)


rename_as_asked(TABLE)  # again, for the methods that were wrapped above


class Faults:
    """Called through /collective_rpc."""

    def plant(self, bug=""):
        """Takes a name in `engine_bugs`, or nothing to repair vLLM. With one rank, the scheduler is here."""
        planted.close()
        if bug:
            planted.enter_context(getattr(engine_bugs, bug)())

    def warm_up(self):
        """Takes a step that no scheduler has planned, as vLLM does at its start unless it is eager."""
        self.execute_model(SchedulerOutput.make_empty())

    def step_clock(self):
        """Of the steps that computed something, without their sampling."""
        return clock

    def unmap_and_wake(self, method):
        """A CPU worker itself unmaps nothing. Says if the link to the sidecar is a new one."""
        before = attach._rank.guard._checker.link
        with suppress(RuntimeError):
            self.sleep() if method == "sleep" else self.discard(("kv_cache",))
        self.wake_up()
        return attach._rank.guard._checker.link is not before

    def lend_cache_under_a_check(self):
        """Does what a weight update does when memory is short. Says if that waited for the check."""
        background.submit(lambda: time.sleep(0.3))
        guard = attach._rank.guard
        guard.filled([Filled("r", 0, [1, 2])])
        self.model_runner.extensible_kv_cache.release_physical()
        was_over = guard.is_idle()
        background.drain(60)
        self.model_runner.extensible_kv_cache.recommit()
        return was_over

    def backends(self):
        return sorted({pool.backend for pool in attach._rank.guard._cache.pools})

    def blocks_of(self, name):
        """Takes a request whose id has "remember" in it."""
        return next(tables[0] for request_id, tables in reversed(new_requests.items()) if name in request_id)

    def spoil_part_of(self, name, part, value):
        """Takes a request whose id has "remember" in it, and damages the state that was its prefix hit."""
        tables = next(own for each, own in reversed(new_requests.items()) if name in each)
        spoil_part(part, value, [table[:-1] for table in tables])

    def shift_positions(self, tokens):
        """With 0 the model computes rightly again."""
        shifts.close()
        if int(tokens):
            (rotary,) = (
                own for name, own in workers[0].get_model().named_modules() if name.endswith(".rotary_emb")
            )
            shifts.enter_context(shifted_positions(rotary, int(tokens)))

    def multiply_mlp(self, factor):
        """Changes no weight. With 1 the model computes rightly again."""
        shifts.close()
        mlp = workers[0].get_model().model.layers[1].mlp
        shifts.enter_context(mlp.register_forward_hook(lambda _, __, output: float(factor) * output))

    def spoil_mixed_batches(self):
        """A step with several requests loses one MLP. `multiply_mlp` undoes this."""
        shifts.close()
        shifts.enter_context(engine_bugs.a_mixed_batch_is_wrong(workers[0].get_model().model.layers[1].mlp))

    def negate_first_norm(self):
        """Changes no weight, so the model's fingerprint stays the same."""
        norm = workers[0].get_model().model.layers[0].input_layernorm
        norm.register_forward_hook(lambda _, __, output: -output)

    def stop_zeroing(self):
        runner = workers[0].model_runner
        runner._zero_block_ids = lambda blocks: None
        if zeroer := getattr(runner, "kv_block_zeroer", None):
            zeroer.zero_block_ids = lambda blocks: None

    def spoil_next_arrival(self, value):
        for_next_arrival.append(value)

    def spoil_all_arrivals(self, *values):
        for_all_arrivals[:] = values

    def take_foreign_block(self, block):
        foreign[:] = [layer[int(block)].clone() for layer in tensors]

    @torch.inference_mode()
    def spoil_host_tier(self, value):
        """Damages every chunk that the offloading connector has in host memory."""
        (host,) = (each.view(torch.float32) for each in host_tiers)
        if value == "foreign":
            host[:] = torch.stack(foreign).flatten(1)
        else:
            host[:, LAYER] = torch.nan if value == "nan" else host[:, LAYER] * -9

    def spoil_blocks(self, value, *blocks):
        spoil(list(map(int, blocks)) or slice(1, None), value)
