"""One run tests one release of vLLM: as servers, and inside this process."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.servers import collector_at, samples
from tests.tally import Tally
from tests.vllm.install import USUAL, folder_of, install_release
from tests.vllm.servers import servers, use_in_this_process


def pytest_addoption(parser):
    parser.addoption("--vllm", default=USUAL, help="a release, such as 0.35")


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
            assert not any(each.value for each in samples(collector.settled(), "kvguard_hook_errors_total"))

    return start


@pytest.fixture(scope="module")
def running_collector():
    """Tests of engines in this process share it, since each counts from its own `Tally`."""
    with collector_at() as running:
        yield running


@pytest.fixture
def tally(fleet):
    return Tally(fleet.collector)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A process can hold only one real engine."""
    from tests.models import saved
    from tests.vllm.rig import template_of

    return template_of(saved("plain", tmp_path_factory.mktemp("models")))
