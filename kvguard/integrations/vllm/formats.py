"""Finds a layer's format from its spec, its backend and the device. One that is in doubt is opaque."""

import torch

from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer
from kvguard.integrations.vllm import backends
from kvguard.integrations.vllm.specs import LayerSpec, Platform
from kvguard.integrations.vllm.states import state_layers
from kvguard.pool import Part
from kvguard.pool.tensors import DTYPES, describe

OPAQUE = "opaque"

_CPU_ORDERS = {"vec": "cpu_vec", "vec16": "cpu_vec", "amx": "cpu_amx"}
_PACKED_MLA = {
    ("fp8_ds_mla", 656): "fp8_ds_mla",
    ("fp8_ds_mla", 584): "fp8_ds_mla_v4",
    ("nvfp4_ds_mla", 352): "nvfp4_ds_mla",
    ("nvfp4_ds_mla", 288): "nvfp4_ds_mla_v41",
    ("mxfp4_mla", 272): "mxfp4_mla",
}
_TYPED = {dtype: name for name, dtype in DTYPES.items()}
_LATENT = "latent", "latent_window"


def cache_layers(
    layer: LayerSpec, group: CacheGroup, platform: Platform, num_blocks: int
) -> list[CacheLayer]:
    if not (why := layer.not_covered):
        try:
            if layer.state:
                return state_layers(layer, layer.state, num_blocks)
            return [
                _ring(layer, num_blocks) if group.holds == "ring" else _paged(layer, platform, num_blocks)
            ]
        except ValueError as error:
            why = str(error)
    size = layer.tensor[: layer.kernel_blocks].nbytes if layer.tensor.dim() > 1 else 0
    return [CacheLayer(layer.name, layer.group, why, page_bytes=size)]


def _paged(layer: LayerSpec, platform: Platform, num_blocks: int) -> CacheLayer:
    why = None
    if layer.backend not in backends.LAYOUTS:
        why = f"{layer.backend}: {backends.OPAQUE.get(layer.backend, 'kvguard does not know it')}"
    try:
        part = _part(layer, _format(layer, platform), num_blocks)
        describe({layer.name: part}, "", None, 0, False)
    except ValueError as error:  # the format's name is new, or its bytes lie otherwise than we know
        part, why = _part(layer, OPAQUE, num_blocks), str(error)
    scales = layer.scales if layer.cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2") else None
    return CacheLayer(
        layer.name, layer.group, part, layer.tokens_per_row, scales, why, "draft" * layer.is_draft
    )


def _ring(layer: LayerSpec, num_blocks: int) -> CacheLayer:
    """A ring is never zeroed, so the rows that its request has not yet written may hold anything."""
    part = Part(layer.tensor[:num_blocks].view(torch.uint8), "block dim0 dim1 dim2", OPAQUE)
    return CacheLayer(layer.name, layer.group, part, why_opaque="a ring has stale rows")


def _format(layer: LayerSpec, platform: Platform) -> str:
    layout = backends.LAYOUTS.get(layer.backend)
    if not (values := _values(layer, platform)) or layout == "indexer":
        return _packed(layer, platform) or OPAQUE
    if layout in (*_LATENT, "uneven_rows"):
        return values
    orders = {
        "kv_rows": None if layer.has_slots else "kv_rows",
        "cpu": _CPU_ORDERS.get(str(layer.isa)) if layer.isa != "amx" or values == "bf16" else None,
        "rocm": "rocm",
        "rocm_slots": "",
        "aiter": "rocm_shuffled" if layer.has_slots else "kv_rows",
        "aiter_unified": "kv_rows" if layer.is_as_shaped else None,
        "compressor": "compressor_state",
    }
    order = orders.get(str(layout))
    return OPAQUE if order is None else f"{order}:{values}".removeprefix(":")


def _values(layer: LayerSpec, platform: Platform) -> str | None:
    """Returns the number format of a cache that has no scales among its values."""
    is_latent = backends.LAYOUTS.get(layer.backend) in _LATENT
    if layer.tensor.dtype in _TYPED and (layer.tensor.element_size() > 1 or is_latent):
        return _TYPED[layer.tensor.dtype]
    if layer.cache_dtype in ("fp8", "fp8_e4m3"):
        return platform.fp8
    if layer.cache_dtype == "fp8_e5m2":  # the Triton backend takes the name, and stores e4m3
        stored = {"FlashInferBackend": "fp8_e5m2", "CPUAttentionBackend": "fp8_e5m2"}
        return (stored | {"TritonAttentionBackend": platform.fp8}).get(layer.backend)
    return None


def _packed(layer: LayerSpec, platform: Platform) -> str | None:
    name, backend, width = layer.cache_dtype, layer.backend, layer.tensor.shape[-1]
    layout = backends.LAYOUTS.get(backend)
    if backend == "TritonAttentionBackend" and name.endswith("_per_token_head"):
        return f"{name}:{platform.fp8}" if name.startswith("fp8") else name
    if layout == "ultraquant":
        return name
    if platform.rocm and layout in _LATENT and (name, width) == ("fp8_ds_mla", 584):
        return f"fp8_ds_mla_v4:{platform.fp8 if layout == 'latent_window' else 'fp8_e4m3'}"
    if not platform.cuda:  # ROCm reorders the rest, or changes their fp8, by the chip and by the layer
        return None
    if layout == "indexer":
        return (
            {132: "indexer_fp8", 68: "indexer_mxfp4"}.get(width) if layer.tensor.element_size() == 1 else None
        )
    if backend == "FlashInferBackend" and name in ("nvfp4", "nvfp4_4over6"):
        return "nvfp4_sm100" if platform.cuda[0] == 10 else "nvfp4"
    if layout == "turboquant":
        return name if name != "turboquant_k8v4" or tuple(platform.cuda) >= (8, 9) else None
    if layout not in _LATENT:
        return None
    # 4.1 says 4, and its windows keep this row where the compressed cache has NVFP4.
    if name.endswith("_ds_mla") and (width, layer.model_version) == (528, "deepseek_v4"):
        return "fp8_ds_mla_v41"
    return _PACKED_MLA.get((name, width))


def _part(layer: LayerSpec, format: str, num_blocks: int) -> Part:
    """Takes only the blocks that the scheduler allocates: a view may reach into addresses with no memory."""
    tensor = layer.tensor[: num_blocks * layer.kernel_blocks].unflatten(0, (-1, layer.kernel_blocks))
    if layer.pages:
        (rows, stride), (blocks, _, heads, every, width) = layer.pages, tensor.shape
        strides = tensor.stride(0), stride // tensor.element_size(), *tensor.stride()[2:]
        tensor = tensor.as_strided((blocks, every // rows, heads, rows, width), strides)
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    if format.startswith("rocm") or (
        format != OPAQUE and backends.LAYOUTS.get(layer.backend) == "rocm_slots"
    ):
        tensor, dims = tensor.unflatten(-1, (layer.heads, -1)), "block token0 kv token1 head dim"
    else:
        dims = "block token0 head token1 dim"
    return Part(tensor, dims, format, layer.shard * (tensor.shape[2] if format == OPAQUE else layer.heads))
