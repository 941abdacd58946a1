"""Reads and runs the examples of the docs."""

import re
import shlex
from textwrap import dedent


def fenced_blocks(path):
    """Returns each block's language and text."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", path.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, dedent(text)) for language, text in found]


def run_dump_examples(programs, consoles, command, monkeypatch, folder):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("COLUMNS", "100")
    exec(*programs, {})
    for block in consoles:
        typed, *shown = block.removeprefix("$ ").splitlines()
        code, out, _ = command(*shlex.split(typed)[1:])
        assert (code, set(shown) - set(map(str.rstrip, out.splitlines()))) == (1, set())
    assert (folder / "map.png").exists()
