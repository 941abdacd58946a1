"""Edits the lists of workers in vllm-router and sgl-model-gateway.

Both go on sending to a pod that has lost their selector's labels, or is no longer ready.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from kvguard.quarantine.pods import Labels, Pod

_PROGRAM = re.compile(r"(vllm|sglang)[-_]router|sgl-model-gateway|\bsmg\b")
_SELECTOR = re.compile(r"--(?:prefill-|decode-)?selector[= ]((?: *[\w./][\w./-]*=[\w.-]*)+)")
_DEFAULT_PORT = 30000
_WAIT_SECONDS = 10  # for a list to change

Entry = dict[str, Any]  # of a router's list


class Router(NamedTuple):
    name: str
    address: str
    selectors: list[Labels]  # by which it discovers workers

    def entries(self, pod: Pod) -> list[Entry]:
        return [each for each in self._ask("GET", "/workers")["workers"] if _leads_to(each["url"], pod)]

    def remove(self, pod: Pod, entries: Iterable[Entry]) -> None:
        for each in entries:
            self._ask("DELETE", f"/workers/{quote(each.get('id') or each['url'], safe='')}")
        if not _soon(lambda: not self.entries(pod)):
            raise OSError("it still lists the pod")

    def add(self, pod: Pod, entries: Iterable[Entry]) -> bool:
        """Returns False if it is refused, as vllm-router refuses every prefill or decode worker."""
        with suppress(HTTPError):
            for url, each in {_without_rank(each["url"]): each for each in entries}.items():
                self._ask("POST", "/workers", {**each, "url": url})
            return self.soon_lists(pod)
        return bool(self.entries(pod))

    def soon_lists(self, pod: Pod) -> bool:
        return _soon(lambda: bool(self.entries(pod)))

    def _ask(self, method: str, path: str, body: Entry | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = Request(self.address + path, data, {"Content-Type": "application/json"}, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=10) as response:
            return json.load(response)


def routers_among(pods: Iterable[Pod]) -> Iterator[Router]:
    for pod in pods:
        if not pod.is_ready or not (host := pod.raw["status"].get("podIP")):
            continue
        for container in pod.raw["spec"]["containers"]:
            line = " ".join([*container.get("command", ()), *container.get("args", ())])
            line = " ".join(re.sub(r"""["'\\]""", " ", line).split())  # it may be a shell's
            if _PROGRAM.search(f"{container['image']} {line}"):
                named = re.findall(r"--port[= ](\d+)", line)
                declared = [each["containerPort"] for each in container.get("ports", ())]
                port = next(iter([*named, *declared]), _DEFAULT_PORT)
                selectors = [dict(pair.split("=") for pair in own.split()) for own in _SELECTOR.findall(line)]
                yield Router(
                    pod.name, f"http://{f'[{host}]' if ':' in host else host}:{port}", list(selectors)
                )


def worth_keeping(entry: Entry) -> Entry:
    return {key: entry[key] for key in ("url", "worker_type", "bootstrap_port") if entry.get(key)}


def _leads_to(url: str, pod: Pod) -> bool:
    """Pods in their node's network share its address."""
    spec, parts = pod.raw["spec"], urlsplit(_without_rank(url))
    ports = [each["containerPort"] for container in spec["containers"] for each in container.get("ports", ())]
    is_own_port = not spec.get("hostNetwork") or parts.port in ports
    host = parts.hostname or ""
    return host.partition(".")[0] == pod.name or (host == pod.raw["status"].get("podIP") and is_own_port)


def _without_rank(url: str) -> str:
    return re.sub(r"@\d+$", "", url)


def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return holds
