"""Showing text that somebody else wrote."""

from rich.console import Console
from rich.text import Text


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def plain(value: object, style: str = "") -> Text:
    """Neither markup nor a terminal's escape codes."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value)), style)
