"""Runs the token flags and the logits guard around SGLang's model runner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule
from torch import Tensor, nn

from kvguard.check_types import CheckType
from kvguard.integrations.common.forward import ForwardGuard, OnNan, Sampling
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.request import Decision
from kvguard.integrations.common.settings import GuardSettings

_PADDING = 1024  # tokens or requests that a captured graph may add


class ForwardHooks:
    """It is the `ModelRunner` of `common.forward`. Make it after the model is loaded, before any capture."""

    shards_sampling = True  # a step that only scores its prompts samples nothing
    is_compiled = False

    def __init__(self, scheduler: Any, settings: GuardSettings, patcher: Patcher) -> None:
        self._scheduler, self._runner = scheduler, scheduler.tp_worker.model_runner
        config, arguments = scheduler.model_config, get_schedule()
        self.device, self.dtype = next(self._runner.model.parameters()).device, config.dtype
        self.max_requests = max(arguments.max_running_requests or 0, 4096) + _PADDING
        longest = max(
            arguments.max_prefill_tokens or 0, arguments.chunked_prefill_size or 0, config.context_len
        )
        self.max_tokens = longest + self.max_requests
        self.has_logits = config.is_generation
        self.guard = ForwardGuard(self, settings)
        self._batch: Any = None  # the one that is being launched
        self._on_nan: OnNan = lambda request_id: None
        self._around: Sampling | None = None
        self.guard.model_loaded()
        patcher.wrap(self._runner, "ModelRunner.forward", self._forward)

    def begin_step(self, batch: Any, on_nan: OnNan) -> None:
        self._batch, self._on_nan = batch, on_nan

    def end_step(self) -> Callable[[], list[Decision]] | None:
        self._batch = None
        return self.guard.end_step()

    @property
    def samples(self) -> bool:
        return bool(get_parallel().pp_rank == get_parallel().pp_size - 1)

    def flags(self, num_requests: int, enforces: bool) -> Tensor:
        """Says on the device which requests of the step just enqueued are to be stopped for their logits.

        There is always an answer, since all ranks of a stage must send the same tensors.
        """
        flags, self.guard.logits_flags = self.guard.logits_flags, None
        if flags is None or not enforces:
            return torch.zeros(num_requests, dtype=torch.int32, device=self.device)
        return flags.to(self.device, non_blocking=True)[:, :num_requests].amax(0).int()

    def not_covered(self, check: CheckType) -> str | None:
        scheduler, parallel, by_token = self._scheduler, get_parallel(), check is CheckType.FORWARD
        found = {
            "speculative decoding": by_token and not scheduler.spec_algorithm.is_none(),
            "a model that drafts for itself": scheduler.spec_algorithm.is_uno(),
            "a pooling model": not scheduler.model_config.is_generation,
            "a diffusion model": get_exec().dllm.dllm_algorithm,
            "pipeline parallelism": by_token and parallel.pp_size > 1,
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
        """Speculation samples in many ways, so the logits are checked as they leave the model."""
        self._around = around
        return self.samples

    def first_ids(self, sampler_output: Any) -> None:
        return None

    def _forward(self, original: Original, forward_batch: Any) -> Any:
        """A warm-up and an audit have no batch."""
        if not (batch := self._batch) or not batch.reqs:
            return original()
        is_prefill = batch.forward_mode.is_extend() and not forward_batch.forward_mode.is_target_verify()
        num_tokens = sum(batch.extend_lens or ()) if is_prefill else len(batch.reqs)
        self.guard.before_forward(num_tokens, self._on_nan)
        output = original()
        self.guard.after_forward(num_tokens, partial(_spans, batch))
        if self._around:
            self._check_logits(self._around, batch, forward_batch, output.logits_output)
        return output

    def _check_logits(self, around: Sampling, batch: Any, forward_batch: Any, output: Any) -> None:
        """A shard of the vocabulary may rightly be all -Inf, or hold anything past its end."""
        logits = getattr(output, "next_token_logits", None)
        if logits is None or getattr(output, "next_token_logits_layout", None) is not None:
            return
        request_ids, ends = [req.rid for req in batch.reqs], None
        for beams in batch.beam_tail.entries if batch.beam_tail else ():
            request_ids += [request_ids[beams.leader_idx]] * (beams.end - beams.start)
        num_rows = len(request_ids)
        if forward_batch.forward_mode.is_target_verify():
            drafts = forward_batch.spec_info
            if ragged := getattr(drafts, "ragged_verify_layout", None):
                ends, num_rows = ragged.verify_lens[:num_rows].cumsum(0), len(logits)
            else:
                ends = torch.arange(1, num_rows + 1, device=logits.device) * drafts.draft_token_num
                num_rows *= drafts.draft_token_num
        around(lambda: None, logits[:num_rows], request_ids, ends)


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
