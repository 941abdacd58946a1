"""Every backend, cache spec and recurrent layer of the installed vLLM is mapped, or listed with a reason.

When a new release fails here, read the new class's writer, and add it to `backends.py` or `states.py`.
"""

import pytest

from kvguard.integrations.vllm import backends, states
from tests.vllm.walk import lineage, subclasses

LISTED = backends.LAYOUTS.keys() | backends.OPAQUE.keys()
# These describe a page and not what a group's blocks hold, or are only a base for others.
NO_GROUPS = {"Attention", "UniformTypeKVCacheSpecs", "_HiSparseAuxiliary"}
NO_GROUPS |= {"Component", "MultiComponent", "ConvComponent", "NVFP4Attention", "SdsaCore", "SdsaIndexer"}
STATES_NOT_COVERED = {
    "ZayaCCA": "its second state is a delayed value, and no recurrent matrix",
    "Qwen4ExpPLELayer": "it has token ids among its states",
    "NemotronShortcutGDPMixer": "its convolution has parts of its own",
}


def test_every_backend_is_mapped_or_listed_as_opaque():
    found = subclasses("AttentionBackend")
    names = {
        each.name: backends.listed_name(own)
        if (own := each.imported())
        else next((n for n in lineage(each) if n in LISTED), None)
        for each in found
    }
    assert len(found) > 60
    assert [name for name, listed in names.items() if listed not in LISTED] == []


def test_every_kind_of_cache_group_is_mapped_or_listed_as_not_covered():
    found = subclasses("KVCacheSpec") + subclasses("SingleTypeKVCacheManager")
    kinds = {backends.group_kind(type(each.name, (), {})) for each in found}
    assert "Mamba" in kinds
    assert kinds - backends.HOLDS.keys() - backends.NOT_COVERED.keys() - NO_GROUPS == set()


def test_every_recurrent_layer_is_mapped_or_listed_as_not_covered():
    known, found = states.KINDS.keys() | STATES_NOT_COVERED.keys(), subclasses("MambaBase")
    assert len(found) > 8
    assert [each.name for each in found if known.isdisjoint(lineage(each))] == []


@pytest.mark.parametrize(
    ("module", "name", "layout"),
    [
        ("triton_flash_attn", "TritonFlashAttentionBackend", "kv_rows"),
        ("mla.indexer", "DeepseekV41IndexerBackend", "indexer"),
        ("mla.indexer", "Glm5NextIndexerBackend", "indexer"),
        ("mla.triton_mla", "TritonMLABackend", "latent"),
    ],
)
def test_a_backend_has_its_ancestors_layout(module, name, layout):
    if not (own := getattr(pytest.importorskip(f"vllm.v1.attention.backends.{module}"), name, None)):
        pytest.skip("this vLLM has no such backend")
    assert backends.LAYOUTS[backends.listed_name(own)] == layout


def test_a_subclass_that_writes_with_other_code_is_not_taken_for_its_ancestor():
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

    impl = type("Impl", (TritonAttentionImpl,), {"do_kv_cache_update": lambda *_: None})
    same = type("Same", (TritonAttentionBackend,), {})
    other = type("Other", (TritonAttentionBackend,), {"get_impl_cls": staticmethod(lambda: impl)})
    assert list(map(backends.listed_name, (same, other))) == ["TritonAttentionBackend", "Other"]
