"""`make campaign-probe`: an engine that kvguard cannot hook."""

import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.client.commands import are_all_right, probe
from tests.client.models import changed, saved_gguf, saved_talker
from tests.servers import eventually, free_port, get, running

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(7200),
    pytest.mark.skipif(not shutil.which("llama-server"), reason="`make campaign-probe` installs llama.cpp"),
]


@pytest.fixture
def llama(tmp_path):
    def is_up(url):
        with suppress(OSError):
            return get(f"{url}/health")

    def start(model, *flags):
        path, port = saved_gguf(model, tmp_path / f"{Path(model).name}-{len(flags)}.gguf"), free_port()
        command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", *flags]
        stack.enter_context(running(command, stderr=subprocess.DEVNULL))
        eventually(lambda: is_up(f"http://127.0.0.1:{port}"))
        return f"127.0.0.1:{port}"

    with ExitStack() as stack:
        yield start


def test_healthy_servers_with_unlike_kernels_are_right(llama, tmp_path):
    model = saved_talker(tmp_path)
    assert are_all_right(llama(model), llama(model, "--flash-attn", "off"), at_once=1)


def test_lost_weights_and_another_rope_base_are_named(llama, tmp_path):
    model = saved_talker(tmp_path)
    assert probe(llama(model), "--save", baseline := tmp_path / "baseline")[0] == 0
    wrong = llama(changed(model, tmp_path / "lost", 1 / 8)), llama(model, "--rope-freq-base", "50000")
    assert probe(*wrong, "--against", baseline)[:2] == (1, [{"baseline": "wrong"}] * 2)
