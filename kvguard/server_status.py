"""Carries what each process of a guarded server knows to the process that serves its HTTP.

Each writes one file into a folder that the server's first process has made. `kvguard doctor URL` reads them.
"""

import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import parent_process
from pathlib import Path
from typing import Any

import msgspec

STATUS_PATH = "/v1/kvguard"  # below /v1, where an engine asks for its API key
_FOLDER = "_KVGUARD_STATUS_FOLDER"
_PAUSE_SECONDS = 0.5


class ProcessStatus(msgspec.Struct, omit_defaults=True):
    worker: str = ""
    unguarded: str = ""  # why
    hook_errors: int = 0
    # Of a rank.
    coverage: list[str] = []  # the parts of its line at start-up
    cache_gaps: list[str] = []
    guards_logits: bool = False
    # Of a scheduler.
    controls: str = ""
    enabled: bool = True
    control_gaps: list[str] = []
    control_file: str = ""
    control_problem: str = ""
    collector: str = ""
    prompt_tokens: dict[str, dict[str, int]] = {}  # by source and status


class _OwnFile:
    """Writes on a thread of its own, since a disk can block."""

    def __init__(self) -> None:
        self.status = ProcessStatus()
        self.has_changed = threading.Event()
        self.writer: threading.Thread | None = None

    def write_until_exit(self, folder: str) -> None:
        path = Path(folder, f"{os.getpid()}.new")
        while self.has_changed.wait():
            self.has_changed.clear()
            with suppress(OSError):  # Ray copies the variable to machines that lack the folder
                path.write_bytes(msgspec.json.encode(self.status))
                path.replace(path.with_suffix(".json"))
            time.sleep(_PAUSE_SECONDS)


_own = _OwnFile()
_folders: list["tempfile.TemporaryDirectory[str]"] = []  # each is removed at exit
os.register_at_fork(after_in_child=_own.__init__)  # type: ignore[misc]


def make_folder() -> None:
    """An engine's plugin calls this in each process. Those that the engine starts share their parent's."""
    if not (_FOLDER in os.environ and (parent_process() or _folders)):
        with suppress(OSError):
            _folders.append(tempfile.TemporaryDirectory(prefix="kvguard-", ignore_cleanup_errors=True))
            os.environ[_FOLDER] = _folders[-1].name


def update(**fields: Any) -> None:
    for name, value in fields.items():
        setattr(_own.status, name, value)
    if not _own.has_changed.is_set():
        _own.has_changed.set()
        if not _own.writer and (folder := os.environ.get(_FOLDER)):
            _own.writer = threading.Thread(
                None, _own.write_until_exit, "kvguard-status", [folder], daemon=True
            )
            with suppress(RuntimeError):  # the process can start no thread
                _own.writer.start()


def of_all_processes() -> list[ProcessStatus]:
    files = sorted(Path(folder).glob("*.json")) if (folder := os.environ.get(_FOLDER)) else []
    found = []
    for file in files:
        with suppress(OSError, msgspec.DecodeError):  # which would fail the engine's whole scrape
            found.append(msgspec.json.decode(file.read_bytes(), type=ProcessStatus))
    return found


def sum_prompt_tokens(processes: Iterable[ProcessStatus]) -> dict[str, Counter[str]]:
    """Returns the counts by source and status."""
    by_source: dict[str, Counter[str]] = {}
    for process in processes:
        for source, by_status in process.prompt_tokens.items():
            by_source.setdefault(source, Counter()).update(by_status)
    return by_source


def add_route(app: Any) -> None:
    """Takes the engine's FastAPI application."""
    from starlette.responses import Response

    def answer(_: object) -> Response:
        return Response(msgspec.json.encode(of_all_processes()), media_type="application/json")

    app.add_route(STATUS_PATH, answer, include_in_schema=False)
