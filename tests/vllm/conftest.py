"""One run tests one release of vLLM: as servers, and inside this process."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from kvguard.events.settings import HEARTBEAT_SECONDS
from tests.servers import collector_at, get, samples
from tests.tally import Tally
from tests.vllm.install import WHEELS, folder_of, install_release
from tests.vllm.servers import servers, use_in_this_process


def pytest_addoption(parser):
    parser.addoption("--vllm", choices=WHEELS, default="0.35")


def pytest_configure(config):
    if not folder_of(version := config.getoption("vllm")).exists():
        install_release(version)
    use_in_this_process(version)


@pytest.fixture(scope="session")
def version(request):
    return request.config.getoption("vllm")


@pytest.fixture(scope="session")
def start_fleet(version, tmp_path_factory):
    @contextmanager
    def start(**plans):
        with (
            collector_at() as collector,
            servers(version, collector.events, tmp_path_factory.mktemp("logs"), **plans) as started,
        ):
            yield SimpleNamespace(collector=collector, **started)
            time.sleep(1.5 * HEARTBEAT_SECONDS)
            assert {
                each.value for each in samples(get(f"{collector.http}/metrics"), "kvguard_hook_errors_total")
            } == {0}

    return start


@pytest.fixture
def tally(fleet):
    return Tally(fleet.collector)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A process can hold only one real engine."""
    from tests.models import saved
    from tests.vllm.rig import template_of

    return template_of(saved("plain", tmp_path_factory.mktemp("models")))
