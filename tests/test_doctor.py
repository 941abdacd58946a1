import os
import re
import subprocess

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
