"""Runs one collector against many agents that each have a socket of their own: `make bench-collector`."""

import argparse
import json
import random
import re
import resource
import threading
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import zmq

from kvguard.check_types import CheckType
from kvguard.events.counters import Counters
from kvguard.events.keys import read_keys, write_keys
from kvguard.events.metrics import CHECKS, FINDINGS
from kvguard.events.sockets import connect
from tests.collector.messages import finding
from tests.servers import collector_at, get

SCRAPE_EVERY, RESTARTS, FINDINGS_A_SECOND = 15, 100, 200
_OK, _FOUND = ("verify", "ok"), ("verify", "non_finite", "transit")


def template():
    """Returns a heartbeat of a rank that makes every kind of check."""
    counters, rng = Counters(), random.Random(0)
    for check in CheckType:
        counters.declare(check)
    series = {
        name: [(labels, "BEATS" if rng.random() < 0.3 else 0.0) for labels, _ in own]
        for name, own in counters.series().items()
    }
    series[CHECKS.name] = [(own, "OK" if own == _OK else 0.0) for own, _ in series[CHECKS.name]]
    series[FINDINGS.name] = [(own, "FOUND" if own == _FOUND else 0.0) for own, _ in series[FINDINGS.name]]
    text = json.dumps({"type": "heartbeat", "version": 1, "time": 0, "series": series}, separators=",:")
    return re.sub('"(OK|FOUND|BEATS)"', r"%(\1)d.0", text[:-1]), sum(map(len, series.values()))


class Agent:
    def __init__(self, context, number, *address):
        self.worker, self.socket = f"decode-{number // 8}-7d9f8b6c5-x2x4z", context.socket(zmq.PUSH)
        self.agent = json.dumps({"model_name": "org/model-70b", "worker": self.worker, "tp_rank": number % 8})
        connect(self.socket, *address)
        self.boot()

    def boot(self):
        self.name, self.counts = random.randbytes(16).hex(), {"OK": 0, "FOUND": 0, "BEATS": 0}

    def beat(self, text):
        self.counts["BEATS"] += 1
        rest = f',"boot":"{self.name}","sequence":{self.counts["BEATS"]},"agent":{self.agent}}}'
        self.socket.send((text % self.counts + rest).encode())


def scrape(collector):
    connection, began = HTTPConnection(collector.http.removeprefix("http://")), time.perf_counter()
    connection.request("GET", "/metrics")
    body = connection.getresponse().read()
    return time.perf_counter() - began, body


def total(body, name):
    return sum(map(float, re.findall(rb"\nkvguard_%b{.*} (.*)" % name.encode(), body)))


def run(collector, agents, seconds):
    (text, series), sent, scrapes, done = template(), {"OK": 0, "FOUND": 0}, [], threading.Event()
    places = [{"layer": f"model.layers.{n // 8}", "block": n % 8, "nan": 9, "inf": 0} for n in range(32)]

    def watch():
        while not done.wait(SCRAPE_EVERY):
            took, body = scrape(collector)
            scrapes.append((took, total(body[body.rindex(b"# TYPE kvguard_agent_up") :], "agent_up")))

    (watcher := threading.Thread(target=watch)).start()
    process, began = psutil.Process(collector.process.pid), time.monotonic()
    for second in range(seconds):
        finders = set(random.sample(agents, min(FINDINGS_A_SECOND, len(agents))))
        for place, agent in enumerate(agents):
            time.sleep(max(0, began + second + place / len(agents) - time.monotonic()))
            if second == seconds // 2 and place < RESTARTS:
                agent.boot()
            for name, more in (("OK", random.randrange(50)), ("FOUND", agent in finders)):
                agent.counts[name] += more
                sent[name] += more
            if agent in finders:
                agent.socket.send(finding(f"request-{second}-{place}", worker=agent.worker, places=places))
            agent.beat(text)
    took, busy = time.monotonic() - began, sum(process.cpu_times()[:2])
    done.set()
    watcher.join()
    time.sleep(2)
    body, began = scrape(collector)[1], time.perf_counter()
    get(collector.http)
    page = time.perf_counter() - began
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
    times = [each for each, _ in scrapes]
    print(f"{len(agents):,} agents of {series} series for {took:.0f} s\n\n| | |\n|---|---|")
    for name, value in {
        "Checks counted, of those made": f"{total(body, 'checks_total'):,.0f} of {sent['OK']:,}",
        "Findings counted, of those made": f"{total(body, 'findings_total'):,.0f} of {sent['FOUND']:,}",
        "Messages refused": f"{total(body, 'collector_refused_messages_total'):,.0f}",
        "Fewest agents up at a scrape": f"{min(up for _, up in scrapes):,.0f}",
        "A scrape: median and longest": f"{median(times):.2f} s and {max(times):.2f} s",
        "Its size": f"{body.count(b'} '):,} series, {len(body) >> 20} MiB",
        "The incident page": f"{page:.2f} s",
        "Peak resident memory": f"{peak >> 10} MiB",
        "Processor time": f"{busy / took:.0%} of a core",
    }.items():
        print(f"| {name} | {value} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("make bench-collector ARGS=...", description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=300)
    asked = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    (context := zmq.Context()).max_sockets = asked.agents + 8
    with TemporaryDirectory() as folder:
        collector_key, agent_key = write_keys(Path(folder))
        with collector_at(
            "tcp://127.0.0.1:0", "--key-file", collector_key, "--state-dir", folder
        ) as collector:
            address = collector.events, read_keys(agent_key, "agent")
            run(
                collector, [Agent(context, number, *address) for number in range(asked.agents)], asked.seconds
            )
            context.destroy(0)
