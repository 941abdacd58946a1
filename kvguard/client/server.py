"""Sends requests to an OpenAI-compatible server or router, and reads its answers."""

import json
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from math import isnan
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

from kvguard.server_status import STATUS_PATH, ProcessStatus

TOP_TOKENS = 5  # the most that OpenAI's own API gives for a completion
LOWEST_LOGPROB = -30.0
MAX_ANSWER_BYTES = 8 << 20
KEY_VARIABLES = "KVGUARD_API_KEY", "OPENAI_API_KEY"

Shape = TypeVar("Shape")


class ServerError(OSError):
    """A server gave no usable answer. `status` is that of HTTP, if it gave one."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Position(msgspec.Struct, array_like=True):
    token: str  # that the server chose
    logprobs: dict[str, float]  # of the likeliest tokens. With none, the server had NaN there.


class Answer(msgspec.Struct):
    text: str
    positions: list[Position]  # empty if the server gives no log-probabilities
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    id: str = ""


class Dialect(NamedTuple):
    is_chat: bool = False
    has_logprobs: bool = True
    has_salts: bool = True


# Each is weaker than the one before.
_DIALECTS = [
    Dialect(is_chat, has_logprobs, has_salts)
    for has_logprobs in (True, False)
    for is_chat in (False, True)
    for has_salts in (True, False)
]


class _Token(msgspec.Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list["_Token"] | None = None


class _Logprobs(msgspec.Struct):
    """Chats have `content`, and so do llama.cpp's completions."""

    content: list[_Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    id: str = ""
    usage: Usage | None = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


def base_url(address: str) -> str:
    """Takes an address with or without its scheme, and with or without the path of the API."""
    text = address.strip()
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.username or parts.query:
        raise ValueError(f"a URL must have no password and no query: put a key in {KEY_VARIABLES[0]}")
    with suppress(ValueError):  # which a wrong port raises
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
            return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"
    raise ValueError(f"{address!r} is neither HOST:PORT nor http://HOST:PORT")


def api_key() -> str:
    name = next((name for name in KEY_VARIABLES if os.environ.get(name, "").strip()), "")
    key = os.environ.get(name, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{name} has a character that no API key has")
    return key


def new_salt() -> str:
    return uuid.uuid4().hex


class Server:
    """Any thread may send a request, once `connect` has returned."""

    def __init__(self, address: str, timeout: float, model: str = "", key: str = "") -> None:
        self.url = base_url(address)
        self.model = model
        self.dialect = _DIALECTS[0]
        self.tokens_in = 0
        self.tokens_out = 0
        self._timeout = timeout
        self._key = key
        self._opener = build_opener(ProxyHandler({}))
        self._lock = threading.Lock()

    def connect(self, prompt: str) -> Answer:
        """Finds the model's name and the richest request that the server takes. Returns its answer."""
        if not self.model:
            with self._unless_refused([]):  # a router may list no models, and need no name
                self.model = self.get("/v1/models", _Models).data[0].id
        refusals: list[ServerError] = []
        for self.dialect in _DIALECTS:
            with self._unless_refused(refusals):
                return self.complete(prompt, 1)
        raise next((error for error in refusals if error.status != 404), refusals[0])

    def complete(self, prompt: str, max_tokens: int, salt: str = "", temperature: float = 0) -> Answer:
        """Only requests with the same salt share cached blocks, as far as the server obeys it."""
        body = self.body(prompt, max_tokens, salt) | {"temperature": temperature}
        if self.dialect.has_logprobs and self.dialect.is_chat:
            body |= {"logprobs": True, "top_logprobs": TOP_TOKENS}
        elif self.dialect.has_logprobs:
            body["logprobs"] = TOP_TOKENS
        with self.open(self.path, body) as response:
            completion = _parsed(response, _Completion)
        choice, usage = completion.choices[0], completion.usage or Usage()
        with self._lock:
            self.tokens_in += usage.prompt_tokens
            self.tokens_out += usage.completion_tokens
        cached = (usage.prompt_tokens_details or _Details()).cached_tokens
        return Answer(_text(choice), _positions(choice), usage.prompt_tokens, cached, completion.id)

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.dialect.is_chat else "/v1/completions"

    def body(self, prompt: str, max_tokens: int, salt: str = "") -> dict[str, Any]:
        body: dict[str, Any] = {"max_tokens": max_tokens}
        if self.model:
            body["model"] = self.model
        if self.dialect.is_chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        if self.dialect.has_salts:  # llama.cpp has `cache_prompt` in their place
            body |= {"cache_salt": salt or new_salt(), "cache_prompt": bool(salt), "ignore_eos": True}
        return body

    def status(self) -> list[ProcessStatus]:
        """Only a server that has kvguard answers this, and no router does."""
        return self.get(STATUS_PATH, list[ProcessStatus])

    def schedulers(self) -> list[ProcessStatus]:
        """Returns none if the server cannot be asked."""
        with suppress(ServerError):
            return [process for process in self.status() if process.controls]
        return []

    def get(self, path: str, shape: type[Shape]) -> Shape:
        with self.open(path) as response:
            return _parsed(response, shape)

    @contextmanager
    def open(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                yield response
        except ServerError:
            raise
        except HTTPError as error:
            raise ServerError(self._refusal(path, error), error.code) from None
        except (OSError, HTTPException) as error:
            if isinstance(cause := getattr(error, "reason", error), TimeoutError):
                raise ServerError(f"it gave no answer in {self._timeout:g} s: raise --timeout") from None
            raise ServerError(f"it cannot be reached: {cause}") from None

    def _refusal(self, path: str, error: HTTPError) -> str:
        if error.code in (401, 403):
            what = "refuses the API key" if self._key else "needs an API key"
            return f"it {what}: set {KEY_VARIABLES[0]}"
        text = b""
        with suppress(OSError, HTTPException):
            text = error.read(300)
        return f"it answered {path} with HTTP {error.code}: {' '.join(text.decode(errors='replace').split())}"

    @contextmanager
    def _unless_refused(self, refusals: list[ServerError]) -> Iterator[None]:
        """Routers turn a worker's refusal of a field into any status."""
        try:
            yield
        except ServerError as error:
            if error.status in (0, 401, 403, 429):
                raise
            refusals.append(error)


def _parsed(response: HTTPResponse, shape: type[Shape]) -> Shape:
    """Python's own parser takes NaN, which some servers write."""
    data = response.read(MAX_ANSWER_BYTES)
    try:
        return msgspec.convert(json.loads(data), shape)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = f"its answer is not of the API that was asked ({error}): {data[:80]!r}"
        raise ServerError(cause, response.status) from None


def _text(choice: _Choice) -> str:
    message = choice.message or _Message()
    return choice.text or message.content or message.reasoning or message.reasoning_content or ""


def _positions(choice: _Choice) -> list[Position]:
    given = choice.logprobs or _Logprobs()
    if given.content:
        return [
            _position(each.token, each.logprob, {top.token: top.logprob for top in each.top_logprobs or ()})
            for each in given.content
        ]
    tokens = given.tokens or []
    columns = zip(
        tokens, given.token_logprobs or [], given.top_logprobs or [None] * len(tokens), strict=False
    )
    return [_position(token, logprob, top or {}) for token, logprob, top in columns]


def _position(token: str, logprob: float | None, top: dict[str, float | None]) -> Position:
    """JSON has null in the place of NaN and of minus infinity, which the chosen token cannot have."""
    if logprob is None or isnan(logprob):
        return Position(token, {})
    given = {name: value for name, value in top.items() if value is not None and not isnan(value)}
    return Position(
        token, {name: min(max(v, LOWEST_LOGPROB), 0) for name, v in (given | {token: logprob}).items()}
    )
