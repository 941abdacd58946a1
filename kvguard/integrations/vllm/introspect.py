"""Reads vLLM's configuration and scheduler state, on each release that is tested."""

import inspect
import os
import re
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from vllm import SamplingParams, envs
from vllm import __version__ as VERSION
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import get_group_id
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from kvguard.events.record import to_label
from kvguard.integrations.common.cache_spec import NULL_BLOCK
from kvguard.integrations.common.request import OtherIds, Tables
from kvguard.integrations.vllm.settings import connector_configs
from kvguard.integrations.vllm.specs import Platform, ServerSpec

__all__ = ["VERSION"]

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_ADMITTED = attrgetter("req_id", "block_ids", "num_computed_tokens")
_HASH = attrgetter("block_hash")
_LOWEST_PRIORITY = 2**31 - 1
_TRACE_PARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-")


def server_spec(config: Any) -> ServerSpec:
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    configs = list(connector_configs(vars(transfer) if transfer else {}))
    extras = [each.get("kv_connector_extra_config") or {} for each in configs]
    # A wrapper and a store are mostly `kv_both`, whichever side their server is.
    roles = {_ROLES.get(each.get("kv_role", "")) for each in configs} - {"both", None}
    return ServerSpec(
        configs[0].get("kv_connector") or "",
        str(roles.pop()) if len(roles) == 1 else "both",
        config.model_config.served_model_name,
        parallel.data_parallel_index,
        float(next((each["kv_lease_duration"] for each in extras if each.get("kv_lease_duration")), 30)),
        config.speculative_config is not None,
        max(getattr(config, "num_prefill_lookahead_tokens", 0) - 1, 0),
        why_no_audits(config),
        parallel.data_parallel_size,
        parallel.use_ubatching,
        bool(config.speculative_config)
        and "mamba_prefill_checkpoints" not in SchedulerOutput.__annotations__,
        parallel.world_size,
    )


def why_no_audits(config: Any) -> str | None:
    model = config.model_config
    found = {
        "a pooling model's KV may depend on later tokens": model.runner_type == "pooling",
        "an encoder's output is not kept": model.is_encoder_decoder,
        "its weights are updated while it runs": getattr(config, "weight_transfer_config", None),
    }
    return next((why for why, present in found.items() if present), None)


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


def takes_every_output(config: Any) -> bool:
    """Says whether vLLM calls `get_output` on what each rank's worker returns for each step."""
    parallel = config.parallel_config
    may_drop_one = getattr(parallel, "enable_fault_tolerance", False) or parallel.pipeline_parallel_size > 1
    return bool(config.kv_transfer_config) and not (may_drop_one or uses_ray_graphs(config))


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
    cuda = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return Platform(fp8, cuda, current_platform.is_rocm())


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


def skip_prefix_cache(request: Any) -> None:
    """Makes a request take no more prefix hits."""
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = 0
    else:
        request.skip_reading_prefix_cache = True


def is_only_text(request: Any) -> bool:
    """Says whether a request's token ids and its adapter are all that its KV depends on."""
    return not (request.mm_features or request.prompt_embeds is not None or request.resumable)


def audit_request(request_id: str, audited: Any, num_tokens: int) -> Any:
    """Returns a request that computes the first tokens of another, and that no store is to keep."""
    params = {"max_offload_tokens": 0, "lmcache.skip_save": True}
    return Request(
        request_id,
        list(audited.all_token_ids[:num_tokens]),
        SamplingParams(max_tokens=1, temperature=0, extra_args={"kv_transfer_params": params}),
        None,
        client_index=audited.client_index,
        lora_request=audited.lora_request,
        cache_salt=audited.cache_salt,
        priority=_LOWEST_PRIORITY,
        block_hasher=audited._block_hasher,
    )


def new_request(ended: Any) -> Any:
    """Returns a request with the same id and prompt, and no output. A transfer is not asked for again."""
    names = inspect.signature(Request).parameters.keys() - {"block_hashes", "abort_immediately"}
    given = {name: getattr(ended, name) for name in names if hasattr(ended, name)}
    request = Request(
        **given | {"prompt_token_ids": list(ended.prompt_token_ids)}, block_hasher=ended._block_hasher
    )
    request.kv_transfer_params = ended.kv_transfer_params
    return request


def drops_output(request: Any) -> bool:
    """Says whether the next output of a request is from before its restart, so that vLLM will discard it."""
    return bool(request.num_stale_output_tokens and request.drop_stale_output)


def make_hashes_unique(request: Any, first: int) -> None:
    """No other request will hit its blocks from this one on. New hashes follow from the last or a salt."""
    hashes = request.block_hashes
    if not hashes:
        request.cache_salt = os.urandom(16).hex()
    first = min(first, len(hashes) - 1)
    hashes[first:] = [os.urandom(len(each)) for each in hashes[first:]]


