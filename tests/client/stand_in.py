"""An OpenAI-compatible server with a made-up model, which repeats a prompt's code, and with faults."""

import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from math import exp, log, nan
from random import Random

WORDS = [" is", " in", " the", " garden", " lamp", " red", " old"]


def tokens_of(text):
    return re.findall(r"\d|\s?[^\s\d]+|\s", text)


@dataclass
class Model:
    noise: float = 0  # in each logit of each request
    grain: float = 0  # to which logits are rounded
    weights: float = 0  # how far its logits lie from the right model's
    fault: str = ""
    api: str = "completions"  # or chat, or "llama.cpp"
    has_logprobs: bool = True
    refuses: tuple = ()  # fields
    context: int = 100_000
    key: str = ""
    raw: bytes | None = None  # in the place of each completion
    gate: threading.Event | None = None  # for which each completion waits
    bodies: list = field(default_factory=list)

    def __post_init__(self):
        self._cached, self._asked, self._numbers = {}, Counter(), count()

    def positions(self, body, prompt):
        """Returns each token with its alternatives, and how many tokens were cached."""
        random, tokens, may_hit = Random(next(self._numbers)), tokens_of(prompt), body.get("cache_prompt")
        earlier = self._cached.setdefault(re.sub(r"\d", "", prompt), prompt) if may_hit else prompt
        self._asked[prompt] += not may_hit
        is_in_batch = self._asked[prompt] > 2 and not may_hit  # to wait for company would be a race
        is_wrong = {
            "batch": is_in_batch,
            "long batch": is_in_batch and len(tokens) > 150,
            "once": is_in_batch and prompt.endswith("> 100"),
            "at random": random.random() < 0.4,
        }.get(self.fault)
        text, found = earlier if self.fault == "hit" else prompt, []
        if self.fault == "leak" and is_in_batch:
            text = next(other for other in reversed(list(self._cached.values())) if other != prompt)
        for place in range(body["max_tokens"]):
            logits = self._logits(text + "?" * bool(is_wrong or (self.fault == "decode" and place)), text)
            logits = {token: logit + random.gauss(0, self.noise) for token, logit in logits.items()}
            if self.grain:
                logits = {token: self.grain * round(logit / self.grain) for token, logit in logits.items()}
            total = nan if self.fault == "nan" else log(sum(map(exp, logits.values())))
            top = sorted(logits, key=logits.get, reverse=True)[:5]
            found.append((top[0], {token: logits[token] - total for token in top}))
            text += top[0]
        return found, len(tokens) - 1 if may_hit and self.fault != "no cache" else 0

    def _logits(self, seed, text):
        right, off = Random(seed), Random(f"{seed}{self.weights}")
        if self.fault == "nonsense":
            return {f" {letter}": right.gauss(0, 2) for letter in "qwxyzk"}
        logits = {word: right.gauss(0, 2) + off.gauss(0, self.weights) for word in WORDS}
        code, typed = re.search(r"\d{7}", text), re.search(r"code is( \d{0,6})?$", text[-20:])
        if code and typed:
            logits[code[0][len(typed[1]) - 1] if typed[1] else " "] = 12
        return logits


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            self._send(200, {"data": [{"id": "made-up"}]})
        else:
            self._send(404, {"detail": "Not Found"})

    def do_POST(self):
        model, body = self.server.model, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if model.gate:
            model.gate.wait()
        if ("chat" in self.path) != (model.api == "chat"):
            return self._send(404, {"detail": "Not Found"})
        prompt = body["messages"][0]["content"] if model.api == "chat" else body["prompt"]
        if body.keys() & model.refuses or len(tokens_of(prompt)) + body["max_tokens"] > model.context:
            return self._send(400, {"error": {"message": "a field is unknown, or the prompt is too long"}})
        model.bodies.append(body)
        positions, cached = model.positions(body, prompt)
        tokens = [token for token, _ in positions]
        if body.get("stream"):
            events = (json.dumps({"choices": [{"text": token}]}) for token in tokens)
            return self._send(200, "".join(f"data: {each}\n\n" for each in (*events, "[DONE]")).encode())
        text = "".join(tokens)
        choice = {"message": {"content": text}} if model.api == "chat" else {"text": text}
        if model.has_logprobs and body.get("logprobs"):
            choice["logprobs"] = _logprobs(positions, model.api)
        usage = {"prompt_tokens": len(tokens_of(prompt)), "completion_tokens": len(tokens)}
        if "cache_salt" in body:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        self._send(200, model.raw or {"id": "cmpl-1", "choices": [choice], "usage": usage})

    def _send(self, status, answer):
        if (key := self.server.model.key) and self.headers["Authorization"] != f"Bearer {key}":
            status, answer = 401, {"error": "Unauthorized"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def _logprobs(positions, api):
    if api == "completions":
        tokens, tops = zip(*positions, strict=True)
        return {
            "tokens": tokens,
            "token_logprobs": [top[token] for token, top in positions],
            "top_logprobs": tops,
        }
    content = [
        {
            "token": token,
            "logprob": top[token],
            "top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()],
        }
        for token, top in positions
    ]
    return {"content": content}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client that has timed out has hung up."""


@contextmanager
def serving(model):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.model = model
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
