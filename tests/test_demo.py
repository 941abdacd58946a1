"""The demo as a user runs it, with the real model."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.examples import examples
from tests.servers import KVGUARD, eventually, running


@pytest.mark.long
def test_every_fault_is_caught_and_recovered_from_in_fp8():
    runs = json.loads(subprocess.check_output([*KVGUARD, "demo", "--kv-dtype", "fp8", "--json"]))
    assert [(run["fault"], run["status"], run["blame"], run["recovered"]) for run in runs] == [
        ("none", "ok", None, True),
        ("nan_at_source", "corrupt", "sender", True),
        ("nan_in_transit", "corrupt", "transit", True),
        ("bit_flip", "corrupt", "transit", True),
        ("short_transfer", "corrupt", "transit", True),
        ("swapped_blocks", "corrupt", "transit", True),
        ("recycled_block", "corrupt", "worker", True),
        ("late_write", "corrupt", "receiver", True),
        ("other_meaning", "corrupt", "config", True),
        ("wrong_content", "corrupt", "unknown", True),
    ]
    assert "Lisbon" in runs[0]["text"]
    assert (runs[-1]["kind"], "Nairobi" in runs[-1]["unguarded_text"]) == ("recompute_mismatch", True)
    assert all(run["text"] == runs[0]["text"] for run in runs)
    harmed = {run["fault"] for run in runs if run["unguarded_text"] != run["text"]}
    assert {run["fault"] for run in runs} - {"none", "bit_flip", "swapped_blocks"} <= harmed


@pytest.mark.timeout(1500)  # it takes minutes beside the engines' servers
def test_the_story_is_the_readmes_and_ends_with_the_collectors_metrics():
    output = subprocess.check_output([*KVGUARD, "demo"], text=True, env={**os.environ, "COLUMNS": "120"})
    lines = [line.rstrip() for line in output.splitlines()]
    _, *shown = examples("README.md", "kvguard")[0].splitlines()
    assert "\n".join(shown) in "\n".join(lines), output
    assert sum(line.startswith("  recovered") for line in lines) == 9
    (corrupt,) = (line for line in lines if 'checks_total{check="verify"' in line and "corrupt" in line)
    assert corrupt.endswith(" 6.0")


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(number):
    # A shell's background job inherits SIGINT as ignored.
    command = ["env", "--default-signal=INT", *KVGUARD, "demo"]
    with running(command, stderr=subprocess.PIPE, start_new_session=True) as demo:
        listing = Path(f"/proc/{demo.pid}/task/{demo.pid}/children")
        children = eventually(lambda: len(pids := listing.read_text().split()) == 3 and pids)
        os.killpg(demo.pid, number)
        assert "Traceback" not in demo.communicate(timeout=60)[1]
    eventually(lambda: not any(map(alive, children)))


def test_a_model_that_cannot_be_loaded_is_one_clear_error(tmp_path):
    done = subprocess.run([*KVGUARD, "demo", "--model", tmp_path], capture_output=True, text=True)
    assert done.returncode == 2
    assert "the prefill process failed" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.long
def test_sidecars_give_the_same_blame_and_the_answer_is_computed_again(collector):
    runs = json.loads(
        subprocess.check_output([*KVGUARD, "demo", "--sidecar", "--json", "--collector", collector.events])
    )
    assert collector.total("kvguard_findings_total", check="verify") == 5
    assert [(run["fault"], run["status"], run["kind"], run["blame"]) for run in runs] == [
        ("none", "ok", None, None),
        ("nan_at_source", "corrupt", "non_finite", "sender"),
        ("nan_in_transit", "corrupt", "non_finite", "transit"),
        *(
            (fault, "corrupt", "digest_mismatch", "transit")
            for fault in ("bit_flip", "short_transfer", "swapped_blocks")
        ),
    ]
    assert all("Lisbon" in run["text"] for run in runs)
    assert "Lisbon" not in runs[1]["unguarded_text"]
