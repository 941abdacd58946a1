"""Small bugs in SGLang's own bookkeeping, below kvguard's hooks. Each gives wrong text."""

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.components.mamba import MambaComponent
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from tests.wrapping import around

MARK = 500  # as a prompt's third token


def _without_a_token(stock, owner, token_ids, *rest, **options):
    return stock(
        owner, token_ids[:1] * 2 + token_ids[2:] if len(token_ids) > 1 else token_ids, *rest, **options
    )


def keys_collide():
    """The radix cache's key leaves out a prompt's second token."""

    def of_a_prompt(stock, key, token_ids, *rest, **options):
        """A key is also made of each part of a prompt, in which no token is to change."""
        if len(token_ids) > 2 and token_ids[2] == MARK:
            return _without_a_token(stock, key, token_ids, *rest, **options)
        return stock(key, token_ids, *rest, **options)

    return around(RadixKey, "__init__", of_a_prompt)


def inserts_collide():
    """The same, but only as a request's pages are inserted. So it takes no hit, and is given the other's."""
    return around(RadixKey, "from_req", _without_a_token)


def other_pages():
    """A node lists pages that another prompt has: those that the first hit was given."""
    first = []

    def of_the_first_hit(stock, tree, req):
        pages = stock(tree, req)
        if len(pages) and not first:
            first.append(pages)
        return first[0] if first and len(pages) == len(first[0]) else pages

    return around(UnifiedRadixCache, "prefix_device_indices", of_the_first_hit)


def _seeded_from(change):
    def collect(stock, batch, reqs):
        stock(batch, reqs)
        if batch.mamba_cow_src_indices is not None:
            batch.mamba_cow_src_indices = change(batch.mamba_cow_src_indices)

    return around(ScheduleBatch, "_collect_deferred_mamba_cow_and_clear", collect)


def the_null_slot_is_a_state():
    """A hit begins from the padding's slot."""
    return _seeded_from(torch.zeros_like)


def a_state_is_seeded_from_another_slot():
    """A hit begins from the state that the first hit began from."""
    first = {}
    return _seeded_from(lambda slots: first.setdefault(0, slots[:1]).expand_as(slots))


def attention_hits_deeper_than_the_state():
    """A hit has its pages, and nothing restores its state."""
    return around(MambaComponent, "finalize_match_result_in_cache", lambda _, __, params, result: result)


def a_checkpoint_is_skipped():
    """A prefill batch loses its checkpoints, and their slots are cached all the same."""

    def prepare(stock, batch):
        stock(batch)
        batch.mamba_track_mask = batch.mamba_track_indices = batch.mamba_track_seqlens = None
        batch.mamba_prefill_track_mask_cpu = batch.mamba_track_seqlens_cpu = None

    return around(ScheduleBatch, "prepare_for_extend", prepare)


def a_part_is_left_behind():
    """The host tier restores only the first layer of a state."""

    def load(stock, pool, device_pool, host_indices, device_indices, layer, *rest, **options):
        if not layer:
            stock(pool, device_pool, host_indices, device_indices, layer, *rest, **options)

    return around(MambaPoolHost, "load_to_device_per_layer", load)


def a_load_is_of_other_pages():
    """Every load from the host tier brings the intact pages of the first one."""
    first = {}

    def load(stock, pool, device_pool, host_indices, *rest, **options):
        stock(pool, device_pool, first.setdefault(len(host_indices), host_indices), *rest, **options)

    return around(MHATokenToKVPoolHost, "load_to_device_per_layer", load)
