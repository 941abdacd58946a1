"""Takes outputs out of what a step sends to vLLM's clients, and puts others in."""

from collections.abc import Callable
from itertools import accumulate, compress
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

ByClient = dict[int, Any]  # each client's `EngineCoreOutputs`


class Output(NamedTuple):
    """From 0.36 a client finds log-probabilities by their output's position, so the two move together."""

    client: int
    output: Any
    logprobs: Any = None


def error_output(request: Any, message: str) -> Output:
    """Returns the last output of a request that kvguard has failed. Up to 0.32 it has no field `error`."""
    output = EngineCoreOutput(
        request.request_id,
        [],
        finish_reason=request.get_finished_reason(),
        stop_reason=message,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
    if hasattr(output, "error"):
        output.error = resolve_name("vllm.outputs:RequestError")("kvguard", message)
    return Output(request.client_index, output)


def add_outputs(by_client: ByClient, added: list[Output]) -> None:
    for client in {each.client for each in added}:
        batch = by_client.setdefault(client, EngineCoreOutputs())
        _pack(batch, [*_unpacked(client, batch), *(each for each in added if each.client == client)])


def take_outputs(by_client: ByClient, is_taken: Callable[[Any], bool]) -> list[Output]:
    """Removes and returns the outputs that pass the test."""
    taken: list[Output] = []
    for client, batch in by_client.items():
        if any(answers := list(map(is_taken, batch.outputs))):
            outputs = _unpacked(client, batch)
            taken += compress(outputs, answers)
            _pack(batch, [each for each, answer in zip(outputs, answers, strict=True) if not answer])
    return taken


def _unpacked(client: int, batch: Any) -> list[Output]:
    packed = getattr(batch, "packed_logprobs", None)
    return [
        Output(client, output, packed and packed.slice_request(position))
        for position, output in enumerate(batch.outputs)
    ]


def _pack(batch: Any, outputs: list[Output]) -> None:
    batch.outputs = [each.output for each in outputs]
    if slices := [each.logprobs for each in outputs if each.logprobs]:
        lengths = [len(each.logprobs.logprobs) if each.logprobs else 0 for each in outputs]
        token_ids, logprobs, ranks, _ = zip(*slices, strict=True)
        starts = [0, *accumulate(lengths[:-1])]
        batch.packed_logprobs = type(slices[0])(
            _rows(token_ids), _rows(logprobs), np.concatenate(ranks), starts
        )
    elif hasattr(batch, "packed_logprobs"):
        batch.packed_logprobs = None


def _rows(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    """Another step's rows may be narrower. A request reads only as many columns as it has asked for."""
    width = max(array.shape[1] for array in arrays)
    return np.concatenate([np.pad(array, ((0, 0), (0, width - array.shape[1]))) for array in arrays])
