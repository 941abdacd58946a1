"""Runs the token flags and the logits guard around SGLang's model runner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule
from torch import Tensor, nn

from kvguard.check_types import CheckType
from kvguard.integrations.common.forward import ForwardGuard, Sampling
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.settings import GuardSettings

_PADDING = 1024  # tokens or requests that a captured graph may add


class ForwardHooks:
    """It is the `ModelRunner` of `common.forward`. Make it after the model is loaded, before any capture."""

    shards_sampling = True  # a step that only scores its prompts samples nothing
    is_compiled = False

    def __init__(self, scheduler: Any, settings: GuardSettings, patcher: Patcher) -> None:
        self._patcher = patcher
        self._scheduler, self._runner = scheduler, scheduler.tp_worker.model_runner
        config, arguments = scheduler.model_config, get_schedule()
        self.device, self.dtype = next(self._runner.model.parameters()).device, config.dtype
        self.max_requests = max(arguments.max_running_requests or 0, 4096) + _PADDING
        longest = max(
            arguments.max_prefill_tokens or 0, arguments.chunked_prefill_size or 0, config.context_len
        )
        self.max_tokens = longest + self.max_requests
        self.guard = ForwardGuard(self, settings)
        self.batch: Any = None  # the one that is being launched
        self.guard.model_loaded()
        patcher.wrap(self._runner, "ModelRunner.forward", self._forward)

    def end_step(self) -> Callable[[], dict[str, bool]] | None:
        self.batch = None
        return self.guard.end_step()

    def not_covered(self, check: CheckType) -> str | None:
        scheduler, parallel, by_token = self._scheduler, get_parallel(), check is CheckType.FORWARD
        found = {
            "speculative decoding": not scheduler.spec_algorithm.is_none(),
            "a pooling model": not scheduler.model_config.is_generation,
            "a diffusion model": get_exec().dllm.dllm_algorithm,
            "pipeline parallelism": parallel.pp_size > 1,
            "data-parallel attention": by_token and parallel.attn_dp_enabled,
            "context parallelism": by_token and parallel.attn_cp_size > 1,
            "two-batch overlap": by_token and get_exec().overlap.enable_two_batch_overlap,
            "an encoder": by_token and scheduler.model_config.is_encoder_decoder,
        }
        return next((name for name, present in found.items() if present), None)

    def prepare_model(self, flagged_norm: bool) -> tuple[nn.Module, int]:
        """It keeps SGLang's norms, which are fused with other work."""
        model = self._runner.model
        return getattr(model, "language_model", None) or getattr(model, "model", model), 0

    def wrap_samplers(self, around: Sampling) -> bool:
        self._patcher.wrap(self._runner, "ModelRunner.sample", self._sample, around)
        return True

    def first_ids(self, sampler_output: Any) -> Tensor:
        return torch.as_tensor(sampler_output)[:, None]

    def _forward(self, original: Original) -> Any:
        if not self._has_one_row_each():
            return original()
        batch = self.batch
        num_tokens = sum(batch.extend_lens or ()) if batch.forward_mode.is_extend() else len(batch.reqs)
        self.guard.before_forward(num_tokens)
        output = original()
        self.guard.after_forward(num_tokens, partial(_spans, batch))
        return output

    def _sample(self, around: Sampling, original: Original, output: Any) -> Any:
        if not self._has_one_row_each() or (logits := output.next_token_logits) is None:
            return original()
        request_ids = [req.rid for req in self.batch.reqs]
        return around(original, logits[: len(request_ids)], request_ids, None)

    def _has_one_row_each(self) -> bool:
        """A beam search has more rows than requests, and a warm-up has no request."""
        return bool(self.batch and self.batch.reqs) and len(self.batch.reqs) == len(self.batch.seq_lens)


def _spans(batch: Any) -> Callable[[], dict[str, range]]:
    """Copies what the next step changes. The result is called only for a step that has a flag."""
    request_ids = [req.rid for req in batch.reqs]
    if batch.forward_mode.is_extend():
        starts, lengths = list(batch.prefix_lens), list(batch.extend_lens)
    else:
        starts, lengths = [req.kv.kv_committed_len - 1 for req in batch.reqs], [1] * len(request_ids)
    return lambda: {
        each: range(start, start + length)
        for each, start, length in zip(request_ids, starts, lengths, strict=True)
    }
