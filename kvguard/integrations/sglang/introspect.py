"""Reads what kvguard needs to know from SGLang's scheduler, its pools and its requests."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.disaggregation.utils import _is_fake_transfer
from sglang.srt.runtime_context import get_model, get_parallel, get_schedule, get_serving
from sglang.srt.utils import cpu_has_amx_support

from kvguard.events.record import to_label
from kvguard.integrations.common.cache_spec import CacheGroup, LayerScales
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.model_config import attention_keys, stored_quantisation
from kvguard.integrations.common.radix_cache import Array
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.stores import Store, StorePlan
from kvguard.integrations.common.weights import live_keys
from kvguard.integrations.sglang.formats import FULL, Shard

# Takes a request and a number of its tokens. Its result waits, and gives each cache group's pages for them.
TableReader = Callable[[Any, int], Callable[[], list[Array]]]

_ALLOCATORS = "TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator"


def role(scheduler: Any) -> str:
    """Returns prefill, decode or null. It can change while the server runs."""
    return str(scheduler.disaggregation_mode.value)


def with_identity(settings: GuardSettings, scheduler: Any) -> GuardSettings:
    parallel = get_parallel()
    own = {
        "model_name": settings.model_name or to_label(get_serving().served_model_name),
        "role": settings.role or {"null": "both"}.get(role(scheduler), role(scheduler)),
        "tp_rank": parallel.tp_rank,
        "pp_rank": parallel.pp_rank,
        "dp_rank": (parallel.attn_dp_rank if parallel.attn_dp_enabled else parallel.dp_rank) or 0,
    }
    return settings.model_copy(update=own)


def has_pipeline() -> bool:
    return bool(get_parallel().pp_size > 1)


def has_dummy_weights() -> bool:
    return bool(get_model().load_format == "dummy")


def why_no_page_ids(scheduler: Any) -> str | None:
    """Says why a request's table may not name the pages of its tokens, which all checks of a cache need."""
    allocator = scheduler.token_to_kv_pool_allocator
    found = {
        f"a {type(allocator).__name__}": type(allocator).__name__ not in _ALLOCATORS,
        "decode context parallelism": get_parallel().attn_dcp_size > 1,
        "pages that are spread over ranks": scheduler.logical_page_size != scheduler.page_size,
        "an encoder": scheduler.model_config.is_encoder_decoder,
        "a diffusion model": scheduler.dllm_config is not None,
    }
    return next((f"{name} is not covered" for name, present in found.items() if present), None)


def why_no_radix_cache(scheduler: Any) -> str | None:
    tree = scheduler.tree_cache
    if scheduler.disable_radix_cache:
        return "there is no radix cache"
    if type(tree).__name__ != "UnifiedRadixCache":
        return f"a {type(tree).__name__} is not covered"
    return "an external linker is not covered" if tree.linker is not None else None


def why_no_audits(scheduler: Any) -> str | None:
    rope = getattr(scheduler.model_config.hf_text_config, "rope_parameters", None) or {}
    found = {
        "the stages of a pipeline cannot run a forward pass between two steps": has_pipeline(),
        "the ranks of data-parallel attention or of experts must step together": scheduler.require_mlp_sync,
        "context parallelism is not covered": get_parallel().attn_cp_size > 1,
        "HiSparse and unified memory are not covered": scheduler.enable_hisparse
        or scheduler.enable_unified_memory,
        "a pooling model's KV may depend on later tokens": not scheduler.is_generation,
        "LongRoPE's angles depend on the longest request in a batch": rope.get("rope_type") == "longrope",
    }
    return next((why for why, present in found.items() if present), None)


def shard(scheduler: Any) -> Shard:
    parallel, config = get_parallel(), scheduler.model_config
    model = scheduler.tp_worker.model_runner.model
    attention = {each.layer_id: each for each in model.modules() if type(each).__name__ == "RadixAttention"}
    return Shard(
        parallel.attn_tp_rank,
        parallel.attn_tp_size,
        (config.get_num_kv_heads(1), config.get_swa_num_kv_heads(1)),
        scheduler.sliding_window_size,
        config.attention_chunk_size,
        partial(_scales, attention),
        torch.version.hip is not None,
        scheduler.token_to_kv_pool_allocator.state is not None,
        num_pages(scheduler, FULL),
    )


def _scales(attention: dict[int, Any], layer: int) -> LayerScales:
    own = [getattr(attention.get(layer), name, None) for name in ("k_scale_float", "v_scale_float")]
    return [float(each) for each in own if each is not None]


def allocators(scheduler: Any) -> list[Any]:
    """Returns the allocator of each cache group."""
    own = scheduler.token_to_kv_pool_allocator
    if hasattr(own, "swa_attn_allocator"):
        return [own.full_attn_allocator, own.swa_attn_allocator]
    return [own] if own.state is None else [own, own.state.slots]


def num_groups(scheduler: Any) -> int:
    """Counts all that a hit may need: full attention, a window and recurrent state."""
    own = scheduler.token_to_kv_pool_allocator
    return 1 + hasattr(own, "swa_attn_allocator") + (own.state is not None)


def free_pages(scheduler: Any, group: int) -> Array:
    own = allocators(scheduler)[group]
    return np.asarray((own.free_slots if hasattr(own, "free_slots") else own.get_all_free_pages()).cpu())


