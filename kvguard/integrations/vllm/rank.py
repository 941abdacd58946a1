"""Runs one rank's guard through the steps that the scheduler's metadata describes. No method raises."""

from collections.abc import Mapping
from typing import Any

import torch

from kvguard.integrations.common.error_boundary import ErrorBoundary, UnguardedError
from kvguard.integrations.common.forward import ForwardGuard
from kvguard.integrations.common.guard import NullGuard, WorkerGuard, create_guard
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import prefix_cache_summary
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import StorePlan
from kvguard.integrations.vllm import introspect
from kvguard.integrations.vllm.content import WeightsFingerprint, attention_keys
from kvguard.integrations.vllm.formats import cache_layer
from kvguard.integrations.vllm.metadata import GuardMetadata, GuardWorkerMetadata
from kvguard.integrations.vllm.protocols import Protocols


class RankGuard:
    """A connector's hooks call it, or else the worker's."""

    def __init__(self, config: Any, settings: GuardSettings) -> None:
        self._config, self.settings, self._boundary = config, settings, ErrorBoundary(settings, "worker")
        self.guard: WorkerGuard = NullGuard(self._boundary, settings)
        self.forward: ForwardGuard | None = None  # these two need the worker's hooks
        self.weights: WeightsFingerprint | None = None
        self._attention: dict[str, str] = {}
        self._due: GuardMetadata | None = None  # for after the forward pass
        self._step = 0

    def register(self, tensors: Mapping[str, torch.Tensor], cache_config: Any, connector: Any) -> None:
        """Only an `UnguardedError` leaves this."""
        try:
            self._attention = attention_keys(self._config.model_config)
            self.guard = self._create_guard(
                tensors, cache_config, Protocols(connector, self.settings.lossy_store)
            )
        except UnguardedError:
            raise
        except Exception as error:
            self._boundary.failed_to_start(error)

    def warmed_up(self) -> None:
        with self._boundary:
            self.guard.warmed_up()
        if self.forward:
            self.forward.warmed_up()

    def before_forward(self, metadata: GuardMetadata | None) -> None:
        if metadata:
            with self._boundary:
                self._due, self._step = metadata, metadata.step
                self._boundary.attempt(None, metadata.add_keys, self._model_keys)
                if metadata.controls and self.forward:
                    self.forward.set_controls(metadata.controls)
                metadata.before_forward(self.guard)

    def hold_transfers(self, results: Any, load_errors: set[int]) -> None:
        """Keeps each request out of vLLM's `KVConnectorTransferResults` until its checks are over."""
        sent, received, failed = results.finished_sending, results.finished_recving, results.failed_recving
        with self._boundary:
            if load_errors:
                self.guard.load_errors(load_errors)
            received -= {each for each in received if self.guard.received(each, each in failed)}
            sent -= set(filter(self.guard.sent, sent))
            done = self.guard.poll()
            sent |= done.sent
            received |= done.received

    def after_forward(self) -> GuardWorkerMetadata | None:
        due, self._due, results = self._due, None, GuardWorkerMetadata()
        with self._boundary:
            for request_id in due.loaded if due else ():
                self.guard.loaded(request_id)
            results.decisions = [(self._step, each) for each in self.guard.decisions()]
            for _, decision in results.decisions:
                if self.forward and decision.action == "recompute":
                    self.forward.recomputes(decision.request_id)
            if due:
                self._seal_and_digest(due, results)
            results.bad_blocks = self.guard.take_bad_blocks()
        return results if results.decisions or results.seals or results.bad_blocks else None

    def sleep(self) -> None:
        with self._boundary:
            self.guard.sleep()

    def wake(self) -> None:
        with self._boundary:
            self.guard.wake()

    def _seal_and_digest(self, due: GuardMetadata, results: GuardWorkerMetadata) -> None:
        """What was computed from a corrupt block is not reported again, as if this worker had spoiled it."""
        actions = {decision.request_id: decision.action for _, decision in results.decisions}
        goes_on = {
            n: each
            for n, each in due.prefilled.items()
            if actions.get(each.request_id, "continue") == "continue"
        }
        entries = self.guard.prefilled(list(goes_on.values())) if goes_on else {}
        results.seals = [
            (n, entries[each.request_id]) for n, each in goes_on.items() if each.request_id in entries
        ]
        if filled := [each for each in due.filled if each.request_id not in actions]:
            self.guard.filled(filled)

    def _model_keys(self, adapter: str) -> dict[str, str]:
        return (self.weights.keys(adapter) if self.weights else {}) | self._attention

    def _create_guard(
        self, tensors: Mapping[str, torch.Tensor], cache_config: Any, protocols: Protocols
    ) -> WorkerGuard:
        config, settings = self._config, self.settings
        if introspect.server_spec(config).context_parallel:
            why = "context parallelism deals a request's tokens out among the ranks"
            return NullGuard(self._boundary, settings, why)
        platform, groups = introspect.platform(), introspect.cache_groups(config, cache_config)
        specs = introspect.layer_specs(config, cache_config, tensors)
        layers = (cache_layer(spec, platform, cache_config.num_blocks) for spec in specs)
        cache = WorkerPools(layers, groups, cache_config.needs_kv_cache_zeroing)
        if introspect.has_dummy_weights(config):  # whose KV is rightly too small for fp8
            cache.fp8_pools.clear()
        stores = StorePlan(protocols.stores, settings.store_digest_dir, introspect.is_replica(config))
        notes = [*protocols.summary(not settings.sidecar), prefix_cache_summary(groups, settings)]
        return create_guard(cache, settings, self._boundary, stores, notes)
