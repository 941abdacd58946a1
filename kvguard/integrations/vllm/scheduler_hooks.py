"""Hooks vLLM's scheduler and its connector, and fails or restarts the requests that the guard rejects."""

import time
from collections.abc import Set
from importlib import import_module
from typing import Any

from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.plugin import wrap
from kvguard.integrations.common.request import Decision
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm import introspect
from kvguard.integrations.vllm.audits import Audits, is_audit
from kvguard.integrations.vllm.cache_config import cache_groups
from kvguard.integrations.vllm.content import RequestKeys
from kvguard.integrations.vllm.metadata import GuardWorkerMetadata
from kvguard.integrations.vllm.patches import error_output
from kvguard.integrations.vllm.protocols import Protocols
from kvguard.integrations.vllm.scheduler import SchedulerGuard


class SchedulerHooks:
    """kvguard acts by itself, so `kv_load_failure_policy` goes on deciding only the connector's failures."""

    def __init__(self, scheduler: Any, settings: GuardSettings) -> None:
        self._scheduler, self._boundary = scheduler, ErrorBoundary(settings, "scheduler")
        self._restarted: set[str] = set()  # since the last step was scheduled
        self._responses: dict[str, list[tuple[int, Any]]] = {}  # that wait for a seal, each with its client
        # The workers wrap the connector's results, whether or not a guard can start here.
        wrap(scheduler, "update_from_output", self._update_from_output)
        self.guard: SchedulerGuard | None = None
        try:
            self.guard = guard = self._create_guard(settings)
        except Exception as error:
            self._boundary.failed_to_start(error)
            return
        wrap(scheduler, "_update_after_schedule", self._scheduled, guard)
        wrap(scheduler, "_connector_finished", self._finished, guard)
        wrap(scheduler, "shutdown", self._shutdown, guard)
        if guard.audits:
            wrap(scheduler, "reset_prefix_cache", self._reset_prefix_cache, guard.audits)
            wrap(scheduler.kv_cache_manager, "record_prefix_cache_stats", _unless_audit)
        if scheduler.connector is not None:
            wrap(scheduler.connector, "get_num_new_matched_tokens", self._matched, guard)
            wrap(scheduler.connector, "update_state_after_alloc", self._allocated, guard)

    def _create_guard(self, settings: GuardSettings) -> SchedulerGuard:
        scheduler, config = self._scheduler, self._scheduler.vllm_config
        return SchedulerGuard(
            introspect.BlockManager(scheduler.kv_cache_manager),
            cache_groups(config, scheduler.kv_cache_config, bool(settings.sidecar), is_worker=False),
            Protocols(scheduler.connector, settings.lossy_store),
            introspect.server_spec(config),
            RequestKeys(config.model_config),
            settings,
            self._boundary,
        )

    def _matched(self, guard: SchedulerGuard, original: Any, request: Any, num_computed_tokens: int) -> Any:
        """vLLM itself turns a match into a miss for some requests, so every connector allows for that."""
        if request.request_id in self._restarted:
            return (
                None,
                False,
            )  # 0.32's connectors must hear of a preemption before they see the request again
        answer = original(request, num_computed_tokens)
        with self._boundary:
            if not guard.matched(request, num_computed_tokens, *answer):
                return 0, False
        return answer

    def _allocated(
        self, guard: SchedulerGuard, original: Any, request: Any, blocks: Any, num_external_tokens: int
    ) -> Any:
        answer = original(request, blocks, num_external_tokens)
        with self._boundary:
            guard.allocated(request, num_external_tokens)
        return answer

    def _scheduled(self, guard: SchedulerGuard, original: Any, step: Any) -> None:
        """The step is complete here, and its requests do not yet count its tokens as computed."""
        self._restarted.clear()
        with self._boundary:
            try:
                guard.scheduled(introspect.ScheduledStep(step), self._scheduler.requests)
            finally:  # calls that came a step late would name blocks that are in use
                if metadata := guard.take_metadata():
                    introspect.metadata_carrier(step).kvguard = metadata
        original(step)

    def _finished(self, guard: SchedulerGuard, original: Any, request: Any) -> Any:
        answer = original(request)
        with self._boundary:
            guard.finished(request, *answer)
        return answer

    def _shutdown(self, guard: SchedulerGuard, original: Any) -> None:
        with self._boundary:
            guard.close()
        original()

    def _reset_prefix_cache(self, audits: Audits, original: Any, *arguments: Any, **options: Any) -> Any:
        """vLLM refuses while any request holds blocks, and ours must not be the reason."""
        with self._boundary:
            self._steer(audits, abort=True)
        return original(*arguments, **options)

    def _steer(self, audits: Audits, abort: bool = False) -> None:
        """Queues an audit's request, or ends it. vLLM allows both between two steps."""
        scheduler = self._scheduler
        if request := audits.to_queue():
            scheduler.add_request(request)
        if request_id := audits.to_abort(abort):
            scheduler.finish_requests(
                request_id, type(scheduler.requests[request_id].status).FINISHED_ABORTED
            )

    def _update_from_output(self, original: Any, step: Any, output: Any) -> Any:
        part, results, ended = output.kv_connector_output, None, list[tuple[Any, str]]()
        if part and isinstance(part.kv_connector_worker_meta, GuardWorkerMetadata):
            results, part.kv_connector_worker_meta = (
                part.kv_connector_worker_meta,
                part.kv_connector_worker_meta.theirs,
            )
        if self.guard and self.guard.has_news(results, part):
            with self._boundary:
                for decision in self.guard.update(results, part):
                    ended += self._boundary.attempt(None, self._act, self.guard, decision) or ()
        outputs = original(step, output)
        for request, message in ended:
            _add_output(outputs, request.client_index, error_output(request, message))
        if self.guard and (self.guard.seals.held_back or self._responses):
            with self._boundary:
                self._hold_responses(outputs, self.guard.seals.held_back.keys())
        if self.guard and (audits := self.guard.audits) and not audits.is_idle:
            with self._boundary:
                # In a full batch it may wait for many steps, and each would look at every output.
                for own in outputs.values() if audits.take_may_have_output() else ():
                    own.outputs[:] = [each for each in own.outputs if not is_audit(each.request_id)]
                self._steer(audits)
        return outputs

    def _hold_responses(self, outputs: dict[int, Any], held_back: Set[str]) -> None:
        """vLLM goes on taking steps while it holds a request's blocks, so a later one sends the response."""
        for request_id in self._responses.keys() - held_back:
            for client, response in self._responses.pop(request_id):
                _add_output(outputs, client, response)
        for client, own in outputs.items() if held_back else ():
            for each in own.outputs:
                if each.request_id in held_back:
                    self._responses.setdefault(each.request_id, []).append((client, each))
            own.outputs[:] = [each for each in own.outputs if each.request_id not in held_back]

    def _act(self, guard: SchedulerGuard, decision: Decision) -> list[tuple[Any, str]]:
        """Returns the request if it has ended. Either way its tokens that are in flight are never sent."""
        scheduler, request = self._scheduler, self._scheduler.requests.get(decision.request_id)
        if request is None or request.is_finished():
            return []
        if decision.action == "fail":
            scheduler.finish_requests(request.request_id, type(request.status).FINISHED_ERROR)
            return [(request, decision.message)]
        if request.status.name == "RUNNING":  # as vLLM does when its prefix cache is reset
            scheduler.running.remove(request)
            self._restarted.add(request.request_id)
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
            getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)
        elif request.status.name == "WAITING_FOR_REMOTE_KVS":
            policy, scheduler.recompute_kv_load_failures = scheduler.recompute_kv_load_failures, True
            try:
                scheduler._handle_failed_recving({request.request_id})
            finally:
                scheduler.recompute_kv_load_failures = policy
        elif request.num_computed_tokens:
            guard.restart_when_running(decision)
        elif request.num_stale_output_tokens:
            request.drop_stale_output = True
        return []


def _add_output(outputs: dict[int, Any], client: int, output: Any) -> None:
    outputs.setdefault(client, import_module("vllm.v1.engine").EngineCoreOutputs()).outputs.append(output)


def _unless_audit(original: Any, request: Any, *arguments: Any, **options: Any) -> None:
    """An audit's prefix hit would raise the hit rate that vLLM reports."""
    if not is_audit(request.request_id):
        original(request, *arguments, **options)
