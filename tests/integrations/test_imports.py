"""A worker must start on an image that has AMD's NIXL package, or none."""

import subprocess
import sys

import pytest

WORKER = """
import sys, importlib
if {rocm}:
    sys.modules["nixl_rocm"] = importlib.import_module("nixl")
sys.modules["nixl"] = None
import kvguard.integrations.common.start
from kvguard import SidecarClient
from tests.caches import Paged, request
if {rocm}:
    SidecarClient(Paged(request(seed=1), [1, 2, 5]).pool, "ipc://{folder}/notices").close()
"""


@pytest.mark.parametrize("rocm", [False, True])
def test_a_guard_needs_no_package_named_nixl(rocm, tmp_path):
    if rocm:
        pytest.importorskip("nixl", reason="`make test-gpu` does not need it")
    done = subprocess.run(
        [sys.executable, "-c", WORKER.format(rocm=rocm, folder=tmp_path)], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
