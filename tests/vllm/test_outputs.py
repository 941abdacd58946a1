"""What kvguard takes out of a step's outputs, or adds, must leave each client its own log-probabilities."""

import numpy as np
import pytest
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists

from kvguard.integrations.vllm.outputs import Output, add_outputs, take_outputs

pytestmark = pytest.mark.skipif(
    "packed_logprobs" not in EngineCoreOutputs.__struct_fields__, reason="each output has its own"
)


def step(width, **tokens):
    """Each token's row is full of its id. vLLM packs them itself."""
    ids = np.array([token for own in tokens.values() for token in own])
    rows, starts = np.tile(ids[:, None], width), [0, *np.cumsum(list(map(len, tokens.values())))]
    wanted = [(place, place, len(own)) for place, own in enumerate(tokens.values()) if own]
    packed = LogprobsLists(rows, -rows.astype(np.float32), ids, starts).gather_requests(wanted, len(tokens))
    return {
        0: EngineCoreOutputs(
            outputs=[EngineCoreOutput(*each) for each in tokens.items()], packed_logprobs=packed
        )
    }


def as_clients_read(by_client):
    packed = by_client[0].packed_logprobs
    return {
        output.request_id: (-packed.slice_request(place).logprobs[:, 0]).tolist()
        for place, output in enumerate(by_client[0].outputs)
    }


def test_an_audits_output_leaves_and_an_errors_comes():
    outputs = step(2, audit=[], a=[1, 2], b=[3])
    take_outputs(outputs, lambda each: each.request_id == "audit")
    add_outputs(outputs, [Output(0, EngineCoreOutput("failed", []))])
    assert as_clients_read(outputs) == {"a": [1, 2], "b": [3], "failed": []}


@pytest.mark.parametrize("later", [{}, step(1, c=[4]), step(5, c=[4])])
def test_a_response_that_is_held_for_its_seal_keeps_its_own(later):
    (held,) = take_outputs(first := step(3, held=[7], b=[3]), lambda each: each.request_id == "held")
    add_outputs(later, [held])
    assert as_clients_read(first) == {"b": [3]}
    assert as_clients_read(later) in ({"held": [7]}, {"c": [4], "held": [7]})
