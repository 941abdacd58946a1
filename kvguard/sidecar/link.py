"""Keeps a worker connected to its sidecar. While there is none that answers, each question fails at once."""

import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from math import ceil, inf
from pathlib import Path
from time import monotonic

import msgspec
import torch

from kvguard.agents.reporter import log
from kvguard.check_types import Reason
from kvguard.sidecar.address import claim_folder
from kvguard.sidecar.channel import Channel
from kvguard.sidecar.notices import Answer, Notice, Question, Recheck, Refusal, Reply, Welcome

_RETRY_SECONDS, _RETRY_REFUSED_SECONDS = 0.25, 5
_LOOK_SECONDS = 0.25  # for a question that is overdue
_REPLIES = msgspec.msgpack.Decoder(Reply)


class Asked:
    answer: Answer | None = None
    deadline = inf

    def is_answered(self) -> bool:
        return self.answer is not None


class Link:
    """Its own thread calls `on_news`. It takes a sidecar for frozen after `patience` seconds."""

    def __init__(
        self, path: Path, hello: bytes, device: torch.device, patience: float, on_news: Callable[[], object]
    ) -> None:
        self.welcome = Welcome()  # the latest
        self.rechecks: deque[str] = deque(maxlen=1024)  # the keys of the seals that receivers dispute
        self._path = path
        self._hello = hello
        self._device = device
        self._patience = patience
        self._on_news = on_news
        self._numbers = count()
        self._lock = threading.Lock()
        self._channel: Channel | None = None
        self._asked: dict[int, Asked] = {}
        self._problem = ""
        self._closing = threading.Event()
        self._has_tried = threading.Event()
        threading.Thread(target=self._run, name="kvguard-sidecar", daemon=True).start()
        self._has_tried.wait(patience)

    @property
    def is_up(self) -> bool:
        return self._channel is not None

    def ask(self, question: Question) -> Asked:
        """Numbers the question. It leaves once the device has done all that this thread has enqueued."""
        asked, question.number = Asked(), next(self._numbers)
        with self._lock:
            if not self._channel:
                asked.answer = Refusal(0, Reason.PEER_LOST, self._problem or "the sidecar has yet to answer")
                return asked
            self._asked[question.number] = asked
            self._channel.send(question, partial(self._before_sending, asked, self._enqueued()))
        return asked

    def tell(self, notice: Notice) -> None:
        if channel := self._channel:
            channel.send(notice)

    def close(self) -> None:
        self._closing.set()
        self._lose(Reason.PEER_LOST, "the worker has taken its cache from the sidecar")

    def _enqueued(self) -> torch.Event | None:
        if self._device.type != "cuda":
            return None
        (event := torch.Event(self._device, blocking=True)).record()
        return event

    def _before_sending(self, asked: Asked, enqueued: torch.Event | None) -> None:
        if enqueued:
            enqueued.synchronize()
        asked.deadline = monotonic() + self._patience

    def _run(self) -> None:
        pause = 0.0
        while not self._closing.wait(pause):
            reason, pause = Reason.PEER_LOST, _RETRY_SECONDS
            try:
                with closing(self._connect()) as channel:
                    self._serve(channel)
                problem = "the worker has left it"
            except TimeoutError:
                reason, problem = Reason.TIMEOUT, f"it has not answered in {self._patience:g} seconds"
            except (FileNotFoundError, ConnectionError, EOFError):
                problem = "it is not running"
            except PermissionError as error:
                problem = f"{error}: run it and the server as one user"
            except Exception as error:
                problem, pause = str(error), _RETRY_REFUSED_SECONDS
            problem = f"the sidecar at {self._path} checks nothing, because {problem}"
            if problem != self._problem and not self._closing.is_set():
                log.error("kvguard: %s", problem)
            self._lose(reason, problem)
            self._has_tried.set()

    def _connect(self) -> Channel:
        claim_folder(self._path)
        with socket.socket(socket.AF_UNIX) as own:
            own.connect(str(self._path))
            return Channel(own.dup(), ceil(self._patience))

    def _serve(self, channel: Channel) -> None:
        channel.send(self._hello)
        while not self._closing.is_set():
            if data := channel.receive(_LOOK_SECONDS):
                self._take(channel, _REPLIES.decode(data))
                self._on_news()
            with self._lock:
                oldest = next(iter(self._asked.values()), None)
            # If this process was the one that stood still, the answers are there.
            if oldest and oldest.deadline < monotonic() and not channel.has_message():
                raise TimeoutError

    def _take(self, channel: Channel, reply: Reply) -> None:
        if isinstance(reply, Recheck):
            self.rechecks.append(reply.key)
        elif isinstance(reply, Answer):
            with self._lock:
                if asked := self._asked.pop(reply.number, None):
                    asked.answer = reply
        elif reply.problem:
            raise ValueError(reply.problem)
        else:
            if self._problem:
                log.info("kvguard: the sidecar at %s checks this worker", self._path)
            self.welcome, self._channel, self._problem = reply, channel, ""
            self._has_tried.set()

    def _lose(self, reason: Reason, problem: str) -> None:
        with self._lock:
            if self._channel:
                self._channel.hang_up()
            for asked in self._asked.values():
                asked.answer = Refusal(0, reason, problem)
            self._channel, self._asked, self._problem = None, {}, problem
        self._on_news()
