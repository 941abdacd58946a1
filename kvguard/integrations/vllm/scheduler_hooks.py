"""Hooks vLLM's scheduler and its connector, and fails or restarts the requests that the guard rejects."""

import time
from collections.abc import Set
from math import inf
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.request import RequestStatus

from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.request import Decision, report_victim
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm import introspect
from kvguard.integrations.vllm.audits import Audits, is_audit
from kvguard.integrations.vllm.cache_config import cache_groups
from kvguard.integrations.vllm.content import RequestKeys
from kvguard.integrations.vllm.hook_table import TABLE
from kvguard.integrations.vllm.metadata import GuardWorkerMetadata
from kvguard.integrations.vllm.outputs import ByClient, Output, add_outputs, error_output, take_outputs
from kvguard.integrations.vllm.protocols import Protocols
from kvguard.integrations.vllm.scheduler import SchedulerGuard


def aggregate_ranks(engine: Any, settings: GuardSettings) -> None:
    """With no connector, vLLM takes a step's output from one rank, and another may have a finding."""

    def aggregate(original: Original, outputs: list[Any], output_rank: int) -> Any:
        """The earlier pipeline stages of a pooling model have no output."""
        return outputs[output_rank] and original(
            outputs=[each or EMPTY_MODEL_RUNNER_OUTPUT for each in outputs]
        )

    aggregator = KVOutputAggregator(engine.vllm_config.parallel_config.world_size)
    patcher = Patcher(TABLE, ErrorBoundary(settings, "scheduler").failed)
    patcher.wrap(aggregator, "KVOutputAggregator.aggregate", aggregate)
    engine.model_executor.kv_output_aggregator = aggregator


