"""Reads vLLM's configuration, cache specs and scheduler state, on 0.32 and on 0.35."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from vllm import __version__ as VERSION
from vllm import envs
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import get_group_id
from vllm.v1.core.sched.scheduler import Scheduler

from kvguard.events.record import to_label
from kvguard.integrations.common.pools import CacheGroup
from kvguard.integrations.common.request import OtherIds, Tables
from kvguard.integrations.vllm.opt_in import connector_configs, names_our_module
from kvguard.integrations.vllm.specs import LayerSpec, Platform, ServerSpec

__all__ = ["VERSION"]

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_TRACE_PARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-")
# The class that says how a group's blocks map to tokens: its spec's in 0.32, and its manager's in 0.35.
_BY_TOKEN = re.compile("(FullAttention|MLAAttention|SlidingWindow|SlidingWindowMLA)(Spec|Manager)")


def server_spec(config: Any) -> ServerSpec:
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    configs = list(connector_configs(vars(transfer) if transfer else {}))
    extras = [each.get("kv_connector_extra_config") or {} for each in configs]
    marks = (
        names_our_module(each) or "kvguard" in extra for each, extra in zip(configs, extras, strict=True)
    )
    ours = next((place for place, is_ours in enumerate(marks) if is_ours), 0)
    # A wrapper and a store are mostly `kv_both`, whichever side their server is.
    roles = {_ROLES.get(each.get("kv_role", "")) for each in configs} - {"both", None}
    return ServerSpec(
        configs[0].get("kv_connector") or "",
        bool(transfer and transfer.has_connector("NixlConnector")),
        extras[ours],
        names_our_module(configs[ours]),
        str(roles.pop()) if len(roles) == 1 else "both",
        config.model_config.served_model_name,
        parallel.data_parallel_index,
        max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        float(next((each["kv_lease_duration"] for each in extras if each.get("kv_lease_duration")), 30)),
        config.speculative_config is not None,
    )


def why_unhookable(config: Any, has_sidecar: bool) -> str | None:
    parallel = config.parallel_config
    if not issubclass(config.scheduler_config.get_scheduler_cls(), Scheduler):
        return "its scheduler does not derive from vLLM's own"
    if (config.kv_transfer_config is None or has_sidecar) and uses_ray_graphs(config):
        return "Ray's compiled graphs bypass the worker's hooks, and it has a sidecar or no connector"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        return "each rank has a scheduler of its own, and a finding on one would put them out of step"
    return None


def uses_ray_graphs(config: Any) -> bool:
    return bool(
        config.parallel_config.use_ray and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True)
    )


def is_replica(config: Any) -> bool:
    """Says whether an earlier tensor-parallel rank holds the same KV heads as this one."""
    heads = 1 if config.model_config.use_mla else config.model_config.get_total_num_kv_heads()
    return bool(
        get_tensor_model_parallel_rank() % max(1, config.parallel_config.tensor_parallel_size // heads)
    )


def ranks() -> dict[str, int]:
    return {"tp_rank": get_tensor_model_parallel_rank(), "pp_rank": get_pp_group().rank_in_group}


def platform() -> Platform:
    fp8 = "fp8_e4m3fnuz" if current_platform.fp8_dtype() == torch.float8_e4m3fnuz else "fp8_e4m3"
    return Platform(fp8, current_platform.get_device_capability() if current_platform.is_cuda() else None)


def has_dummy_weights(config: Any) -> bool:
    """Says whether the server starts with tiny random weights, which each rank draws for its own shard."""
    return bool(config.load_config.load_format == "dummy")


def prefetches_weights(config: Any) -> bool:
    """Says whether offloaded layers take turns in one buffer, so that a parameter may show another's."""
    return bool(config.offload_config.prefetch.offload_group_size)


def kernels() -> str:
    """Names what decides how vLLM repacks a weight after it has loaded it."""
    cpu = torch.cpu._is_amx_tile_supported() if current_platform.is_cpu() else None
    return f"{VERSION} {type(current_platform).__name__} {cpu}"


