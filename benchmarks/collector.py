"""Runs one collector against many agents that each have a socket of their own: `make bench-collector`."""

import argparse
import gzip
import json
import random
import re
import resource
import threading
import time
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import zmq

from kvguard.check_types import CheckType
from kvguard.events.counters import Counters
from kvguard.events.keys import read_keys, write_keys
from kvguard.events.metrics import (
    CHECKS,
    ENABLED,
    FINDINGS,
    HOOK_SECONDS,
    POLICY,
    PROMPT_TOKENS,
    SHARE,
    TRANSFERRED_BYTES,
)
from kvguard.events.receipts import SOURCES
from kvguard.events.settings import HEARTBEAT_SECONDS
from kvguard.events.sockets import connect
from tests.collector.messages import finding
from tests.servers import collector_at, get

SCRAPE_EVERY, RESTARTS, PEERS, SEALS, MODEL = 15, 100, 4, 32, "org/model-70b"
_MADE = "verify", "recheck", "recycle", "pool", "kept_digest", "audit_token"
_OK, _FOUND = ("verify", "ok"), ("verify", "non_finite", "transit")


def template():
    """Returns a heartbeat of a decode rank that can make every check, and makes six kinds all the time."""
    counters = Counters()
    for check in CheckType:
        counters.declare(check)
    for check, seconds in product(_MADE, (0.0002, 0.002, 0.02)):
        counters.count_checks(check, "ok", None, check != "verify")
        counters.count_cost(check, 1, 0, seconds)
    for peer, difference in product(range(PEERS), (0.002, 0.008)):
        counters.count_audit(f"prefill-{peer}-7d9f8b6c5-x2x4z", "ok", difference)
    for metric, labels in ((HOOK_SECONDS, ("worker",)), (TRANSFERRED_BYTES, ("scanned",))):
        counters.add(metric, labels)
    counters.add(FINDINGS, _FOUND, 0)
    for source in SOURCES:
        counters.add(PROMPT_TOKENS, (source, "ok"))
    for reason in ("not_kept", "empty"):
        counters.count_checks("kept_digest", "unverified", reason)
    for metric, labels in ((ENABLED, ()), (SHARE, ()), (POLICY, ("recompute",))):
        counters.set(metric, labels, 1)
    names = {(CHECKS.name, _OK): "OK", (FINDINGS.name, _FOUND): "FOUND"}
    series = {
        name: [(labels, names.get((name, labels), "BEATS" if value else 0.0)) for labels, value in own]
        for name, own in counters.series().items()
    }
    about = {"version": "0.1.0", "release": "vllm 0.35.0", "node": ""}
    own = {"type": "heartbeat", "version": 1, "time": 0, "series": series, "about": about}
    text = json.dumps(own, separators=",:")[:-1]
    return re.sub('"(OK|FOUND|BEATS)"', r"%(\1)d.0", text), sum(map(len, series.values()))


class Agent:
    def __init__(self, context, number, *address):
        self.worker, self.socket = f"decode-{number // 8}-7d9f8b6c5-x2x4z", context.socket(zmq.PUSH)
        self.rank, self.sealed, self.accused = number % 8, [], []
        self.agent = json.dumps({"model_name": MODEL, "worker": self.worker, "tp_rank": self.rank})
        connect(self.socket, *address)
        self.boot()

    def boot(self):
        self.name, self.counts = random.randbytes(16).hex(), {"OK": 0, "FOUND": 0, "BEATS": 0}

    def beat(self, text, senders, has_finding):
        """An agent with no senders is one itself."""
        self.counts["BEATS"] += 1
        checks = [["verify", each.worker, 2, int(has_finding and each is senders[0])] for each in senders]
        sealed = "" if senders else "".join(self.sealed) + random.randbytes(8 * SEALS).hex()
        recent = json.dumps(
            {"checks": checks, "sizes": [1 << 28] * len(checks), "sealed": sealed, "accused": self.accused}
        )
        rest = f'"boot":"{self.name}","sequence":{self.counts["BEATS"]},"agent":{self.agent}'
        self.socket.send(f'{text % self.counts},{rest},"recent":{recent}}}'.encode())
        self.sealed.clear()
        self.accused.clear()

    def find(self, name, sender, places):
        sender.sealed.append(seal_hash := random.randbytes(8).hex())
        self.accused.append((sender.worker, seal_hash))
        own = json.loads(finding(name, sender.worker, places=places, seal_hash=seal_hash))
        self.socket.send(json.dumps(own | {"agent": json.loads(self.agent)}).encode())


