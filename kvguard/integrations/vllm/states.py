"""Finds the parts of a layer's recurrent state in its page."""

from math import prod

from torch import Tensor

from kvguard.integrations.common.cache_spec import CacheLayer
from kvguard.integrations.common.state_parts import split_heads, state_parts
from kvguard.integrations.vllm.specs import LayerSpec, StateSpec

# By the layer's class: the parts of its convolution's channels, and whether a recurrent matrix follows them.
KINDS = {
    "MambaMixer": ("x", True),
    "MambaMixer2": ("x B C", True),
    "GatedDeltaNetAttention": ("Q K V", True),
    "BailingMoeV3KimiDeltaAttention": ("Q K V", True),
    "ShortConv": ("x", False),
    "LinearAttention": ("", True),
}


def state_layers(layer: LayerSpec, state: StateSpec, num_blocks: int) -> list[CacheLayer]:
    """Raises ValueError for a state that is not known. A page's later states are scratch, and not sent."""
    if not (kind := next((KINDS[name] for name in state.lineage if name in KINDS), None)):
        raise ValueError(f"the state of {state.lineage[0]}")
    names, (first, *rest) = kind[0].split(), _views(layer.tensor[:num_blocks], state)
    parts, conv = {"ssm": rest[0] if names else first} if kind[1] else {}, None
    if "ssm" in parts and parts["ssm"].element_size() == 1:
        raise ValueError("a recurrent state of 8 bits, with scales")
    if names:
        # A drafter's tokens have columns of their own, which are stale after a prefill.
        conv = (first if state.dim_first else first.mT)[:, :, : state.conv_kernel - 1]
        if first.dim() != 3 or conv.shape[2] != state.conv_kernel - 1:
            raise ValueError(f"a convolution's state of shape {tuple(first.shape[1:])}")
        parts |= zip(names, conv.split(_channels(names, conv.shape[1], parts.get("ssm")), 1), strict=True)
    shared = {name: parts.pop(name) for name in ("B", "C") if state.one_group}
    own, heads = state_parts(parts, state.rank, state.ranks)
    layers = [CacheLayer(layer.name, layer.group, own, variant=f"{heads} heads", conv=conv)]
    if shared:
        whole = split_heads(shared, 1, 0)
        layers.append(CacheLayer(f"{layer.name}.BC", layer.group, whole, variant="replicated"))
    return layers


def _views(tensor: Tensor, state: StateSpec) -> list[Tensor]:
    pages, views, offset = tensor.flatten(1), [], 0
    for shape, dtype in zip(state.shapes, state.dtypes, strict=True):
        size = prod(shape) * dtype.itemsize
        views.append(pages[:, offset : offset + size].view(dtype).unflatten(1, tuple(shape)))
        offset += size + -size % state.alignment
    return views


def _channels(names: list[str], total: int, ssm: Tensor | None) -> list[int]:
    """One part has as many channels as the recurrent matrix has rows, and the two others are alike."""
    if ssm is None or len(names) == 1:
        return [total]
    other, odd = divmod(total - (values := ssm.shape[1] * ssm.shape[2]), 2)
    if odd or other < 1:
        raise ValueError(f"a convolution of {total} channels beside a state of shape {tuple(ssm.shape[1:])}")
    return [values if name in ("x", "V") else other for name in names]
