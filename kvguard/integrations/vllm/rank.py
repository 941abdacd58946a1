"""Runs one rank's guard through the steps that the scheduler's metadata describes. No method raises."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

import torch

from kvguard.integrations.common.audits import Decide
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.forward import ForwardGuard, outcome_of_computing
from kvguard.integrations.common.guard import NullGuard, WorkerGuard
from kvguard.integrations.common.model_config import attention_keys
from kvguard.integrations.common.ownership import ownership_summary
from kvguard.integrations.common.patcher import Patcher
from kvguard.integrations.common.plugin import UnguardedError
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefill import PendingEntries
from kvguard.integrations.common.prefix_cache import prefix_cache_summary, why_no_digests
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.start import create_guard
from kvguard.integrations.common.stores import StorePlan
from kvguard.integrations.vllm import introspect
from kvguard.integrations.vllm.audits import audit_summary
from kvguard.integrations.vllm.cache_config import cache_groups, layer_specs
from kvguard.integrations.vllm.content import WeightsFingerprint
from kvguard.integrations.vllm.formats import cache_layers
from kvguard.integrations.vllm.hook_table import TABLE
from kvguard.integrations.vllm.metadata import GuardMetadata, GuardWorkerMetadata
from kvguard.integrations.vllm.ownership import why_no_ownership
from kvguard.integrations.vllm.protocols import Protocols

# A seal is read beside its step's sampling, so it is about to end too. To miss it costs its response a step.
_GRACE_SECONDS = 0.01


class RankGuard:
    """A connector's hooks call it, or else the worker's."""

    def __init__(self, config: Any, settings: GuardSettings) -> None:
        self._config, self.settings, self._boundary = config, settings, ErrorBoundary(settings, "worker")
        self.patcher = Patcher(TABLE, self._boundary.failed)
        self._awaits_cache = True
        self._has_given_up = False
        self._has_told_of_computing = False
        self.guard: WorkerGuard = NullGuard(self._boundary, settings)
        self.forward: ForwardGuard | None = None
        self.weights: WeightsFingerprint | None = None
        self._attention: dict[str, str] = {}
        self._due: GuardMetadata | None = None  # for after the forward pass
        self._step, self._actions = 0, dict[str, str]()  # what that step has decided of requests
        self._is_idle = False  # until the next metadata or transfer
        self._must_wait = False  # for seals, whose blocks the next step may have
        self._late: dict[PendingEntries, dict[int, str]] = {}  # with their requests, by serial
        self._newest: PendingEntries | None = None
        self._audits: Decide | None = None  # of the newest step
        self.follows_drafter = False  # a worker's hook calls `after_forward` once the drafter has run
        self.audits_late = False  # every step's output passes a hook that calls `late_results`

    def give_up(self, error: Exception) -> None:
        """The worker could not be hooked. Its connector still is, since vLLM merges all ranks' results."""
        self._awaits_cache, self._has_given_up = False, True
        self.forward = self.weights = None
        self.follows_drafter = self.audits_late = False
        self._boundary.failed_to_start(error)

    def register(self, tensors: Mapping[str, torch.Tensor], cache_config: Any, connector: Any) -> None:
        """Only an `UnguardedError` leaves this."""
        if self._has_given_up:
            return
        self._awaits_cache = False
        try:
            self._attention = attention_keys(self._config.model_config)
            self.guard = self._create_guard(tensors, cache_config, Protocols(connector))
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
                if self._awaits_cache:
                    self._awaits_cache = False
                    self._boundary.report_unguarded("vLLM has begun to serve, and never showed its KV cache")
                self._due, self._step, self._is_idle = metadata, metadata.step, False
                self._boundary.attempt(None, metadata.add_keys, self._model_keys)
                metadata.before_forward(self.guard)

    def states_copied(self, metadata: GuardMetadata) -> None:
        with self._boundary:
            for seed in metadata.seeded:
                self.guard.seeded(seed)
            if metadata.checkpoints:
                self.guard.checkpoints(metadata.checkpoints)

    def hold_transfers(self, results: Any, load_errors: set[int]) -> None:
        """Keeps each request out of vLLM's `KVConnectorTransferResults` until its checks are over."""
        sent, received, failed = results.finished_sending, results.finished_recving, results.failed_recving
        if self._is_idle and not (sent or received or load_errors):
            return
        with self._boundary:
            self._is_idle = False
            if load_errors:
                self.guard.load_errors(load_errors)
            if sent or received:
                with self.guard.batch():
                    received -= {each for each in received if self.guard.received(each, each in failed)}
                    sent -= set(filter(self.guard.sent, sent))
            done = self.guard.poll()
            sent |= done.sent
            received |= done.received

    def after_forward(self, is_written: bool = True) -> GuardWorkerMetadata | None:
        """Call it again if a drafter has yet to write its layers."""
        if self._is_idle:
            return None
        due, results = self._due if is_written else None, GuardWorkerMetadata()
        with self._boundary:
            if due:
                self._due = None
                due.after_forward(self.guard)
                if due.recomputed and self.audits_late:
                    self._audits = self.guard.take_audits()
            results.decisions = [(self._step, each) for each in self.guard.decisions()]
            unchecked = self.guard.first_unchecked_step() if self.guard.runs_ahead else None
            for _, decision in results.decisions:
                # A NaN may be from before the request began again.
                if decision.cause not in ("nan", "verdict", "sender", "media"):
                    self._actions[decision.request_id] = decision.action
                if self.forward and decision.cause in ("corrupt", "engine"):
                    self.forward.explained(decision.request_id)
            if due:
                self._seal_and_digest(due, results)
            if not self._due:
                self._actions.clear()
            for entries in list(self._late) if self._late else ():
                self._take_seals(entries, 0, results)
            results.bad_blocks = self.guard.take_bad_blocks()
            results.outcomes = self.guard.take_outcomes()
            if due and not self._has_told_of_computing:  # the results of the warm-up's steps go nowhere
                self._has_told_of_computing = True
                results.outcomes.append(outcome_of_computing(self.forward))
            self._is_idle = not (self._due or self._late) and self.guard.is_idle()
            if self.guard.runs_ahead and (unchecked is not None or not self._is_idle):
                results.first_unchecked_step = inf if unchecked is None else unchecked
                return results
        has_news = results.decisions or results.seals or results.awaited or results.bad_blocks
        return results if has_news or results.outcomes else None

    def late_results(self) -> Callable[[], GuardWorkerMetadata | None] | None:
        """Call the result, on any thread, once the device has finished the step that was just enqueued."""
        entries, audits, step = self._newest, self._audits, self._step
        if not (entries or audits):
            return None
        self._newest = self._audits = None

        def results() -> GuardWorkerMetadata | None:
            own = GuardWorkerMetadata()
            if audits:
                own.decisions = [(step, decision) for decision in audits()]
            if entries:
                self._boundary.attempt(None, self._take_seals, entries, _GRACE_SECONDS, own)
            return own if own.awaited or own.decisions else None

        return results

    def sleep(self) -> None:
        with self._boundary:
            self.guard.sleep()

    def wake(self) -> None:
        with self._boundary:
            self.guard.wake()

    def _seal_and_digest(self, due: GuardMetadata, results: GuardWorkerMetadata) -> None:
        """What was computed from a corrupt block is not reported again, as if this worker had spoiled it."""
        actions = self._actions
        goes_on = {
            n: each
            for n, each in due.prefilled.items()
            if actions.get(each.request_id, "continue") == "continue"
        }
        filled = [each for each in due.filled if each.request_id not in actions] if actions else due.filled
        with self.guard.batch():
            entries = self.guard.prefilled_async(list(goes_on.values())) if goes_on else None
            if entries:
                self._late[entries] = {n: each.request_id for n, each in goes_on.items()}
                results.awaited += ((serial, 1) for serial in goes_on)
            if filled:
                self.guard.filled(filled)
        if entries:
            self._take_seals(entries, inf if due.waits_for_seals or self._must_wait else 0, results)
            self._newest = entries if entries in self._late else None
            self.guard.advance()  # so that a corrupt seal's blocks leave the cache with this step

    def _take_seals(self, entries: PendingEntries, seconds: float, results: GuardWorkerMetadata) -> None:
        if entries.is_ready(seconds) and (requests := self._late.pop(entries, None)):
            own = entries()
            results.seals += ((n, own[name]) for n, name in requests.items() if name in own)
            results.awaited += ((serial, -1) for serial in requests)

    def _model_keys(self, adapter: str) -> dict[str, str]:
        return (self.weights.keys(adapter) if self.weights else {}) | self._attention

    def _create_guard(
        self, tensors: Mapping[str, torch.Tensor], cache_config: Any, protocols: Protocols
    ) -> WorkerGuard:
        config, settings = self._config, self.settings
        platform, groups = introspect.platform(), cache_groups(config, cache_config, is_worker=True)
        layers = [
            layer
            for spec in layer_specs(config, cache_config, groups, tensors, self.follows_drafter)
            # A drafter writes to a prompt's last tokens before a sidecar reads them. It changes no text.
            if not (spec.is_draft and settings.sidecar)
            for layer in cache_layers(spec, groups[spec.group], platform, cache_config.num_blocks)
        ]
        cache = WorkerPools(layers, groups, cache_config.needs_kv_cache_zeroing)
        if introspect.has_dummy_weights(config):  # whose KV is rightly too small for fp8
            cache.fp8_pools.clear()
        # A window's first block is freed with its request, and another group's bytes there can read as NaN.
        self._must_wait = cache.overlaid and any(each.window or each.chunk for each in groups)
        cache.quantized = config.model_config.quantization is not None
        stores = StorePlan(protocols.stores, settings.store_digest_dir, introspect.is_replica(config))
        cache.may_be_lossy = stores.may_be_lossy
        prefix_cache = prefix_cache_summary(groups)
        notes = [*protocols.summary(), prefix_cache]
        cache.gaps = [f"loads of {name} are only scanned for NaN" for name in protocols.unknown_names]
        if why_no_digests(groups):
            cache.gaps.append(prefix_cache)
        notes.append(ownership_summary(why_no_ownership(groups)))
        notes.append(audit_summary(groups, protocols, introspect.why_no_audits(config), settings))
        return create_guard(cache, settings, self._boundary, stores, notes)
