"""Lists what kvguard wraps, calls and reads of SGLang. Nothing is hooked unless a release matches it."""

from kvguard.integrations.common.hook_table import HookTable, calls, reads, wraps

_MANAGERS = "sglang.srt.managers"
_TRANSFER = "sglang.srt.disaggregation"
_CACHE = "sglang.srt.mem_cache"

_STEPS = {
    "sglang.srt.plugins.hook_registry:HookRegistry": [calls("register", "target hook hook_type")],
    "sglang.srt.plugins.hook_registry:HookType": reads("AROUND"),
    f"{_MANAGERS}.scheduler_pp_mixin": [calls("_pp_can_skip_output_comm", "batch")],
    f"{_MANAGERS}.scheduler:Scheduler": [
        wraps("init_tp_model_worker"),
        wraps("_add_request_to_queue", "req"),
        wraps("get_next_batch_to_run", "running_batch last_batch"),
        wraps("get_next_disagg_decode_batch_to_run", "running_batch"),
        wraps("get_next_disagg_prefill_batch_to_run"),
        wraps("run_batch", "batch"),
        wraps("process_batch_result", "batch result"),
        wraps("_retire_aborted_prefill_result", "req"),
        wraps("run_event_loop", required=False),
        wraps("on_idle"),
        wraps("is_fully_idle", "for_health_check"),
        wraps("_process_input_request", "recv_req"),
        wraps("_send_kv", "req end_idx"),
        wraps("_verify_kv_checksums", "batch"),
        wraps("_pp_pd_early_send_enabled"),
        wraps("_pp_launch_batch", "_ _ pp_proxy_tensors"),
        wraps("_pp_attach_proxy_metadata", "result"),
        wraps("_pp_prepare_tensor_dict", "_ batch"),
        wraps("_pp_prep_batch_result", "_ _ pp_outputs"),
        calls("_add_request_to_queue", "req is_retracted="),
        calls("request_lists"),
        calls("still_in_batch", "req"),
        *reads(
            "request_retirer waiting_queue running_batch chunked_req forward_ct decode_offload_manager "
            "disagg_decode_prealloc_queue tree_cache token_to_kv_pool_allocator req_to_token_pool page_size "
            "mbs running_mbs last_mbs output_streamer"
        ),
    ],
    f"{_MANAGERS}.scheduler_components.output_streamer:SchedulerOutputStreamer": [
        wraps("build_request_stats", "req"),
        wraps("stream_output", "reqs"),
        calls("stream_output", "reqs return_logprob"),
    ],
    f"{_MANAGERS}.schedule_batch:ScheduleBatch": [
        wraps("prepare_for_extend", "self"),
        wraps("prepare_for_decode", "self"),
        calls("filter_batch", "reqs_to_exclude="),
        calls(
            "init_new",
            "reqs req_to_token_pool token_to_kv_pool_allocator tree_cache model_config spec_algorithm",
        ),
        *reads("reqs forward_iter forward_mode batch_is_full chunked_req beam_tail"),
        *reads(
            "mamba_cow_src_indices mamba_cow_dst_indices mamba_track_indices mamba_track_mask "
            "mamba_track_mask_cpu"
        ),
    ],
    "sglang.srt.model_executor.model_runner:ModelRunner": [wraps("forward", "forward_batch")],
    "sglang.srt.model_executor.forward_batch_info": [calls("PPProxyTensors", "tensors")],
    "sglang.srt.speculative.spec_info:SpeculativeAlgorithm": [calls("is_uno")],
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch": [
        calls("init_new", "batch model_runner return_hidden_states_before_norm=")
    ],
    "sglang.srt.layers.dp_attention": [calls("set_is_extend_in_batch", "is_extend_in_batch")],
    "sglang.srt.runtime_context": [
        calls(name) for name in ("get_exec", "get_model", "get_parallel", "get_schedule", "get_serving")
    ],
    "sglang.srt.utils": [calls("cpu_has_amx_support")],
}

