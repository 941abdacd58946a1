"""Holds what the commands that run until they are stopped have in common."""

import logging
import resource
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

KeyFile = Annotated[
    Path | None, typer.Option(envvar="KVGUARD_KEY_FILE", help="From `kvguard keys`, to secure TCP sockets.")
]


def set_up_process() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # Each connection takes a descriptor, and the usual limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def stop_on_signals(stop: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop())
