"""A hybrid whose state is a short convolution. Plain torch stands in for its two GPU kernels.

They also save checkpoints for the radix cache, as those of SGLang's other hybrids do.
"""

from itertools import pairwise

import torch
from sglang.srt.models import lfm2
from sglang.srt.models.lfm2 import EntryClass  # noqa: F401

from tests.wrapping import wrap

_batch = []


def _convolve(inputs, state, weight):
    """Takes [channel, token], and leaves the latest inputs in the state."""
    every = torch.cat([state.to(inputs.dtype), inputs], 1)
    state.copy_(every[:, -state.shape[1] :])
    return (every.unfold(1, weight.shape[1], 1) * weight[:, None]).sum(-1)


def _extend(x, weight, bias, *, query_start_loc, cache_indices, has_initial_state, conv_states, **_):
    for slot in cache_indices[~has_initial_state.bool()]:
        conv_states[slot] = 0
    if (step := _step()).has_mamba_track_mask:
        conv_states[_batch[0].mamba_track_indices[_batch[0].mamba_track_mask]] = (
            x[:, step.track_conv_indices].transpose(0, 1).to(conv_states)
        )
    spans = zip(pairwise(query_start_loc), cache_indices, strict=True)
    return torch.cat([_convolve(x[:, a:b], conv_states[slot], weight) for (a, b), slot in spans], 1)


def _decode(x, conv_states, weight, bias, *, conv_state_indices, **_):
    rows = zip(x, conv_state_indices, strict=True)
    outputs = [_convolve(row[:, None], conv_states[slot], weight)[:, 0] for row, slot in rows]
    if (mask := _batch[0].mamba_track_mask) is not None:
        conv_states[_batch[0].mamba_track_indices[mask]] = conv_states[conv_state_indices[mask]]
    return torch.stack(outputs)


def _step():
    return lfm2.get_attn_backend().linear_attn_backend.forward_metadata


def _note_batch(original, layer, hidden_states, forward_batch):
    _batch[:] = [forward_batch]
    return original(layer, hidden_states, forward_batch)


wrap(lfm2.Lfm2ShortConv, "forward", _note_batch)
lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = _extend, _decode
# SGLang looks these up for any model that has state.
torch.ops.sgl_kernel.fused_gdn_gating_cpu = None
torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = None
