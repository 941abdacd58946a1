"""Lists what kvguard wraps, calls and reads of vLLM. Nothing is hooked unless a release matches it."""

from kvguard.integrations.common.hook_table import HookTable, calls, reads, wraps

_KV = "vllm.distributed.kv_transfer.kv_connector"
_WORKER = "vllm.v1.worker"

_FRONT_END = {
    "vllm.engine.arg_utils:EngineArgs": [wraps("create_engine_config")],
    "vllm.v1.engine.async_llm:AsyncLLM": [
        wraps("add_request", "trace_headers=", required=False),
        wraps("generate", until="0.32", required=False),
    ],
    "vllm.v1.engine.input_processor:InputProcessor": [wraps("assign_request_id", "request", required=False)],
    "vllm.entrypoints.serve.instrumentator.metrics": [
        wraps("attach_router", "app", required=False),
        wraps("get_prometheus_registry", required=False),
    ],
}

_SCHEDULER = {
    "vllm.v1.engine.core:EngineCore": [wraps("_initialize_kv_caches", "self vllm_config")],
    "vllm.v1.engine.core:EngineCoreProc": [wraps("_send_engine_dead", required=False)],
    "vllm.v1.executor.abstract:Executor": reads("kv_output_aggregator"),
    f"{_KV}.utils": [calls("KVOutputAggregator", "expected_finished_count")],
    f"{_KV}.utils:KVOutputAggregator": [wraps("aggregate", "outputs output_rank")],
    "vllm.v1.core.sched.scheduler:Scheduler": [
        wraps("get_kv_connector", "self"),
        wraps("_update_after_schedule", "scheduler_output"),
        wraps("update_from_output", "scheduler_output model_runner_output"),
        wraps("_connector_finished", "request"),
        wraps("_preempt_request", "request"),
        wraps("_free_blocks", "request"),
        wraps("has_requests"),
        wraps("reset_prefix_cache"),
        wraps("shutdown"),
        calls("add_request", "request"),
        calls("finish_requests", "request_ids finished_status"),
        calls("_preempt_request", "request timestamp drop_stale_output="),
        calls("_handle_failed_recving", "failed_req_ids"),
        *reads("requests running connector kv_cache_manager kv_cache_config recompute_kv_load_failures"),
        *reads("finished_req_ids"),
        *reads("prev_step_scheduled_req_ids", until="0.33"),
    ],
    "vllm.v1.core.sched.output:SchedulerOutput": reads(
        "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens "
        "kv_cache_block_copies kv_connector_metadata preempted_req_ids new_block_ids_to_zero"
    )
    + reads("mamba_prefill_checkpoints", since="0.36"),
    "vllm.v1.core.sched.output:NewRequestData": reads("req_id block_ids num_computed_tokens"),
    "vllm.v1.core.sched.output:CachedRequestData": reads("req_ids new_block_ids num_computed_tokens"),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": [
        wraps("record_prefix_cache_stats", "request", required=False),
        calls("get_blocks", "request_id"),
        calls("get_block_ids", "request_id"),
        calls("get_computed_blocks", "request"),
        calls("evict_blocks", "block_ids"),
        *reads("usage block_pool coordinator enable_caching"),
    ],
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager": reads("req_to_blocks"),
    "vllm.v1.core.kv_cache_utils": [calls("get_group_id", "key")],
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": reads("block_id block_hash ref_cnt"),
    "vllm.v1.request": [
        calls(
            "Request",
            "request_id prompt_token_ids sampling_params pooling_params "
            "client_index= lora_request= cache_salt= priority= block_hasher=",
        )
    ],
    "vllm.v1.request:Request": [
        calls("is_finished"),
        calls("get_finished_reason"),
        calls("take_events"),
        *reads(
            "status client_index trace_headers kv_transfer_params block_hashes num_computed_tokens "
            "num_prompt_tokens num_stale_output_tokens drop_stale_output num_in_flight_tokens "
            "resumable structured_output_request _block_hasher"
        ),
        *reads("skip_reading_prefix_cache", until="0.32"),
        *reads("prefix_cache_hit_limit", since="0.35"),
    ],
    "vllm.v1.request:RequestStatus": reads("RUNNING WAITING_FOR_REMOTE_KVS FINISHED_ERROR FINISHED_ABORTED"),
    "vllm.v1.engine": [
        calls(
            "EngineCoreOutput", "request_id new_token_ids finish_reason= stop_reason= events= trace_headers="
        ),
        calls("EngineCoreOutputs"),
    ],
    "vllm.v1.engine:EngineCoreOutput": reads("error", since="0.33"),
    "vllm.v1.engine:EngineCoreOutputs": reads("outputs") + reads("packed_logprobs", since="0.36"),
    "vllm.outputs": [calls("RequestError", "code message", since="0.33")],
    "vllm.v1.outputs": [
        calls(
            "LogprobsLists",
            "logprob_token_ids logprobs sampled_token_ranks cu_num_generated_tokens",
            since="0.36",
        )
    ],
    "vllm.v1.outputs:LogprobsLists": [calls("slice_request", "req_idx", since="0.36")],
}

