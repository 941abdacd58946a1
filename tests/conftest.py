import gc
import os
import sys
import uuid
from types import SimpleNamespace

import pytest
import torch

from kvguard.engine.library import backend_on
from tests import triton_interpreter

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    triton_interpreter.speed_up()

QUICK_HEARTBEATS = "KVGUARD_HEARTBEAT_SECONDS", "1"  # many tests wait for the next one


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that was imported, for up to a second


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="module", autouse=True)
def _own_state_folder_for_servers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv(*QUICK_HEARTBEATS)
        yield


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    """The developer's own KVGUARD_* must not reach a test, nor what an earlier test has kept."""
    monkeypatch.setenv("XDG_STATE_HOME", f"{os.environ['XDG_STATE_HOME']}/{uuid.uuid4().hex}")
    for name in [name for name in os.environ if name.startswith("KVGUARD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(*QUICK_HEARTBEATS)
    backend_on.cache_clear()
    yield
    if queues := sys.modules.get("kvguard.agents.work_queue"):  # `make test-gpu` may lack what it needs
        assert queues.drain_all(60), "no test's checks, evidence or log lines may reach the next"


@pytest.fixture
def running_collector():
    from tests.servers import collector_at

    with collector_at() as running:
        yield running


@pytest.fixture
def collector(running_collector, monkeypatch):
    """A real `kvguard collector`, to which the test's agents publish."""
    from kvguard.events import publisher

    monkeypatch.setenv("KVGUARD_COLLECTOR", running_collector.events)
    yield running_collector
    for each in list(publisher._publishers.values()):
        each.close()


@pytest.fixture
def sweep_clock(monkeypatch):
    """After each sweep's first round, another comes only when the test says so."""
    from kvguard.integrations.common.rounds import ROUND_SECONDS, Rounds

    rounds = []
    monkeypatch.setattr(Rounds, "clock", staticmethod(lambda: len(rounds) * ROUND_SECONDS))
    return SimpleNamespace(next_round=lambda: rounds.append(None))


@pytest.fixture
def counts(monkeypatch):
    from kvguard.events import Identity
    from tests.counts import Counts

    monkeypatch.setenv("KVGUARD_COLLECTOR", "ipc://unused")
    own = Counts("", Identity(), None)
    monkeypatch.setattr("kvguard.agents.reporter.publisher_for", lambda *_: own)
    return own


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `kvguard` in this process, for its exit status, output and errors."""
    from kvguard.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["kvguard", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run
