"""A program that follows the last release's docs keeps working. These run that release's own examples."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from typer.main import get_command

import kvguard
from kvguard.cli import app
from kvguard.integrations.common.controls import Controls, parse_controls
from kvguard.integrations.common.settings import read_variables
from kvguard.transport import Transport
from kvguard.variables import misspelt_variables
from tests.caches import DIMS, Paged, request
from tests.examples import run_dump_examples
from tests.servers import ONE_SIDED

EXAMPLES = json.loads((Path(__file__).parent / "445b3df/examples.json").read_text())


def blocks_of(page, *languages):
    return [text for language, text in EXAMPLES[page] if language in languages]


SHELL = "\n".join(text for page in EXAMPLES for text in blocks_of(page, "sh")).replace("\\\n", "")
WHOLE = [page for page in EXAMPLES if page.startswith("examples/")]
WHOLE += [f"docs/{page}.md" for page in ("add-an-engine", "audit", "engine", "test-kit")]


@pytest.mark.parametrize("page", WHOLE)
def test_its_programs_run_and_their_assertions_hold(page):
    exec(code := "".join(blocks_of(page, "python")), {"__name__": "__main__"})
    assert code


def test_its_fragments_run_on_a_cache(monkeypatch):
    for name, value in ONE_SIDED.items():
        monkeypatch.setenv(name, value)
    source, target = Paged(request(), [7, 3, 9]), Paged(request(seed=1), [1, 2, 5])
    sender = Transport(source.pool)
    names = {"kvguard": kvguard, "tensors": target.tensors, "dims": DIMS, "metadata": sender.metadata()}
    names |= {"source_blocks": source.blocks, "own_blocks": target.blocks, "blocks": target.blocks}
    exec("".join(blocks_of("docs/agents.md", "python")), names)
    seal = kvguard.Sender(source.pool).seal("req-1", source.blocks, 40)
    assert kvguard.Receiver(names["pool"]).verify("req-1", target.blocks, 40, [seal]).status == "ok"

    # It would connect to the usual port, where the developer's own sidecar may listen.
    exec(blocks_of("docs/sidecar.md", "python")[0].replace("tcp://127.0.0.1:9743", "ipc://unused"), names)
    names["client"].close()

    codes = torch.zeros(256, 2, 128, dtype=torch.uint8)
    names |= {"k": codes, "v": codes.clone()}
    names |= {name: torch.full((2, 2, 32, 4, 4), 127, dtype=torch.uint8) for name in ("k_scale", "v_scale")}
    scaled, planar, mamba = blocks_of("docs/cache-formats.md", "python")
    exec(scaled + planar, names)
    names |= {"blocks": [0, 1], "num_tokens": 200, "receiver": kvguard.Receiver(names["pool"])}
    names["seal"] = kvguard.Sender(names["pool"]).seal("req-1", [0, 1], 200)
    exec(*blocks_of("docs/faults.md", "python"), names)

    names |= {
        "heads": 2,
        "groups": 1,
        "rank": 0,
        "head_size": 4,
        "state_size": 4,
        "state_len": 3,
        "padding": 32,
    }
    names["pages"] = {"layers.0": torch.zeros(2, 1, 1, 256, dtype=torch.int8)}
    exec(mamba, names)
    assert names["pool"].scan([0]).findings == []


def test_its_examples_of_dumps_print_what_it_showed(command, monkeypatch, tmp_path):
    page = "docs/debug-a-dump.md"
    run_dump_examples(
        blocks_of(page, "python"), blocks_of(page, "console", "sh"), command, monkeypatch, tmp_path
    )


@pytest.mark.parametrize("line", sorted(set(re.findall(r"^ *kvguard ([^&#\n]*)", SHELL, re.MULTILINE))))
def test_its_commands_take_their_arguments(line):
    name, *arguments = shlex.split(line)
    command = get_command(app).commands[name]
    assert command.make_context(name, arguments).args == []


def test_its_variables_and_its_control_file_are_taken(monkeypatch):
    given = re.findall(r"\b(KVGUARD_\w+)=(\S+)", SHELL)
    for name, value in given:
        monkeypatch.setenv(name, value)
    assert (len(given) > 5, list(misspelt_variables())) == (True, [])
    assert read_variables().policy == "recompute"
    assert parse_controls(*blocks_of("docs/turn-it-on.md", "yaml"), Controls()).enforces
