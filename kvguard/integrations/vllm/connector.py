"""The hooks. Each does what the stock connector's does, and then its own part, which cannot raise."""

from typing import Any

import torch

from kvguard.agents.reporter import log
from kvguard.integrations.vllm import early, internals, runner, steps
from kvguard.integrations.vllm.cache import Cache
from kvguard.integrations.vllm.messages import Results
from kvguard.integrations.vllm.notifier import Notifier
from kvguard.integrations.vllm.planner import Planner
from kvguard.integrations.vllm.rank import BlindRank, Rank
from kvguard.integrations.vllm.settings import settings_of
from kvguard.integrations.vllm.shield import Shield

Finished = tuple[bool, dict[str, Any] | None]
_Stock: Any = object  # each connector below puts one of vLLM's behind the hooks


class _Hooks(_Stock):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        side = role.name.lower()
        self._config, self._cache_config, self._server = (
            vllm_config,
            kv_cache_config,
            internals.server_of(vllm_config),
        )
        self._settings = settings_of(self._server, internals.ranks() if side == "worker" else {})
        self._shield = Shield(self._settings, side)
        self._rank: Rank | Notifier | BlindRank = BlindRank(self._shield, "internal_error")
        checks_steps, has_sidecar = self._settings.checks_steps, self._settings.sidecar
        if side == "scheduler":
            if checks_steps:
                runner.wrap_scheduler()
        elif (checks_steps and not steps.installed) or (has_sidecar and not early.is_installed):
            raise ValueError(
                "token_flags, logits_guard, flagged_norm and sidecar need kvguard's plugin, which did not "
                "run: install kvguard with pip, add it to VLLM_PLUGINS if that is set, and use no "
                "MultiConnector"
            )
        elif has_sidecar:
            early.take = self._take_orders
        super().__init__(vllm_config, role, kv_cache_config)

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        with self._shield:
            blocks, groups = internals.Blocks(kv_cache_manager), internals.groups_of(self._cache_config)
            self._planner = Planner(blocks, groups, self._server, self._settings, self._shield)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        with self._shield:
            self._planner.matched(internals.prompt_of(request), num_computed_tokens)
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        with self._shield:
            self._planner.allocated(request, internals.prompt_of(request), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata = super().build_connector_meta(scheduler_output)
        with self._shield:
            try:
                self._planner.plan(internals.Step(scheduler_output))
            finally:  # orders that came a step late would name blocks that are in use
                if orders := self._planner.take_orders():
                    metadata.kvguard = orders
        return metadata

    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        if results := connector_output.kv_connector_worker_meta:
            with self._shield:
                self._planner.heard(results)

    def to_end(self, results: Results) -> list[str]:
        """Not one of vLLM's hooks: `runner` calls it, before the step's tokens are taken."""
        with self._shield:
            self._planner.flagged(results.flagged)
        return [name for name, ends in results.flagged.items() if ends]

    def request_finished(self, request: Any, block_ids: list[int]) -> Finished:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: tuple[list[int], ...]) -> Finished:
        kept, response = super().request_finished_all_groups(request, block_ids)
        with self._shield:
            self._planner.finished(
                internals.prompt_of(request).request_id, block_ids, response if kept else None
            )
        return kept, response

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        with self._shield:
            self._rank = self._rank_for(kv_caches)

    def get_handshake_metadata(self) -> Any:
        """Both versions ask for this between the warm-up and the first request."""
        with self._shield:
            self._rank.warmed_up()
        if steps.installed:
            with self._shield:
                steps.installed.warmed_up()
        return super().get_handshake_metadata()

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        if not self._settings.sidecar:
            self._take_orders(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        with self._shield:
            self._rank.transferred(results.finished_sending, results.finished_recving, results.failed_recving)
        return results

    def build_connector_worker_meta(self) -> Any:
        results = None
        with self._shield:
            results = self._rank.after_forward()
        return results

    def unregister_kv_caches(self) -> None:
        """Before sleep takes the memory away."""
        with self._shield:
            self._rank.let_go()
        super().unregister_kv_caches()

    def restore_kv_caches(self) -> None:
        super().restore_kv_caches()
        if isinstance(self._rank, Notifier):
            with self._shield:
                self._rank.come_back()

    def _take_orders(self, connector_metadata: Any) -> None:
        if orders := getattr(connector_metadata, "kvguard", None):
            with self._shield:
                self._rank.before_forward(orders)

    def _rank_for(self, tensors: dict[str, torch.Tensor]) -> Rank | Notifier | BlindRank:
        obstacle = "context parallelism deals a request's tokens out among the ranks"
        if not self._server.context_parallel:
            config = self._cache_config
            layers = internals.layers_of(self._config, config, tensors)
            groups, apart = internals.groups_of(config), bool(self._settings.sidecar)
            cache = Cache(layers, groups, internals.platform(), config.num_blocks, lazy=apart)
            if cache.pools:
                return (Notifier if apart else Rank)(
                    cache, config.needs_kv_cache_zeroing, self._settings, self._shield
                )
            obstacle = f"there are only {cache.not_covered}"
        log.warning("kvguard: nothing is covered, and every transfer is unverified: %s", obstacle)
        return BlindRank(self._shield, "not_covered")


class KVGuardConnector(_Hooks, internals.NixlPullConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if internals.server_of(vllm_config).extra_config.get("transfer_mode", "pull") != "pull":
            raise ValueError('for a transfer_mode other than pull, set "kv_connector": "NixlPushConnector"')
        super().__init__(vllm_config, role, kv_cache_config)


class KVGuardPushConnector(_Hooks, internals.NixlPushConnector):  # type: ignore[misc]
    """Routers ask both sides at once, so the decoder has no seal. Each side still scans."""
