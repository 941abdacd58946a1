"""Quarantine behind the real routers, which discover their workers through a real kube-apiserver."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from kvguard.events import Identity, Publisher, decode
from tests.collector.messages import finding
from tests.deploy.pods import Namespace
from tests.servers import collector_at, eventually, free_port, get, running

PODS = {f"{role}-{n}": f"127.0.{m}.{n + 2}" for m, role in enumerate(("prefill", "decode")) for n in range(2)}
PAIRS = "--prefill-selector app=m role=prefill --decode-selector app=m role=decode"


@contextmanager
def worker(name, port, requests, collector):
    """Answers anything. It counts its requests as a guarded server would."""
    publisher = Publisher(collector.events, Identity(worker=name), None)
    publisher.record("seal", "ok")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body := b'{"model_path": "m", "choices": []}')))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/completions":
                requests[name] += 1
                publisher.record("seal", "ok")
            self.do_GET()

        def log_message(self, *_):
            """It would fill the test's output."""

    with ThreadingHTTPServer((PODS[name], port), Handler) as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield publisher
        server.shutdown()
        publisher.close()


@pytest.mark.parametrize(
    ("program", "mode", "bad"),
    [
        ("vllm_router", f"--vllm-pd-disaggregation {PAIRS}", "decode-0"),
        ("sglang_router", f"--pd-disaggregation {PAIRS}", "prefill-0"),
        pytest.param("vllm_router", "--selector app=m", "decode-0", marks=pytest.mark.long),
        pytest.param("vllm_router", f"--vllm-pd-disaggregation {PAIRS}", "prefill-0", marks=pytest.mark.long),
        pytest.param("sglang_router", "--selector app=m", "decode-0", marks=pytest.mark.long),
    ],
)
def test_a_quarantined_worker_gets_no_requests_until_its_release(cluster, program, mode, bad):
    port, own_port, requests = free_port(), free_port(), Counter()
    space = Namespace(cluster, name := f"routed-{port}", [], has_service=False)
    for pod, address in PODS.items():
        space.create([pod], {"app": "m", "role": pod[:-2]}, podIP=address, phase="Running")
    arguments = (
        f"-m {program}.launch_router --host 127.0.0.1 --port {own_port} --policy round_robin {mode} "
        f"--service-discovery --service-discovery-namespace {name} --service-discovery-port {port} "
        f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    ).split()
    space.create(["router"], {"app": "router"}, arguments, podIP="127.0.0.1", phase="Running")

    def served():
        """Sends some requests, and returns the workers that got any."""
        requests.clear()
        body, headers = b'{"model": "m", "prompt": "a"}', {"Content-Type": "application/json"}
        for _ in range(12):
            with suppress(OSError):
                asked = Request(f"http://127.0.0.1:{own_port}/v1/completions", body, headers)
                build_opener(ProxyHandler({})).open(asked, timeout=30).close()
        return set(requests)

    with ExitStack() as stack:
        collector = stack.enter_context(collector_at())
        agents = {pod: stack.enter_context(worker(pod, port, requests, collector)) for pod in PODS}
        stack.enter_context(running([sys.executable, *arguments], env=cluster, stdout=subprocess.DEVNULL))
        eventually(lambda: served() == set(PODS))
        for _ in range(30):
            for pod, publisher in agents.items():
                incident = (
                    decode(finding("r", None, check="seal", blame="sender")).incident if pod == bad else None
                )
                publisher.record("seal", "corrupt" if incident else "ok", cost=(1, 0, 0), incident=incident)
        eventually(lambda: json.loads(get(f"{collector.http}/suspects"))["suspects"])

        with space.quarantining(collector.http, "--max-share", "0.5"):
            eventually(lambda: served() and (bad, "KVGuardRequestsStopped") in space.events(), 120)
            assert served() == set(PODS) - {bad}
            released = space.kvguard("release", bad)
            assert (released.stdout, released.stderr) == (f"{bad} is back in rotation\n", "")
            assert len(space.listed("pods")) == len(PODS) + 1
            eventually(lambda: (bad, "KVGuardNotQuarantined") in space.events())
            assert served() == set(PODS)
