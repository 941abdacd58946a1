"""Runs the commands that take a URL as a user would, in a process of their own."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.servers import KVGUARD

SECRET = "Only-The-Operator-Knows-This"
ALL_STAGES = ["damage", "detection", "text", "incident", "alert"]
HEALTHY_PROBES = int(os.environ.get("PROBES", 1))  # `make campaign-probe` asks for more


def run(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if "KVGUARD_" not in name}
    environment |= {"COLUMNS": "300", "KVGUARD_API_KEY": "test", **variables}
    done = subprocess.run([*KVGUARD, *map(str, arguments)], env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def probe(*arguments, tokens=15_000):
    """Returns the exit status, each server's paths that are not right, and the whole report."""
    status, output = run("probe", "--json", "--tokens", tokens, "--timeout", 900, *arguments)
    print(output)
    return status, findings_in(output), output


def findings_in(output):
    return [
        {
            each["path"]: each["status"]
            for each in server["paths"]
            if each["status"] in ("wrong", "inconclusive")
        }
        for server in json.loads(output)["servers"]
    ]


def are_all_right(*urls, at_once=20):
    """The probes are each other's traffic."""
    with ThreadPoolExecutor(at_once) as threads:
        statuses = list(threads.map(lambda _: probe(*urls)[0], range(HEALTHY_PROBES)))
    print("probes that were right, wrong and inconclusive:", *map(statuses.count, range(3)))
    return not any(statuses)


def drill(url, collector, secret=SECRET):
    return run("drill", url, "--page", collector.http, KVGUARD_DRILL_SECRET=secret)


def passed_stages(output):
    return [line.split()[0] for line in output.splitlines() if line.split()[1:2] == ["passed"]]
