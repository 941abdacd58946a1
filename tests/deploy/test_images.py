"""No container engine is used. The collector's steps run in a bare environment instead."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

from tests.deploy.files import ROOT, run
from tests.deploy.test_kubernetes import parse
from tests.servers import ONE_SIDED, RunningCollector, eventually, get, running, sidecar_with

IMAGES = ROOT / "deploy/images"


def test_the_collectors_install_steps_give_a_working_collector_with_no_torch(tmp_path):
    dockerfile = (IMAGES / "collector.Dockerfile").read_text().replace("\\\n", "")
    (steps,) = re.findall(r"^RUN --mount=target=/source (.*)", dockerfile, re.M)
    run(sys.executable, "-m", "venv", tmp_path / "bare")
    bare = {"env": {**os.environ, "PATH": str(tmp_path / "bare/bin")}, "cwd": tmp_path}  # and so no compiler
    run("/bin/sh", "-c", steps.replace("/source", str(ROOT)), **bare)
    assert not re.search("torch|nixl|numpy", run("pip", "freeze", **bare))
    arguments = json.loads(
        re.search(r"^CMD (.*)", dockerfile, re.M)[1].replace("/state", "state").replace("/keys", "keys")
    )
    run("kvguard", "keys", "keys", **bare)
    command = ["kvguard", *(re.sub(r"\*:\d+", "127.0.0.1:0", each) for each in arguments)]
    with running(command, stdout=subprocess.PIPE, **bare) as process:
        collector = RunningCollector(process)
        name = run(
            "kvguard", "drill", "--collector", collector.events, "--key-file", "keys/agent.key", **bare
        ).split()[1]
        eventually(lambda: collector.total("kvguard_findings_total", check="drill") == 1)
        assert name in get(collector.http)


def test_a_sidecar_beside_the_rdma_providers_of_its_image_stops_with_status_0(tmp_path):
    assert "ibverbs-providers" in (IMAGES / "sidecar.Dockerfile").read_text()
    run("sh", "-c", "apt-get download ibverbs-providers && dpkg -x *.deb .", cwd=tmp_path)
    (libraries,) = tmp_path.glob("usr/lib/*-linux-gnu")
    with sidecar_with(variables=ONE_SIDED | {"LD_LIBRARY_PATH": str(libraries)}) as sidecar:
        get(f"{sidecar.http}/healthz")
        sidecar.process.terminate()
        assert sidecar.process.wait(60) == 0


def test_the_collectors_requirements_are_the_packages():
    own = {line for line in (IMAGES / "collector.txt").read_text().splitlines() if not line.startswith("#")}
    rest = {each for each in requires("kvguard") if "extra" not in each} ^ own
    left_out = {"nanobind-backend", "nixl", "numpy", "pillow", "safetensors", "torch"}
    assert {each.partition(">")[0] for each in rest} == left_out


def test_the_compose_file_is_valid_and_names_only_what_exists():
    text = run("docker-compose", "-f", ROOT / "deploy/compose/compose.yaml", "config", "--format", "json")
    services = json.loads(text)["services"]
    for service in services.values():
        assert all(Path(volume["source"]).exists() for volume in service.get("volumes", ()))
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert (
            "build" not in service
            or Path(service["build"]["context"], service["build"]["dockerfile"]).exists()
        )
    assert parse(services["demo"]["command"])["collector"] == "tcp://collector:9741"
