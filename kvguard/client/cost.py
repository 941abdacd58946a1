"""Measures what the checks cost a running server, by turning them on and off under the same load."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import exp, log, sqrt
from pathlib import Path
from random import Random
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

import msgspec

from kvguard.client.pause import pause, resume
from kvguard.client.prompts import new_prompt
from kvguard.client.server import Server, ServerError, Usage, new_salt

MIN_ROUNDS = 5
_ANSWER_TOKENS = 64
_REQUESTS_IN_A_ROW = 2  # of each client in a turn
_SWITCH_SECONDS = 10  # for a server to say that it has switched
_BLIND_SECONDS = 3  # for servers that cannot be asked. They read the file once a second.
_LEAST_PAUSE_SECONDS = 120


class Load(NamedTuple):
    clients: int
    sentences: int  # of a prompt. The first half is the same in all of a turn, and so is a prefix hit.


class Turn(NamedTuple):
    throughput: float  # tokens of answers in a second
    time_to_first_token: float
    time_between_tokens: float


class Ratio(NamedTuple):
    """The ratio is that of checks on to checks off, with its interval of 95%."""

    on: float
    off: float
    ratio: float
    low: float
    high: float


class Cost(NamedTuple):
    ratios: dict[str, Ratio]  # by field of `Turn`
    is_confirmed: bool  # the server has said each time that it had switched


class _Chunk(msgspec.Struct):
    choices: list[msgspec.Raw] = []
    usage: Usage | None = None
    error: object = None


def measure(
    server: Server, files: Sequence[Path], load: Load, rounds: int, advance: Callable[[], object]
) -> Cost:
    """Calls `advance` after each of two turns in a round. The files are as before however this ends."""
    turns: dict[bool, list[Turn]] = {True: [], False: []}
    resume(files)  # which shows that they can be written
    try:
        server.connect(new_prompt(Random(), 1).text)
        is_confirmed = _wait_for(server, enabled=True)
        began = time.monotonic()
        _turn(server, load)  # to warm up
        pause_seconds = max(_LEAST_PAUSE_SECONDS, 10 * (time.monotonic() - began))
        for number in range(rounds):
            for enabled in (True, False) if number % 2 else (False, True):  # so that a drift cancels out
                resume(files)
                until = time.time() + pause_seconds
                if not enabled:
                    pause(files, until)
                is_confirmed &= _wait_for(server, enabled)
                turns[enabled].append(_turn(server, load))
                if time.time() > until:
                    raise ServerError("it has become ten times as slow, so the turns cannot be compared")
                advance()
    finally:
        resume(files)
    columns = zip(Turn._fields, zip(*turns[True], strict=True), zip(*turns[False], strict=True), strict=True)
    return Cost({name: paired_ratio(on, off) for name, on, off in columns}, is_confirmed)


def paired_ratio(on: Sequence[float], off: Sequence[float]) -> Ratio:
    logs = [log(first / second) for first, second in zip(on, off, strict=True)]
    z, freedom = NormalDist().inv_cdf(0.975), len(logs) - 1
    # This series gives Student's t to 2%, from four degrees of freedom on.
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    mean, margin = fmean(logs), t * stdev(logs) / sqrt(len(logs))
    return Ratio(fmean(on), fmean(off), exp(mean), exp(mean - margin), exp(mean + margin))


def _wait_for(server: Server, enabled: bool) -> bool:
    """Returns False if the server cannot be asked, as behind a router."""
    deadline = time.monotonic() + _SWITCH_SECONDS
    while time.monotonic() < deadline:
        schedulers = server.schedulers()
        if not schedulers:
            time.sleep(_BLIND_SECONDS)
            return False
        if all(process.enabled == enabled for process in schedulers):
            return True
        time.sleep(0.2)
    own = schedulers[0]
    why = own.control_problem or f"its control file is {own.control_file or 'not set'}"
    raise ServerError(f"its checks stay {'off' if enabled else 'on'}: {why}")


def _turn(server: Server, load: Load) -> Turn:
    prefix, salt = new_prompt(Random(), load.sentences // 2).text, new_salt()
    prompts = [
        f"{prefix} {new_prompt(Random(), load.sentences // 2).text}"
        for _ in range(_REQUESTS_IN_A_ROW * load.clients)
    ]
    began = time.perf_counter()
    threads = ThreadPoolExecutor(load.clients)
    try:
        tokens, firsts, gaps = zip(
            *threads.map(lambda text: _stream(server, text, salt), prompts), strict=True
        )
    finally:  # An interrupted run must not wait for its requests with the checks off.
        threads.shutdown(wait=False, cancel_futures=True)
    return Turn(sum(tokens) / (time.perf_counter() - began), fmean(firsts), fmean(gaps))


def _stream(server: Server, prompt: str, salt: str) -> tuple[int, float, float]:
    """Returns the answer's tokens, the seconds to the first, and the mean seconds between two."""
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    began, times, tokens = time.perf_counter(), [], 0
    with server.open(server.path, server.body(prompt, _ANSWER_TOKENS, salt) | options) as response:
        for line in response:
            if not (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                continue
            try:
                chunk = msgspec.json.decode(data, type=_Chunk)
            except msgspec.DecodeError as error:
                raise ServerError(f"its stream cannot be read: {error}") from None
            if chunk.error:
                raise ServerError(f"it failed a request: {str(chunk.error)[:300]}")
            if chunk.choices:
                times.append(time.perf_counter())
            tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    if len(times) < 2:
        raise ServerError("it does not stream its answers")
    tokens = max(tokens or len(times), 2)
    return tokens, times[0] - began, (times[-1] - times[0]) / (tokens - 1)
