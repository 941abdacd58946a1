"""A real NIXL transfer, collector, Prometheus and Alertmanager, at the shipped settings but for addresses."""

import json
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.error import URLError
from urllib.parse import urlencode

import pytest
import torch

from kvguard import Identity, Receiver, Seal, Sender, TokenFlags, Watch
from kvguard.agents.forward import ForwardChecker
from kvguard.check_types import CheckType
from kvguard.events import publisher
from kvguard.events.metrics import PROMPT_TOKENS, SELF, TRANSFERRED_BYTES
from kvguard.integrations.common.controls import ControlFile
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.settings import GuardSettings
from kvguard.transport import Transport
from tests.agents.transfers import pair
from tests.caches import DIMS, Paged, request
from tests.deploy.files import DASHBOARDS, PANELS, PROMETHEUS, ROOT, run
from tests.deploy.pods import Namespace
from tests.engine.test_faults import FAILS
from tests.servers import KVGUARD, LOOPBACK, collector_at, eventually, free_port, get, running
from tests.test_transport import PEER

MINUTE = 60  # what the operator is promised


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.alerts += [(self.path, each) for each in body["alerts"]]
        self.send_response(200)
        self.end_headers()


class Stack(ExitStack):
    def start(self, folder):
        self.webhook = self.enter_context(HTTPServer(("127.0.0.1", 0), Webhook))
        self.webhook.alerts = []
        threading.Thread(target=self.webhook.serve_forever, daemon=True).start()
        self.callback(self.webhook.shutdown)
        at = {
            name: f"127.0.0.1:{free_port()}"
            for name in ("events", "collector:9742", "alertmanager:9093", "own")
        }
        at["localhost:9742"] = at["collector:9742"]
        at["127.0.0.1:5001"] = f"127.0.0.1:{self.webhook.server_port}"
        for name in ("prometheus.yaml", "alertmanager.yaml", "rules.yaml"):
            text = (PROMETHEUS / name).read_text()
            for shipped in (each for each in at if ":" in each):
                text = text.replace(shipped, at[shipped])
            (folder / name).write_text(text)
        self.events, self._at = f"tcp://{at['events']}", at
        self.start_collector()
        for program, address, *flags in (
            (
                "prometheus-alertmanager",
                "alertmanager:9093",
                "--storage.path=alerts",
                "--cluster.listen-address=",
            ),
            ("prometheus", "own", "--storage.tsdb.path=data"),
        ):
            own = f"--config.file={program.split('-')[-1]}.yaml", f"--web.listen-address={at[address]}"
            self.enter_context(running([program, *own, *flags], cwd=folder, stderr=subprocess.DEVNULL))

    def start_collector(self):
        self.collector = self.enter_context(collector_at(self.events, "--http", self._at["collector:9742"]))

    def ask(self, route, **arguments):
        return json.loads(get(f"http://{self._at['own']}/api/v1/{route}?{urlencode(arguments)}"))["data"]

    def query(self, expression):
        with suppress(URLError):
            return [float(each["value"][1]) for each in self.ask("query", query=expression)["result"]]

    def paged(self, name):
        return [
            alert
            for path, alert in self.webhook.alerts
            if (path, alert["labels"]["alertname"]) == ("/pager", name)
        ]


