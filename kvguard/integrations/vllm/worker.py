"""Hooks a worker: for the weights' fingerprint, the forward checks, and every step if it has no connector."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from kvguard.check_types import CheckType
from kvguard.engine import hooks, rms_norm
from kvguard.engine.arguments import MAX_WIDTH
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.forward import ForwardGuard, Sampling, Spans
from kvguard.integrations.common.plugin import wrap
from kvguard.integrations.vllm import introspect, patches
from kvguard.integrations.vllm.content import WeightsFingerprint
from kvguard.integrations.vllm.metadata import GuardWorkerMetadata
from kvguard.integrations.vllm.rank import RankGuard


def hook_worker(worker: Any, rank: RankGuard) -> None:
    settings, has_connector = rank.settings, worker.vllm_config.kv_transfer_config is not None
    if not settings.weights and has_connector:  # with none, its KV goes nowhere
        with (boundary := ErrorBoundary(settings, "worker")):
            rank.weights = WeightsFingerprint(worker, boundary)
    if settings.checks_forward:
        with ErrorBoundary(settings, "worker"):
            runner = Runner(worker)
            guard = ForwardGuard(runner, settings)
            wrap(worker, "load_model", _load_model, guard)
            wrap(worker, "execute_model", _execute_model, guard, runner)
            wrap(worker, "sample_tokens", lambda original, grammar: _with_flags(guard, original(grammar)))
            rank.forward = guard
    with ErrorBoundary(settings, "worker"):
        if settings.sidecar or not has_connector:
            wrap(worker, "execute_model", _before_step, rank)
        if not has_connector:
            _WithoutConnector(worker, rank)
        config = worker.vllm_config
        rank.follows_drafter = bool(config.speculative_config) and not introspect.uses_ray_graphs(config)
        if rank.follows_drafter or not has_connector:
            wrap(worker, "execute_model", _after_step, rank)
            wrap(worker, "sample_tokens", _after_step, rank)
        if has_connector and config.kv_transfer_config.is_kv_producer:
            wrap(worker, "execute_model", _with_late_seals, rank)
            wrap(worker, "sample_tokens", _with_late_seals, rank)
        wrap(worker, "sleep", _sleep, rank)
        wrap(worker, "wake_up", _wake_up, rank)


class _WithoutConnector:
    """Does what a connector's hooks would. vLLM sees no connector, and so turns nothing off for one."""

    def __init__(self, worker: Any, rank: RankGuard) -> None:
        self._worker, self._rank, self._tensors = worker, rank, dict[str, Tensor]()
        self._is_warm = False
        wrap(worker, "initialize_from_config", self._allocate)
        wrap(worker, "compile_or_warm_up_model", self._warm_up, False)
        if hasattr(worker, "extend_kv_cache"):
            wrap(worker, "extend_kv_cache", self._warm_up, True)

    def _allocate(self, original: Callable[[Any], None], cache_config: Any) -> None:
        with patches.watching_kv_caches(self._worker.model_runner, self._tensors.update):
            original(cache_config)

    def _warm_up(
        self, is_extension: bool, original: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        """An extensible cache gets its size and its last tensors only after the warm-up."""
        answer, runner = original(*arguments, **options), self._worker.model_runner
        if not self._is_warm and is_extension == bool(getattr(runner, "extensible_kv_cache", None)):
            tensors, self._tensors = getattr(runner, "kv_caches_by_layer", self._tensors), {}
            self._is_warm = True
            self._rank.register(tensors, getattr(runner, "kv_cache_config", None), None)
            self._rank.warmed_up()
        return answer


def _after_step(rank: RankGuard, original: Callable[[Any], Any], argument: Any) -> Any:
    output = original(argument)
    results = None if output is None else rank.after_forward()
    return _OutputWithResults(output, lambda: results) if results else output


def _with_late_seals(rank: RankGuard, original: Callable[[Any], Any], argument: Any) -> Any:
    output = original(argument)
    is_output = isinstance(output, ModelRunnerOutput | AsyncModelRunnerOutput)
    return _OutputWithResults(output, results) if is_output and (results := rank.late_seals()) else output


def _before_step(rank: RankGuard, original: Callable[[Any], Any], step: Any) -> Any:
    """A connector's hook is too late for a sidecar: vLLM's runner has written to new blocks by then."""
    rank.before_forward(getattr(introspect.metadata_carrier(step), "kvguard", None))
    return original(step)


def _sleep(rank: RankGuard, original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    rank.sleep()
    original(*arguments, **options)


def _wake_up(rank: RankGuard, original: Callable[..., None], tags: list[str] | None = None) -> None:
    original(tags)
    if tags is None or "kv_cache" in tags:
        rank.wake()


def _load_model(guard: ForwardGuard, original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    original(*arguments, **options)
    guard.model_loaded()


def _execute_model(guard: ForwardGuard, runner: "Runner", original: Callable[[Any], Any], step: Any) -> Any:
    metadata = getattr(introspect.metadata_carrier(step), "kvguard", None)
    guard.before_forward(step.total_num_scheduled_tokens, metadata.for_peers if metadata else ())
    output = original(step)
    guard.after_forward(step.total_num_scheduled_tokens, partial(runner.batch, step))
    return _with_flags(guard, output)


def _with_flags(guard: ForwardGuard, output: Any) -> Any:
    if output is None or not (read := guard.end_step()):
        return output
    return _OutputWithResults(output, lambda: GuardWorkerMetadata(flagged=own) if (own := read()) else None)


class _OutputWithResults(AsyncModelRunnerOutput):  # type: ignore[misc]
    """Our results join a step's output when vLLM takes it, by which time the device has finished the step."""

    def __init__(self, output: Any, results: Callable[[], GuardWorkerMetadata | None]) -> None:
        self._output, self._results = output, results
        self._is_async = isinstance(output, AsyncModelRunnerOutput)

    def get_output(self) -> Any:
        output = self._output.get_output() if self._is_async else self._output
        if results := self._results():
            output = copy(output)  # an empty one is shared
            part = output.kv_connector_output = copy(output.kv_connector_output) or KVConnectorOutput()
            part.kv_connector_worker_meta = results.aggregate(
                part.kv_connector_worker_meta or GuardWorkerMetadata()
            )
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output() if self._is_async else self._output.kv_connector_output


class Runner:
    """Shows either of vLLM's model runners as the `ModelRunner` of `common.forward`."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._config = worker, worker.vllm_config
        self.device, self.dtype = torch.device(worker.model_runner.device), self._config.model_config.dtype
        self.max_requests = self._config.scheduler_config.max_num_seqs
        self.shards_sampling = bool(
            getattr(self._config.parallel_config, "enable_batch_sharded_sampling", False)
        )
        padded = self._config.compilation_config.max_cudagraph_capture_size or 0
        self.max_tokens = max(self._config.scheduler_config.max_num_batched_tokens, padded) + 1024

    @property
    def is_compiled(self) -> bool:
        return bool(self._config.compilation_config.mode)

    def not_covered(self, check: CheckType) -> str | None:
        config, parallel, by_token = self._config, self._config.parallel_config, check is CheckType.FORWARD
        found = {
            "adaptive verification": getattr(
                config.speculative_config, "enable_adaptive_verification", False
            ),
            "context-parallel prefill": parallel.prefill_context_parallel_size > 1,
            "Ray's compiled graphs": introspect.uses_ray_graphs(config),
            "micro-batching": by_token and parallel.use_ubatching,
            "sequence parallelism": by_token and self._shards_tokens(),
            "fast prefill with shared KV": by_token and config.cache_config.kv_sharing_fast_prefill,
            "an encoder": by_token and config.model_config.is_encoder_decoder,
            "n-gram drafting on the GPU": by_token
            and getattr(config.speculative_config, "method", "") == "ngram_gpu",
            "a pooling model": config.model_config.runner_type == "pooling",
            "a diffusion model's sampler": not by_token and config.model_config.is_diffusion,
        }
        return next((name for name, present in found.items() if present), None)

    def prepare_model(self, flagged_norm: bool) -> tuple[nn.Module, int]:
        model = self._language_model()
        patches.separate_compile_cache(self._config, "flagged_norm" if flagged_norm else "token_flags")
        norms: list[Any] = [each for each in model.modules() if flagged_norm and type(each) is RMSNorm]
        plain = [
            n for n in norms if n.has_weight and not n.variance_size_override and n.hidden_size <= MAX_WIDTH
        ]
        patches.replace_norms(plain, FlaggedRMSNorm)
        return model, len(plain)

    def wrap_samplers(self, around: Sampling) -> bool:
        return patches.wrap_samplers(self._worker.model_runner, around)

    def first_ids(self, sampler_output: Any) -> Any:
        return sampler_output.sampled_token_ids[:, :1]

    def batch(self, step: Any) -> Spans:
        """Records the batch's order, which is known only between the forward pass and the sampling."""
        own = self._worker.model_runner
        return partial(
            _spans,
            step,
            list((getattr(own.execute_model_state, "input_batch", None) or own.input_batch).req_ids),
        )

    def _shards_tokens(self) -> bool:
        """Some models decide on sequence parallelism for themselves."""
        switches = "use_sequence_parallel", "use_residual_sequence_parallel"
        own = (vars(module).get(name) for module in self._language_model().modules() for name in switches)
        return self._config.parallel_config.use_sequence_parallel_moe or any(own)

    def _language_model(self) -> Any:
        model = self._worker.model_runner.get_model()
        return model.get_language_model() if hasattr(model, "get_language_model") else model


def _spans(step: Any, request_ids: Sequence[str]) -> dict[str, range]:
    cached = step.scheduled_cached_reqs
    first = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    first.update((new.req_id, new.num_computed_tokens) for new in step.scheduled_new_reqs)
    return {each: range(first[each], first[each] + step.num_scheduled_tokens[each]) for each in request_ids}


class FlaggedRMSNorm(RMSNorm, hooks.FlagsItself):  # type: ignore[misc]
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        weight = self.weight.data
        if x.dim() < 2 or any(each is not None and each.dtype != weight.dtype for each in (x, residual)):
            hooks.check_inputs(self, (x, residual), {})
            return super().forward(x, residual)
        y = rms_norm(
            x, weight, self.variance_epsilon, residual=residual, checkpoint=self.kvguard_checkpoints[0]
        )
        return y if residual is None else (y, residual)
