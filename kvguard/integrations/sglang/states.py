"""Finds the slots of recurrent states: those that the radix cache has, and those that a step copies."""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.kv_cache_configurator import host_only_mamba_checkpoint
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.integrations.common.cache_spec import NULL_BLOCK
from kvguard.integrations.common.radix_cache import Array
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.introspect import on_host


def caches_states(scheduler: Any) -> bool:
    """Says whether the radix cache keeps its states in the pool of the running ones."""
    state = scheduler.token_to_kv_pool_allocator.state
    if state is None or ComponentType.MAMBA not in scheduler.tree_cache.components:
        return False
    return state.ckpt_pool is None and not host_only_mamba_checkpoint()


def sees_checkpoints(scheduler: Any) -> bool:
    """Says whether every cached state is one of a batch's `checkpoints`."""
    return bool(
        scheduler.req_to_token_pool.enable_mamba_extra_buffer
        and scheduler.spec_algorithm.is_none()
        and scheduler.token_to_kv_pool_allocator.state.own_state is None
        and introspect.role(scheduler) != "decode"
    )


# The slots' ids are on the device. So each of these enqueues a copy, and its result waits for that.


def cached_slot(scheduler: Any, req: Any) -> Callable[[], int]:
    """Gives the radix cache's state at the end of the request's prefix, or the null block."""
    slot = scheduler.tree_cache.tree_core.get_component_device_value(req.last_node, ComponentType.MAMBA)
    if slot is None:
        return lambda: NULL_BLOCK
    arrays = on_host([slot])
    return lambda: int(arrays()[0].item())


def sources(batch: Any) -> Callable[[], dict[int, int]]:
    """Gives, for each request's own slot, the one from which the batch's forward pass will fill it."""
    if batch.mamba_cow_src_indices is None:
        return dict
    arrays = on_host([batch.mamba_cow_dst_indices, batch.mamba_cow_src_indices])
    return lambda: dict(zip(*(slots.tolist() for slots in arrays()), strict=True))


def checkpoints(batch: Any) -> Callable[[], Array] | None:
    """Gives the slots in which the batch's forward pass will save states for the radix cache."""
    if batch.mamba_track_mask is None:
        return None
    if batch.forward_mode.is_decode() and not any(batch.mamba_track_mask_cpu):
        return None
    arrays = on_host([batch.mamba_track_indices, batch.mamba_track_mask])

    def slots() -> Array:
        indices, mask = arrays()
        return indices[mask]

    return slots