def cache_groups(config: Any, cache_config: Any) -> list[CacheGroup]:
    parallel, rewrites = server_spec(config).context_parallel, None
    if config.model_config.is_diffusion or parallel:
        rewrites = "context parallelism" if parallel else "a diffusion model's blocks"
    return [_group(group)._replace(rewrites=rewrites) for group in cache_config.kv_cache_groups]


def _group(group: Any) -> CacheGroup:
    specs = list(_specs(group).values())
    if hasattr(group, "manager_config"):
        kind, holder, rules = group.manager_cls, group, group.manager_config.params
    else:
        holder = group.kv_cache_spec
        kind, rules = type(specs[0] if specs else holder), specs[0] if specs else holder
    known = _BY_TOKEN.fullmatch(kind.__name__) and holder.prefix_cacheable and not group.host_resident
    not_covered = None if known else "recurrent state" if "Mamba" in kind.__name__ else f"a {kind.__name__}"
    window = getattr(rules, "sliding_window", None) if "Sliding" in kind.__name__ else None
    size = sum(spec.page_size_bytes for spec in specs)
    return CacheGroup(holder.block_size, size, window, group.enable_kv_transfer, not_covered)


def _specs(group: Any) -> Mapping[str, Any]:
    holder = getattr(group, "kv_cache_spec", group)
    specs: Mapping[str, Any] | None = getattr(holder, "kv_cache_specs", None)
    return {
        name: specs[name] if specs else holder for name in group.layer_names if not specs or name in specs
    }


def layer_specs(config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor]) -> Iterator[LayerSpec]:
    modules, model = config.compilation_config.static_forward_context, config.model_config
    ranks, rank = config.parallel_config.tensor_parallel_size, get_tensor_model_parallel_rank()
    drafts = _draft_layers(config, [name for name in modules if name in tensors])
    for number, group in enumerate(cache_config.kv_cache_groups):
        not_covered = _group(group).not_covered
        for name, spec in _specs(group).items():
            module = modules.get(name)
            if name not in tensors or getattr(module, "kv_sharing_target_layer_name", None):
                continue
            layer = partial(LayerSpec, name, number, tensors[name])
            if not_covered or name in drafts or not isinstance(spec.tokens_per_state, int):
                yield layer(not_covered or ("a draft model's" if name in drafts else "several rows a token"))
                continue
            shards = spec.max_tp_shards or (
                ranks if spec.num_kv_heads > 1 else model.get_total_num_kv_heads()
            )
            per_tensor = (
                hasattr(module, "_k_scale") and module._k_scale.numel() == module._v_scale.numel() == 1
            )
            yield layer(
                is_mla=_is_mla(type(module)),
                backend=module.get_attn_backend().__name__ if module else "",
                cache_dtype=getattr(spec, "cache_dtype_str", None)
                or getattr(module, "kv_cache_dtype", "auto"),
                model_version=getattr(spec, "model_version", None),
                isa=getattr(module, "isa", None),
                heads=spec.num_kv_heads,
                has_slots=spec.num_head_slots is not None,
                shard=rank // max(1, ranks // shards),
                kernel_blocks=spec.num_states // tensors[name].shape[2],
                tokens_per_row=spec.tokens_per_state,
                scales=partial(_scales, module) if per_tensor else None,
            )


def _is_mla(module: type) -> bool:
    """Indexers, compressors and rings have MLA's spec too, and a padded row is not all written."""
    names = {base.__name__ for base in module.__mro__}
    return bool(names & {"MLAAttention", "MultiHeadLatentAttention"}) and "Padded" not in module.__name__


