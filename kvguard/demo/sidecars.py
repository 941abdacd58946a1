"""Runs the demo with a sidecar beside each worker. The verdicts come from the collector."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kvguard.demo.cluster import ENVIRONMENT, Demo, http_get
from kvguard.demo.process import DemoProcess
from kvguard.demo.scenarios import FAULTS, Fault

Answer = TypeVar("Answer")

_INCIDENT_FIELDS = ("blame", "kind", "layer", "token", "head", "bad_blocks", "detail")
_TIMEOUT_SECONDS = 60
_ONE_SIDED = {"UCX_TLS": "tcp,cma"}


class SidecarDemo(Demo):
    faults = tuple(fault for fault in FAULTS if fault.blame in (None, "sender", "transit"))
    recovers = False

    def __init__(self, model: str, kv_dtype: str, collector: str = "") -> None:
        super().__init__(model, kv_dtype, collector)
        self._sidecars: list[str] = []

    def start(self) -> str:
        prompt = super().start()
        for http in self._sidecars:
            _wait_for(partial(_is_ready, http), "a sidecar did not find its worker")
        return prompt

    def _worker(self, role: str, events: str) -> DemoProcess:
        notices, http = self._process("sidecar", ENVIRONMENT | _ONE_SIDED, events).call("addresses")
        self._sidecars.append(http)
        environment = self._environment(role, "") | _ONE_SIDED
        return self._process("observed", environment, self._model, self._kv_dtype, notices)

    def _answer(self, request_id: str, fault: Fault, offer: Any) -> dict[str, Any]:
        before = self._verify_counts()
        answer = super()._answer(request_id, fault, offer)
        (status,) = _wait_for(
            lambda: [status for status, count in self._verify_counts().items() if count > before[status]],
            "the sidecar gave no verdict",
        )
        told: dict[str, Any] = {**dict.fromkeys(_INCIDENT_FIELDS), "bad_blocks": [], "detail": ""}
        if status == "corrupt":
            (told,) = _wait_for(lambda: self._incidents(request_id), "the collector has no incident")
        # A mismatch has the sender's sidecar look at its own copy again.
        checks = answer["checks"] + (told["blame"] == "transit")
        return {
            **answer,
            "status": status,
            **{name: told[name] for name in _INCIDENT_FIELDS},
            "checks": checks,
        }

    def _verify_counts(self) -> dict[str, float]:
        series = self._series(("checks",))
        checks = {line: value for line, value in series.items() if 'check="verify"' in line}
        return {
            status: sum(value for line, value in checks.items() if f'status="{status}"' in line)
            for status in ("ok", "corrupt", "unverified")
        }

    def _incidents(self, request_id: str) -> list[dict[str, Any]]:
        listed = json.loads(http_get(self._http, f"/incidents?request_id={request_id}"))["incidents"]
        return [each for each in listed if each["check"] == "verify"]


def _is_ready(http: str) -> bool:
    return http_get(http, "/readyz") == "ok\n"


def _wait_for(condition: Callable[[], Answer], otherwise: str) -> Answer:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (answer := condition()):
        if time.monotonic() > deadline:
            raise OSError(f"{otherwise} in {_TIMEOUT_SECONDS} seconds")
        time.sleep(0.1)
    return answer
