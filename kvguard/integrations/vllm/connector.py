"""Hooks a worker's connector, whatever its class. Each hook runs vLLM's own part, and then kvguard's."""

from typing import Any

from kvguard.integrations.common.patcher import Original
from kvguard.integrations.vllm.metadata import GuardWorkerMetadata
from kvguard.integrations.vllm.rank import RankGuard


class ConnectorHooks:
    """They stand around the outermost connector only, so a `MultiConnector` is guarded once."""

    def __init__(self, connector: Any, cache_config: Any, rank: RankGuard) -> None:
        self._connector, self._cache_config, self.rank = connector, cache_config, rank
        self._take_load_errors, self._load_errors = connector.get_block_ids_with_load_errors, set[int]()
        with rank.patcher.all_or_nothing():
            for name in vars(ConnectorHooks):
                if not name.startswith("_"):
                    rank.patcher.wrap(connector, f"KVConnectorBase_V1.{name}", getattr(self, name))
        connector.kvguard = self

    def register_kv_caches(self, original: Original, kv_caches: Any) -> None:
        tensors = dict(kv_caches)
        original()
        self.rank.register(tensors, self._cache_config, self._connector)

    def get_handshake_metadata(self, original: Original) -> Any:
        """vLLM asks for this between the warm-up and the first request."""
        self.rank.warmed_up()
        return original()

    def bind_connector_metadata(self, original: Original, connector_metadata: Any) -> None:
        original()
        if not self.rank.settings.sidecar:  # for which the worker's hook has done this
            self.rank.before_forward(getattr(connector_metadata, "kvguard", None))

    def get_transfer_results(self, original: Original) -> Any:
        """vLLM asks for the load errors only after this. A block that never came must not be checked."""
        results = original()
        self._load_errors |= (errors := self._take_load_errors() or set())
        self.rank.hold_transfers(results, errors)
        return results

    def get_block_ids_with_load_errors(self, original: Original) -> set[int]:
        errors, self._load_errors = self._load_errors, set()
        return errors

    def build_connector_worker_meta(self, original: Original) -> GuardWorkerMetadata | None:
        theirs, ours = original(), self.rank.after_forward(is_written=not self.rank.follows_drafter)
        if theirs is not None:
            (ours := ours or GuardWorkerMetadata()).theirs = theirs
        return ours