_REQUESTS = {
    f"{_MANAGERS}.req": [calls("Req", "rid= origin_input_text= origin_input_ids= sampling_params=")],
    f"{_MANAGERS}.req:Req": [
        wraps("build_rebootstrap_payload", "self"),
        calls("finished"),
        calls("request_finish", "reason"),
        calls("clear_requested_finish"),
        calls("init_next_round_input", "tree_cache cow_mamba="),
        calls("refresh_fill_ids"),
        *reads(
            "resumable_by_rebootstrap resumable_by_reprefill skip_radix_cache_insert extra_key owner_list "
            "inflight_steps retraction_count to_finish grammar beam_group bootstrap_room start_send_idx "
            "end_send_idx early_send_prefix_end disagg_decode_prefix_len disagg_prefill_dp_rank "
            "send_token_offset time_stats logprob return_logprob return_sampling_mask sampling_mask_rows "
            "sampling_logprobs_mode customized_info reasoning_tokens _is_reasoning_over _think_end_match_len "
            "mamba_host_hit_length bidir_prefix_len last_node cached_tokens_host cached_tokens_storage "
            "finished_reason finished_len full_untruncated_fill_ids logprob_start_len stream "
            "return_hidden_states"
        ),
    ],
    f"{_MANAGERS}.req:ReqLogprob": reads(
        "top_logprobs_num output_token_logprobs_val output_token_logprobs_idx"
    ),
    f"{_MANAGERS}.io_struct": reads(
        "AbortReq ReleaseMemoryOccupationReqInput ResumeMemoryOccupationReqInput"
    ),
    f"{_MANAGERS}.io_struct:AbortReq": [calls("matches", "rid")],
    f"{_MANAGERS}.utils:GenerationBatchResult": reads("output_emitted"),
    "sglang.srt.observability.req_time_stats:SchedulerReqTimeStats": [calls("set_retract_time")],
    f"{_TRANSFER}.decode_kvcache_offload_manager:DecodeKVCacheOffloadManager": [
        calls("drain_before_retraction")
    ],
    f"{_MANAGERS}.req:ReqKvInfo": [
        calls("set_row_len", "end"),
        calls("protect_prefix", "length"),
        *reads("req_pool_idx cache_protected_len kv_committed_len holds_kv"),
    ],
    f"{_MANAGERS}.req_types": [calls("FINISH_ABORT", "message status_code")],
    f"{_MANAGERS}.req_types:FINISH_ABORT": [calls("to_json")],
    f"{_MANAGERS}.scheduler_components.request_retirer:RequestRetirer": [
        wraps("release", "req"),
        calls("abort", "req reason= finished_reason="),
        calls("retract", "req evict_for_req_count= offload_kv="),
    ],
    f"{_MANAGERS}.scheduler_components.request_retirer": [calls("_leave_owner_list", "req")],
    f"{_MANAGERS}.scheduler_components.request_list": [calls("move", "items dst at=")],
}

_TRANSFERS = {
    f"{_TRANSFER}.decode:DecodePreallocQueue": [
        wraps("_init_receiver", "self decode_req prefill_dp_rank"),
        calls("add", "req is_rebootstrap="),
    ],
    f"{_TRANSFER}.decode:DecodeTransferQueue": [
        wraps("_commit_transfer_to_req", "self decode_req"),
        wraps("_abort_failed_transfer", "self decode_req"),
    ],
    f"{_TRANSFER}.decode:DecodeRequest": reads("is_rebootstrap"),
    f"{_TRANSFER}.common.conn:CommonKVManager": [
        wraps("_encode_kv_status_message", "bootstrap_room= status= version="),
        wraps("_serve_control_messages", "_ _ parse"),
        wraps("conclude_transfer", "bootstrap_room="),
        wraps("_get_prefill_recompute_session"),
    ],
    f"{_TRANSFER}.base.conn:BaseKVSender": [wraps("poll", "self")],
    f"{_TRANSFER}.base.conn:KVPoll": reads("Success Transferring"),
    f"{_TRANSFER}.utils:KVClassType": reads("SENDER"),
    f"{_TRANSFER}.utils": [
        calls("get_kv_class", "transfer_backend class_type"),
        calls("pre_alloc_fill_len", "req"),
        calls("_is_fake_transfer", "req"),
    ],
}

_PAGES = {
    f"{_CACHE}.base_prefix_cache:BasePrefixCache": [wraps("checkpoint", "req")],
    f"{_MANAGERS}.cache_controller:HiCacheController": [wraps("start_loading")],
    f"{_CACHE}.l2_transfer:L2TransferEngine": [wraps("submit_host_to_device", "transfers")],
    f"{_CACHE}.allocator.paged:PagedTokenToKVPoolAllocator": [
        wraps("alloc"),
        wraps("alloc_extend"),
        wraps("alloc_decode", "swa="),
        calls("available_size"),
        calls("get_kvcache"),
        calls("get_all_free_pages"),
    ],
    f"{_CACHE}.allocator.base:BaseTokenToKVPoolAllocator": reads("state"),
    f"{_CACHE}.allocator.mamba:MambaSlotAllocator": [wraps("alloc"), *reads("free_slots")],
    f"{_CACHE}.kv.state_storage:StateStorage": reads("slots ckpt_pool own_state"),
    f"{_CACHE}.unified_radix_cache:UnifiedRadixCache": reads("components tree_core"),
    f"{_CACHE}.kv_cache_configurator": [calls("host_only_mamba_checkpoint")],
    f"{_CACHE}.unified_cache.component_type": reads("ComponentType"),
    f"{_CACHE}.unified_cache.unified_tree_core_interface:UnifiedTreeCoreInterface": [
        calls("get_component_device_value", "node_id component_type")
    ],
    f"{_CACHE}.common": [calls("release_kv_cache", "req tree_cache checkpoint=")],
    f"{_CACHE}.static_kv_storage": [calls("kv_storage_of", "req_to_token_pool token_to_kv_pool_allocator")],
}

TABLE = HookTable("SGLang", ("1.0",), _STEPS, _REQUESTS, _TRANSFERS, _PAGES)
