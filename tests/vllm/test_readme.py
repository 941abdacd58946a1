"""The README's commands, as they are typed."""

import json
import re
import sys

import pytest

from tests.examples import examples, run_in_a_shell
from tests.servers import free_port
from tests.vllm.servers import environment

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

ON_A_CPU = (
    "--host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 2048 --gpu-memory-utilization 0.05 "
    "--kv-cache-memory-bytes 1000000000"
)


@pytest.fixture
def typed(version, tmp_path):
    def run(script):
        vllm = f'{sys.executable} -m vllm.entrypoints.cli.main "$@" {ON_A_CPU} --port {(port := free_port())}'
        return run_in_a_shell(script.replace(":8000", f":{port}"), tmp_path, environment(version), vllm=vllm)

    return run


def test_one_variable_guards_a_server(typed):
    line = examples("README.md", "kvguard")[1].replace("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    wait = "until curl -sf 127.0.0.1:8000/health; do kill -0 $! || break; sleep 1; done"
    output = typed(f"{line.strip()} &\n{wait}\nkvguard doctor 127.0.0.1:8000")
    assert re.search("protected +yes", output), output


def test_a_fault_is_stopped_and_found(typed):
    output = typed("".join(examples("README.md", "Stop a fault in your own server")))
    healthy, damaged, found = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert healthy["choices"][0]["text"] == damaged["choices"][0]["text"]
    (incident,) = found["incidents"]
    assert (incident["blame"], incident["outcome"]) == ("store", "recomputed")
    assert "layers.3." in incident["layer"]
    for words in ("protected +yes", r"\d NaN and 0 Inf", r"out\): right"):
        assert re.search(words, output), output
