"""Hooks a worker: for the weights' fingerprint, the forward checks, and every step if it has no connector."""

from collections.abc import Callable
from copy import copy
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.forward import ForwardGuard
from kvguard.integrations.common.patcher import Original
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm import introspect
from kvguard.integrations.vllm.content import WeightsFingerprint
from kvguard.integrations.vllm.hook_table import TABLE
from kvguard.integrations.vllm.metadata import GuardMetadata, GuardWorkerMetadata
from kvguard.integrations.vllm.rank import RankGuard
from kvguard.integrations.vllm.runner import Runner


def hook_worker(worker: Any, settings: GuardSettings) -> RankGuard:
    rank = RankGuard(worker.vllm_config, settings)
    try:
        with rank.patcher.all_or_nothing():
            if not settings.weights and worker.vllm_config.kv_transfer_config:  # else its KV goes nowhere
                rank.weights = WeightsFingerprint(worker, rank.patcher, ErrorBoundary(settings, "worker"))
            if settings.checks_forward:
                _hook_forward(worker, rank)
            _hook_steps(worker, rank)
            _hook_unmapping(worker, rank)
            if TABLE.is_tested and introspect.has_recurrent_state(worker.vllm_config):
                _StateCopies(worker, rank)
    except Exception as error:
        rank.give_up(error)
    return rank


def _hook_forward(worker: Any, rank: RankGuard) -> None:
    runner = Runner(worker, rank.patcher)
    rank.forward = guard = ForwardGuard(runner, rank.settings)
    rank.patcher.wrap(worker, "Worker.load_model", _load_model, guard)
    rank.patcher.wrap(worker, "Worker.execute_model", _execute_model, guard, runner)
    rank.patcher.wrap(worker, "Worker.sample_tokens", lambda original: _with_flags(guard, original()))


def _hook_steps(worker: Any, rank: RankGuard) -> None:
    config, transfer = worker.vllm_config, worker.vllm_config.kv_transfer_config
    if rank.settings.sidecar or not transfer:
        rank.patcher.wrap(worker, "Worker.execute_model", _before_step, rank)
    if not transfer:
        _WithoutConnector(worker, rank)
    rank.follows_drafter = bool(config.speculative_config) and not introspect.uses_ray_graphs(config)
    rank.audits_late = introspect.takes_every_output(config)
    for key in ("Worker.execute_model", "Worker.sample_tokens"):
        if rank.follows_drafter or not transfer:
            rank.patcher.wrap(worker, key, _after_step, rank)
        if transfer:
            rank.patcher.wrap(worker, key, _with_late_results, rank)


def _hook_unmapping(worker: Any, rank: RankGuard) -> None:
    """No check may be reading when vLLM takes the cache's memory away."""

    def unmap(original: Original, tags: Any = None) -> None:
        if tags is None or "kv_cache" in tags:
            rank.sleep()
        original()

    def map_again(original: Original, tags: Any = None) -> None:
        original()
        if tags is None or "kv_cache" in tags:
            rank.wake()

    def extend(original: Original) -> None:
        """From now on, a weight update may borrow the cache's memory."""
        original()
        cache = worker.model_runner.extensible_kv_cache
        rank.patcher.wrap(cache, "ExtensibleKVCache.release_physical", unmap)
        rank.patcher.wrap(cache, "ExtensibleKVCache.recommit", map_again)

    rank.patcher.wrap(worker, "Worker.sleep", unmap)
    rank.patcher.wrap(worker, "Worker.discard", unmap)
    rank.patcher.wrap(worker, "Worker.wake_up", map_again)
    rank.patcher.wrap(worker, "Worker.extend_kv_cache", extend)