class Decoder:
    def __init__(self, peer, events):
        metadata, sealed = json.loads(next(line for line in peer.stdout if line.startswith("[{")))
        self._cache, self._seals = Paged(request(seed=1), [1, 2, 5]), [Seal.from_bytes(bytes.fromhex(sealed))]
        self._transport, self._events = Transport(self._cache.pool), events
        self._peer = self._transport.connect(metadata)
        self._receivers = {}  # a worker is up for as long as it keeps an agent

    def transfer(self, worker, nan=False, sealed=True):
        self._transport.read(self._peer, [7, 3, 9], [1, 2, 5]).wait()
        if nan:
            self._cache.put(torch.nan, layer=2, token=20)
        receiver = self._receivers[worker] = Receiver(self._cache.pool, **self.labels(worker))
        return receiver.verify("r", [1, 2, 5], 40, self._seals * sealed).status

    def labels(self, worker, role="decode"):
        return {
            "identity": Identity(model_name="org/m", role=role, worker=worker),
            "collector": self._events,
        }

    def every_other_fault(self, worker):
        own, flags, x = self.labels(worker), TokenFlags(8), torch.full((4, 2), torch.nan)
        self.transfer(worker, sealed=False)
        Watch(self._cache.pool, **own).recycled([0])
        flags.check("norm", x)
        ForwardChecker([CheckType.FORWARD], **own).forward(
            flags.collect(3), {f"r{time.time()}": range(3)}, 0, FAILS
        )
        settings = GuardSettings(**dict(own["identity"]), collector=self._events)
        self._boundary = ErrorBoundary(settings, "worker")
        ControlFile("", settings.controls, self._boundary.reporter)
        self._boundary.reporter.count(TRANSFERRED_BYTES, ("scanned",), 1)
        for status, count in (("ok", 30), ("unverified", 10)):
            self._boundary.reporter.count(PROMPT_TOKENS, ("transfer", status), count)
        for _ in range(3):
            self._boundary.reporter.publishers[0].count_audit(SELF, "corrupt", 0.5)
        with self._boundary:
            raise RuntimeError("a hook fails")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack() as own, pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK.items():
            patch.setenv(name, value)
        own.start(tmp_path_factory.mktemp("stack"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        peer = own.enter_context(running([sys.executable, "-c", PEER, DIMS], cwd=ROOT, **pipes))
        own.decoder = Decoder(peer, own.events)
        yield own
        for each in list(publisher._publishers.values()):
            each.close()


def test_healthy_traffic_and_a_collectors_restart_fire_nothing(stack):
    def serve(count):
        assert [stack.decoder.transfer("steady") for _ in range(10)] == ["ok"] * 10
        eventually(lambda: stack.query('sum(kvguard_checks_total{status="ok"})') == [count], 120)

    serve(10)
    stack.collector.process.kill()
    eventually(lambda: stack.query("up") == [0])
    stack.start_collector()
    serve(20)
    time.sleep(21)  # for the rules, and Alertmanager's group_wait
    assert (stack.query('count_over_time(ALERTS{alertstate="firing"}[1h])'), stack.webhook.alerts) == ([], [])
    assert {rule["health"] for group in stack.ask("rules")["groups"] for rule in group["rules"]} == {"ok"}


def test_a_new_workers_first_nan_and_a_drill_each_page_within_a_minute(stack):
    began = time.monotonic()
    assert stack.decoder.transfer("new", nan=True) == "corrupt"
    assert "does not prove that any server is guarded" in run(*KVGUARD, "drill", "--collector", stack.events)
    stack.decoder.every_other_fault("other")
    (alert,) = eventually(lambda: stack.paged("KVGuardNaNInTransfer"), began + MINUTE - time.monotonic())
    print(f"paged after {time.monotonic() - began:.0f} s")
    assert alert["annotations"]["summary"] == "new found NaN or Inf in a transfer or a load (blame: transit)"
    (drill,) = eventually(lambda: stack.paged("KVGuardDrill"), began + MINUTE - time.monotonic())
    assert (drill["labels"]["role"], stack.collector.incidents("blame=none")[0]["check"]) == (
        "drill",
        "drill",
    )


def test_a_bad_sender_is_named_in_a_page_whose_link_opens_and_is_taken_out_of_rotation(stack, cluster):
    space = Namespace(cluster, "paging", [f"prefill-{n}" for n in range(4)])
    source, target = pair(layers=1)
    senders, receivers = (
        [kind(cache.pool, **stack.decoder.labels(f"{role}-{n}", role)) for n in range(count)]
        for kind, cache, role, count in ((Sender, source, "prefill", 4), (Receiver, target, "decode", 2))
    )
    intact, began = target.pool.buffers[0].clone(), time.monotonic()
    with space.quarantining(stack.collector.http):
        for number in range(1600):  # one in twenty of prefill-2's transfers has a flipped bit
            seal = Seal.from_bytes(senders[number % 4].seal(str(number), source.blocks, 40).to_bytes())
            if number % 80 == 2:
                target.flip(layer=0, token=5)
            receivers[number // 4 % 7 % 2].verify(f"request-{number}", target.blocks, 40, [seal])
            target.pool.buffers[0].copy_(intact)
        (alert,) = eventually(lambda: stack.paged("KVGuardBadSender"), began + MINUTE - time.monotonic())
        assert eventually(lambda: len(left := space.in_service()) < 4 and left) == [
            "prefill-0",
            "prefill-1",
            "prefill-3",
        ]
    print(f"paged and out of rotation after {time.monotonic() - began:.0f} s")
    assert alert["annotations"]["summary"].startswith("prefill-2 sends corrupt KV, with ")
    page = get(alert["annotations"]["page_url"])
    assert ("20 of 400 transfers from prefill-2" in page, 'name="worker" value="prefill-2"' in page) == (
        True,
        True,
    )


def test_every_panel_has_data_and_its_counts_are_right(stack):
    def result(panel, worker=".*"):
        (target,) = panel["targets"]
        values = {
            "$model": "org/m",
            "$role": "decode",
            "$worker": worker,
            "$__rate_interval": "1m",
            "$__range": "1h",
        }
        expression = target["expr"]
        for name, value in values.items():
            expression = expression.replace(name, value)
        return [value for value in stack.query(expression) or () if value == value]

    stack.decoder.transfer("new", nan=True)
    stack.decoder.every_other_fault("other")
    findings, matrix = (
        next(p for p in PANELS if p["title"] == each) for each in ("Findings", "Sender by receiver")
    )
    eventually(lambda: result(findings, "new") == result(matrix, "new") == [2])
    with suppress(AssertionError):  # the audits' heartbeat may have missed that scrape
        eventually(lambda: all(map(result, PANELS)), 40)
    assert [panel["title"] for panel in PANELS if not result(panel)] == []
    assert (PANELS[0]["title"], result(PANELS[0])) == ("Prompt tokens checked", [0.75])
    for variable in DASHBOARDS["fleet"]["templating"]["list"][1:]:
        selector, label = variable["query"].removeprefix("label_values(")[:-1].rsplit(", ", 1)
        assert stack.ask(f"label/{label}/values", **{"match[]": selector.replace('"$', '".*|')})


def test_a_drill_that_reaches_nobody_says_so(command):
    status, _, error = command("drill", "--collector", f"127.0.0.1:{free_port()}")
    assert (status, "no answer" in error) == (2, True)
