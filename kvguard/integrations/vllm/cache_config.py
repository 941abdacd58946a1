"""Reads vLLM's cache groups and layers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from vllm.distributed import get_dcp_group, get_tensor_model_parallel_rank
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.vllm import backends
from kvguard.integrations.vllm.specs import LayerSpec, StateSpec
from kvguard.layout.model import TokenShard


def cache_groups(config: Any, cache_config: Any, is_worker: bool) -> list[CacheGroup]:
    parallel = config.parallel_config
    rank = get_dcp_group().rank_in_group if is_worker and parallel.decode_context_parallel_size > 1 else 0
    shard = TokenShard(rank, parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size)
    groups = [_group(group, shard) for group in cache_config.kv_cache_groups]
    if config.model_config.is_diffusion or shard.size > 1:
        rewrites = "context parallelism" if shard.size > 1 else "a diffusion model's blocks"
        groups = [group._replace(rewrites=rewrites) for group in groups]
    if parallel.prefill_context_parallel_size > 1:
        return [group._replace(not_covered="context-parallel prefill") for group in groups]
    return groups


def _group(group: Any, shard: TokenShard) -> CacheGroup:
    specs = list(_specs(group).values())
    if hasattr(group, "manager_config"):
        kind, holder, rules = backends.group_kind(group.manager_cls), group, group.manager_config.params
    else:
        holder = group.kv_cache_spec
        rules = specs[0] if specs else holder
        kind = backends.group_kind(type(rules))
    holds: Any = backends.HOLDS.get(kind, "tokens")
    not_covered = (
        None if kind in backends.HOLDS else backends.NOT_COVERED.get(kind, f"a cache of kind {kind}")
    )
    window = getattr(rules, "sliding_window", None) if "Sliding" in kind else None
    chunk = rules.attention_chunk_size if kind == "ChunkedLocalAttention" else None
    is_sharded = shard.size > 1 and holds == "tokens" and getattr(holder, "dcp_sharded", True)
    return CacheGroup(
        holder.block_size * (shard.size if is_sharded else 1),
        sum(spec.page_size_bytes for spec in specs),
        window,
        group.enable_kv_transfer,
        "a cache in host memory" if group.host_resident else not_covered,
        "windows that are replayed" if holds == "tokens" and not holder.prefix_cacheable else None,
        holds,
        chunk,
        shard if is_sharded else None,
    )


def _specs(group: Any) -> Mapping[str, Any]:
    holder = getattr(group, "kv_cache_spec", group)
    specs: Mapping[str, Any] | None = getattr(holder, "kv_cache_specs", None)
    return {
        name: specs[name] if specs else holder for name in group.layer_names if not specs or name in specs
    }


def layer_specs(
    config: Any,
    cache_config: Any,
    groups: Sequence[CacheGroup],
    tensors: Mapping[str, torch.Tensor],
    sees_drafts: bool,
) -> Iterator[LayerSpec]:
    """`sees_drafts` says that the guard is called after a drafter has written its layers."""
    modules = config.compilation_config.static_forward_context
    drafts = _draft_layers(config, [name for name in modules if name in tensors])
    for number, (group, own) in enumerate(zip(cache_config.kv_cache_groups, groups, strict=True)):
        for name, spec in _specs(group).items():
            module = modules.get(name)
            if name not in tensors or getattr(module, "kv_sharing_target_layer_name", None):
                continue
            layer = partial(LayerSpec, drafts.get(name, name), number, tensors[name], is_draft=name in drafts)
            if own.not_covered or (name in drafts and not sees_drafts):
                yield layer(own.not_covered or "a drafter's, with no hooks on the worker")
            elif own.holds == "state":
                yield layer(state=_state(config, spec, module))
            elif not isinstance(spec.tokens_per_state, int):
                yield layer("several rows a token")
            elif own.token_shard and spec.tokens_per_state > 1:
                yield layer("compressed rows, with context parallelism")
            else:
                model = (
                    config.speculative_config.draft_model_config if name in drafts else config.model_config
                )
                yield layer(**_attention(config, model or config.model_config, spec, module, tensors[name]))


def _attention(config: Any, model: Any, spec: Any, module: Any, tensor: torch.Tensor) -> dict[str, Any]:
    ranks, rank = config.parallel_config.tensor_parallel_size, get_tensor_model_parallel_rank()
    shards = spec.max_tp_shards or (ranks if spec.num_kv_heads > 1 else model.get_total_num_kv_heads())
    per_tensor = (
        "_k_scale" in getattr(module, "_buffers", ())
        and module._k_scale.numel() == module._v_scale.numel() == 1
    )
    return {
        "backend": backends.listed_name(module.get_attn_backend()) if module else "",
        "cache_dtype": getattr(spec, "cache_dtype_str", None) or getattr(module, "kv_cache_dtype", "auto"),
        "model_version": getattr(spec, "model_version", None),
        "isa": getattr(module, "isa", None),
        "heads": spec.num_kv_heads,
        "has_slots": spec.num_head_slots is not None,
        "is_as_shaped": not getattr(getattr(module, "impl", None), "_shuffle_kv_layout", False),
        "shard": rank // max(1, ranks // shards),
        "kernel_blocks": spec.num_states // tensor.shape[2],
        "tokens_per_row": spec.tokens_per_state,
        "scales": partial(itemgetter("_k_scale", "_v_scale"), module._buffers) if per_tensor else None,
        "pages": _pages(getattr(module, "kv_cache", None), tensor),
    }


def _pages(bound: Any, tensor: torch.Tensor) -> tuple[int, int] | None:
    """A connector gets whole blocks even where the layer's own view cuts them into its kernel's pages."""
    if not isinstance(bound, torch.Tensor) or bound.dim() < 3 or bound.data_ptr() != tensor.data_ptr():
        return None
    is_cut = bound.shape[-1] == tensor.shape[-1] and bound.shape[0] > tensor.shape[0] > 0
    if not is_cut or tensor.shape[1] != 1 or not 0 < bound.shape[-2] < tensor.shape[2]:
        return None
    return bound.shape[-2], bound.stride(0) * bound.element_size()


def _state(config: Any, spec: Any, module: Any) -> StateSpec:
    kernels = (getattr(module, name, 0) for name in ("conv_kernel_size", "conv_size", "L_cache"))
    is_sharded, lineage = not spec.tp_replicated, [each.__name__ for each in type(module).__mro__]
    return StateSpec(
        lineage,
        spec.shapes,
        spec.dtypes,
        getattr(spec, "state_alignment", 1),
        is_conv_state_dim_first(),
        next(filter(None, kernels), 0),
        get_tensor_model_parallel_rank() if is_sharded else 0,
        config.parallel_config.tensor_parallel_size if is_sharded else 1,
        "MambaMixer2" in lineage and module.norm.n_groups == 1,
    )


def _draft_layers(config: Any, names: list[str]) -> dict[str, str]:
    """Gives a drafter's layers names of our own, since vLLM's change with the pipeline's size.

    The target is built first, and names its layers alike.
    """
    if not config.speculative_config or not names:
        return {}
    stem = re.split(r"\.\d+\.", names[0])[0]
    stage = config.model_config.get_layers_start_end_indices(config.parallel_config)
    own = tuple(f"{stem}.{index}." for index in range(*stage))
    return {name: f"draft.{index}" for index, name in enumerate(n for n in names if not n.startswith(own))}