def scrape(collector):
    """Asks as Prometheus does."""
    connection, began = HTTPConnection(collector.http.removeprefix("http://")), time.perf_counter()
    headers = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}
    connection.request("GET", "/metrics", headers=headers)
    packed = connection.getresponse().read()
    return time.perf_counter() - began, gzip.decompress(packed), len(packed)


def total(body, name):
    return sum(map(float, re.findall(rb"\nkvguard_%b{.*} (.*)" % name.encode(), body)))


def run(collector, agents, seconds, findings):
    interval = int(HEARTBEAT_SECONDS)
    (text, series), sent, scrapes, done = template(), {"OK": 0, "FOUND": 0}, [], threading.Event()
    places = [{"layer": f"model.layers.{n // 8}", "block": n % 8, "nan": 9, "inf": 0} for n in range(32)]

    receivers = agents[(half := len(agents) // 16 * 8) :]

    def watch():
        while not done.wait(SCRAPE_EVERY):
            took, body, _ = scrape(collector)
            scrapes.append((took, total(body[body.rindex(b"# TYPE kvguard_agent_up") :], "agent_up")))

    (watcher := threading.Thread(target=watch)).start()
    process, began = psutil.Process(collector.process.pid), time.monotonic()
    for second in range(0, seconds, interval):
        finders = set(random.sample(receivers, min(findings * interval, len(receivers))))
        for place, agent in enumerate(agents):
            time.sleep(max(0, began + second + interval * place / len(agents) - time.monotonic()))
            if second == seconds // interval // 2 * interval and place < RESTARTS:
                agent.boot()
            for name, more in (("OK", random.randrange(50)), ("FOUND", agent in finders)):
                agent.counts[name] += more
                sent[name] += more
            senders = random.choices(agents[:half], k=4 * interval) if place >= half else []
            if agent in finders:
                agent.find(f"request-{second}-{place}", senders[0], places)
            agent.beat(text, senders, agent in finders)
    took, busy = time.monotonic() - began, sum(process.cpu_times()[:2])
    done.set()
    watcher.join()
    time.sleep(2)
    (_, body, packed), began = scrape(collector), time.perf_counter()
    get(collector.http)
    page = time.perf_counter() - began
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
    verified = sum(map(float, re.findall(rb'\nkvguard_checks_total{check="verify".*} (.*)', body)))
    times = [each for each, _ in scrapes]
    print(
        f"{len(agents):,} agents of {series} series, heard every {interval} s for {took:.0f} s\n\n"
        "| | |\n|---|---|"
    )
    for name, value in {
        "Checks counted, of those made": f"{verified:,.0f} of {sent['OK']:,}",
        "Findings counted, of those made": f"{total(body, 'findings_total'):,.0f} of {sent['FOUND']:,}",
        "Suspects, of which there should be none": len(
            json.loads(get(f"{collector.http}/suspects"))["suspects"]
        ),
        "Messages refused": f"{total(body, 'collector_refused_messages_total'):,.0f}",
        "Fewest agents up at a scrape": f"{min(up for _, up in scrapes):,.0f}",
        "A scrape: first, median and longest": f"{times[0]:.2f}, {median(times):.2f} and {max(times):.2f} s",
        "Its size": f"{body.count(b'} '):,} series, {len(body) >> 20} MiB, {packed >> 10:,} KiB packed",
        "The incident page": f"{page:.2f} s",
        "Peak resident memory": f"{peak >> 10} MiB",
        "CPU time": f"{busy / took:.0%} of a core",
    }.items():
        print(f"| {name} | {value} |")


def measure(count, seconds, findings):
    (context := zmq.Context()).max_sockets = count + 8
    with TemporaryDirectory() as folder:
        collector_key, agent_key = write_keys(Path(folder))
        with collector_at(
            "tcp://127.0.0.1:0", "--key-file", collector_key, "--state-dir", folder
        ) as collector:
            address = collector.events, read_keys(agent_key, "agent")
            run(collector, [Agent(context, number, *address) for number in range(count)], seconds, findings)
            context.destroy(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("make bench-collector ARGS=...", description=__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[1000, 5000])
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--findings", type=int, default=20, help="a second, spread evenly")
    asked = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    for count in asked.agents:
        measure(count, asked.seconds, asked.findings)
