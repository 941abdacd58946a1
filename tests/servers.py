"""Real servers on loopback."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

KVGUARD = [sys.executable, "-m", "kvguard"]
_COLLECTOR = str(Path(__file__).with_name("collector_process.py"))
LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp", "NIXL_LOG_LEVEL": "ERROR"}
ONE_SIDED = {**LOOPBACK, "UCX_TLS": "tcp,cma"}


# These lie below the ports that Linux gives out, which any connection could take before a server binds one.
_ports = cycle(random.SystemRandom().sample(range(10_000, 32_000), 22_000))


def free_port(above=0):
    """The port so far above it is free too."""
    while True:
        port = next(_ports)
        with suppress(OSError):
            for each in (port, port + above):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", each))
            return port


@contextmanager
def turning_away():
    """An endpoint that asks one keyless caller for keys. It is free again once that caller has hung up.

    Real sockets race to see such a mismatch. This one leaves it to the caller.
    """
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        with listener.accept()[0] as caller:
            caller.settimeout(60)
            caller.sendall(greeting)
            while caller.recv(64):
                pass


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def eventually(condition, seconds=60):
    """The condition's first true value. The time is only a bound on a hang."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause := min(1.5 * pause, 0.25))
    return value


def samples(text, name, **labels):
    # To parse all of a fleet's series would take a tenth of a second.
    families = text_string_to_metric_families("\n".join(re.findall(rf"^{name}[{{ ].*", text, re.MULTILINE)))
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
        line = next(line for line in process.stdout if ", metrics on " in line)
        self.words = words = line.replace(",", "").split()
        self.events, self.http = words[2], words[5].removesuffix("/metrics")

    def samples(self, name, **labels):
        return samples(get(f"{self.http}/metrics"), name, **labels)

    def total(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))

    def settled(self):
        """Returns the metrics, with all that the live agents had counted when this was called."""
        get(f"{self.http}/later-heartbeats")
        return get(f"{self.http}/metrics")

    def incidents(self, query="limit=1000"):
        return json.loads(get(f"{self.http}/incidents?{query}"))["incidents"]


@contextmanager
def collector_at(events="tcp://127.0.0.1:0", *flags):
    program = sys.executable, "-c", f"import runpy; runpy.run_path({_COLLECTOR!r}, run_name='__main__')"
    command = [*program, "collector", "--events", events, "--http", "127.0.0.1:0", *map(str, flags)]
    with running(command, stdout=subprocess.PIPE) as process:
        yield RunningCollector(process)


class RunningSidecar(RunningCollector):
    def __init__(self, process):
        super().__init__(process)
        self.notices, self.seals = self.events, self.words[8]

    def is_ready(self):
        try:
            return get(f"{self.http}/readyz") == "ok\n"
        except HTTPError as error:
            assert error.code == 503  # noqa: PT017

    def outcomes(self, check, **labels):
        """Each status, or reason, that has been counted."""
        text = get(f"{self.http}/metrics")
        counted = Counter()
        for name, label in (("kvguard_checks_total", "status"), ("kvguard_unverified_total", "reason")):
            for sample in samples(text, name, check=check, **labels):
                counted[sample.labels[label]] += int(sample.value)
        return {name: count for name, count in counted.items() if count and name != "unverified"}


@contextmanager
def sidecar_with(*flags, variables=ONE_SIDED):
    environment = {**os.environ, **variables}
    anywhere = [word for flag in ("--seals", "--http") for word in (flag, "127.0.0.1:0")]
    with socket_path() as notices:
        command = [
            *KVGUARD,
            "sidecar",
            "--notices",
            notices,
            *anywhere,
            "--peers",
            "127.0.0.1",
            *map(str, flags),
        ]
        with running(command, stdout=subprocess.PIPE, env=environment) as process:
            yield RunningSidecar(process)


@contextmanager
def socket_path():
    """A test's own folder may be too long a path for a socket."""
    with TemporaryDirectory() as folder:
        yield f"{folder}/notices"


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
