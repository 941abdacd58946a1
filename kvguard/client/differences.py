"""Measures how far two answers to one prompt are apart, in nats."""

from collections.abc import Iterable
from statistics import fmean

from kvguard.client.server import LOWEST_LOGPROB, Answer, Position

FAR = -LOWEST_LOGPROB  # the difference of NaN from anything, and of another code from the right one
_GRAINS = [2.0**-power for power in range(2, 9)]
_FLOAT32_ERROR = 2e-5


def differences(first: Answer, second: Answer, code: str) -> list[float]:
    """Returns one for each position before which both have the same tokens, so a near-tie ends the list.

    Plain text shows no near-ties. Then only the code is compared, in which a model that knows it has none.
    """
    if not (first.positions and second.positions):
        return [FAR if (code in first.text) != (code in second.text) else 0]
    found = []
    for one, other in zip(first.positions, second.positions, strict=False):
        found.append(_difference(one, other))
        if one.token != other.token:
            break
    return found


def _difference(one: Position, other: Position) -> float:
    """A token that one side does not list is at most as likely there as the last that it lists."""
    if not (one.logprobs and other.logprobs):
        return FAR
    largest = 0.0
    for listed, rest in ((one.logprobs, other.logprobs), (other.logprobs, one.logprobs)):
        last = min(rest.values())
        largest = max(largest, *(logprob - rest.get(token, last) for token, logprob in listed.items()))
    return largest


def grain(answers: Iterable[Answer]) -> float:
    """Returns the mean step to which a server rounds its logits, such as 1/8 for bf16 between 16 and 32."""
    positions = [each.logprobs for answer in answers for each in answer.positions if len(each.logprobs) > 2]
    return fmean(_grain(list(logprobs.values())) for logprobs in positions) if positions else 0


def _grain(logprobs: list[float]) -> float:
    gaps = [max(logprobs) - logprob for logprob in logprobs]
    steps = (
        step for step in _GRAINS if all(abs(gap - step * round(gap / step)) < _FLOAT32_ERROR for gap in gaps)
    )
    return next(steps, 0)
