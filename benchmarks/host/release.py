"""Runs the latest release's own host benchmarks from git, so that its figures stand beside today's."""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from kvguard.kernels import _native

COMMIT = "445b3df"
VLLM = "0.35"  # the newest that it can hook
# An editable install outranks PYTHONPATH, in the servers' processes too.
_WITHOUT_INSTALL = (
    "import sys\nsys.meta_path[:] = [own for own in sys.meta_path if 'ScikitBuild' not in repr(own)]\n"
)


def added_microseconds(module, *arguments):
    """Returns what it adds on all threads, by the model and the name of each row."""
    with TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", COMMIT], capture_output=True, check=True).stdout
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        Path(folder, "sitecustomize.py").write_text(_WITHOUT_INSTALL)
        # It imports the extension, and these benchmarks never call it.
        Path(folder, "kvguard/kernels", Path(_native.__file__).name).symlink_to(_native.__file__)
        output = subprocess.check_output(
            [sys.executable, "-m", f"tests.host.{module}", *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": folder},
            text=True,
        )
    figures = {}
    for name, engine, _, ours in re.findall(r"^\| (.*?) \| (.*?) \| (.*?) \| (.*?) \|", output, re.MULTILINE):
        if engine.startswith("engine"):
            model = name.rpartition(", ")[2]
        else:
            figures[model, name.partition(" (")[0]] = int(engine.replace(",", "")) + int(
                ours.replace(",", "")
            )
    return figures
