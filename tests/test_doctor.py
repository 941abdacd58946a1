import os
import re
import subprocess

import pytest

from kvguard.cli.doctor import Diagnosis, _conclusion, _test_settings
from tests.servers import KVGUARD


def doctor(**settings):
    done = subprocess.run(
        [*KVGUARD, "doctor"], env={**os.environ, "COLUMNS": "300", **settings}, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    rows = (re.split(r"\s{2,}", line.strip()) for line in done.stdout.splitlines())
    return done.returncode, {subject: (state, detail) for subject, state, detail in rows}


def test_a_healthy_set_up_passes(collector):
    code, rows = doctor()
    assert (code, rows["collector"]) == (0, ("ok", f"answers at {collector.events}"))
    assert "passed its self-test" in rows["backend cpu"][1]
    assert "UCX" in rows["NIXL"][1]


def test_each_failure_names_its_fix(collector):
    code, rows = doctor(KVGUARD_COLLECTOR=collector.http.replace("http", "tcp"), KVGUARD_CPU_ISA="mmx")
    assert (code, rows["collector"][0], rows["backends"][0], rows["NIXL"][0]) == (1, "failed", "failed", "ok")
    assert "not its --http one" in rows["collector"][1]
    assert "runs only" in rows["backends"][1]


def test_with_no_engine_nothing_is_called_protected():
    code, rows = doctor(KVGUARD_ATTACH="true")
    assert (code, rows["protected"][0], "environment of vLLM" in rows["engine"][1]) == (0, "no", True)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"KVGUARD_POLICY": "fial"}, "'recompute' or 'fail'"),
        ({"KVGUARD_POLCY": "fail"}, "did you mean KVGUARD_POLICY?"),
        ({"KVGUARD_EVIDENCE_DIR": f"{__file__}/evidence"}, "a folder that can be written"),
        ({"KVGUARD_CONTROL_FILE": __file__}, "would be refused"),
    ],
)
def test_a_bad_setting_fails_with_its_fix(command, monkeypatch, settings, fix):
    for name, value in (settings | {"COLUMNS": "300", "NIXL_LOG_LEVEL": "ERROR"}).items():
        monkeypatch.setenv(name, value)
    code, out, _ = command("doctor")
    assert (code, fix in out, "fix what failed: settings" in out) == (1, True, True)


def test_a_checkout_that_would_hide_the_installed_package_fails(monkeypatch, tmp_path):
    (tmp_path / "kvguard/cli").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    code, rows = doctor()
    assert (code, rows["folder"][0], rows["protected"][0]) == (1, "failed", "no")


@pytest.mark.parametrize(
    "variable",
    [
        "",
        "POLICY=observe",
        "SHARE=0.5",
        "SIDECAR=true",
        "LOGITS_GUARD=false",
        "AUDIT=false",
        "AUDIT_BUDGET=0",
    ],
)
def test_only_settings_that_stop_garbage_are_called_protected(monkeypatch, variable):
    name, _, value = variable.partition("=")
    if name:
        monkeypatch.setenv(f"KVGUARD_{name}", value)
    _, state, detail = _conclusion([Diagnosis("vLLM's plugin", "ok", ""), *_test_settings()])
    assert (state, f"unset KVGUARD_{name}" in detail) == (("no", True) if name else ("yes", False))