class SchedulerHooks:
    """kvguard acts by itself, so `kv_load_failure_policy` goes on deciding only the connector's failures."""

    def __init__(self, scheduler: Any, settings: GuardSettings) -> None:
        self._scheduler, self._boundary = scheduler, ErrorBoundary(settings, "scheduler")
        self._has_sidecar = bool(settings.sidecar)
        self._restarted: set[str] = set()  # since the last step was scheduled
        self._responses: dict[str, list[Output]] = {}  # that wait for a seal
        self._first_unchecked_step: float | None = None  # as the ranks last said it
        self._ended_step = 0  # the latest that had metadata
        self.guard: SchedulerGuard | None = None
        patcher = Patcher(TABLE, self._boundary.failed)
        # The workers wrap the connector's results, whether or not a guard can start here.
        patcher.wrap(scheduler, "Scheduler.update_from_output", self._update_from_output)
        try:
            with patcher.all_or_nothing():
                self._hook(patcher, guard := self._create_guard(settings))
                if settings.sidecar:
                    patcher.wrap(scheduler, "Scheduler._free_blocks", _free_blocks, guard)
                    patcher.wrap(scheduler, "Scheduler.has_requests", self._has_requests, guard)
            self.guard = guard
        except Exception as error:
            self._boundary.failed_to_start(error)

    def _hook(self, patcher: Patcher, guard: SchedulerGuard) -> None:
        scheduler, connector = self._scheduler, self._scheduler.connector
        patcher.wrap(scheduler, "Scheduler._update_after_schedule", self._scheduled, guard)
        patcher.wrap(scheduler, "Scheduler._connector_finished", self._finished, guard)
        patcher.wrap(scheduler, "Scheduler._preempt_request", self._preempt, guard)
        patcher.wrap(scheduler, "Scheduler.shutdown", self._shutdown, guard)
        if guard.audits:
            patcher.wrap(scheduler, "Scheduler.reset_prefix_cache", self._reset_prefix_cache, guard.audits)
            patcher.wrap(
                scheduler.kv_cache_manager, "KVCacheManager.record_prefix_cache_stats", _unless_audit
            )
        if connector is not None:
            patcher.wrap(connector, "KVConnectorBase_V1.get_num_new_matched_tokens", self._matched, guard)
            patcher.wrap(connector, "KVConnectorBase_V1.update_state_after_alloc", self._allocated, guard)

    def _create_guard(self, settings: GuardSettings) -> SchedulerGuard:
        scheduler, config = self._scheduler, self._scheduler.vllm_config
        return SchedulerGuard(
            introspect.BlockManager(scheduler.kv_cache_manager),
            cache_groups(config, scheduler.kv_cache_config, is_worker=False),
            Protocols(scheduler.connector),
            introspect.server_spec(config),
            RequestKeys(config.model_config),
            settings,
            self._boundary,
        )

    def _matched(
        self, guard: SchedulerGuard, original: Original, request: Any, num_computed_tokens: int
    ) -> Any:
        """vLLM itself turns a match into a miss for some requests, so every connector allows for that."""
        # A connector must hear of a preemption before it sees the request again.
        if request.request_id in self._restarted:
            return None, False
        answer = original()
        with self._boundary:
            if not guard.matched(request, num_computed_tokens, *answer):
                return 0, False
        return answer

    def _allocated(
        self, guard: SchedulerGuard, original: Original, request: Any, num_external_tokens: int
    ) -> Any:
        answer = original()
        with self._boundary:
            guard.allocated(request, num_external_tokens)
        return answer

    def _scheduled(self, guard: SchedulerGuard, original: Original, step: Any) -> None:
        """The step is complete here, and its requests do not yet count its tokens as computed."""
        self._restarted.clear()
        with self._boundary:
            try:
                guard.scheduled(introspect.ScheduledStep(step), self._scheduler.requests)
            finally:  # calls that came a step late would name blocks that are in use
                if metadata := guard.take_metadata():
                    introspect.metadata_carrier(step).kvguard = metadata
        original()

    def _finished(self, guard: SchedulerGuard, original: Original, request: Any) -> Any:
        answer = original()
        with self._boundary:
            guard.finished(request, *answer)
        return answer

    def _preempt(self, guard: SchedulerGuard, original: Original, request: Any) -> None:
        with self._boundary:
            guard.preempted(request)
        original()

    def _shutdown(self, guard: SchedulerGuard, original: Original) -> None:
        with self._boundary:
            guard.close()
        original()

    def _reset_prefix_cache(self, audits: Audits, original: Original) -> Any:
        """vLLM refuses while any request holds blocks, and ours must not be the reason."""
        with self._boundary:
            self._steer(audits, abort=True)
        return original()

    def _steer(self, audits: Audits, abort: bool = False) -> None:
        """Queues an audit's request, or ends it. vLLM allows both between two steps."""
        scheduler = self._scheduler
        if request := audits.to_queue():
            scheduler.add_request(request)
        if request_id := audits.to_abort(abort):
            scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)

    def _has_requests(self, guard: SchedulerGuard, original: Original) -> bool:
        """Only a step brings a sidecar's answers."""
        return bool(original() or guard.unchecked or self._first_unchecked_step is not None)

    def _update_from_output(self, original: Original, step: Any, output: Any) -> Any:
        part, results, ended = output.kv_connector_output, None, list[Output]()
        if part and isinstance(part.kv_connector_worker_meta, GuardWorkerMetadata):
            results, part.kv_connector_worker_meta = (
                part.kv_connector_worker_meta,
                part.kv_connector_worker_meta.theirs,
            )
        if self.guard and self.guard.has_news(results, part):
            with self._boundary:
                for decision in self.guard.update(results, part):
                    ended += self._act(self.guard, decision)
        outputs = original()
        if self._has_sidecar and self.guard:
            with self._boundary:
                self._release_checked(self.guard, step, results, outputs)
        if ended:
            self._boundary.attempt(None, add_outputs, outputs, ended)
        if self.guard and (self.guard.seals.held_back or self._responses):
            with self._boundary:
                self._hold_responses(outputs, self.guard.seals.held_back.keys())
        if self.guard and (audits := self.guard.audits) and not audits.is_idle:
            with self._boundary:
                # In a full batch it may wait for many steps, and each would look at every output.
                if audits.take_may_have_output():
                    take_outputs(outputs, lambda each: is_audit(each.request_id))
                self._steer(audits)
        return outputs

    def _release_checked(
        self, guard: SchedulerGuard, step: Any, results: GuardWorkerMetadata | None, outputs: ByClient
    ) -> None:
        """A rank that says nothing has no check left, or no guard."""
        self._first_unchecked_step = first = results.first_unchecked_step if results else None
        if metadata := getattr(introspect.metadata_carrier(step), "kvguard", None):
            self._ended_step = metadata.step
        if not guard.unchecked:
            return
        before = min(inf if first is None else first, self._ended_step + 1)
        checked = guard.unchecked.take_checked(before, self._scheduler.finished_req_ids)
        guard.unchecked.hold_outputs(outputs, checked)
        for own in checked:
            request = self._boundary.attempt(None, guard.checked, own)
            if own.free:
                own.free()
            if request:
                self._scheduler.add_request(request)
            elif own.begins_again:
                own.request.status = RequestStatus.FINISHED_ERROR
                decision = report_victim(self._boundary.reporter, own.request.request_id, (), "fail")
                add_outputs(outputs, [error_output(own.request, decision.message)])

    def _hold_responses(self, outputs: ByClient, held_back: Set[str]) -> None:
        """vLLM goes on taking steps while it holds a request's blocks, so a later one sends the response."""
        for request_id in self._responses.keys() - held_back:
            add_outputs(outputs, self._responses.pop(request_id))
        if held_back:
            for response in take_outputs(outputs, lambda each: each.request_id in held_back):
                self._responses.setdefault(response.output.request_id, []).append(response)

    def _act(self, guard: SchedulerGuard, decision: Decision) -> list[Output]:
        """Returns the request's last output if it has ended. Its tokens that are in flight are never sent."""
        request = self._scheduler.requests.get(decision.request_id)
        if (own := guard.unchecked.get(decision.request_id)) and not own.is_left_to_peer:
            if decision.action == "fail":
                own.begins_again = False
                if request.is_finished():
                    request.status = RequestStatus.FINISHED_ERROR
                return [self._fail(request, decision.message)]
            if own.can_begin_again:  # It keeps its blocks until the sidecar has said what is wrong with them.
                own.begins_again = True
                self._scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        if request is None or request.is_finished():
            return []
        if decision.action != "fail":
            try:
                self._restart(guard, decision, request)
                return []
            except Exception as error:  # the request must not go on with its bad KV
                self._boundary.failed(error)
                decision = report_victim(self._boundary.reporter, request.request_id, (), "fail")
        ended = self._boundary.attempt(None, self._fail, request, decision.message)
        return [ended] if ended else []

    def _fail(self, request: Any, message: str) -> Output:
        self._scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        return error_output(request, message)

    def _restart(self, guard: SchedulerGuard, decision: Decision, request: Any) -> None:
        scheduler = self._scheduler
        if request.status == RequestStatus.RUNNING:  # as vLLM does when its prefix cache is reset
            scheduler.running.remove(request)
            self._restarted.add(request.request_id)
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
            getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)
        elif request.status == RequestStatus.WAITING_FOR_REMOTE_KVS and guard.can_fail_load(
            request.request_id
        ):
            policy, scheduler.recompute_kv_load_failures = scheduler.recompute_kv_load_failures, True
            try:
                scheduler._handle_failed_recving({request.request_id})
            finally:
                scheduler.recompute_kv_load_failures = policy
        elif request.num_computed_tokens:
            guard.restart_when_running(decision)
        elif request.num_stale_output_tokens:
            request.drop_stale_output = True


def _free_blocks(guard: SchedulerGuard, original: Original, request: Any) -> None:
    if own := guard.unchecked.get(request.request_id):
        own.free = original
    else:
        original()


def _unless_audit(original: Original, request: Any) -> None:
    """An audit's prefix hit would raise the hit rate that vLLM reports."""
    if not is_audit(request.request_id):
        original()
