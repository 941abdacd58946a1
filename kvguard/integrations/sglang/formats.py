"""Describes the layers of SGLang's pools. An unknown one is digested as far as it describes itself."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer, LayerScales
from kvguard.integrations.common.state_parts import state_parts
from kvguard.pool import Part
from kvguard.pool.tensors import DTYPES, describe

FULL, SECOND = 0, 1  # the cache groups. The second is a sliding window or a recurrent state.

_ANY_LENGTH = 1 << 30  # a request has one slot for its state
_TYPED = {dtype: name for name, dtype in DTYPES.items()}
_ROWS = "block token head dim"
_KV_DIMS = {
    "nhd": (_ROWS, _ROWS),
    "hnd": ("block head token dim",) * 2,
    "vectorized_5d": ("block head dim0 token dim1", "block head token0 dim token1"),
}
_FP4_SCALES = {"nvfp4": "fp8_e4m3", "fp4_e4m3_block16": "fp8_e4m3", "fp4_mx_block16": "e8m0"}
_PACKED_MLA = {656: "fp8_ds_mla", 528: "fp8_ds_mla_no_rope"}
_INDEXERS = {132: "indexer_fp8", 68: "indexer_mxfp4"}

# A test walks SGLang's classes, and fails on a new one.
UNSUPPORTED = {
    name: why
    for why, names in {
        "it holds no cache": "KVCache BaseSWAKVPool NoOpMHATokenToKVPool PageMajorMHATokenToKVPool",
        "its pages move (unified memory)": "RoutedKVCache",
        "its pages are spread over ranks": (
            "PageInterleaveMHATokenToKVPool PageInterleaveMLATokenToKVPool PageInterleaveDSATokenToKVPool "
            "LayerSplitDSATokenToKVPool"
        ),
        "its pages are partly on the host (HiSparse)": (
            "HiSparseDSATokenToKVPool HiSparseMHAMainPool HiSparseC4DevicePool"
        ),
    }.items()
    for name in names.split()
}


class Shard(NamedTuple):
    """This is what a pool does not say of itself."""

    rank: int = 0  # among those that share a request's attention
    ranks: int = 1
    kv_heads: Sequence[int] = (1, 1)  # of all ranks, in each cache group
    window: int | None = None
    chunk: int | None = None
    scales: Callable[[int], LayerScales] = lambda layer: ()
    is_rocm: bool = False
    has_state: bool = False  # its allocator has slots for recurrent states
    num_pages: int = 0  # of the first group's allocator, with the padding's


def describe_cache(pool: Any, shard: Shard) -> tuple[list[CacheLayer], list[CacheGroup]]:
    """Raises ValueError for a pool that is not covered."""
    groups, name = [CacheGroup(pool.page_size)], type(pool).__name__
    if name in UNSUPPORTED:
        raise ValueError(f"a {name} is not covered: {UNSUPPORTED[name]}")
    if getattr(pool, "request_window", None) is not None:
        raise ValueError(f"a {name} is not covered: its windows are replayed")
    if name == "SWAKVPool" and pool.swa_req_ring_size is None:
        groups.append(
            CacheGroup(pool.page_size, window=None if shard.chunk else shard.window, chunk=shard.chunk)
        )
        layers = []
        for group, own in enumerate((pool.full_kv_pool, pool.swa_kv_pool)):
            ids = [number for number, (_, is_window) in pool.layers_mapping.items() if is_window == group]
            layers += _paged(own, ids, group, shard)
    elif hasattr(pool, "mamba_pool"):
        groups.append(CacheGroup(_ANY_LENGTH, holds="state"))
        ids = list(pool.full_attention_layer_id_mapping)
        layers = [*_paged(pool.full_kv_pool, ids, FULL, shard), *_states(pool.mamba_pool, shard)]
    elif name == "MiniMaxSparseKVPool":
        layers = _paged(pool.main_pool, range(pool.start_layer, pool.end_layer), FULL, shard)
    else:
        layers = _paged(pool, pool.model_layer_ids, FULL, shard) if name in READERS else []
    if why_no_recomputation(pool):
        layers += _opaque_pages(pool, shard)
        if not layers:
            raise ValueError(f"a {name} is not covered: it describes no pages")
        layers.append(CacheLayer("rest", FULL, f"the windows, rings or indexes of a {name}"))
    if shard.has_state and groups[-1].holds != "state":
        layers.append(CacheLayer("state", FULL, "recurrent state beside windows"))
    return layers, groups


def why_no_recomputation(pool: Any) -> str | None:
    """Only where all of a pool is known can an audit compute tokens again from its pages."""
    name = type(pool).__name__
    return None if name in READERS or name in CONTAINERS else f"a {name} is known only in part"


def _opaque_pages(pool: Any, shard: Shard) -> Iterator[CacheLayer]:
    """Takes what the pool tells HiCache of the buffers that go with the first group's pages."""
    try:
        infos = pool.get_device_pool_infos()
    except NotImplementedError:
        return
    for info in infos:
        if info.indices_from_pool.name != "KV" or _tokens_of_a_page(info) != pool.page_size:
            continue
        size = info.buffer_info.page_bytes
        for number, buffer in zip(info.layer_ids, info.buffer_info.buffers, strict=True):
            if buffer.is_contiguous() and buffer.nbytes >= shard.num_pages * size:
                pages = buffer.view(torch.uint8).view(-1)[: shard.num_pages * size].view(-1, 1, size)
                part = Part(pages, "block token dim", "opaque")
                name = f"layers.{number}.{info.pool_name.name.lower()}"
                yield CacheLayer(name, FULL, part, pool.page_size, variant=_of_this_rank(shard))


