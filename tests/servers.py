"""Real servers on loopback."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

KVGUARD = [sys.executable, "-m", "kvguard"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def eventually(condition, seconds=60):
    """The condition's first true value. The time is only a bound on a hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def samples(text, name, **labels):
    families = text_string_to_metric_families(text)
    every = (sample for family in families for sample in family.samples)
    return [sample for sample in every if sample.name == name and labels.items() <= sample.labels.items()]


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class RunningCollector:
    def __init__(self, process):
        self.process = process
        words = process.stdout.readline().replace(",", "").split()
        self.events, self.http = words[2], words[5].removesuffix("/metrics")

    def total(self, name, **labels):
        return sum(sample.value for sample in samples(get(f"{self.http}/metrics"), name, **labels))

    def incidents(self):
        return json.loads(get(f"{self.http}/incidents"))["incidents"]


@contextmanager
def collector_at(events="tcp://127.0.0.1:0"):
    command = [*KVGUARD, "collector", "--events", events, "--http", "127.0.0.1:0"]
    with running(command, stdout=subprocess.PIPE) as process:
        yield RunningCollector(process)
