"""Hooks a worker's connector, whatever its class. Each hook runs vLLM's own part, and then kvguard's."""

from typing import Any

from kvguard.integrations.common.plugin import wrap
from kvguard.integrations.vllm.metadata import GuardWorkerMetadata
from kvguard.integrations.vllm.rank import RankGuard


class ConnectorHooks:
    """They stand around the outermost connector only, so a `MultiConnector` is guarded once."""

    def __init__(self, connector: Any, cache_config: Any, rank: RankGuard) -> None:
        self._connector, self._cache_config, self.rank = connector, cache_config, rank
        self._take_load_errors, self._load_errors = connector.get_block_ids_with_load_errors, set[int]()
        for name in vars(ConnectorHooks):
            if not name.startswith("_") and hasattr(connector, name):
                wrap(connector, name, getattr(self, name))
        connector.kvguard = self

    def register_kv_caches(self, original: Any, kv_caches: Any) -> None:
        tensors = dict(kv_caches)
        original(kv_caches)
        self.rank.register(tensors, self._cache_config, self._connector)

    def get_handshake_metadata(self, original: Any) -> Any:
        """Both versions ask for this between the warm-up and the first request."""
        self.rank.warmed_up()
        return original()

    def bind_connector_metadata(self, original: Any, connector_metadata: Any) -> None:
        original(connector_metadata)
        if not self.rank.settings.sidecar:  # for which the worker's hook has done this
            self.rank.before_forward(getattr(connector_metadata, "kvguard", None))

    def get_transfer_results(self, original: Any, finished_req_ids: set[str]) -> Any:
        """vLLM asks for the load errors only after this. A block that never came must not be checked."""
        results = original(finished_req_ids)
        self._load_errors |= (errors := self._take_load_errors() or set())
        self.rank.hold_transfers(results, errors)
        return results

    def get_block_ids_with_load_errors(self, original: Any) -> set[int]:
        errors, self._load_errors = self._load_errors, set()
        return errors

    def build_connector_worker_meta(self, original: Any) -> GuardWorkerMetadata | None:
        theirs, ours = original(), self.rank.after_forward(is_written=not self.rank.follows_drafter)
        if theirs is not None:
            (ours := ours or GuardWorkerMetadata()).theirs = theirs
        return ours

    def unregister_kv_caches(self, original: Any) -> None:
        self.rank.sleep()
        original()

    def restore_kv_caches(self, original: Any) -> None:
        original()
        self.rank.wake()
