"""Mixed requests, as a busy server gets them."""

import random
from contextlib import suppress
from functools import partial

import httpx

from tests.sglang.servers import generate, http, together, tokens_of


def mixed_requests(count, seed=0):
    """Returns prompts and output lengths. They share prefixes, and together they overflow a small pool."""
    rng = random.Random(seed)
    stems = [rng.choices(range(4, 500), k=160) for _ in range(12)]
    return [
        (
            rng.choice(stems)[: rng.choice((0, 16, 37, 64, 160))]
            + rng.choices(range(4, 500), k=rng.choice((1, 16, 50))),
            rng.choice((1, 2, 6, 6, 30)),
        )
        for _ in range(count)
    ]


def texts(send, requests, at_once=16):
    calls = (partial(send, prompt, max_new_tokens=count) for prompt, count in requests)
    return list(map(tokens_of, together(calls, at_once)))


def hang_up(url, prompt, seconds):
    """Sends a long request, and closes the connection before or during its answer."""
    body = {
        "input_ids": prompt,
        "stream": True,
        "sampling_params": {"max_new_tokens": 300, "ignore_eos": True},
    }
    with (
        suppress(httpx.TimeoutException),
        http.stream("POST", f"{url}/generate", json=body, timeout=seconds) as own,
    ):
        next(own.iter_lines())


def with_hang_ups(url):
    """Returns a `send` for `texts`, which has every tenth request follow one whose client hangs up."""
    rng = random.Random(1)

    def send(prompt, **options):
        if rng.random() < 0.1:
            hang_up(url, prompt, rng.choice((0.02, 0.2, 60)))
        return generate(url, prompt, **options)

    return send
