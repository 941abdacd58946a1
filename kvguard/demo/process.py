"""The parent's end of a `child`."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from tempfile import TemporaryFile
from typing import Any


class Process:
    def __init__(self, role: str, *arguments: str, environment: Mapping[str, str]) -> None:
        self._role = role
        self._log = TemporaryFile()  # noqa: SIM115 (closed by `close`)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._calls = ours.makefile("rwb", buffering=0)
            # Not -m, which would import a kvguard in the working directory instead of this one.
            start = "import sys; sys.path[:] = sys.argv.pop(1).split(':'); import kvguard.demo.child as c"
            command = [sys.executable, "-c", f"{start}; c.main(*sys.argv[1:])", ":".join(sys.path)]
            self._child = subprocess.Popen(
                [*command, str(theirs.fileno()), role, *arguments],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **environment},
                start_new_session=True,  # so that Ctrl-C reaches only the parent, which ends the rest
            )

    def send(self, method: str | None, *values: object) -> None:
        self._calls.write(json.dumps([method, values]).encode() + b"\n")

    def receive(self) -> Any:
        if not (line := self._calls.readline()):
            self._log.seek(0)
            last = self._log.read().decode(errors="replace")[-2000:]
            raise OSError(f"the {self._role} process ended with status {self._child.wait()}\n{last}".strip())
        reply = json.loads(line)
        if "error" in reply:
            raise OSError(f"the {self._role} process failed: {reply['error']}")
        return reply["result"]

    def call(self, method: str, *values: object) -> Any:
        self.send(method, *values)
        return self.receive()

    def close(self) -> None:
        with self._child, self._calls, self._log:
            self._child.kill()
