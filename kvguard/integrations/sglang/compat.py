"""Checks SGLang and the settings, before the other files here are imported."""

import logging
from pkgutil import resolve_name

from kvguard.integrations.common.plugin import minor_release, missing_names
from kvguard.integrations.common.settings import GuardSettings

KNOWN = "1.0"

_COMPONENTS = "managers.scheduler_components"
_NEEDS = {
    "managers.scheduler:Scheduler": (
        "init_tp_model_worker run_batch process_batch_result on_idle get_next_batch_to_run request_lists "
        "still_in_batch _add_request_to_queue _process_input_request _send_kv _retire_aborted_prefill_result "
        "get_next_disagg_decode_batch_to_run get_next_disagg_prefill_batch_to_run _verify_kv_checksums"
    ),
    "managers.schedule_batch:ScheduleBatch": "prepare_for_extend prepare_for_decode filter_batch",
    "managers.req:Req": (
        "build_rebootstrap_payload request_finish clear_requested_finish resumable_by_rebootstrap "
        "resumable_by_reprefill init_next_round_input refresh_fill_ids"
    ),
    "managers.req:ReqKvInfo": "req_pool_idx cache_protected_len holds_kv set_row_len protect_prefix",
    "managers.req_types:FINISH_ABORT": "to_json",
    f"{_COMPONENTS}.request_retirer:RequestRetirer": "abort release retract",
    f"{_COMPONENTS}.request_retirer:_leave_owner_list": "",
    f"{_COMPONENTS}.request_list:move": "",
    "disaggregation.decode:DecodePreallocQueue": "add _init_receiver",
    "disaggregation.decode:DecodeTransferQueue": "_commit_transfer_to_req _abort_failed_transfer",
    "disaggregation.decode:DecodeRequest": "is_rebootstrap",
    "disaggregation.common.conn:CommonKVManager": "_encode_kv_status_message _serve_control_messages",
    "disaggregation.base.conn:KVPoll": "Success Transferring",
    "disaggregation.utils:KVClassType": "SENDER",
    "disaggregation.utils:get_kv_class": "",
    "disaggregation.utils:pre_alloc_fill_len": "",
    "disaggregation.utils:_is_fake_transfer": "",
    "mem_cache.unified_radix_cache:UnifiedRadixCache": "checkpoint",
    "managers.cache_controller:HiCacheController": "start_loading",
    "mem_cache.l2_transfer:L2TransferEngine": "submit_host_to_device",
    "mem_cache.allocator.base:BaseTokenToKVPoolAllocator": (
        "alloc alloc_extend alloc_decode get_kvcache get_all_free_pages"
    ),
    "mem_cache.common:release_kv_cache": "",
    "mem_cache.static_kv_storage:kv_storage_of": "",
    "layers.dp_attention:set_is_extend_in_batch": "",
    "model_executor.forward_batch_info:ForwardBatch": "init_new",
    "model_executor.model_runner:ModelRunner": "forward sample",
    "runtime_context": "get_exec get_model get_parallel get_schedule get_serving",
    "utils:cpu_has_amx_support": "",
}


def check_sglang() -> None:
    version = resolve_name("sglang:__version__")
    if missing := missing_names({f"sglang.srt.{path}": members for path, members in _NEEDS.items()}):
        raise ImportError(
            f"kvguard cannot guard SGLang {version}, which lacks {', '.join(missing)}. "
            f"Use SGLang {KNOWN}, upgrade kvguard, or run without it"
        )
    if minor_release(version) != KNOWN:
        line = "kvguard was tested on SGLang %s, not %s. What it needs is there: begin with `observe`"
        logging.getLogger("kvguard").warning(line, KNOWN, version)


def read_settings() -> GuardSettings:
    (settings := GuardSettings.from_environment()).refuse_contradictions()
    if settings.sidecar:
        raise ValueError("a sidecar cannot check SGLang's cache: unset KVGUARD_SIDECAR")
    return settings
