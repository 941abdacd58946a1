"""Says how each of vLLM's attention backends and cache managers lays a cache out, by its lineage."""

from typing import Any

# By class, because ROCm's AITER backend gives its name as FLASH_ATTN. A subclass is its ancestor's kind.
_LAYOUTS = {
    "kv_rows": "FlashAttention FlashInfer FlashInferTS TritonAttention FlexAttention HpcAttention "
    "CompositeAttention XpuAttention",
    "uneven_rows": "FlashAttentionDiffKV TritonAttentionDiffKV",
    "cpu": "CPUAttention",
    "rocm": "RocmAttention",
    "rocm_slots": "RocmSegmentedAttention",
    "aiter": "AiterFlashAttention",
    "aiter_unified": "RocmAiterUnifiedAttention",
    "turboquant": "TurboQuantAttention",
    "ultraquant": "UltraQuantAttention",
    "latent": "MLACommon FlashMLASparse FlashAttnMLASparse FlashInferMLASparseSM90 ROCMAiterMLASparse "
    "XPUMLASparse DeepseekV4SparseMLA",
    "latent_window": "DeepseekSparseSWA",
    "indexer": "DeepseekV32Indexer",
    "compressor": "Compressor",
    "state": "Mamba1Attention Mamba2Attention GDNAttention LinearAttention ShortConvAttention",
}
LAYOUTS = {f"{name}Backend": layout for layout, names in _LAYOUTS.items() for name in names.split()}
LAYOUTS["_FlashInferMLASparseBackendBase"] = "latent"

_OPAQUE = {
    "its kernel packs a page in an order of its own": "AMXMLA B12xPagedAttention RocmOctaveAttention",
    "its rows are padded, and not all of a row is written": "Dots3NoteTritonMLA Dots3NotePaddedSparse",
    "it holds hidden states": "CacheOnlyAttention",
    "it is one model's own, and we have not confirmed its bytes": "InklingSconv MiniMaxM3Indexer "
    "MiniMaxM3Sparse SdsaIndexer SdsaAttention Qwen4ExpQSA Qwen4ExpQSAFlashAttention QSAIndexer QSAState "
    "Step5CSA Step5CSATailRing Step5SparseSummary Step5SplitKVFlashAttention IndexPool KpoolTail",
}
OPAQUE = {f"{name}Backend": why for why, names in _OPAQUE.items() for name in names.split()}

# What a cache group's blocks hold, by the `group_kind` of its manager, or in 0.32 of its spec.
HOLDS = {
    **dict.fromkeys(
        ("FullAttention", "MLAAttention", "SelfAddressedMLA", "SinkFullAttention", "RSWA"), "tokens"
    ),
    **dict.fromkeys(
        ("SlidingWindow", "SlidingWindowMLA", "DFlashSlidingWindow", "ChunkedLocalAttention"), "tokens"
    ),
    "Mamba": "state",
    **dict.fromkeys(("CircularBuffer", "KpoolTail"), "ring"),
}
NOT_COVERED = {
    **dict.fromkeys(("CrossAttention", "EncoderOnlyAttention"), "an encoder's tokens"),
    "HiddenStateCache": "hidden states",
    **dict.fromkeys(
        (f"HiSparse{kind}" for kind in ("Source", "Host", "Hot", "Resident", "Device", "Page", "HotPage")),
        "HiSparse's pages, which move between the host and the GPU",
    ),
}


def listed_name(backend: Any) -> str:
    """Returns the name of the nearest class that is listed above, or else the backend's own.

    A subclass that writes K and V with other code than its ancestor does may put them elsewhere.
    """
    if hasattr(backend, "causal_backend_cls"):  # it sends each step to one of two others
        parts = backend.general_backend_cls, backend.causal_backend_cls
        is_plain = all(LAYOUTS.get(listed_name(each)) == "kv_rows" for each in parts)
        return "CompositeAttentionBackend" if is_plain else str(backend.__name__)
    for ancestor in backend.__mro__:
        if (name := ancestor.__name__) in OPAQUE or LAYOUTS.get(name) == "latent":
            return str(name)
        if name in LAYOUTS:
            return str(name if _writer(ancestor) is _writer(backend) else backend.__name__)
    return str(backend.__name__)


def group_kind(kind: type) -> str:
    return kind.__name__.removesuffix("Manager").removesuffix("Spec")


def _writer(backend: Any) -> object:
    try:
        return backend.get_impl_cls().do_kv_cache_update
    except (NotImplementedError, AttributeError, ImportError):  # its layer writes the cache itself
        return None