def has_recurrent_state(config: Any) -> bool:
    return bool(config.model_config.is_hybrid or config.model_config.is_attention_free)


def metadata_carrier(step: Any) -> Any:
    """Returns the part of a `SchedulerOutput` that carries our metadata. A connector sees only its own."""
    return step if step.kv_connector_metadata is None else step.kv_connector_metadata


class Checkpoint(NamedTuple):
    request_id: str
    group: int
    offset: int  # the tokens of this step that are in the state
    block: int


class ScheduledStep:
    """Says what the scheduler has just decided."""

    def __init__(self, output: Any) -> None:
        cached = output.scheduled_cached_reqs
        resumed = getattr(cached, "resumed_req_ids", ())
        # Requests that begin or resume, with their whole tables and their computed tokens.
        self.admitted: list[tuple[str, Tables, int]] = list(map(_ADMITTED, output.scheduled_new_reqs))
        # The other requests that have new blocks, with those.
        self.grown: list[tuple[str, Tables]] = list(
            compress(zip(cached.req_ids, cached.new_block_ids, strict=True), cached.new_block_ids)
        )
        if resumed:
            running = list(zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True))
            self.admitted += [each for each in running if each[0] in resumed]
            self.grown = [each for each in self.grown if each[0] not in resumed]
        copies = output.kv_cache_block_copies
        self.copied_to = {copy.dst_block_id for copy in copies} if copies else set()
        # A recurrent state's checkpoint is copied to a block that is in no table.
        self.checkpoints: Sequence[Checkpoint] = ()
        if by_group := getattr(output, "mamba_prefill_checkpoints", None):
            self.checkpoints = [
                Checkpoint(request_id, group, *place)
                for group, by_request in by_group.items()
                for request_id, place in by_request.items()
            ]
            self.copied_to |= {each.block for each in self.checkpoints}
        self.scheduled: dict[str, int] = output.num_scheduled_tokens
        self.num_tokens: int = output.total_num_scheduled_tokens
        self.preempted: set[str] = output.preempted_req_ids or set()
        self.zeroed = set(output.new_block_ids_to_zero or ())

    @property
    def most_tokens(self) -> int:
        """Returns the most that it gives to one request."""
        return 1 if self.num_tokens == len(self.scheduled) else max(self.scheduled.values())

    def completes_prompt(self, request: Any) -> bool:
        scheduled = self.scheduled.get(request.request_id)
        return bool(scheduled and request.num_computed_tokens + scheduled >= request.num_prompt_tokens)


class BlockManager:
    """Shows vLLM's KV cache manager as the `PrefixCache` of `common`, and gives its block tables."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._blocks, self.tables = manager, manager.block_pool.blocks, manager.get_block_ids
        self._groups = manager.coordinator.single_type_managers
        self.num_blocks, self.evict = len(self._blocks), manager.evict_blocks
        self.hash_size = manager.block_pool.hash_block_size
        self.has_prefix_cache = bool(manager.enable_caching)

    def blocks(self, request_id: str, group: int, start: int, stop: int) -> list[int]:
        """Returns some places of one table, at a cost that does not grow with the request."""
        return [each.block_id for each in self._groups[group].req_to_blocks.get(request_id, ())[start:stop]]

    def prefix_hits(self, request_id: str) -> list[int]:
        """Returns for each group how many places of the table come before those that a transfer fills."""
        return [
            next(compress(range(len(table), 0, -1), map(_HASH, reversed(table))), 0)
            for table in self._manager.get_blocks(request_id).blocks
        ]

    @property
    def usage(self) -> float:
        return float(self._manager.usage)

    def hit_within(self, request: Any, tables: Tables) -> int | None:
        """Returns the prefix hit that a new request would have, unless it lies outside these blocks."""
        blocks, num_tokens, *_ = self._manager.get_computed_blocks(request)
        pairs = (
            pair
            for each in zip(blocks.get_block_ids(), tables, strict=True)
            for pair in zip(*each, strict=False)
        )
        return num_tokens if all(one == other or NULL_BLOCK in (one, other) for one, other in pairs) else None

    def key(self, block: int) -> object:
        return self._blocks[block].block_hash

    def keys(self, blocks: Iterable[int]) -> list[object]:
        return list(map(_HASH, map(self._blocks.__getitem__, blocks)))

    def have_one_user(self, blocks: Iterable[int]) -> bool:
        return all(self._blocks[block].ref_cnt == 1 for block in blocks if block != NULL_BLOCK)

    def idle_group(self, block: int) -> int | None:
        own = self._blocks[block]
        return None if own.ref_cnt or own.block_hash is None else int(get_group_id(own.block_hash))
