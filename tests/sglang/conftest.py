import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import tests.sglang.absent  # noqa: F401
from tests.servers import collector_at
from tests.sglang.servers import ENVIRONMENT, servers
from tests.tally import Tally

os.environ.update(ENVIRONMENT)


@pytest.fixture(scope="session")
def start_fleet(tmp_path_factory):
    @contextmanager
    def start(has_hook_errors=False, may_end=False, **plans):
        with (
            collector_at() as collector,
            servers(collector.events, tmp_path_factory.mktemp("logs"), **plans) as started,
        ):
            yield SimpleNamespace(collector=collector, **started)
            collector.settled()
            assert bool(collector.total("kvguard_hook_errors_total")) == has_hook_errors
            assert may_end or not [name for name, each in started.items() if each.process.poll() is not None]

    return start


@pytest.fixture
def tally(fleet):
    return Tally(fleet.collector)
