"""Two workers' agents with no vLLM around them, so that they can run on a GPU wherever there is one."""

from array import array

import pytest
import torch

from kvguard.integrations.vllm.cache import Cache
from kvguard.integrations.vllm.envelope import Envelope
from kvguard.integrations.vllm.facts import Group, Layer, Platform, Server
from kvguard.integrations.vllm.messages import Expected, Orders, Prefilled
from kvguard.integrations.vllm.rank import Rank
from kvguard.integrations.vllm.settings import settings_of
from kvguard.integrations.vllm.shield import Shield

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SOURCE, TARGET, IDS = [7, 3, 9], [1, 2, 5], array("q", range(40))


def rank():
    memory = torch.zeros(4, 12, 2, 16, 256, dtype=torch.bfloat16, device=DEVICE)
    server = Server("KVGuardConnector", False, {"kvguard": {"policy": "fail"}}, "fail", "both", "m", 0, False)
    layers = [
        Layer(str(i), 0, each, backend="FlashAttentionBackend", heads=2) for i, each in enumerate(memory)
    ]
    settings = settings_of(server, {})
    return memory, Rank(
        Cache(layers, [Group(16)], Platform(), 12), False, settings, Shield(settings, "worker")
    )


@pytest.mark.parametrize("fault", [None, "source", "way"])
def test_a_request_goes_from_recycled_blocks_to_a_decision(fault):
    (source, prefill), (target, decode) = rank(), rank()
    source[:, SOURCE] = torch.nan
    prefill.before_forward(Orders(fresh={0: SOURCE}, prefilled=[Prefilled("r", 0, [SOURCE], 40, IDS)]))
    source[:, SOURCE[:2]] = torch.randn_like(source[:, :2])  # the forward pass
    source[1, 3, 0, 0, 0] = torch.nan if fault == "source" else 1
    results = prefill.after_forward()
    assert results.bad_blocks == (set(SOURCE) if fault == "source" else set())

    target[:, TARGET] = source[:, SOURCE]
    target[2, 2, 1, 5, 9] += fault == "way"
    envelope = Envelope(seals=[entry for _, entry in results.seals])
    decode.before_forward(Orders(expected=[Expected("r", [TARGET], 40, [0], IDS, envelope)]))
    decode.transferred(set(), received := {"r"}, failed := set())
    while not received:
        decode.transferred(set(), received, failed)
    assert failed == ({"r"} if fault else set())
    assert (bool(target[:, 1].any()), bool(target[:, 2].any())) == (True, not fault)
