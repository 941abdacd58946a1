"""Starts the demo's processes, and plays the router between them."""

import os
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

from kvguard.demo.process import DemoProcess
from kvguard.demo.scenarios import FAULTS, PROMPT, Fault
from kvguard.events.settings import HEARTBEAT_SECONDS, collector_endpoints

_SHOWN_METRICS = ("checks", "findings", "link_findings", "scanned_bytes")
ENVIRONMENT = {
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp",
    "NIXL_LOG_LEVEL": "ERROR",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # The workers take turns, and one that has finished must not spin on the other's cores.
    "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(min(4, os.cpu_count() or 1))),
    "GOMP_SPINCOUNT": "10000",
}


def http_get(http: str, path: str) -> str:
    with closing(HTTPConnection(http.removeprefix("http://"), timeout=10)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


class Demo(ExitStack):
    faults: tuple[Fault, ...] = FAULTS

    def __init__(self, model: str, kv_dtype: str, collector: str = "") -> None:
        super().__init__()
        self._other_collectors = collector_endpoints(collector)
        self._model, self._kv_dtype = model, kv_dtype
        self._runs: list[dict[str, Any]] = []

    def start(self) -> str:
        """Returns the prompt."""
        if find_spec("transformers") is None:
            raise ValueError('the demo needs transformers: install kvguard with its extra, as in ".[demo]"')
        events, self._http = self._process("collector", {}).call("addresses")
        events = ",".join([events, *self._other_collectors])
        self._prefill, self._decode = (self._worker(role, events) for role in ("prefill", "decode"))
        self._decode.send(None)  # so that both load at once
        metadata = self._prefill.call("metadata")
        self._decode.receive()
        self._decode.call("connect", metadata)
        if self._other_collectors:  # the processes are killed, and must first send their last counts
            self.callback(time.sleep, HEARTBEAT_SECONDS + 1)
        return PROMPT

    def run(self, fault: Fault) -> dict[str, Any]:
        """Runs one request with this fault, and returns its results. The healthy run must come first."""
        request_id = f"demo-{fault.name}"
        offer = self._prefill.call("offer", request_id, fault.name)
        run = {"fault": fault.name, **self._decode.call("answer", request_id, fault.name, offer)}
        self._runs.append(run)
        run["recovered"] = run["text"] == self._runs[0]["text"]
        expected_status = "corrupt" if fault.blame else "ok"
        run["as_expected"] = run["status"] == expected_status and run["blame"] == fault.blame
        return run

    def metrics(self) -> list[str]:
        """Waits for the heartbeats that count the last run."""
        deadline = time.monotonic() + 10
        while True:
            checks = sum(self._series(("checks",)).values())
            if checks == sum(run["checks"] for run in self._runs) or time.monotonic() > deadline:
                return [line for line, value in self._series(_SHOWN_METRICS).items() if value]
            time.sleep(0.1)

    def _series(self, names: tuple[str, ...]) -> dict[str, float]:
        whole = tuple(f"kvguard_{name}_total" for name in names)
        lines = http_get(self._http, "/metrics").splitlines()
        return {line: float(line.rpartition(" ")[2]) for line in lines if line.startswith(whole)}

    def _worker(self, role: str, events: str) -> DemoProcess:
        return self._process(role, self._environment(role, events), self._model, self._kv_dtype)

    def _environment(self, role: str, events: str) -> dict[str, str]:
        labels = {"COLLECTOR": events, "ROLE": role, "WORKER": f"{role}-0", "MODEL_NAME": "demo"}
        return {**ENVIRONMENT, **{f"KVGUARD_{name}": value for name, value in labels.items()}}

    def _process(self, role: str, environment: dict[str, str], *arguments: str) -> DemoProcess:
        return self.enter_context(closing(DemoProcess(role, *arguments, environment=environment)))


class SidecarDemo(Demo):
    """Runs the faults of a transfer, with a sidecar beside each worker."""

    faults = tuple(fault for fault in FAULTS if fault.blame in (None, "sender", "transit"))

    def _worker(self, role: str, events: str) -> DemoProcess:
        one_sided, notices = {"UCX_TLS": "tcp,cma"}, f"{self.enter_context(TemporaryDirectory())}/notices"
        self._process("sidecar", ENVIRONMENT | one_sided, notices).call("addresses")
        environment = self._environment(role, events) | one_sided
        return self._process("with a sidecar", environment, self._model, self._kv_dtype, notices)
