"""Finds a layer's format from its spec, its backend and the device. One that is in doubt is opaque."""

import torch

from kvguard.integrations.common.pools import CacheLayer
from kvguard.integrations.vllm.specs import LayerSpec, Platform
from kvguard.pool import Part
from kvguard.pool.tensors import DTYPES, describe

OPAQUE = "opaque"

# By class, because ROCm's AITER backend gives its name as FLASH_ATTN.
_ROWS = ("FlashAttentionBackend", "FlashInferBackend", "TritonAttentionBackend", "FlexAttentionBackend")
_UNEVEN_ROWS = ("FlashAttentionDiffKVBackend", "TritonAttentionDiffKVBackend")
_CPU_ORDERS = {"vec": "cpu_vec", "vec16": "cpu_vec", "amx": "cpu_amx"}
_PACKED_MLA = {
    ("fp8_ds_mla", 656): "fp8_ds_mla",
    ("fp8_ds_mla", 584): "fp8_ds_mla_v4",
    ("nvfp4_ds_mla", 352): "nvfp4_ds_mla",
    ("nvfp4_ds_mla", 288): "nvfp4_ds_mla_v41",
    ("mxfp4_mla", 272): "mxfp4_mla",
}
_INDEXERS = ("DeepseekV32IndexerBackend", "DeepseekV4IndexerBackend", "DeepseekV41IndexerBackend")
_TYPED = {dtype: name for name, dtype in DTYPES.items() if dtype.itemsize > 1}


def cache_layer(layer: LayerSpec, platform: Platform, num_blocks: int) -> CacheLayer:
    if layer.not_covered:
        return CacheLayer(layer.name, layer.group, layer.not_covered)
    why = None
    try:
        part = _part(layer, _format(layer, platform), num_blocks)
        describe({layer.name: part}, "", None, 0, False)
    except ValueError as error:  # the format's name is new, or its bytes lie otherwise than we know
        part, why = _part(layer, OPAQUE, num_blocks), str(error)
    scales = layer.scales if layer.cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2") else None
    return CacheLayer(layer.name, layer.group, part, layer.tokens_per_row, scales, why)


def _format(layer: LayerSpec, platform: Platform) -> str:
    values, backend = _values(layer, platform), layer.backend
    if not values:
        return _packed(layer, platform) or OPAQUE
    if backend in _UNEVEN_ROWS or (layer.is_mla and "AMX" not in backend):
        return values
    order = None
    if backend in _ROWS:
        order = "kv_rows"
    elif backend == "CPUAttentionBackend" and (layer.isa != "amx" or values == "bf16"):
        order = _CPU_ORDERS.get(str(layer.isa))
    elif backend == "RocmAttentionBackend":
        order = "rocm"
    elif backend == "AiterFlashAttentionBackend":
        order = "rocm_shuffled" if layer.has_slots else "kv_rows"
    return f"{order}:{values}" if order else OPAQUE


def _values(layer: LayerSpec, platform: Platform) -> str | None:
    """Returns the number format of a cache that has no scales among its values."""
    if layer.tensor.dtype in _TYPED:
        return _TYPED[layer.tensor.dtype]
    if layer.cache_dtype in ("fp8", "fp8_e4m3") and layer.backend not in _INDEXERS:
        return platform.fp8
    if layer.cache_dtype == "fp8_e5m2":  # the Triton backend takes the name, and stores e4m3
        stored = {"FlashInferBackend": "fp8_e5m2", "CPUAttentionBackend": "fp8_e5m2"}
        return (stored | {"TritonAttentionBackend": platform.fp8}).get(layer.backend)
    return None


def _packed(layer: LayerSpec, platform: Platform) -> str | None:
    name, backend, width = layer.cache_dtype, layer.backend, layer.tensor.shape[-1]
    if backend == "TritonAttentionBackend" and name.endswith("_per_token_head"):
        return f"{name}:{platform.fp8}" if name.startswith("fp8") else name
    if backend == "UltraQuantAttentionBackend":
        return name
    if not platform.cuda:  # ROCm reorders the rest, or changes their fp8, by the chip and by the layer
        return None
    if backend in _INDEXERS:
        return {132: "indexer_fp8", 68: "indexer_mxfp4"}.get(width)
    if backend == "FlashInferBackend" and name in ("nvfp4", "nvfp4_4over6"):
        return "nvfp4_sm100" if platform.cuda[0] == 10 else "nvfp4"
    if backend == "TurboQuantAttentionBackend":
        return name if name != "turboquant_k8v4" or tuple(platform.cuda) >= (8, 9) else None
    if (name, width, layer.model_version) == ("fp8_ds_mla", 528, "deepseek_v4"):  # 4.1 says 4
        return "fp8_ds_mla_v41"
    return _PACKED_MLA.get((name, width))


def _part(layer: LayerSpec, format: str, num_blocks: int) -> Part:
    """Takes only the blocks that the scheduler allocates: a view may reach into addresses with no memory."""
    tensor = layer.tensor[: num_blocks * layer.kernel_blocks].unflatten(0, (-1, layer.kernel_blocks))
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    if format.startswith("rocm"):
        tensor, dims = tensor.unflatten(-1, (layer.heads, -1)), "block token0 kv token1 head dim"
    else:
        dims = "block token0 head token1 dim"
    return Part(tensor, dims, format, layer.shard * (tensor.shape[2] if format == OPAQUE else layer.heads))
