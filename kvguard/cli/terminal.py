"""Prints to the terminal, where text that somebody else wrote must stay text."""

from rich.console import Console
from rich.text import Text


def console(stderr: bool = False, width: int | None = None) -> Console:
    return Console(stderr=stderr, width=width, highlight=False, markup=False, emoji=False)


def plain(value: object, style: str = "") -> Text:
    """Returns text in which neither markup nor a terminal's escape codes take effect."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value)), style)


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"
