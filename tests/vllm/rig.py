"""vLLM's own scheduler and connector classes over real NIXL, stepped by hand, with a stand-in model.

The stand-in writes each token into the cache, and makes the next one from all that the cache then holds. So a
request's text is right exactly if its blocks were.
"""

import copy
import inspect
import os
import pickle
import time
import uuid
from collections import deque
from functools import partial

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from kvguard.integrations.vllm import attach
from kvguard.integrations.vllm.cached_blocks import _STEPS_IN_FLIGHT
from kvguard.integrations.vllm.rank import RankGuard
from kvguard.integrations.vllm.worker import _with_late_results
from tests.quiet import let_gloo_sleep, let_nixl_sleep
from tests.servers import free_port
from tests.vllm.servers import BLOCK, guarded

let_nixl_sleep()
let_gloo_sleep()

GARBAGE = 0


def template_of(model, blocks=64, **options):
    """A real engine with no connector. Rigs copy its configuration and the shape of its cache."""
    own = {
        "dtype": "float32",
        "max_model_len": 512,
        "max_num_batched_tokens": 128,
        "max_num_seqs": 16,
        "block_size": BLOCK,
        **options,
    }
    arguments = EngineArgs(
        model,
        skip_tokenizer_init=True,
        enforce_eager=True,
        num_gpu_blocks_override=blocks,
        kv_cache_memory_bytes=1 << 30,
        gpu_memory_utilization=0.05,
        distributed_executor_backend="uni",
        **own,
    )
    return EngineCore(arguments.create_engine_config(), UniProcExecutor, False)


def next_token(tokens):
    return 1 + int(np.dot(tokens, np.arange(1, len(tokens) + 1))) % 499