_CONNECTOR = {
    f"{_KV}.factory:KVConnectorFactory": [wraps("create_connector", "config role kv_cache_config")],
    "vllm.v1.kv_offload.factory:OffloadingSpecFactory": reads(
        "extra_config_keys", since="0.36", required=False
    ),
    f"{_KV}.v1.base:KVConnectorBase_V1": [
        wraps("get_num_new_matched_tokens", "request num_computed_tokens"),
        wraps("update_state_after_alloc", "request _ num_external_tokens"),
        wraps("register_kv_caches", "kv_caches"),
        wraps("get_handshake_metadata"),
        wraps("bind_connector_metadata", "connector_metadata"),
        wraps("get_transfer_results"),
        wraps("get_block_ids_with_load_errors"),
        wraps("build_connector_worker_meta"),
    ],
    f"{_KV}.v1.base:KVConnectorTransferResults": reads("finished_sending finished_recving failed_recving"),
    "vllm.v1.outputs:KVConnectorOutput": reads(
        "kv_connector_worker_meta invalid_block_ids finished_sending finished_recving"
    ),
}

_RANK = {
    f"{_WORKER}.worker_base:WorkerWrapperBase": [wraps("init_device", "self")],
    f"{_WORKER}.gpu_worker:Worker": [
        wraps("load_model", "load_dummy_weights="),
        wraps("initialize_from_config"),
        wraps("compile_or_warm_up_model"),
        wraps("extend_kv_cache", since="0.34"),
        wraps("execute_model", "scheduler_output"),
        wraps("sample_tokens"),
        wraps("sleep"),
        wraps("discard", "tags"),
        wraps("wake_up", "tags"),
        wraps("reload_weights", "weights_iterator"),
        wraps("update_weights"),
        wraps("finish_weight_update"),
    ],
    f"{_WORKER}.extensible_kv_cache:ExtensibleKVCache": [
        wraps("release_physical", since="0.34"),
        wraps("recommit", since="0.34"),
    ],
    f"{_WORKER}.gpu.model_runner": [wraps("get_kv_connector", "kv_caches_dict=")],
    f"{_WORKER}.gpu.model_runner:GPUModelRunner": [
        *reads("kv_cache_config execute_model_state sampler rejection_sampler"),
        *reads("kv_caches_by_layer extensible_kv_cache", since="0.34"),
    ],
    f"{_WORKER}.gpu.model_states.interface:ModelState": [wraps("preprocess_state", required=False)],
    f"{_WORKER}.gpu.sample.sampler:Sampler": [wraps("__call__", "self logits input_batch")],
    f"{_WORKER}.gpu.spec_decode.rejection_sampler:RejectionSampler": [
        wraps("__call__", "self logits input_batch")
    ],
    # The V1 model runner, and that of CPUs without Triton.
    f"{_WORKER}.gpu_model_runner:GPUModelRunner": [
        wraps("initialize_kv_cache_tensors", until="0.33"),
        wraps("_sample", "logits spec_decode_metadata", until="0.33"),
    ],
    f"{_WORKER}.cpu.standalone_model_runner": [
        wraps("get_kv_connector", "kv_caches_dict=", since="0.34", required=False)
    ],
    "vllm.v1.outputs:AsyncModelRunnerOutput": [calls("get_output")],
    "vllm.v1.outputs:ModelRunnerOutput": reads("kv_connector_output"),
    "vllm.v1.kv_cache_interface:KVCacheConfig": reads("kv_cache_groups num_blocks needs_kv_cache_zeroing"),
    "vllm.v1.kv_cache_interface:AttentionSpec": reads(
        "num_kv_heads num_states tokens_per_state max_tp_shards"
    ),
    "vllm.model_executor.model_loader.base_loader": [wraps("initialize_model")],
    # It stands for each model's own `load_weights`, which no base class declares.
    "vllm.model_executor.models.utils:AutoWeightsLoader": [wraps("load_weights", "weights")],
    "vllm.lora.worker_manager:WorkerLoRAManager": [wraps("_load_adapter", "lora_request")],
}

TABLE = HookTable("vLLM", ("0.31", "0.32", "0.35", "0.36"), _FRONT_END, _SCHEDULER, _CONNECTOR, _RANK)