def _tokens_of_a_page(info: Any) -> int:
    """V4.1 cuts a page of some indexers into several of its own. Zero is for a buffer that does not say."""
    buffers = info.buffer_info
    if ratio := re.search(r"_C(\d+)", info.pool_name.name):
        return int(ratio[1]) * int(getattr(buffers, "page_slots", 0))
    return int(getattr(buffers, "page_size", 0)) if hasattr(buffers, "page_bytes") else 0


def _of_this_rank(shard: Shard) -> str:
    """Where nobody says how ranks share a tensor, it is compared only with that of the same rank."""
    return f"rank {shard.rank} of {shard.ranks}"


def _paged(pool: Any, ids: Sequence[int], group: int, shard: Shard) -> list[CacheLayer]:
    if (name := type(pool).__name__) not in READERS:
        raise ValueError(f"a {name} is not covered: {UNSUPPORTED.get(name, 'kvguard does not know it')}")
    layers = []
    for index, number in enumerate(ids):
        scales = partial(shard.scales, number) if pool.dtype.itemsize == 1 and shard.scales(number) else None
        for suffix, parts in READERS[name](pool, index, _first_head(pool, group, shard), shard).items():
            try:
                describe({"layer": parts}, "", None, 0, False) if not isinstance(parts, str) else None
            except ValueError as error:  # its bytes lie otherwise than we know
                parts = str(error)
            layers.append(CacheLayer(f"layers.{number}{suffix}", group, parts, scales=scales))
    return layers


def _first_head(pool: Any, group: int, shard: Shard) -> int:
    """With fewer heads than ranks, neighbours hold the same one."""
    if (heads := getattr(pool, "head_num", 1)) > 1:
        return int(shard.rank * heads)
    return shard.rank // max(1, shard.ranks // shard.kv_heads[group])


def _pages(pool: Any, tensor: Tensor, dims: str, format: str | None, first_head: int) -> Part:
    """Takes only the pages that are allocated: a buffer may reach into addresses with no memory."""
    count = pool.size // pool.page_size + 1
    if dims == _ROWS:
        tensor = tensor[: count * pool.page_size].unflatten(0, (-1, pool.page_size))
    tensor = tensor[:count]
    return Part(tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor, dims, format, first_head)


_Layers = dict[str, dict[str, Part] | str]  # by the end of their names. A string says why one is left out.


def _mha(pool: Any, index: int, first_head: int, shard: Shard) -> _Layers:
    name, method = type(pool).__name__, pool.quant_method.name
    scale_kind = "e8m0" if name.endswith(("FP4", "MXFP8")) else _FP4_SCALES.get(method)
    if name.endswith("MXFP8") or method == "cpu_fp8_e4m3":
        values: str | None = "fp8_e4m3"
    else:
        values = "e2m1" if scale_kind else _TYPED.get(pool.dtype) if method == "unquantized" else None
    if not values or pool.kv_cache_layout not in _KV_DIMS:
        return {"": f"{method} {pool.dtype} in the layout {pool.kv_cache_layout}"}
    parts = {}
    for part, dims in zip("kv", _KV_DIMS[pool.kv_cache_layout], strict=True):
        parts[part.upper()] = _pages(pool, getattr(pool, f"{part}_buffer")[index], dims, values, first_head)
        if scale_kind and (linear := getattr(pool, f"{part}_scale_buffer")):
            scales = linear[index]
            if scales.dim() == 5:  # row t of a page is at [t % 32, t // 32]
                own = _pages(pool, scales, "block head token1 token0 dim", scale_kind, first_head)
            else:
                own = _pages(pool, scales.view(len(scales), pool.head_num, -1), _ROWS, scale_kind, first_head)
            parts[f"{part.upper()}_scale"] = own
        # V's are shuffled within a page. SGLang does not transfer these, so only whole pages are compared.
        if native := getattr(pool, f"native_{part}_scale_buffer", None):
            own = _pages(pool, native[index], "block head token dim", scale_kind, first_head)
            parts[f"{part.upper()}_native_scale"] = own
    return {"": parts}


