"""A worker that audits the recurrent state of a tiny hybrid model with random weights."""

import copy

import torch
from transformers import AutoModelForCausalLM

from benchmarks.campaigns.audit.engine import BLOCK
from kvguard import Auditor, Identity, KVPool
from kvguard.testing import Faults

STATE_FAULTS = "a state that began from another request's", "a state that took in rejected drafts"


def load(folder):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).model.requires_grad_(False)
    # Mamba-2 is trained from steps of 0.001 to 0.1. With the library's, every head forgets in a few tokens.
    for layer in network.layers[::2]:
        layer.mamba.dt_bias.copy_(torch.logspace(-3, -1, len(layer.mamba.dt_bias)).expm1().log())
    return network


class RecurrentWorker:
    """Block 0 has the audited state, and block 1 the recomputed one."""

    def __init__(self, network, random):
        self._network, self._random = network, random
        states = _states(self._run([3, 4]))
        self._tensors = {name: own.new_zeros(2, *own.shape) for name, own in states.items()}
        layers = {name: {} for name, _ in states}
        for (name, part), own in self._tensors.items():
            layers[name][part] = own
        self._pool = KVPool.from_tensors(layers, "block head dim", state=True)
        self._auditor = Auditor(self._pool, collector="")

    def audit(self, fault=None, own=False):
        """Another run computes a state in chunks of any size, and this one computes its last block again."""
        start = 0 if fault == STATE_FAULTS[0] else BLOCK * self._random.randrange(4)
        ids, other = ([self._random.randrange(3, 500) for _ in range(n)] for n in (start + BLOCK, 3 * BLOCK))
        before, taken = self._run(ids[:start]), ids
        cache = copy.deepcopy(before)
        if fault == STATE_FAULTS[0]:
            cache = self._run(other)
        elif fault == STATE_FAULTS[1]:
            taken = Faults(self._pool, [0], len(ids), seed=self._random.getrandbits(32)).with_rejected_drafts(
                ids
            )
        for first in range(start, len(taken), chunk := self._random.choice([1, 3, 7, 32])):
            cache = self._run(taken[first : first + chunk], cache)
        self._store(cache, 0)
        source = {"own": True} if own else {"sender": Identity(worker=fault or "healthy")}
        saved = self._auditor.save("r", [0], len(ids), start_token=start, token_ids=ids, **source)
        self._store(self._run(ids[start:], before), 1)
        return self._auditor.compare(saved, [1])

    def _run(self, ids, cache=None):
        return (
            self._network(torch.tensor([ids]), cache=cache, use_cache=True).past_key_values if ids else None
        )

    def _store(self, cache, block):
        for name, own in _states(cache).items():
            self._tensors[name][block] = own


def _states(cache):
    found = {}
    for number in range(0, len(cache.layers), 2):
        found[f"layers.{number}", "conv"] = cache.layers[number].conv_states[0].flatten(1)
        found[f"layers.{number}", "ssm"] = cache.layers[number].recurrent_states[0][0].flatten(1)
    return found
