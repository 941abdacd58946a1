"""Shows vLLM's model runners to the token flags and the logits guard."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

from kvguard.check_types import CheckType
from kvguard.engine import hooks, rms_norm
from kvguard.engine.arguments import MAX_WIDTH
from kvguard.integrations.common.forward import Sampling, Spans
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.vllm import introspect


class Runner:
    """Shows either of vLLM's model runners as the `ModelRunner` of `common.forward`."""

    def __init__(self, worker: Any, patcher: Patcher) -> None:
        self._patcher = patcher
        self._worker, self._config = worker, worker.vllm_config
        self.device, self.dtype = torch.device(worker.model_runner.device), self._config.model_config.dtype
        self.max_requests = self._config.scheduler_config.max_num_seqs
        self.has_logits = self._config.model_config.runner_type != "pooling"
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
        # vLLM keeps compiled graphs on disk, by a key that knows nothing of hooks.
        self._config.additional_config["kvguard"] = "flagged_norm" if flagged_norm else "token_flags"
        norms: list[Any] = [each for each in model.modules() if flagged_norm and type(each) is RMSNorm]
        plain = [
            n for n in norms if n.has_weight and not n.variance_size_override and n.hidden_size <= MAX_WIDTH
        ]
        for norm in plain:  # `CustomOp.register_oot` goes by name, and would reach every model
            norm.__class__ = FlaggedRMSNorm
        return model, len(plain)

    def wrap_samplers(self, around: Sampling) -> bool:
        runner = self._worker.model_runner
        if hasattr(runner, "_sample"):
            self._patcher.wrap(runner, "GPUModelRunner._sample", _sample_v1, around, runner)
            return True
        samplers = {"Sampler": runner.sampler, "RejectionSampler": getattr(runner, "rejection_sampler", None)}
        for name, sampler in samplers.items():
            if sampler:  # Python looks `__call__` up on the class, and a drafter's sampler shares that
                sampler.__class__ = type(type(sampler).__name__, (type(sampler),), {})
                self._patcher.wrap(type(sampler), f"{name}.__call__", _sample, around)
        return any(samplers.values())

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


def _sample_v1(around: Sampling, runner: Any, original: Original, logits: Tensor, drafts: Any) -> Any:
    return around(original, logits, runner.input_batch.req_ids, drafts and drafts.cu_num_sampled_tokens)


def _sample(around: Sampling, original: Original, sampler: Any, logits: Tensor, batch: Any) -> Any:
    return around(
        original, logits, batch.req_ids, batch.cu_num_logits[1:] if batch.num_draft_tokens else None
    )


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
