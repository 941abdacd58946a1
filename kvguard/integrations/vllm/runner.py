"""Where the checks of the forward pass meet vLLM. It has no hook for them, so these wrap its methods."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput
from vllm.v1.request import RequestStatus

from kvguard.engine import hooks, rms_norm
from kvguard.engine.arguments import MAX_WIDTH
from kvguard.integrations.vllm.messages import Results

# The sampler's call, its logits, their requests, and where each request's rows end if one can have several.
Sampling = Callable[[Callable[[], Any], Tensor, Sequence[str], Tensor | None], Any]


class Runner:
    """One worker's, of either generation."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._config = worker, worker.vllm_config
        self.device, self.dtype = torch.device(worker.model_runner.device), self._config.model_config.dtype
        self.max_requests = self._config.scheduler_config.max_num_seqs
        padded = self._config.compilation_config.max_cudagraph_capture_size or 0
        self.max_tokens = max(self._config.scheduler_config.max_num_batched_tokens, padded) + 1024

    @property
    def is_compiled(self) -> bool:
        return bool(self._config.compilation_config.mode)

    def obstacle(self, to_tokens: bool) -> str | None:
        """What bypasses the wrappers, or gives a batch another order on the device than on the host."""
        config, parallel = self._config, self._config.parallel_config
        found = {
            "adaptive verification": getattr(
                config.speculative_config, "enable_adaptive_verification", False
            ),
            "context-parallel prefill": parallel.prefill_context_parallel_size > 1,
            "Ray's compiled graphs": parallel.use_ray
            and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True),
            "micro-batching": to_tokens and parallel.use_ubatching,
            "sequence parallelism": to_tokens and self._shards_tokens(),
            "fast prefill with shared KV": to_tokens and config.cache_config.kv_sharing_fast_prefill,
            "an encoder": to_tokens and config.model_config.is_encoder_decoder,
        }
        return next((name for name, present in found.items() if present), None)

    def _shards_tokens(self) -> bool:
        """Some models decide that for themselves."""
        switches = "use_sequence_parallel", "use_residual_sequence_parallel"
        own = (vars(module).get(name) for module in self.language_model().modules() for name in switches)
        return self._config.parallel_config.use_sequence_parallel_moe or any(own)

    def wrap(self, method: str, wrapper: Callable[..., Any]) -> None:
        setattr(self._worker, method, partial(wrapper, getattr(self._worker, method)))

    def language_model(self) -> nn.Module:
        model = self._worker.model_runner.get_model()
        own: nn.Module = model.get_language_model() if hasattr(model, "get_language_model") else model
        return own

    def compile_apart(self, label: str) -> None:
        """vLLM keeps compiled graphs on disk, by a key that knows nothing of hooks."""
        self._config.additional_config["kvguard"] = label

    def batch(self) -> list[str]:
        """Between the forward pass and the sampling."""
        own = self._worker.model_runner
        return list((getattr(own.execute_model_state, "input_batch", None) or own.input_batch).req_ids)

    def wrap_samplers(self, around: Sampling) -> bool:
        """False on a rank that does not sample."""
        own = self._worker.model_runner
        if stock := getattr(own, "_sample", None):
            own._sample = lambda logits, drafts: around(
                partial(stock, logits, drafts),
                logits,
                own.input_batch.req_ids,
                drafts and drafts.cu_num_sampled_tokens,
            )
            return True
        for sampler in (samplers := [each for each in (own.sampler, own.rejection_sampler) if each]):
            sampler.__class__ = _wrapped(type(sampler), around)
        return bool(samplers)


def _wrapped(kind: Any, around: Sampling) -> type:
    def call(sampler: Any, logits: Tensor, batch: Any, *rest: Any, **options: Any) -> Any:
        stock = partial(kind.__call__, sampler, logits, batch, *rest, **options)
        return around(
            stock, logits, batch.req_ids, batch.cu_num_logits[1:] if batch.num_draft_tokens else None
        )

    return type(kind.__name__, (kind,), {"__call__": call})


def first_ids(sampler_output: Any) -> Tensor:
    """Those of rejected drafts may hold anything."""
    ids: Tensor = sampler_output.sampled_token_ids[:, :1]
    return ids


def spans_of(step: Any, names: Sequence[str]) -> dict[str, range]:
    cached = step.scheduled_cached_reqs
    first = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    first.update((new.req_id, new.num_computed_tokens) for new in step.scheduled_new_reqs)
    return {name: range(first[name], first[name] + step.num_scheduled_tokens[name]) for name in names}


class WithResults(AsyncModelRunnerOutput):  # type: ignore[misc]
    """A step's output. Ours join it when vLLM takes it, by which time the device has finished the step."""

    def __init__(self, output: Any, results: Callable[[], Results | None]) -> None:
        self._output, self._results = output, results
        self._is_late = isinstance(output, AsyncModelRunnerOutput)

    def get_output(self) -> Any:
        output = self._output.get_output() if self._is_late else self._output
        if own := self._results():
            output = copy(output)  # an empty one is shared
            part = output.kv_connector_output = copy(output.kv_connector_output) or KVConnectorOutput()
            part.kv_connector_worker_meta = own.aggregate(part.kv_connector_worker_meta or Results())
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output() if self._is_late else self._output.kv_connector_output


@cache
def wrap_scheduler() -> None:
    """A flagged request ends as one does that is aborted during its step, so its token is never sent."""
    stock = Scheduler.update_from_output

    def update_from_output(scheduler: Any, step: Any, output: Any) -> Any:
        results = getattr(output.kv_connector_output, "kv_connector_worker_meta", None)
        ended = []
        if isinstance(results, Results) and results.flagged:
            ended = scheduler.finish_requests(
                scheduler.connector.to_end(results), RequestStatus.FINISHED_ERROR
            )
        outputs = stock(scheduler, step, output)
        for each in ended:
            last = EngineCoreOutput(
                each.request_id,
                [],
                finish_reason=each.get_finished_reason(),
                events=each.take_events(),
                trace_headers=each.trace_headers,
            )
            outputs.setdefault(each.client_index, EngineCoreOutputs()).outputs.append(last)
        return outputs

    Scheduler.update_from_output = update_from_output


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


def replace_norms(model: nn.Module) -> int:
    """One by one, because `CustomOp.register_oot` goes by the class's name and reaches every model."""
    norms: list[Any] = [each for each in model.modules() if type(each) is RMSNorm]
    plain = [n for n in norms if n.has_weight and not n.variance_size_override and n.hidden_size <= MAX_WIDTH]
    for norm in plain:
        norm.__class__ = FlaggedRMSNorm
    return len(plain)
