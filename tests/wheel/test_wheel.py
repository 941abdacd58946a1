"""`make test-wheel`: the wheel in dist/, installed as a user would install it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-c", ROOT / "constraints.txt"


@pytest.fixture(scope="module")
def wheel():
    (file,) = (ROOT / "dist").glob("*.whl")
    return file


@pytest.fixture(scope="module")
def new(tmp_path_factory, wheel):
    """Runs a program of a new environment that has the wheel. Its PATH has nothing else."""
    folder = tmp_path_factory.mktemp("new")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    variables = {**os.environ, "PATH": str(folder / "bin"), "PIP_COMPILE": "0"}

    def run(program, *arguments, **own):
        command = [folder / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=folder, env=variables | own, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert not shutil.which("c++", path=variables["PATH"])
    run("python", *PIP, "--only-binary", ":all:", f"{wheel}[demo]")
    return run


def test_it_is_one_wheel_for_every_python_with_all_its_files(wheel):
    assert "-cp310-abi3-manylinux" in wheel.name
    tracked = subprocess.run(["git", "ls-files", "kvguard"], cwd=ROOT, capture_output=True, text=True)
    assert set(tracked.stdout.split()) - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_the_demo_passes_with_no_compiler(new):
    assert "passed its self-test" in new("kvguard", "doctor", COLUMNS="300")
    runs = json.loads(new("kvguard", "demo", "--json"))
    assert [each["status"] for each in runs] == ["ok"] + ["corrupt"] * 9


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_it_changes_no_package_of_an_engine(wheel, engine):
    python = ROOT / f".venv-{engine}/bin/python"
    installed = subprocess.check_output([python, "-m", "pip", "list", "--format", "json"])
    plan = subprocess.check_output([python, *PIP, "--dry-run", "--report", "-", wheel])
    names = {each["metadata"]["name"].lower().replace("_", "-") for each in json.loads(plan)["install"]}
    assert names & {each["name"].lower().replace("_", "-") for each in json.loads(installed)} <= {"kvguard"}


def test_it_installs_from_a_git_url(new):
    url, path = f"git+file://{ROOT}", os.environ["PATH"]
    new("python", *PIP, "--force-reinstall", "--no-deps", url, PATH=path)
    assert "git+file" in new("python", "-m", "pip", "freeze")
    assert "passed its self-test" in new("kvguard", "doctor", COLUMNS="300")
