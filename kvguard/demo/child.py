"""One process of the demo. It answers calls, a line of JSON each, until its parent goes."""

import json
import os
import socket
import threading
from typing import Any

from kvguard.collector import Collector, State


class _Collector:
    def __init__(self) -> None:
        self._service = Collector("tcp://127.0.0.1:0", "127.0.0.1:0", State())
        threading.Thread(target=self._service.run, daemon=True).start()

    def addresses(self) -> list[str]:
        return [self._service.events, self._service.http]


class _Sidecar:
    def __init__(self, collector: str) -> None:
        from kvguard.sidecar.options import Options
        from kvguard.sidecar.service import Sidecar

        anywhere = "127.0.0.1:0"
        self._service = Sidecar(Options(notices=anywhere, seals=anywhere, http=anywhere, collector=collector))
        threading.Thread(target=self._service.run, daemon=True).start()

    def addresses(self) -> list[str]:
        return [self._service.notices, self._service.http]


def _make(role: str, *arguments: str) -> Any:
    if role == "collector":
        return _Collector()
    if role == "sidecar":
        return _Sidecar(*arguments)
    from kvguard.demo.observed import Observed
    from kvguard.demo.workers import Decode, Prefill

    return {"prefill": Prefill, "decode": Decode, "observed": Observed}[role](*arguments)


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
