"""Draws prompts of many kinds from text that every Python has."""

import argparse
import inspect
import json.decoder
import statistics
from functools import cache
from pydoc_data.topics import topics

from tests.models import story

_RUNS = *"\n \t-!=.*_#0", " a", "\r\n", "\u200b"


@cache
def _texts():
    code = "\n".join(inspect.getsource(each) for each in (argparse, statistics, json.decoder))
    return "\n".join(topics.values()), code


def drawn(random, tokenizer, length):
    """Returns so many ids of prose, code, a chat, figures, random tokens or one phrase over and over."""
    prose, code = (text[(at := random.randrange(len(text) - 16384)) : at + 16384] for text in _texts())
    kind = random.choice(["prose"] * 3 + ["code"] * 2 + ["chat"] * 2 + ["figures", "random", "repeated"])
    if kind == "random":
        return [random.randrange(tokenizer.vocab_size) for _ in range(length)]
    if kind == "chat":
        turns = [story(random.randrange(999), 2) if n % 2 else prose[n * 150 :][:150] for n in range(60)]
        chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
        prose = tokenizer.apply_chat_template(chat, tokenize=False)
    elif kind == "figures":
        prose = json.dumps([{"id": n, "price": round(random.expovariate(0.01), 2)} for n in range(400)])
    elif kind == "repeated":
        prose = prose[: random.randrange(3, 60)] * length
    ids = tokenizer.encode(code if kind == "code" else prose[:16384], verbose=False)
    return (ids * (length // len(ids) + 1))[:length]


def hostile(random, tokenizer, length):
    """Returns a prompt that any client can send, and on which a healthy model is chaotic."""
    run = tokenizer.encode(random.choice(_RUNS) * 20 * length, verbose=False)
    kind = random.choice(["run", "run after text", "two tokens", "a special token"])
    if kind == "run after text":
        run = drawn(random, tokenizer, random.randrange(1, 24)) + run
    elif kind == "two tokens":
        run = [random.randrange(tokenizer.vocab_size) for _ in range(2)]
    elif kind == "a special token":
        run = [random.choice(tokenizer.all_special_ids)]
    return (run * length)[:length]


def last_tokens_of_chats(tokenizer, ids):
    """Returns where a reply begins. Most requests end there, so they all have the same token audited."""
    chat = [{"role": "user", "content": "Hello"}]
    ending = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    return [token for token in range(1, len(ids)) if ids[token - 1 : token + 1] == ending[-2:]]
