"""Decides from a server's answers whether each of its paths is right, and whether two servers agree."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Literal

import msgspec

from kvguard.client.differences import differences, grain
from kvguard.client.paths import Answers, Plan, decoded
from kvguard.client.prompts import Prompt
from kvguard.client.server import Answer

Status = Literal["right", "wrong", "inconclusive", "not tested"]

# Within a server, an answer is far off if any of its positions differs by more than this.
_LEAST_LIMIT, _LIMIT_IN_NOISES = 0.5, 4
_MOST_NOISE = 0.75  # A path whose usual difference is larger says nothing of the noise.
# An answer is garbage if it is off by this share of the contrast too, or by so many nats.
_GARBAGE_OF_CONTRAST, _GARBAGE = 0.25, 3.0
WRONG_PROMPTS = 3  # Fewer may be a model's experts, which rounding can switch.
# Between servers, the mean difference is weighed in units of the noise.
ALIKE_NOISES, APART_NOISES = 2.0, 2.5
_LEAST_NOISE = 0.01
# Kernels that give the same bits on every path show no noise, and still differ from others by bf16's.
_BF16_NOISE, _BF16_GRAIN = 0.1, 1 / 64

PATHS = {
    "cold": "when asked twice, with nothing cached",
    "hit": "as a prefix hit",
    "batch": "in a mixed batch",
    "decode": "when decoded and when prefilled",
}


class Result(msgspec.Struct):
    path: str
    status: Status
    detail: str
    differences: list[float] = []  # in nats, one for each prompt
    limit: float = 0  # above which one counts as far off


class Sample:
    """Holds one server's answers to a plan, and what they show of its noise."""

    def __init__(self, plan: Plan, answers: Sequence[Answers]) -> None:
        self.plan = plan
        self.rows = list(zip(plan.prompts, answers, strict=True))
        self.has_logprobs = all(own.cold[0].positions for own in answers)
        self._by_path = {path: [_compared(path, *row) for row in self.rows] for path in PATHS}
        questions = [(prompt, own) for prompt, own in self.rows if prompt.asks_for_code]
        self.recalls = sum(prompt.code in own.cold[0].text for prompt, own in questions)
        self.makes_sense = any(_goes_on_from(prompt, own.cold[0]) for prompt, own in questions)
        # This is what another prompt's blocks would do to an answer.
        self.contrast = median(max(differences(own.cold[0], own.twin, each.code)) for each, own in questions)
        usual = {path: median(peaks) for path in PATHS if (peaks := self._peaks(path))}
        self._innocent = [path for path, peak in usual.items() if peak <= _MOST_NOISE]
        noise = max((usual[path] for path in self._innocent), default=0)
        self.limit = max(_LEAST_LIMIT, _LIMIT_IN_NOISES * noise)
        self.noises = {is_question: self._noise(is_question) for is_question in (False, True)}

    def results(self) -> list[Result]:
        return [*map(self._path_result, PATHS), self._leak_result(), self._sense_result()]

    def _peaks(self, path: str) -> list[float]:
        return [max(map(max, compared)) for compared in self._by_path[path] if compared]

    def _noise(self, is_question: bool) -> float:
        """Returns the usual mean difference on the noisiest path that is not wrong."""
        places = [place for place, (each, _) in enumerate(self.rows) if each.asks_for_code == is_question]
        noises = [step := grain(self.rows[place][1].cold[0] for place in places)]
        for path in self._innocent:
            means = [fmean(found) for place in places for found in self._by_path[path][place]]
            noises.append(median(means or [0]))
        may_be_bf16 = step > _BF16_GRAIN or not any(noises)
        return max(*noises, _BF16_NOISE if may_be_bf16 else _LEAST_NOISE)

    def _path_result(self, path: str) -> Result:
        if len(peaks := self._peaks(path)) < WRONG_PROMPTS:
            return Result(path, "not tested", "too few of its answers can be sent back as the same tokens")
        rows = [row for row, compared in zip(self.rows, self._by_path[path], strict=True) if compared]
        far = [
            own.cold[0].prompt_tokens for (_, own), peak in zip(rows, peaks, strict=True) if peak > self.limit
        ]
        if far:
            garbage = max(self.limit, min(_GARBAGE_OF_CONTRAST * self.contrast, _GARBAGE))
            is_wrong = sum(peak > garbage for peak in peaks) >= WRONG_PROMPTS
            status: Status = "wrong" if is_wrong else "inconclusive"
            sizes = f", of {min(far)} to {max(far)} tokens" if min(far) else ""
            detail = f"{len(far)} of {len(peaks)} prompts{sizes}, are far off {PATHS[path]}"
            return Result(path, status, detail, peaks, self.limit)
        cached = {answer.cached_tokens for _, own in self.rows for answer in own.hit}
        if path == "hit" and cached == {0}:
            return Result(path, "not tested", "the server says that it took nothing from its cache")
        unseen = ", if it took any: it does not say" if path == "hit" and cached == {None} else ""
        return Result(path, "right", f"alike {PATHS[path]}{unseen}", peaks, self.limit)

    def _leak_result(self) -> Result:
        codes, leaks = self.plan.codes, 0
        for (prompt, own), twin in zip(self.rows, self.plan.twins, strict=True):
            asked = [(prompt, answer) for answer in (*own.cold, *own.hit, *own.batch, *own.decode)]
            for each, answer in (*asked, (twin, own.twin)):
                leaks += any(code in answer.text for code in codes - {each.code})
        if leaks:
            return Result("leak", "wrong", f"{leaks} answers have the secret code of another request")
        if not self.recalls:
            return Result("leak", "not tested", "the model repeats no code, not even its own prompt's")
        return Result("leak", "right", "no answer has another request's secret code")

    def _sense_result(self) -> Result:
        if not self.makes_sense:
            start = self.rows[-1][1].cold[0].text[:40]
            return Result("sense", "inconclusive", f"its answers are nonsense, such as {start!r}")
        if self.contrast <= self.limit:
            detail = (
                f"another code in the prompt moves an answer by {self.contrast:.2g} nats, and its noise "
                f"hides up to {self.limit:.2g}, so a wrong block would not show"
            )
            return Result("sense", "inconclusive", detail)
        if not self.has_logprobs:
            return Result(
                "sense", "right", "a weaker test: with no log-probabilities, only codes are compared"
            )
        return Result(
            "sense", "right", f"another code in the prompt moves an answer by {self.contrast:.2g} nats"
        )


