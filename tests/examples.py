"""Reads and runs the examples of the docs."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

from tests.servers import free_port

ROOT = Path(__file__).parent.parent
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def fenced_blocks(path):
    """Returns each block's language and text."""
    return [(language, dedent(text)) for language, text in _FENCED.findall(path.read_text())]


def examples_by_heading(page):
    """A block with no language is a formula."""
    found, heading = {}, ""
    for match in re.finditer(rf"{_FENCED.pattern}|^#+ ([^\n]*)", (ROOT / page).read_text(), _FENCED.flags):
        heading = match[3] or heading
        if match[1]:
            found.setdefault(heading, []).append(dedent(match[2]))
    return found


def examples(page, heading):
    """`test_docs.py` looks for these calls, so give both arguments as literals."""
    return examples_by_heading(page)[heading]


def run_in_a_shell(script, folder, environment, **commands):
    """Returns the output. The collector gets free ports, and `commands` are put on the PATH as scripts."""
    events, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    script = script.replace("kvguard collector", f"kvguard collector --events tcp://{events} --http {http}")
    script = script.replace("COLLECTOR=127.0.0.1", f"COLLECTOR={events}").replace("127.0.0.1:9742", http)
    commands |= {"kvguard": f'{sys.executable} -m kvguard "$@"', "python": f'{sys.executable} "$@"'}
    for name, line in commands.items():
        (folder / name).write_text(f"#!/bin/sh\nexec {line}\n")
        (folder / name).chmod(0o700)
    own = {"PATH": f"{folder}:{os.environ['PATH']}", "TMPDIR": str(folder), "COLUMNS": "200"}
    with (folder / "output").open("w") as output:
        options = {"cwd": folder, "env": {**environment, **own}, "stdout": output, "stderr": output}
        shell = subprocess.Popen(["bash", "-c", script], start_new_session=True, **options)
    try:
        shell.wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return (folder / "output").read_text()


def run_dump_examples(programs, consoles, command, monkeypatch, folder):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("COLUMNS", "100")
    exec(*programs, {})
    for block in consoles:
        typed, *shown = block.removeprefix("$ ").splitlines()
        code, out, _ = command(*shlex.split(typed)[1:])
        assert (code, set(shown) - set(map(str.rstrip, out.splitlines()))) == (1, set())
    assert (folder / "map.png").exists()
