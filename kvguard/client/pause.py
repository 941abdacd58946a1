"""Pauses the servers' checks by one line in their control files, and takes that line out again."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

_LINE = re.compile(rb"\r?\npaused_until: [0-9]+  # kvguard bench\r?\n")


def pause(files: Sequence[Path], until: float) -> None:
    """The servers turn their checks on again at that time, even if the line stays."""
    for path in files:
        with path.open("ab") as file:
            file.write(b"\npaused_until: %d  # kvguard bench\n" % until)


def resume(files: Sequence[Path]) -> None:
    """It raises only after it has tried every file."""
    with ExitStack() as stack:
        for path in files:
            stack.callback(_take_line_out, path)


def _take_line_out(path: Path) -> None:
    """Keeps what anyone else has written meanwhile. It writes in place, since a mount cannot be replaced."""
    path.touch()
    with path.open("r+b") as file:
        if _LINE.search(text := file.read()):
            file.seek(0)
            file.write(_LINE.sub(b"", text))
            file.truncate()
