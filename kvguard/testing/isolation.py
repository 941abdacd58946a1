"""Tests whether one request, or the padding, can change another request's output."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvguard.testing.compare import baseline, changed, collect_outputs

PADDING = "padding"
# A large value shows a shared scale even where the op drops NaN.
_VALUES = ("nan", "inf", "large")
_MODES = ("eager", "compiled")

Owners = Sequence[Hashable] | Tensor


class Leak(NamedTuple):
    source: Hashable  # a request, or "padding"
    victims: list[Hashable]
    value: str
    mode: str


def find_leaks(
    op: Callable[..., object],
    inputs: Tensor | Sequence[Tensor],
    request_of_token: Owners,
    *,
    request_of_output: Owners | None = None,
    modes: Sequence[str] = _MODES,
    rtol: float = 0,
) -> list[Leak]:
    """Spoils one request's rows of the float `inputs` at a time. A request of None or -1 is padding.

    It writes NaN, Inf and a large finite value, and sees whose outputs change. `op(*inputs)` gets copies,
    with a row for each token. `request_of_output` is for outputs with other rows. The mode "compiled" resets
    torch.compile's caches. `rtol` is a share of an output's largest value, for sums that depend on the batch.
    """
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    owners = _requests_by_row(request_of_token)
    readers = owners if request_of_output is None else _requests_by_row(request_of_output)
    if not modes or not set(modes) <= set(_MODES):
        raise ValueError(f"modes must be some of {_MODES}, not {modes!r}")
    if len(set(owners)) < 2:
        raise ValueError("nothing can leak in this batch: give it two requests, or one and some padding")
    if not any(each.is_floating_point() for each in tensors):
        raise ValueError("there is no float input to spoil: start from the embeddings")
    _check_rows("input", tensors, owners, "request_of_token")

    def run(function: Callable[..., object], source: Hashable = None, value: str = "nan") -> list[Tensor]:
        rows = [token for token, owner in enumerate(owners) if owner == source]
        outputs = collect_outputs(function(*(_fill_rows(each, rows, value) for each in tensors)))
        _check_rows("output", outputs, readers, "request_of_output")
        return outputs

    leaks, real = [], [row for row, reader in enumerate(readers) if reader != PADDING]
    for mode in modes:
        function = op
        if mode == "compiled":
            torch.compiler.reset()  # past its limit of recompiles, torch would quietly run it eagerly
            function = torch.compile(op)
        right = baseline(partial(run, function), rtol, real)
        for source in dict.fromkeys(owners):
            for value in _VALUES:
                pairs = zip(right, run(function, source, value), strict=True)
                wrong = torch.cat([changed(*pair, rtol).reshape(len(readers), -1) for pair in pairs], 1)
                hit = dict.fromkeys(readers[row] for row in real if wrong[row].any())
                if victims := [each for each in hit if each != source]:
                    leaks.append(Leak(source, victims, value, mode))
    return leaks


def assert_isolated(
    op: Callable[..., object], inputs: Tensor | Sequence[Tensor], request_of_token: Owners, **options: Any
) -> None:
    __tracebackhide__ = True
    if leaks := find_leaks(op, inputs, request_of_token, **options):
        ways: dict[str, list[str]] = {}
        for source, victims, value, mode in leaks:
            culprit = "the padding" if source == PADDING else f"request {source!r}"
            ways.setdefault(f"{culprit} changed requests {victims}", []).append(f"{value}, {mode}")
        raise AssertionError("\n".join(f"{what} ({'; '.join(how)})" for what, how in ways.items()))


def _requests_by_row(requests: Owners) -> list[Hashable]:
    own = requests.tolist() if isinstance(requests, Tensor) else requests
    return [PADDING if each in (None, -1) else each for each in own]


def _check_rows(what: str, tensors: list[Tensor], owners: list[Hashable], argument: str) -> None:
    for number, each in enumerate(tensors):
        if each.shape[:1] != (len(owners),):
            raise ValueError(
                f"{what} {number} is {list(each.shape)}, but {argument} names {len(owners)} rows: "
                "the first axis must be theirs"
            )


def _fill_rows(tensor: Tensor, rows: list[int], value: str) -> Tensor:
    own = tensor.detach().clone()
    if own.is_floating_point():
        number = min(1e4, torch.finfo(own.dtype).max) if value == "large" else float(value)
        filling = torch.tensor(number).to(own.dtype)
        for row in rows:
            own[row].copy_(filling)
    return own
