"""`kvguard bench URL` and the control file. Its figures need a real server, which tests/vllm has."""

import json
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path
from random import Random

import pytest

from kvguard.agents.reporter import Reporter
from kvguard.client.cost import paired_ratio
from kvguard.client.pause import pause, resume
from kvguard.integrations.common.controls import ControlFile, Controls, read_controls
from tests.client.stand_in import Model
from tests.servers import KVGUARD, eventually, running

FILES = [b"", b"policy: fail", b"\xef\xbb\xbfpolicy: fail\r\n\r\n", b"# a remark\nshare=0.5\n"]


@pytest.mark.parametrize("text", FILES)
def test_a_pause_changes_only_the_switch_and_leaves_no_trace(tmp_path, text):
    (path := tmp_path / "controls").write_bytes(text)
    before = read_controls(path, Controls())
    pause([path], time.time() + 60)
    paused = read_controls(path, Controls()).in_force()
    assert (paused.enabled, paused.policy, paused.share) == (False, before.policy, before.share)
    resume([path])
    assert path.read_bytes() == text


@pytest.mark.parametrize("mishap", [Path.touch, Path.unlink, partial(Path.write_text, data="a mistake")])
def test_a_pause_that_nobody_takes_out_ends_by_itself(tmp_path, monkeypatch, mishap):
    pause([path := tmp_path / "controls"], until := time.time() + 600)
    file = ControlFile(str(path), Controls(), Reporter((), None, ""))
    mishap(path)
    file.read()
    assert not file.current.enabled
    monkeypatch.setattr("kvguard.integrations.common.controls.time", lambda: until + 1)
    file.read()
    assert file.current.enabled


def test_a_file_that_cannot_be_written_leaves_no_other_paused(tmp_path):
    pause([path := tmp_path / "controls"], time.time() + 60)
    with pytest.raises(FileNotFoundError):
        resume([tmp_path / "gone/controls", path, tmp_path / "gone/too"])
    assert path.read_text() == ""


def test_what_an_operator_writes_meanwhile_stays(tmp_path):
    (path := tmp_path / "controls").write_text("share: 0.5\n")
    pause([path], time.time() + 60)
    path.write_text(f"{path.read_text()}policy: fail\n")
    resume([path])
    assert path.read_text() == "share: 0.5\npolicy: fail\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_file_is_restored_while_the_server_still_hangs(serve, tmp_path, number):
    (path := tmp_path / "controls").write_text("policy: fail\n")
    model = Model(gate=threading.Event())
    model.gate.set()
    command = [*KVGUARD, "bench", serve(model), f"--control-file={path}", "--clients=2", "--prompt-tokens=32"]
    not_ignored = partial(signal.signal, number, signal.SIG_DFL)  # as it is in a shell's background job
    with running(command, stderr=subprocess.DEVNULL, preexec_fn=not_ignored) as process:
        eventually(lambda: "paused_until" in path.read_text())
        model.gate.clear()
        process.send_signal(number)
        eventually(lambda: path.read_text() == "policy: fail\n")
        model.gate.set()
        assert process.wait() != 0


def test_behind_a_router_it_says_that_nothing_confirmed_the_switch(command, serve, tmp_path, monkeypatch):
    monkeypatch.setattr("kvguard.client.cost._BLIND_SECONDS", 0)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    arguments = "--control-file", tmp_path / "controls", "--clients=2", "--prompt-tokens=32", "--rounds=5"
    status, output, _ = command("bench", serve(), *arguments, "--json")
    assert (status, json.loads(output)["is_confirmed"]) == (0, False)
    assert "could not confirm" in command("bench", serve(), *arguments)[1]


def test_the_interval_has_the_true_ratio_in_nineteen_runs_of_twenty():
    random, covered = Random(0), 0
    for _ in range(1000):
        drift = [random.lognormvariate(0, 0.5) for _ in range(5)]
        on, off = ([factor * each * random.lognormvariate(0, 0.05) for each in drift] for factor in (1.03, 1))
        ratio = paired_ratio(on, off)
        covered += ratio.low <= 1.03 <= ratio.high
    assert 930 < covered < 970
