"""vLLM 0.36 asks two recurrent kernels for a state in mid-prompt. The borrowed ones give only the last."""

from importlib import import_module

import torch
import vllm


def _delta_rule(*, checkpoint_offsets=None, checkpoint_slots=None, **given):
    """Runs the kernel once more for each checkpoint, from a copy of the request's state."""
    states, starts = given["initial_state"], given["cu_seqlens"].tolist()
    for row, offset in enumerate([] if checkpoint_offsets is None else checkpoint_offsets.tolist()):
        if offset:
            slot, tokens = checkpoint_slots[row : row + 1], slice(starts[row], starts[row] + offset)
            states[slot] = states[given["initial_state_indices"][row : row + 1]]
            part = {
                name: given[name][:, tokens].contiguous() for name in ("query", "key", "value", "g", "beta")
            }
            part |= {"cu_seqlens": given["cu_seqlens"].new_tensor([0, offset]), "initial_state_indices": slot}
            torch.ops._C.chunk_gated_delta_rule_cpu(**given | part)
    return torch.ops._C.chunk_gated_delta_rule_cpu(**given)


def _mamba_scan(*arguments):
    *given, chunk_states, _ = arguments
    assert chunk_states is None, "the borrowed kernel cannot cache a state of Mamba 2"
    torch.ops._C.mamba_chunk_scan_fwd_cpu(*given)


def install():
    if vllm.__version_tuple__ >= (0, 36):
        ops = import_module("vllm._cpu_ops")
        ops.chunk_gated_delta_rule_cpu, ops.mamba_chunk_scan_fwd_cpu = _delta_rule, _mamba_scan