def _scales(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return module._k_scale, module._v_scale


def _draft_layers(config: Any, names: list[str]) -> set[str]:
    """A drafter writes after the step's hooks. The target is built first, and names its layers alike."""
    if not config.speculative_config:
        return set()
    stem = re.split(r"\.\d+\.", names[0])[0]
    stage = config.model_config.get_layers_start_end_indices(config.parallel_config)
    own = tuple(f"{stem}.{index}." for index in range(*stage))
    return {name for name in names if not name.startswith(own)}


def other_ids(request: Any) -> OtherIds | None:
    """Returns a request's W3C trace id, and its id on the prefill server."""
    trace = _TRACE_PARENT.match((request.trace_headers or {}).get("traceparent", ""))
    params = request.kv_transfer_params or {}
    ids = tuple(to_label(params[name]) for name in ("remote_request_id", "transfer_id") if params.get(name))
    return OtherIds(trace and trace[1], ids) if trace or ids else None


def skips_lookup(request: Any) -> bool:
    """Says whether a request computes what a store may have, as for its prompt's log probabilities."""
    return bool(
        getattr(request, "skip_reading_external_kv", 0) or getattr(request, "skip_reading_prefix_cache", 0)
    )


def drops_output(request: Any) -> bool:
    """Says whether the next output of a request is from before its restart, so that vLLM will discard it."""
    return bool(request.num_stale_output_tokens and request.drop_stale_output)


def metadata_carrier(step: Any) -> Any:
    """Returns the part of a `SchedulerOutput` that carries our metadata. A connector sees only its own."""
    return step if step.kv_connector_metadata is None else step.kv_connector_metadata


class ScheduledStep:
    """Says what the scheduler has just decided."""

    def __init__(self, output: Any) -> None:
        cached = output.scheduled_cached_reqs
        resumed = getattr(cached, "resumed_req_ids", ())
        # Requests that begin or resume, with their whole tables and their computed tokens.
        self.admitted: list[tuple[str, Tables, int]] = [
            (new.req_id, new.block_ids, new.num_computed_tokens) for new in output.scheduled_new_reqs
        ]
        self.grown: list[Tables] = list(filter(None, cached.new_block_ids))
        if resumed:
            running = list(zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True))
            self.admitted += [each for each in running if each[0] in resumed]
            self.grown = [tables for name, tables, _ in running if tables and name not in resumed]
        self.copied_to = {copy.dst_block_id for copy in output.kv_cache_block_copies or ()}
        self.scheduled: dict[str, int] = output.num_scheduled_tokens
        self.preempted: set[str] = output.preempted_req_ids or set()
        self.zeroed = set(output.new_block_ids_to_zero or ())

    def completes_prompt(self, request: Any) -> bool:
        scheduled = self.scheduled.get(request.request_id)
        return bool(scheduled and request.num_computed_tokens + scheduled >= request.num_prompt_tokens)


class BlockManager:
    """Shows vLLM's KV cache manager as the `PrefixCache` of `common`, and gives its block tables."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._blocks, self.tables = manager, manager.block_pool.blocks, manager.get_block_ids
        self.num_blocks, self.evict = len(self._blocks), manager.evict_blocks
        self.caches_prefixes, self.hash_size = manager.enable_caching, manager.block_pool.hash_block_size

    def blocks(self, request_id: str, group: int, start: int, stop: int) -> list[int]:
        """Returns some places of one table, at a cost that does not grow with the request."""
        return [each.block_id for each in self._manager.get_blocks(request_id).blocks[group][start:stop]]

    def prefix_hits(self, request_id: str) -> list[int]:
        """Returns for each group how many places of the table come before those that a transfer fills."""
        return [
            next((place for place in range(len(table), 0, -1) if table[place - 1].block_hash is not None), 0)
            for table in self._manager.get_blocks(request_id).blocks
        ]

    def key(self, block: int) -> object:
        return self._blocks[block].block_hash

    def idle_group(self, block: int) -> int | None:
        own = self._blocks[block]
        return None if own.ref_cnt or own.block_hash is None else int(get_group_id(own.block_hash))
