"""Prints to the terminal, where text that somebody else wrote must stay text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress
from rich.text import Text


def console(stderr: bool = False, width: int | None = None) -> Console:
    return Console(stderr=stderr, width=width, highlight=False, markup=False, emoji=False)


def plain(value: object, style: str = "") -> Text:
    """Returns text in which neither markup nor a terminal's escape codes take effect."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value)), style)


@contextmanager
def progress_bar(title: str, steps: int) -> Iterator[Callable[[], None]]:
    """Gives a function that any thread calls after a step. Only a terminal shows the bar."""
    errors = console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task(title, total=steps)
        yield lambda: progress.advance(task)


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"
