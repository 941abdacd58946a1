"""Two checkpoints are told apart, and two ways to load one checkpoint are not."""

import pytest
import torch
from torch import nn

from kvguard import Receiver, Sender
from kvguard.agents.fingerprint import NamedKeys
from kvguard.agents.work_queue import drain_all
from kvguard.integrations.common.weights import CheckpointSamples, live_keys
from tests.agents.transfers import pair, seal, verify


def checkpoint(seed=0):
    random = torch.Generator().manual_seed(seed)
    shapes = {"qkv_proj": (192, 64), "o_proj": (64, 64), "input_layernorm": (64,), "experts.0.up": (64, 64)}
    return {f"layers.0.{name}.weight": torch.randn(shape, generator=random) for name, shape in shapes.items()}


def sampled(tensors, quantisation=""):
    samples = CheckpointSamples()
    for name, tensor in tensors.items():
        samples.add(name, tensor)
    return samples.keys(quantisation)


def live(tensors, ranks=1):
    """Returns the first rank's keys."""
    model = nn.Module()
    own = {
        name: tensor.chunk(ranks, int("o_proj" in name))[0] if tensor.dim() == 2 else tensor
        for name, tensor in tensors.items()
    }
    model.named_parameters = own.items
    return live_keys(model, "", True, "")


def differs(there, here):
    source, target = pair()
    return verify(target, [seal(source, extra_keys=NamedKeys(there))], extra_keys=NamedKeys(here)).differs


@pytest.mark.parametrize("keys", [sampled, live])
@pytest.mark.parametrize("tuned", ["qkv_proj", "o_proj", "input_layernorm"])
def test_a_checkpoint_with_one_tensor_tuned_is_told_apart(keys, tuned):
    other = checkpoint()
    other[f"layers.0.{tuned}.weight"] *= 1.001
    assert differs(keys(checkpoint()), keys(other)) == "weights"


def test_the_order_of_loading_the_parallel_size_and_a_ranks_experts_make_no_difference():
    whole = checkpoint()
    no_experts = {name: tensor for name, tensor in reversed(whole.items()) if "experts" not in name}
    assert (sampled(whole), live(whole)) == (sampled(no_experts), live(whole, 2))
    assert (len(sampled(whole)), len(live(whole))) == (1, 2)


def test_a_server_with_lora_has_the_same_keys():
    wrapped = {name.replace("proj.", "proj.base_layer."): tensor for name, tensor in checkpoint().items()}
    assert live(wrapped) == live(checkpoint())


def test_weights_that_are_quantised_differently_are_said_to_be_once_and_go_on(caplog):
    (source, target), fp8 = pair(), {name: x.to(torch.float8_e4m3fn) for name, x in checkpoint().items()}
    there, here = NamedKeys(sampled(fp8, "fp8")), NamedKeys(sampled(checkpoint()))
    sealed = Sender(source.pool).seal("r", source.blocks, 40, extra_keys=there)
    receiver = Receiver(target.pool)
    assert {receiver.verify("r", target.blocks, 40, [sealed], extra_keys=here).status for _ in "ab"} == {"ok"}
    drain_all(60)
    assert caplog.text.count("quantised") == 1