def _mla(pool: Any, index: int, first_head: int, shard: Shard) -> _Layers:
    """Every rank holds the whole latent."""
    if len(rows := pool.kv_buffer[index]) < pool.size:  # it reads another layer's
        return {}
    if pool.kv_scale_buffer:
        scales = _pages(pool, pool.kv_scale_buffer[index].unsqueeze(1), _ROWS, "e8m0", 0)
        return {"": {"latent": _pages(pool, rows, _ROWS, "e2m1", 0), "scale": scales}}
    format = _PACKED_MLA.get(rows.shape[-1]) if pool.dsa_kv_cache_store_fp8 else _TYPED.get(pool.dtype)
    return {"": {"": _pages(pool, rows, _ROWS, format or "opaque", 0)}}


def _dsa(pool: Any, index: int, first_head: int, shard: Shard) -> _Layers:
    layers = _mla(pool, index, first_head, shard)
    if pool.index_kpool != 1 or pool.index_k_fp4:
        return layers | {".indexer": "an indexer that pools its keys, or that has ROCm's FP4 layout"}
    if not len(pages := pool.index_key_cache.buffer[index]):  # it takes an earlier layer's top-k
        return layers
    # ROCm tiles the keys, by the chip and by a variable.
    format = None if shard.is_rocm else _INDEXERS.get(pool.index_bytes_per_token)
    rows = pages.unflatten(1, (pool.page_size, -1))
    return layers | {".indexer": {"": _pages(pool, rows, "block token dim", format or "opaque", 0)}}


def _states(pool: Any, shard: Shard) -> Iterator[CacheLayer]:
    """Cuts each tensor as SGLang's own transfer does between unlike tensor-parallel sizes."""
    by_layer: dict[int, dict[str, Tensor]] = {}
    seen = Counter[tuple[int, str]]()
    entries = zip(pool._iter_transfer_state_entries(), pool.get_state_conv_shard_groups(), strict=True)
    for (field, tensor, axis, number), sizes in entries:
        if field not in ("conv", "temporal") or tensor.dtype not in _TYPED:
            part = Part(tensor.view(len(tensor), -1).view(torch.uint8), "block dim0", "opaque")
            variant = "replicated" if axis is None else _of_this_rank(shard)
            name = f"layers.{number}.{field}{seen[number, field]}"
            seen[number, field] += 1
            yield CacheLayer(name, SECOND, part, variant=variant)
            continue
        own, tensor = by_layer.setdefault(number, {}), tensor.movedim(1 + axis, 1)
        shares = [size // shard.ranks for size in sizes or ()]
        for piece in tensor.split(shares, 1) if sum(shares) == tensor.shape[1] else [tensor]:
            own[f"{field}{len(own)}"] = piece
    for number, tensors in by_layer.items():
        parts, heads = state_parts(tensors, shard.rank, shard.ranks)
        # Ranks that repeat a group have more channels in all, and are then not compared.
        channels = sum(each.shape[1] for each in tensors.values()) * shard.ranks
        yield CacheLayer(f"layers.{number}.state", SECOND, parts, variant=f"{heads} heads of {channels}")


READERS: dict[str, Callable[[Any, int, int, Shard], _Layers]] = {
    **dict.fromkeys(("MHATokenToKVPool", "MHATokenToKVPoolFP4", "MHATokenToKVPoolMXFP8"), _mha),
    **dict.fromkeys(("MLATokenToKVPool", "MLATokenToKVPoolFP4"), _mla),
    "DSATokenToKVPool": _dsa,
}
CONTAINERS = "SWAKVPool", "HybridLinearKVPool"
