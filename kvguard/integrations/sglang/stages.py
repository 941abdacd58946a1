"""Carries rejections through the stages of a pipeline. Each is a scheduler, and all must act alike.

A rejection rides forward with its micro-batch's hidden states, and then to every stage with the tokens.
"""

from typing import Any

from sglang.srt.managers.scheduler_pp_mixin import _pp_can_skip_output_comm
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from torch import Tensor

from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.radix_cache import Rejection

_REJECTIONS, _FLAGS, _POLICY = "kvguard_rejections", "kvguard_flags", "kvguard_policy"


class Stages:
    def __init__(self, scheduler: Any, patcher: Patcher) -> None:
        self._scheduler = scheduler
        # The logits guard's flags of the step just enqueued, and the action of the policy. They travel as a
        # tensor, so that the last stage need not wait for its device.
        self.flags: tuple[Tensor, str] | None = None
        self.outbox: list[Rejection] = []  # for the micro-batch that is about to be launched
        self._arrived: dict[str, Any] = {}
        # A stage would otherwise send a request's KV before it has heard of that request's rejection.
        patcher.wrap(scheduler, "Scheduler._pp_pd_early_send_enabled", lambda original: False)
        patcher.wrap(scheduler, "Scheduler._pp_launch_batch", self._launch)
        patcher.wrap(scheduler, "Scheduler._pp_attach_proxy_metadata", self._pass_on)
        patcher.wrap(scheduler, "Scheduler._pp_prepare_tensor_dict", self._add_to_outputs)
        patcher.wrap(scheduler, "Scheduler._pp_prep_batch_result", self._receive)

    @property
    def batches(self) -> list[Any]:
        return [*self._scheduler.running_mbs, *self._scheduler.mbs, *self._scheduler.last_mbs]

    def take(self) -> tuple[list[Rejection], list[int], Any]:
        """Returns the rejections of the result that has arrived, its flagged rows, and their action."""
        arrived, self._arrived = self._arrived, {}
        rows = arrived[_FLAGS].nonzero().flatten().tolist() if _FLAGS in arrived else []
        return arrived.get(_REJECTIONS, []), rows, arrived.get(_POLICY)

    def _launch(self, original: Original, proxy: Any) -> Any:
        if proxy is not None:  # the model must not see our key
            self.outbox = [*proxy.tensors.pop(_REJECTIONS, ()), *self.outbox]
        return original()

    def _pass_on(self, original: Original, result: Any) -> None:
        original()
        if self.outbox and not self._scheduler.pp_group.is_last_rank:
            tensors = result.pp_hidden_states_proxy_tensors.tensors  # which may be a CUDA graph's own
            result.pp_hidden_states_proxy_tensors = PPProxyTensors({**tensors, _REJECTIONS: self.outbox})
            self.outbox = []

    def _add_to_outputs(self, original: Original, batch: Any) -> Any:
        outputs = original()
        if self.outbox and not _pp_can_skip_output_comm(batch):
            outputs[_REJECTIONS], self.outbox = self.outbox, []
        if self.flags:
            outputs[_FLAGS], outputs[_POLICY] = self.flags
        return outputs

    def _receive(self, original: Original, outputs: Any) -> Any:
        """SGLang waits for this stream's copies before it takes the result."""
        self._arrived = {
            key: outputs.tensors[key] for key in (_REJECTIONS, _POLICY) if key in outputs.tensors
        }
        if _FLAGS in outputs.tensors:
            self._arrived[_FLAGS] = outputs.tensors[_FLAGS].to("cpu", non_blocking=True)
        return original()