def right_text(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def _worker_connector(config, cache, is_guarded):
    """Calls kvguard's hooks by hand, since guarded and unguarded engines share this process."""
    arguments, attach._rank = (config, KVConnectorRole.WORKER, cache), None
    if is_guarded:
        attach._rank = attach._attach(config, True, partial(RankGuard, config))
    if attach._rank:
        attach._rank.audits_late = True
    return attach._create_connector(partial(KVConnectorFactory.create_connector, *arguments), *arguments)


class Engine:
    prompt_tokens = 0  # as vLLM counts them

    def __init__(self, template, transfer, overlap=False, **parallel):
        config = self.config = copy.copy(template.vllm_config)
        config.kv_transfer_config = KVTransferConfig(
            **transfer, kv_buffer_device="cpu", engine_id=uuid.uuid4().hex
        )
        config.scheduler_config, config.parallel_config = map(
            copy.copy, (config.scheduler_config, config.parallel_config)
        )
        config.scheduler_config.async_scheduling = overlap
        config.scheduler_config.disable_hybrid_kv_cache_manager = True  # which some connectors lack
        vars(config.parallel_config).update(parallel)
        self._hasher, self._depth, cache = (
            template.request_block_hasher,
            1 + overlap,
            template.scheduler.kv_cache_config,
        )
        modules = config.compilation_config.static_forward_context
        self.num_blocks, size = cache.num_blocks, config.cache_config.block_size
        self.cache = self._new_cache(len(modules), next(iter(modules.values())).kv_cache)
        is_guarded = "kvguard" in transfer["kv_connector_extra_config"] or "KVGUARD_ATTACH" in os.environ
        with set_current_vllm_config(config):
            self.worker = _worker_connector(config, cache, is_guarded)
            self.worker.register_kv_caches(dict(zip(modules, self.cache, strict=True)))
            kind = config.scheduler_config.get_scheduler_cls()
            self.scheduler = kind(config, cache, template.structured_output_manager, block_size=size)
        self.connector = self.scheduler.connector
        for each in getattr(self.connector, "_connectors", [self.connector]):
            if hasattr(own := getattr(each, "connector_scheduler", None), "side_channel_port"):
                own.side_channel_port = free_port()
        if is_guarded:
            attach._get_kv_connector(self.scheduler.get_kv_connector, self.scheduler)
        if handshake := self.worker.get_handshake_metadata():
            self.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})
        self._in_flight, self._tokens, self._aborted = deque(), {}, set()
        self.texts, self.finished, self.preemptions = {}, {}, 0
        self.request_ids = set()
        self.after_forward = lambda name, table: None
        self.rounding = lambda: 0  # is added to what a step writes, and changes no token

    def close(self):
        self.worker.shutdown()
        self.scheduler.shutdown()

    @property
    def values(self):
        """As [layer, block, head, token, element]. V is the second half of a head's bytes."""
        return self.cache.view(*self.cache.shape[:3], 2, BLOCK, -1)[:, :, :, 1]

    @property
    def guard(self):
        return self.worker.kvguard.rank.guard

    def add(self, name, prompt, max_tokens, params=None, salt=None, **options):
        sampling = SamplingParams(
            max_tokens=max_tokens, ignore_eos=True, extra_args={"kv_transfer_params": params}, **options
        )
        self.request_ids.add(name)
        self._tokens[name], self.texts[name] = list(prompt), []
        request = Request(name, list(prompt), sampling, None, cache_salt=salt, block_hasher=self._hasher)
        self.scheduler.add_request(request)

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        self.texts.pop(name)
        if name in self.scheduler.requests and self.status(name) == "FINISHED_LENGTH_CAPPED":
            self._aborted.add(name)  # its response may be held back for its seal

    def status(self, name):
        return self.scheduler.requests[name].status.name

    @property
    def is_idle(self):
        return not (self.scheduler.has_requests() or self._in_flight)

    def step(self):
        """With overlap, a step's output reaches the scheduler after the next has been scheduled."""
        if scheduled := self.scheduler.has_requests():
            step = self.scheduler.schedule()
            self.preemptions += len(step.preempted_req_ids or ())
            output = self._execute(step)
            if hooks := getattr(self.worker, "kvguard", None):
                output = _with_late_results(hooks.rank, lambda: output)
            self._in_flight.append((step, output))
        if self._in_flight and (len(self._in_flight) == self._depth or not scheduled):
            step, output = self._in_flight.popleft()
            output = output.get_output() if hasattr(output, "get_output") else output
            for batch in self.scheduler.update_from_output(step, output).values():
                for output in pickle.loads(pickle.dumps(batch.outputs)):
                    if stats := output.prefill_stats:
                        self.prompt_tokens += stats.num_prompt_tokens
                    if output.request_id in self._aborted:  # as vLLM's front end does
                        continue
                    self.texts[output.request_id] += output.new_token_ids
                    if output.finish_reason is not None:
                        self.finished[output.request_id] = output

    def drain(self):
        deadline = time.monotonic() + 120  # only a bound on a hang
        while not self.is_idle:
            assert time.monotonic() < deadline, "the engine never became idle"
            self.step()

    def take_more_steps(self):
        """The guard remembers who began on cached blocks in the last steps, since a verdict may yet come.

        These requests fill no block, so they start no digest of their own.
        """
        for _ in range(_STEPS_IN_FLIGHT // (BLOCK // 2) + 1):
            self.add("later", [1], BLOCK // 2)
            self.drain()

    def churn(self, names, rng):
        """Sixteen at a time, from more stems than the cache holds. A tenth are aborted at some step."""
        live, waiting = {}, iter(names)
        stems = [rng.choices(range(1, 500), k=5 * BLOCK) for _ in range(16)]
        while True:
            while len(live) < 16 and (name := next(waiting, None)):
                own = rng.choices(range(1, 500), k=rng.choice((0, 1, 20)))
                prompt, count = rng.choice(stems)[: BLOCK * rng.randint(1, 5)] + own, rng.choice((2, 6, 70))
                live[name] = [prompt, count, rng.randint(0, 6) if rng.random() < 0.1 else -1]
                self.add(name, prompt, count)
            if not live:
                return self.drain()
            self.step()
            for name, (prompt, count, steps) in list(live.items()):
                live[name][2] -= 1
                if self.finished.pop(name, None):
                    assert self.texts.pop(name) == right_text(prompt, count), name
                    del live[name]
                elif steps == 0:
                    self.abort(name)
                    del live[name]

    def _new_cache(self, layers, like):
        return torch.zeros(layers, *like.shape, dtype=like.dtype)

    def _execute(self, step):
        worker, metadata = self.worker, pickle.loads(pickle.dumps(step.kv_connector_metadata))
        for name in step.finished_req_ids:
            self._tokens.pop(name, None)
        if (hooks := getattr(worker, "kvguard", None)) and hooks.rank.settings.sidecar:  # a worker's own hook
            hooks.rank.before_forward(getattr(metadata, "kvguard", None))
        worker.handle_preemptions(metadata)
        worker.bind_connector_metadata(metadata)
        if step.has_sync_kv_loads:
            worker.start_load_kv(None)
        sampled = [self._forward(name, count) for name, count in step.num_scheduled_tokens.items()]
        if not step.has_sync_kv_loads:
            worker.start_load_kv(None)
        worker.wait_for_save()
        results = worker.get_transfer_results(step.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_stats=worker.get_kv_connector_stats(),
            kv_connector_worker_meta=pickle.loads(pickle.dumps(worker.build_connector_worker_meta())),
        )
        worker.clear_connector_metadata()
        own = {"req_ids": (names := list(step.num_scheduled_tokens)), "sampled_token_ids": sampled}
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
            own["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        return ModelRunnerOutput(**own, kv_connector_output=output)

    def _forward(self, name, count):
        request, (table,) = self.scheduler.requests[name], self.scheduler.kv_cache_manager.get_block_ids(name)
        tokens = self._tokens.setdefault(name, list(request.prompt_token_ids))  # an audit's is not yet known
        del tokens[request.num_tokens + max(0, request.num_output_placeholders - 1) :]  # lost to a preemption
        stop = request.num_computed_tokens
        places, values = np.arange(stop - count, stop), self.values.numpy()
        written = np.array(tokens[stop - count : stop], np.float32)[:, None, None, None]
        written = written + np.float32(self.rounding() / 4)
        values[:, np.array(table)[places // BLOCK], :, places % BLOCK] = written
        self.after_forward(name, table)
        if stop < len(tokens):
            return []
        # As in attention, the slots past the last token are multiplied by zero.
        held = values[:, table[: -(-stop // BLOCK)]].mean((0, 2, 4)).reshape(-1)
        held = held[:stop] + (0 * held[stop:]).sum()
        tokens.append(next_token(held.astype(np.int64)) if np.isfinite(held).all() else GARBAGE)
        return tokens[-1:]


def after_more_steps(look, *engines):
    """Returns what `look` still finds once the engines' steps have taken the verdicts that were under way."""
    for _ in range(20):
        for engine in engines:
            engine.take_more_steps()
        if not (found := look()):
            break
    return found


class Pair:
    """A prefill engine, a decode engine, and a router."""

    def __init__(self, template, policy="recompute", overlap=False, connector=guarded, **extra):
        self.prefill, self.decode = (
            Engine(template, connector(role, policy, **extra), overlap)
            for role in ("kv_producer", "kv_consumer")
        )
        self._routed = {}

    def close(self):
        self.prefill.close()
        self.decode.close()

    def add(self, name, prompt, max_tokens=4, **options):
        self._routed[name] = prompt, max_tokens, options
        self.prefill.add(name, prompt, 1, {"do_remote_decode": True})

    def step(self):
        self.prefill.step()
        for name in self._routed.keys() & self.prefill.finished.keys():
            self.prefill.texts.pop(name)
            *request, options = self._routed.pop(name)
            self.decode.add(name, *request, self.prefill.finished.pop(name).kv_transfer_params, **options)
        self.decode.step()

    def abort(self, name):
        (self.prefill if self._routed.pop(name, None) else self.decode).abort(name)

    def until(self, condition):
        deadline = time.monotonic() + 120  # only a bound on a hang
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            self.step()
            if not any(each.scheduler.get_num_unfinished_requests() for each in (self.prefill, self.decode)):
                time.sleep(0.005)  # it may be waiting for a lease to end

    def drain(self):
        self.until(lambda: self.prefill.is_idle and self.decode.is_idle)

    def text(self, name, prompt, max_tokens=4):
        self.add(name, prompt, max_tokens)
        self.until(lambda: name in self.decode.finished)
        return self.decode.texts[name]

    def churn(self, names, rng):
        """Six at a time, with shared prefixes. A tenth are aborted, each at some step of its life."""
        live, waiting, stems = {}, iter(names), [[rng.randint(1, 499) for _ in range(96)] for _ in range(5)]
        while True:
            while len(live) < 6 and (name := next(waiting, None)):
                prompt = rng.choice(stems)[: rng.randint(0, 96)] + [
                    rng.randint(1, 499) for _ in range(rng.randint(1, 60))
                ]
                live[name] = [prompt, rng.randint(0, 4) if rng.random() < 0.1 else -1]
                self.add(name, prompt, 6)
            if not live:
                return self.drain()
            self.step()
            for name, (prompt, steps) in list(live.items()):
                live[name][1] -= 1
                if self.decode.finished.pop(name, None):
                    assert self.decode.texts.pop(name) == right_text(prompt, 6), name
                    del live[name]
                elif steps == 0:
                    self.abort(name)
                    del live[name]
