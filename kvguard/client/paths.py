"""Asks a server the same prompts on each path that a request can take through it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random

import msgspec

from kvguard.client.prompts import OPENINGS, Prompt, new_code, new_prompt, open_prompt
from kvguard.client.server import Answer, Server, ServerError, new_salt

DEFAULT_TOKENS, MIN_TOKENS = 50_000, 15_000
ANSWER_TOKENS = 12
_QUESTIONS, _LONG, _NEIGHBOURS = 4, 4, 4  # prompts
_SHORT = _QUESTIONS + len(OPENINGS)
_SHORT_SENTENCES = 8
_NEIGHBOUR_TOKENS = 2 * ANSWER_TOKENS
_DECODED = ANSWER_TOKENS // 2  # tokens of an answer that go back into its prompt
_ALONE = 6  # times that each prompt, or one of its size, is asked alone
REQUESTS = (_ALONE + 1) * (_SHORT + _LONG) + _SHORT + 2 * _NEIGHBOURS


class Plan(msgspec.Struct):
    """Servers can be compared only if they were asked the same plan."""

    prompts: list[Prompt]
    twins: list[Prompt]  # each differs from its prompt only in the code
    neighbours: list[Prompt]  # that are sampled beside the prompts

    @property
    def codes(self) -> set[str]:
        return {prompt.code for prompt in (*self.prompts, *self.twins, *self.neighbours)}


class Answers(msgspec.Struct):
    """These are a server's answers to one prompt."""

    cold: list[Answer]  # two, each computed from nothing
    twin: Answer
    hit: list[Answer] = []
    batch: list[Answer] = []
    # An answer to the prompt with the start of its first answer. Its positions go on from `_DECODED`.
    decode: list[Answer] = []


def connect(server: Server, tokens: int) -> int:
    """Returns how many sentences a long prompt can have, within the budget and the server's context."""
    prompt = new_prompt(Random(), _SHORT_SENTENCES)
    # One token for two characters is more than any tokenizer makes of plain words.
    short = server.connect(prompt.text).prompt_tokens or len(prompt.text) // 2
    short_requests = (_ALONE + 2) * _SHORT + 2 * _NEIGHBOURS + 1
    long_requests = (_ALONE + 1) * _LONG + 1
    long = (tokens - short_requests * (short + _DECODED)) / long_requests
    sentences = int(long / short * (_SHORT_SENTENCES + 1))
    while sentences > _SHORT_SENTENCES:
        try:
            server.complete(new_prompt(Random(), sentences + 4).text, 1)  # the four leave room for an answer
            break
        except ServerError as error:
            if not error.status:
                raise
            sentences = sentences * 2 // 3
    return max(sentences, _SHORT_SENTENCES)


def new_plan(random: Random, long_sentences: int) -> Plan:
    """The questions are cached first, since their codes are those that a model repeats if they leak."""
    prompts = [new_prompt(random, _SHORT_SENTENCES, number / _QUESTIONS) for number in range(_QUESTIONS)]
    prompts += [open_prompt(random, opening) for opening in OPENINGS]
    prompts += [new_prompt(random, long_sentences, number / _LONG) for number in range(_LONG)]
    twins = [prompt.with_code(new_code(random)) for prompt in prompts]
    return Plan(prompts, twins, [new_prompt(random, _SHORT_SENTENCES) for _ in range(_NEIGHBOURS)])


def ask(server: Server, plan: Plan, answered: Callable[[], object]) -> list[Answers]:
    """Calls `answered` after each request."""

    def complete(text: str, salt: str = "", tokens: int = ANSWER_TOKENS, temperature: float = 0) -> Answer:
        answer = server.complete(text, tokens, salt, temperature)
        answered()
        return answer

    found, salt = [], new_salt()
    for prompt, twin in zip(plan.prompts, plan.twins, strict=True):
        cold = [complete(prompt.text), complete(prompt.text)]
        answers = Answers(cold, complete(twin.text, salt))
        # This may take the twin's blocks only up to the code.
        answers.hit.append(complete(prompt.text, salt))
        if start := _start_of(cold[0], server):
            answers.decode.append(complete(prompt.text + start, tokens=ANSWER_TOKENS - _DECODED))
        else:
            answered()
        found.append(answers)
    for count in (len(plan.prompts), _SHORT):
        with ThreadPoolExecutor(count + len(plan.neighbours)) as threads:
            for neighbour in plan.neighbours:  # whose answers and errors do not matter
                threads.submit(complete, neighbour.text, "", _NEIGHBOUR_TOKENS, 0.7)
            batch = threads.map(complete, [prompt.text for prompt in plan.prompts[:count]])
            for answers, answer in zip(found, batch, strict=False):
                answers.batch.append(answer)
    for prompt, answers in zip(plan.prompts, found, strict=True):  # after others have used the cache
        answers.hit.append(complete(prompt.text, salt))
    return found


def decoded(answers: Answers) -> Sequence[tuple[Answer, Answer]]:
    """Pairs the end of the first answer with that to the longer prompt, if both had the same tokens."""
    first = answers.cold[0]
    end = Answer("", first.positions[_DECODED:])
    return [(end, each) for each in answers.decode if each.prompt_tokens == first.prompt_tokens + _DECODED]


def _start_of(answer: Answer, server: Server) -> str:
    """A chat's answer cannot be sent back as a prompt, nor can tokens that are not plain text."""
    start = "".join(position.token for position in answer.positions[:_DECODED])
    is_usable = len(answer.positions) > _DECODED and answer.text.startswith(start)
    return start if is_usable and not server.dialect.is_chat else ""