def num_pages(scheduler: Any, group: int) -> int:
    """Counts the padding's page too. A state's slot is a page."""
    own = allocators(scheduler)[group]
    return int(own.size // getattr(own, "page_size", 1) + 1)


def loaded_pages(scheduler: Any, group: int, transfers: Sequence[Any]) -> Array:
    """Returns the pages of a group that these copies of HiCache fill."""
    if group == FULL:
        anchor = scheduler.tree_cache.cache_controller.mem_pool_host.anchor_entry
        copies = [each for each in transfers if each.host_pool is anchor.host_pool]
    else:
        cache = scheduler.token_to_kv_pool_allocator.get_kvcache()
        pool = cache.mamba_pool if hasattr(cache, "mamba_pool") else cache.swa_kv_pool
        copies = [each for each in transfers if each.device_pool is pool]
    slots = np.concatenate([np.zeros(0, int), *(each.device_indices.cpu().numpy() for each in copies)])
    return np.unique(slots // getattr(allocators(scheduler)[group], "page_size", 1))


def on_host(tensors: Sequence[torch.Tensor]) -> Callable[[], list[Array]]:
    """Enqueues copies of the tensors. Only the result waits, which on a GPU can take a whole prefill."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    copied = torch.get_device_module(tensors[0].device).Event()
    copied.record()

    def arrays() -> list[Array]:
        copied.synchronize()
        return [copy.numpy() for copy in copies]

    return arrays


def table_reader(scheduler: Any, groups: Sequence[CacheGroup]) -> TableReader:
    requests, size = scheduler.req_to_token_pool, scheduler.page_size
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    has_state = groups[-1].holds == "state"
    has_window = len(groups) > 1 and not has_state

    def copy_tables(req: Any, num_tokens: int) -> Callable[[], list[Array]]:
        row = req.kv.req_pool_idx
        slots = [requests.req_to_token[row, :num_tokens:size]]
        slots += [pool.translate_loc_from_full_to_swa(slots[0])] if has_window else []
        states = [requests.req_index_to_mamba_index_mapping[row : row + 1]] if has_state else []
        arrays = on_host(slots + states)

        def tables() -> list[Array]:
            found = arrays()
            return [group // size for group in found[: len(slots)]] + found[len(slots) :]

        return tables

    return copy_tables


def store(scheduler: Any) -> Store | None:
    """Its storage can be attached while the server runs."""
    if not scheduler.enable_hierarchical_cache or not (controller := scheduler.tree_cache.cache_controller):
        return None
    backend = controller.storage_backend if controller.enable_storage else None
    size = sum(
        each.host_pool.size * each.host_pool.size_per_token for each in controller.mem_pool_host.entries
    )
    return Store("HiCache", backend is not None, getattr(backend, "file_path", ""), size=int(size))


def store_plan(scheduler: Any, settings: GuardSettings) -> StorePlan:
    own = store(scheduler)
    return StorePlan([own] if own else [], settings.store_digest_dir)


def wait_for_step(scheduler: Any) -> None:
    """Orders what the scheduler's stream does next after the step that is in flight."""
    if get_schedule().launches_before_result:
        scheduler.schedule_stream.wait_stream(scheduler.forward_stream)


def is_first_rank() -> bool:
    return not (get_parallel().attn_tp_rank or get_parallel().pp_rank)


def has_peer(req: Any) -> bool:
    """A warm-up or a health check moves no KV."""
    return req.bootstrap_host is not None and not _is_fake_transfer(req)


def is_only_text(req: Any) -> bool:
    """Says whether a request's token ids are all that its KV depends on, and its pages are all its own."""
    others = req.lora_id, req.session, req.beam_group, req.multi_item_delimiter_indices
    return bool(req.resumable_by_rebootstrap) and not any(others)


def has_own_tokens(req: Any) -> bool:
    """Says whether its token ids and namespace name its pages. A session's salt may change."""
    return bool(req.resumable_by_rebootstrap and req.bidir_prefix_len < 0 and not is_streaming(req))


def is_streaming(req: Any) -> bool:
    """A streaming session keeps its pages from one request to the next."""
    return req.session is not None and bool(req.session.streaming)


def namespace(req: Any) -> str:
    """Returns what the radix cache tells requests apart by, besides their tokens. It ends in `extra_key`."""
    return f"{req.cache_salt!r} {req.extra_key or ''}"


def token_ids(req: Any, count: int | None = None) -> Any:
    return (req.origin_input_ids + req.output_ids)[:count]


class ModelKeys:
    """Says what decides a request's KV besides its tokens, as keys that two servers can compare."""

    def __init__(self, scheduler: Any, settings: GuardSettings, boundary: ErrorBoundary) -> None:
        self._scheduler, self._runner, self._boundary = scheduler, scheduler.tp_worker.model_runner, boundary
        self._reads_weights = not settings.weights and not has_dummy_weights()
        self._keys: dict[str, str] | None = None

    def weights_changed(self) -> None:
        self._keys = None

    def of(self, req: Any) -> dict[str, str]:
        if self._keys is None:
            self._keys = self._boundary.attempt(None, self._read) or {}
        return self._keys | {"lora": to_label(self.adapter(req))}

    def adapter(self, req: Any) -> str:
        """Each server gives an adapter an id of its own, so this takes its name."""
        return str(self._runner.lora_manager.lora_refs[req.lora_id].lora_name) if req.lora_id else ""

    def _read(self) -> dict[str, str]:
        config, device = self._scheduler.model_config, self._scheduler.device
        if not self._reads_weights:
            return attention_keys(config)
        quantisation = f"{config.quantization} {stored_quantisation(config)}"
        kernels = f"cpu with AMX: {cpu_has_amx_support()}" if device == "cpu" else device
        weights = live_keys(self._runner.model, quantisation, get_parallel().tp_rank == 0, kernels)
        return attention_keys(config) | weights
