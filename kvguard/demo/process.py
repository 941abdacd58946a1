"""Runs the demo's subprocesses. Each answers calls, a line of JSON each, until its parent exits."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from tempfile import TemporaryFile
from typing import Any


class DemoProcess:
    """Starts a subprocess that runs `main`, and calls the methods of the object that it serves."""

    def __init__(self, role: str, *arguments: str, environment: Mapping[str, str]) -> None:
        self._role = role
        self._log = TemporaryFile()  # noqa: SIM115 (closed by `close`)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._calls = ours.makefile("rwb", buffering=0)
            # This avoids -m, which would import a kvguard in the working directory instead of this one.
            start = "import sys; sys.path[:] = sys.argv.pop(1).split(':'); import kvguard.demo.process as c"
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


class _ServiceThread:
    """Runs a collector or a sidecar. `endpoint` is where it takes events or notices."""

    def __init__(self, service: Any, endpoint: str) -> None:
        self._addresses = [endpoint, service.http]
        threading.Thread(target=service.run, daemon=True).start()

    def addresses(self) -> list[str]:
        return self._addresses


def _make(role: str, *arguments: str) -> Any:
    anywhere = "127.0.0.1:0"
    if role == "collector":
        from kvguard.collector import Collector, State

        collector = Collector(f"tcp://{anywhere}", anywhere, State())
        return _ServiceThread(collector, collector.events)
    if role == "sidecar":
        from kvguard.sidecar.options import Options
        from kvguard.sidecar.service import Sidecar

        sidecar = Sidecar(Options(notices=arguments[0], seals=anywhere, http=anywhere))
        return _ServiceThread(sidecar, arguments[0])
    from kvguard.demo.workers import DecodeWorker, PrefillWorker, SidecarWorker

    return {"prefill": PrefillWorker, "decode": DecodeWorker, "with a sidecar": SidecarWorker}[role](
        *arguments
    )


def _exit_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written to it, and it closes however the parent ends
    os._exit(0)


def main(descriptor: str, *arguments: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    worker = None
    with socket.socket(fileno=int(descriptor)).makefile("rwb") as calls:
        for line in calls:
            method, values = json.loads(line)
            try:
                worker = worker or _make(*arguments)
                reply = {"result": getattr(worker, method)(*values) if method else None}
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"}
            calls.write(json.dumps(reply).encode() + b"\n")
            calls.flush()