class _WithoutConnector:
    """Does what a connector's hooks would. vLLM sees no connector, and so turns nothing off for one."""

    def __init__(self, worker: Any, rank: RankGuard) -> None:
        self._worker, self._rank, self._tensors = worker, rank, dict[str, Tensor]()
        self._is_warm = False
        rank.patcher.wrap(worker, "Worker.initialize_from_config", self._allocate)
        rank.patcher.wrap(worker, "Worker.compile_or_warm_up_model", self._warm_up, False)
        rank.patcher.wrap(worker, "Worker.extend_kv_cache", self._warm_up, True)

    def _allocate(self, original: Original) -> None:
        """Takes the tensors that the model runner would give to a connector."""
        runner = self._worker.model_runner
        modules = (import_module(each.__module__) for each in type(runner).__mro__)
        module = next((each for each in modules if hasattr(each, "get_kv_connector")), None)
        with self._rank.patcher.temporarily() as patcher:
            if module:
                key = f"{module.__name__.rpartition('.')[2]}.get_kv_connector"
                patcher.wrap(module, key, self._get_kv_connector)
            else:
                patcher.wrap(runner, "GPUModelRunner.initialize_kv_cache_tensors", self._initialize_tensors)
            original()

    def _get_kv_connector(self, original: Original, tensors: dict[str, Tensor]) -> Any:
        self._tensors.update(tensors)
        return original()

    def _initialize_tensors(self, original: Original) -> Any:
        self._tensors.update(tensors := original())
        return tensors

    def _warm_up(self, is_extension: bool, original: Original) -> Any:
        """An extensible cache gets its size and its last tensors only after the warm-up."""
        answer, runner = original(), self._worker.model_runner
        if not self._is_warm and is_extension == bool(getattr(runner, "extensible_kv_cache", None)):
            tensors, self._tensors = getattr(runner, "kv_caches_by_layer", self._tensors), {}
            self._is_warm = True
            self._rank.register(tensors, getattr(runner, "kv_cache_config", None), None)
            self._rank.warmed_up()
        return answer


class _StateCopies:
    """Shows the guard the recurrent states after vLLM has copied those of hits, and before the forward pass.

    Another release may begin a request's state with no such copy, so only those that were tested get this.
    """

    def __init__(self, worker: Any, rank: RankGuard) -> None:
        self._worker = worker
        self._rank = rank
        self._due: GuardMetadata | None = None
        rank.patcher.wrap(worker, "Worker.load_model", self._load_model)
        rank.patcher.wrap(worker, "Worker.execute_model", self._execute_model)

    def _load_model(self, original: Original, *_: Any) -> None:
        original()
        if state := getattr(self._worker.model_runner, "model_state", None):  # which the V1 runner lacks
            self._rank.patcher.wrap(state, "ModelState.preprocess_state", self._copy_states)

    def _execute_model(self, original: Original, step: Any) -> Any:
        metadata = getattr(introspect.metadata_carrier(step), "kvguard", None)
        self._due = metadata
        return original()

    def _copy_states(self, original: Original) -> None:
        original()
        if (metadata := self._due) and (metadata.seeded or metadata.checkpoints):
            self._due = None
            self._rank.states_copied(metadata)


def _after_step(rank: RankGuard, original: Original, *_: Any) -> Any:
    output = original()
    results = None if output is None else rank.after_forward()
    return _OutputWithResults(output, lambda: results) if results else output


def _with_late_results(rank: RankGuard, original: Original, *_: Any) -> Any:
    output = original()
    is_output = isinstance(output, ModelRunnerOutput | AsyncModelRunnerOutput)
    return _OutputWithResults(output, results) if is_output and (results := rank.late_results()) else output


def _before_step(rank: RankGuard, original: Original, step: Any) -> Any:
    """A connector's hook is too late for a sidecar: vLLM's runner has written to new blocks by then."""
    rank.before_forward(getattr(introspect.metadata_carrier(step), "kvguard", None))
    return original()


def _load_model(guard: ForwardGuard, original: Original, *_: Any) -> None:
    original()
    guard.model_loaded()


def _execute_model(guard: ForwardGuard, runner: Runner, original: Original, step: Any) -> Any:
    metadata = getattr(introspect.metadata_carrier(step), "kvguard", None)
    if metadata and metadata.controls:
        guard.set_controls(metadata.controls)
    if metadata and metadata.began_again:
        guard.began_again(metadata.began_again)
    if metadata and metadata.explained:
        guard.explained(metadata.explained)
    guard.before_forward(step.total_num_scheduled_tokens, (metadata.on_nan if metadata else {}).get)
    output = original()
    guard.after_forward(step.total_num_scheduled_tokens, partial(runner.batch, step))
    return _with_flags(guard, output)


def _with_flags(guard: ForwardGuard, output: Any) -> Any:
    if output is None or not (read := guard.end_step()):
        return output

    def results() -> GuardWorkerMetadata | None:
        decisions = read()
        return GuardWorkerMetadata(decisions=[(0, each) for each in decisions]) if decisions else None

    return _OutputWithResults(output, results)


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
