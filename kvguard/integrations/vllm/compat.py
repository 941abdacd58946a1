"""Lists what the other files here need of vLLM, and checks it before they are imported."""

import logging
from functools import cache
from pkgutil import resolve_name

from kvguard.integrations.common.plugin import minor_release, missing_names

KNOWN = ("0.31", "0.32", "0.35")

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
_NEEDS = {
    f"{_CONNECTORS}.base:KVConnectorBase_V1": (
        "get_num_new_matched_tokens update_state_after_alloc register_kv_caches get_handshake_metadata "
        "bind_connector_metadata get_transfer_results get_block_ids_with_load_errors "
        "build_connector_worker_meta"
    ),
    f"{_CONNECTORS}.base:KVConnectorTransferResults": "finished_sending finished_recving failed_recving",
    "vllm.config:KVTransferConfig": "kv_connector_extra_config has_connector",
    "vllm.v1.outputs:KVConnectorOutput": "kv_connector_worker_meta invalid_block_ids",
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens kv_cache_block_copies "
        "kv_connector_metadata preempted_req_ids new_block_ids_to_zero"
    ),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": (
        "get_blocks get_block_ids evict_blocks get_computed_blocks record_prefix_cache_stats usage"
    ),
    "vllm.v1.core.kv_cache_utils:get_group_id": "",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "kv_cache_groups num_blocks needs_kv_cache_zeroing",
    "vllm.v1.kv_cache_interface:AttentionSpec": "num_kv_heads num_states tokens_per_state max_tp_shards",
    "vllm.v1.core.sched.scheduler:Scheduler": (
        "get_kv_connector update_from_output finish_requests _update_after_schedule _connector_finished "
        "_preempt_request _handle_failed_recving add_request reset_prefix_cache"
    ),
    "vllm.v1.engine:EngineCoreOutput": "finish_reason events trace_headers",
    "vllm.v1.outputs:AsyncModelRunnerOutput": "get_output",
    "vllm.v1.worker.worker_base:WorkerWrapperBase": "init_device",
    "vllm.model_executor.model_loader.base_loader:initialize_model": "",
    "vllm.model_executor.layers.layernorm:RMSNorm": "",
}


@cache
def check_vllm() -> None:
    version = resolve_name("vllm:__version__")
    if missing := missing_names(_NEEDS):
        raise ImportError(
            f"kvguard cannot guard vLLM {version}, which lacks {', '.join(missing)}. "
            f"Use vLLM {', '.join(KNOWN[:-1])} or {KNOWN[-1]}, upgrade kvguard, or run without it"
        )
    # So that our lines have vLLM's format, level and destination.
    (log := logging.getLogger("kvguard")).parent = logging.getLogger("vllm")
    if minor_release(version) not in KNOWN:
        log.warning(
            "kvguard was tested on vLLM %s, not %s. What it needs is there: begin with `observe`",
            ", ".join(KNOWN),
            version,
        )