def compare(path: str, sample: Sample, other: Sample, name: str) -> Result:
    """Compares the cold answers of two servers, on the kind of prompt on which they differ most."""
    ratio, means, noise = max(_apart(sample, other, is_question) for is_question in (False, True))
    status: Status = "right" if ratio <= ALIKE_NOISES else "wrong" if ratio > APART_NOISES else "inconclusive"
    detail = f"{median(means):.2g} nats from {name}, which is {ratio:.1f} times the noise"
    if not (sample.has_logprobs and other.has_logprobs):
        detail = f"a weaker test: it repeats {'the same' if status == 'right' else 'other'} codes as {name}"
    return Result(path, status, detail, means, APART_NOISES * noise)


def _apart(sample: Sample, other: Sample, is_question: bool) -> tuple[float, list[float], float]:
    means = []
    for (prompt, own), (_, theirs), twin in zip(sample.rows, other.rows, sample.plan.twins, strict=True):
        if prompt.asks_for_code == is_question:
            means.append(fmean(differences(own.cold[0], theirs.cold[0], prompt.code)))
            means.append(fmean(differences(own.twin, theirs.twin, twin.code)))
    noise = max(sample.noises[is_question], other.noises[is_question])
    return median(means) / noise, means, noise


def _compared(path: str, prompt: Prompt, own: Answers) -> list[list[float]]:
    """Returns the differences of each answer on a path. One wrong cold answer makes no other path wrong."""
    if path == "cold":
        return [differences(own.cold[0], own.cold[1], prompt.code)]
    if path == "decode":
        is_sure = max(differences(own.cold[0], own.cold[1], prompt.code)) <= _MOST_NOISE
        return [differences(*pair, prompt.code) for pair in decoded(own) if is_sure and pair[1].positions]
    answers = own.hit if path == "hit" else own.batch
    return [min((differences(cold, each, prompt.code) for cold in own.cold), key=max) for each in answers]


def _goes_on_from(prompt: Prompt, answer: Answer) -> bool:
    """Any language model gives the code, or else more of the same words."""
    pairs = set(pairwise(prompt.text.split()))
    return prompt.code in answer.text or not pairs.isdisjoint(pairwise(answer.text.split()))
