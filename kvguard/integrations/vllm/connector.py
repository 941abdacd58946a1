"""Implements the connector's hooks. Each runs vLLM's own, and then kvguard's part, which cannot raise."""

from typing import Any

import torch

from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import NullGuard, WorkerGuard, create_guard
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Request
from kvguard.integrations.vllm import introspect, patches, worker
from kvguard.integrations.vllm.content import RequestKeys, attention_keys
from kvguard.integrations.vllm.formats import cache_layer
from kvguard.integrations.vllm.metadata import GuardWorkerMetadata
from kvguard.integrations.vllm.scheduler import SchedulerGuard
from kvguard.integrations.vllm.settings import read_settings

Finished = tuple[bool, dict[str, Any] | None]
_Connector: Any = object  # each class below puts one of vLLM's behind the hooks


class _Hooks(_Connector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        side, self._config, self._cache_config = role.name.lower(), vllm_config, kv_cache_config
        self._server = introspect.server_spec(vllm_config)
        self._settings = settings = read_settings(
            self._server, introspect.ranks() if side == "worker" else {}
        )
        self._boundary, self._forward = (
            ErrorBoundary(settings, side),
            worker.installed and worker.installed.forward,
        )
        self._guard: WorkerGuard = NullGuard(self._boundary, settings)
        self._attention: dict[str, str] = {}
        self._to_seal: dict[int, Request] = {}
        if side == "scheduler":
            if settings.checks_forward:
                patches.end_flagged_requests()
        elif (settings.checks_forward and not self._forward) or (settings.sidecar and not worker.installed):
            raise ValueError(
                "token_flags, logits_guard, flagged_norm and sidecar need kvguard's plugin, which did not "
                "run: install kvguard with pip, add it to VLLM_PLUGINS if that is set, and use no "
                "MultiConnector"
            )
        super().__init__(vllm_config, role, kv_cache_config)

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        with self._boundary:
            blocks, groups = (
                introspect.BlockManager(kv_cache_manager),
                introspect.cache_groups(self._cache_config),
            )
            lease = float(self._server.extra_config.get("kv_lease_duration", 30))
            keys = RequestKeys(self._config.model_config)
            self._scheduler_guard = SchedulerGuard(
                blocks, groups, lease, keys, self._settings, self._boundary
            )

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        with self._boundary:
            self._scheduler_guard.matched(request, num_computed_tokens)
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        with self._boundary:
            self._scheduler_guard.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata = super().build_connector_meta(scheduler_output)
        with self._boundary:
            try:
                self._scheduler_guard.scheduled(introspect.ScheduledStep(scheduler_output))
            finally:  # calls that came a step late would name blocks that are in use
                if ours := self._scheduler_guard.take_metadata():
                    metadata.kvguard = ours
        return metadata

    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        if results := connector_output.kv_connector_worker_meta:
            with self._boundary:
                self._scheduler_guard.update(results)

    def requests_to_end(self, flagged: dict[str, bool]) -> list[str]:
        """`patches` calls this, before the step's tokens are taken."""
        with self._boundary:
            self._scheduler_guard.flagged(flagged)
        return [request_id for request_id, ends in flagged.items() if ends]

    def request_finished(self, request: Any, block_ids: list[int]) -> Finished:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: tuple[list[int], ...]) -> Finished:
        is_held, response = super().request_finished_all_groups(request, block_ids)
        with self._boundary:
            self._scheduler_guard.finished(request.request_id, block_ids, response if is_held else None)
        return is_held, response

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        with self._boundary:
            self._guard = self._create_guard(kv_caches)
            self._attention = attention_keys(self._config.model_config)

    def get_handshake_metadata(self) -> Any:
        """Both versions ask for this between the warm-up and the first request."""
        with self._boundary:
            self._guard.warmed_up()
        if self._forward:
            self._forward.warmed_up()
        return super().get_handshake_metadata()

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        if not self._settings.sidecar:
            self.before_forward(connector_metadata)

    def before_forward(self, connector_metadata: Any) -> None:
        """With a sidecar, `worker` calls this sooner than any of vLLM's hooks could."""
        if ours := getattr(connector_metadata, "kvguard", None):
            with self._boundary:
                if ours.expected or ours.prefilled:
                    ours.add_keys(self._model_keys)
                self._to_seal = ours.prefilled
                ours.before_forward(self._guard)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """vLLM acts on `failed_recving` once all ranks finish, so one rank's rejection holds for all."""
        results = super().get_transfer_results(finished_req_ids)
        sent, received, failed = results.finished_sending, results.finished_recving, results.failed_recving
        with self._boundary:
            received -= {each for each in received if self._guard.received(each, each in failed)}
            sent -= set(filter(self._guard.sent, sent))
            done = self._guard.poll()
            sent |= done.sent
            received.update(done.received)
            failed.update(filter(done.received.get, done.received))
        return results

    def build_connector_worker_meta(self) -> Any:
        due, self._to_seal = self._to_seal, {}
        with self._boundary:
            entries = self._guard.prefilled(list(due.values())) if due else {}
            seals = [
                (serial, entries[each.request_id])
                for serial, each in due.items()
                if each.request_id in entries
            ]
            if (bad_blocks := self._guard.take_bad_blocks()) or seals:
                return GuardWorkerMetadata(seals, bad_blocks)
        return None

    def unregister_kv_caches(self) -> None:
        with self._boundary:
            self._guard.sleep()
        super().unregister_kv_caches()

    def restore_kv_caches(self) -> None:
        super().restore_kv_caches()
        with self._boundary:
            self._guard.wake()

    def _model_keys(self, adapter: str) -> dict[str, str]:
        weights = worker.installed and worker.installed.weights
        return (weights.keys(adapter) if weights else {}) | self._attention

    def _create_guard(self, tensors: dict[str, torch.Tensor]) -> WorkerGuard:
        if self._server.context_parallel:
            return NullGuard(
                self._boundary,
                self._settings,
                "context parallelism deals a request's tokens out among the ranks",
            )
        config, platform = self._cache_config, introspect.platform()
        specs = introspect.layer_specs(self._config, config, tensors)
        layers = (cache_layer(spec, platform, config.num_blocks) for spec in specs)
        cache = WorkerPools(layers, introspect.cache_groups(config), config.needs_kv_cache_zeroing)
        if introspect.has_dummy_weights(self._config):  # whose KV is rightly too small for fp8
            cache.fp8_pools.clear()
        return create_guard(cache, self._settings, self._boundary)


class KVGuardConnector(_Hooks, introspect.NixlPullConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if introspect.server_spec(vllm_config).extra_config.get("transfer_mode", "pull") != "pull":
            raise ValueError('for a transfer_mode other than pull, set "kv_connector": "NixlPushConnector"')
        super().__init__(vllm_config, role, kv_cache_config)


class KVGuardPushConnector(_Hooks, introspect.NixlPushConnector):  # type: ignore[misc]
    """Routers ask both sides at once, so the decode worker has no seal. Each side still scans."""
